"""The records that describe a step to the kernels. Strides are in bytes; 0 is no address."""

from typing import Any, NamedTuple

import numpy as np

from tokenway_worker.native.runner.batch import Ints

Record = Any

EMBED, GATHER, NORM, LINEAR, ADD_LINEAR, GATED_LINEAR, WRITE_CACHE, ATTEND = range(8)

OPERATION = np.dtype(
    [
        (name, np.int64)
        for name in (
            "kind",
            "source",
            "source_stride",
            "target",
            "target_stride",
            "weights",  # A packed matrix, or a norm's scale.
            "bias",
            "depth",  # Columns of the source, padded.
            "panels",
            "panel_bytes",
            "is_compact",
            "next_weights",  # Those of the following product, to fetch early.
            "next_panel_bytes",
            "next_panels",
            "cache",  # This layer's part of the KV pool's first shelf.
        )
    ]
)

SHAPE = np.dtype(
    [
        ("hidden_size", np.int64),
        ("heads", np.int64),
        ("kv_heads", np.int64),
        ("head_dim", np.int64),
        ("norm_epsilon", np.float64),
        ("rope", np.int64),
        ("page_shift", np.int64),  # A block holds 2 ** page_shift pages.
        ("shelf_shift", np.int64),  # And a shelf 2 ** shelf_shift.
        ("shelf_stride", np.int64),
        ("scratch", np.int64),
        ("scratch_stride", np.int64),  # From thread to thread.
        ("score_stride", np.int64),
    ]
)


class StepRows(NamedTuple):
    """The arrays of a `Batch`. For GATHER, `token_ids` holds the rows to copy."""

    token_ids: Ints
    positions: Ints
    tables: Ints
    blocks: Ints
    tiles: Ints

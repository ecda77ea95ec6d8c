"""A step's inputs as one array, so that a single copy takes them to the device."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tokenway_worker.native.runner.batch import Batch, Ints


class StepInputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    tables: Tensor
    tiles: Tensor
    blocks: Tensor


def pad_batch(batch: Batch, rows: int, spare_block: int) -> Batch:
    """Fill a batch up with one-token sequences that write to the spare block and read only it."""
    extra = rows - len(batch)
    zeros = np.zeros(extra, np.int32)
    return Batch(
        np.concatenate([batch.token_ids, zeros]),
        np.concatenate([batch.positions, zeros]),
        np.concatenate([batch.tables, zeros + len(batch.blocks)]),
        np.concatenate([batch.blocks, np.array([spare_block], np.int32)]),
        np.concatenate([batch.row_starts, np.arange(len(batch) + 1, rows + 1, dtype=np.int32)]),
    )


def pack(batch: Batch, tiles: Ints, block_size: int) -> Ints:
    parts = (batch.token_ids, batch.positions, batch.slots(block_size), batch.tables, tiles)
    section = _section(len(batch))
    packed = np.zeros(packed_size(len(batch), len(batch.blocks)), np.int32)
    for index, part in enumerate((*parts, batch.blocks)):
        packed[index * section : index * section + len(part)] = part
    return packed


def unpack(packed: Tensor, rows: int, tile_count: int) -> StepInputs:
    """Views whose addresses depend on `rows` alone, as a graph needs."""
    section = _section(rows)
    lengths = (rows, rows, rows, rows, tile_count + 1, len(packed))
    return StepInputs(*(packed[i * section :][:length] for i, length in enumerate(lengths)))


def packed_size(rows: int, blocks: int) -> int:
    return 5 * _section(rows) + blocks


def _section(rows: int) -> int:
    # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
    return (rows + 4) // 4 * 4

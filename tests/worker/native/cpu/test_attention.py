"""Attention gives the same bits in a tile of rows, for a row alone, and shared among threads."""

import contextlib

import numpy as np
import pytest
import torch

from tests.support.stepping import last_logits, load_spec, random_ids, sequence_in, small_spec
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.models.spec import QkNorm
from tokenway_worker.native.scheduling.sequence import Span

LENGTH = 1090
DECODED = 3
SPECS = {
    "one KV head": small_spec(heads=8, kv_heads=1, head_dim=64),
    "more queries than a tile, and a ragged head": small_spec(heads=11, kv_heads=1, head_dim=42),
    "the widest head": small_spec({"qk_norm": QkNorm.EACH_HEAD}, heads=2, kv_heads=1, head_dim=256),
    "three KV heads": small_spec({"qk_norm": QkNorm.ALL_HEADS}, heads=6, kv_heads=3),
    "window": small_spec({"window": 203}, layers=2),
    "window within a page": small_spec({"window": 5}),
    "sinks and softcap": small_spec({"window": 40, "has_sinks": True, "softcap": 1.5}),
}


def logits_of(runner, *spans):
    batch = Batch.of(spans)
    runner.forward(batch)
    return runner.logits((batch.row_starts[1:] - 1).astype(np.int32)).clone()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
@pytest.mark.parametrize("name", SPECS)
def test_a_long_row_that_threads_share(name, dtype, tolerance):
    tokens = random_ids(LENGTH)
    expected = last_logits(load_spec(SPECS[name], "reference"), tokens, DECODED)
    with contextlib.closing(load_spec(SPECS[name], "cpu", dtype, threads=3)) as runner:
        prefilled = last_logits(runner, tokens, DECODED)
        assert (prefilled - expected).norm() / expected.norm() < tolerance
        assert "attention: values" not in runner.take_profile()
        long = sequence_in(runner.layout, tokens)
        short = sequence_in(runner.layout, tokens[:9], first_block=200)
        for row, position in enumerate(range(LENGTH - DECODED, LENGTH)):
            decoded = logits_of(runner, Span(short, 0, 9), Span(long, position, position + 1))
            assert torch.equal(decoded[1], prefilled[row])
        assert "attention: values" in runner.take_profile()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("rows", [1, 20])
def test_nothing_behind_the_window_is_read(threads, rows):
    window = 100
    tokens = random_ids(LENGTH)
    spec = small_spec({"window": window})
    with contextlib.closing(load_spec(spec, "cpu", "bfloat16", threads=threads)) as runner:
        runner.cache.fill_(torch.nan)
        expected = last_logits(runner, tokens, 1)
        sequence = sequence_in(runner.layout, tokens)
        start = LENGTH - rows
        for index in range((start + 1 - window) // runner.layout.block_size):
            sequence.block_tables[0][index] = 255  # Was never written, and holds NaN.
        assert torch.equal(logits_of(runner, Span(sequence, start, LENGTH)), expected)

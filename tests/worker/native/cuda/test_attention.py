"""Attention's work list, and the same bits from each of its forms."""

import collections
import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.stepping import (
    INTERPRETED,
    SPLIT,
    load_spec,
    random_ids,
    sequence_in,
    small_spec,
)
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.backends.cuda.kernels.attention import Operands
from tokenway_worker.native.backends.cuda.launch import current_card
from tokenway_worker.native.backends.cuda.steps.inputs import Sections
from tokenway_worker.native.backends.cuda.steps.paged_attention import (
    AttentionTiles,
    PagedAttention,
    attention_shape,
)
from tokenway_worker.native.backends.cuda.steps.work_list import Cutting, list_work
from tokenway_worker.native.backends.cuda.tuning.attention import split_tiles, walk_tiles
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.scheduling.sequence import Span, placed_sequence

CARD = current_card()


def batch_of(spans, blocks=range(1)):
    """Each of `spans` is a first position and a number of rows."""
    placed = []
    for start, rows in spans:
        placed.append(Span(placed_sequence([0] * (start + rows), [blocks]), start, start + rows))
    return Batch.of(placed)


def cutting(records=4096):
    return Cutting(
        256, short_span=16, rows_per_split_item=4, rows_per_walk_item=16, records=records
    )


@given(
    spans=st.lists(st.tuples(st.integers(0, 2000), st.integers(1, 40)), min_size=1, max_size=6),
    window=st.sampled_from([None, 1, 300]),
    records=st.sampled_from([0, 20, 4096]),
)
def test_each_row_is_walked_once_or_merges_all_its_splits_in_order(spans, window, records):
    batch = batch_of(spans)
    work = list_work(batch, window, cutting(records))
    walked = collections.Counter()
    for first_row, rows, *_ in work.walks.tolist():
        assert 1 <= rows <= 16
        walked.update(range(first_row, first_row + rows))
    written = {}
    for first_row, rows, _, _, split, record in work.splits.tolist():
        assert 1 <= rows <= 4
        for place in range(rows):
            assert record + place not in written
            assert record + place < records
            written[record + place] = (first_row + place, split)
    for first_row, rows, position, table_start, *_ in [*work.walks, *work.splits]:
        assert position == batch.positions[first_row]
        assert (
            table_start == batch.table_starts[first_row] == batch.table_starts[first_row + rows - 1]
        )

    for row, (first_record, distance, count) in enumerate(work.merges.tolist()):
        assert walked[row] + (count > 0) == 1
        if count:
            merged = [written[first_record + rank * distance] for rank in range(count)]
            first_split = merged[0][1]
            assert merged == [(row, first_split + rank) for rank in range(count)]
            position = batch.positions[row]
            assert first_split <= max(0, position + 1 - (window or math.inf)) // 256
            assert first_split + count > position // 256


def test_one_long_context_in_a_large_batch_is_spread_over_the_card():
    batch = batch_of([(200, 1)] * 255 + [(32_000, 1)])
    work = list_work(batch, None, cutting())
    assert len(work.walks) == 0
    assert collections.Counter(work.splits[:, 0].tolist())[255] == 126


def test_when_records_run_out_the_shortest_contexts_are_walked():
    work = list_work(batch_of([(300, 1), (2000, 1), (10, 1)]), None, cutting(records=9))
    assert work.walks[:, 0].tolist() == [0, 2]


def test_a_window_lists_only_the_splits_that_it_sees():
    work = list_work(batch_of([(32_000, 1)]), 300, cutting())
    assert work.splits[:, 4].tolist() == [123, 124, 125]


class Context:
    """One layer with a window, a softcap and sinks, whose heads fill no tile exactly."""

    LENGTH = 2 * SPLIT + 9
    WINDOW = SPLIT + 5

    def __init__(self):
        features = {"window": self.WINDOW, "softcap": 4.0, "has_sinks": True}
        spec = small_spec(features, heads=3, kv_heads=1, head_dim=80)
        dtype = torch.float16 if INTERPRETED else torch.bfloat16
        self.layout = Layout(spec, dtype, 16, self.LENGTH, self.LENGTH, 4)
        self.shape = attention_shape(self.layout, spec.layers[0].attention, SPLIT)
        random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        self.q = random(self.LENGTH, 3 * 80).to(CARD.device, dtype)
        self.kv = random(2, 1, self.LENGTH, 80).to(CARD.device, dtype)
        self.sinks = random(3).to(CARD.device)

    def expected(self):
        k, v = self.kv.double()
        q = self.q.double().view(-1, 3, 80).transpose(0, 1)
        scores = 4 * torch.tanh(q @ k.mT * self.shape.scale / 4)
        visible = torch.ones_like(scores[0], dtype=torch.bool).tril().triu(1 - self.WINDOW)
        sinks = self.sinks.double()[:, None, None].expand(-1, self.LENGTH, 1)
        weights = torch.cat([scores.masked_fill(~visible, -math.inf), sinks], 2).softmax(2)
        return (weights[..., :-1] @ v).transpose(0, 1).flatten(1).to(self.q.dtype)

    def attend(self, tiles, start, end):
        """All that the rows cannot see is NaN in the pool."""
        blocks = range(self.layout.blocks_for(self.LENGTH))
        cache = self.kv.new_full((2, 1, 16 * len(blocks), 80), math.nan)
        seen = slice(max(0, start + 1 - self.WINDOW), end)
        cache[:, :, seen] = self.kv[:, :, seen]
        attention = PagedAttention(CARD, self.layout, SPLIT, tiles)
        sections = Sections(self.layout, attention.cutting, end - start)
        packed = sections.pack(batch_of([(start, end - start)], blocks), CARD).to(CARD.device)
        result = torch.full_like(self.q[start:end], math.nan)
        operands = Operands(self.q[start:end], cache, 0, self.sinks, result)
        attention.attend(self.shape, operands, sections.unpack(packed).work[self.WINDOW])
        return result


CONTEXT = Context()
CAPABILITIES = (80, 90, 100) if INTERPRETED else (CARD.capability,)
PLAIN = AttentionTiles(walk_tiles(CARD.capability, CONTEXT.layout)[0], split=None)


def on_any_card(tiles_of):
    return list(
        dict.fromkeys(tile for each in CAPABILITIES for tile in tiles_of(each, CONTEXT.layout))
    )


@pytest.fixture(scope="module")
def prefilled():
    result = CONTEXT.attend(PLAIN, 0, CONTEXT.LENGTH)
    torch.testing.assert_close(
        result, CONTEXT.expected(), atol=0.002 if INTERPRETED else 0.04, rtol=0
    )
    return result


@pytest.mark.parametrize("tile", on_any_card(walk_tiles), ids=repr)
def test_a_walk_from_any_position_gives_the_plain_bits(prefilled, tile, assert_plain_bits):
    start = 2 * SPLIT - 11
    walked = CONTEXT.attend(AttentionTiles(tile, split=None), start, CONTEXT.LENGTH)
    assert_plain_bits(walked, prefilled[start:])


@pytest.mark.parametrize("tile", on_any_card(split_tiles), ids=repr)
def test_splits_give_the_bits_of_a_walk(prefilled, tile, assert_plain_bits):
    for start, end in [(0, 1), (2 * SPLIT - 2, 2 * SPLIT + 5), (2 * SPLIT + 8, 2 * SPLIT + 9)]:
        split = CONTEXT.attend(PLAIN._replace(split=tile), start, end)
        assert_plain_bits(split, prefilled[start:end])


def test_layers_with_one_window_and_several_block_tables_match_the_reference():
    windowed = small_spec({"window": 20}).layers[0]
    full = small_spec().layers[0]
    spec = small_spec(heads=1, kv_heads=1)
    spec = dataclasses.replace(spec, layers=(windowed, full, windowed))
    results = []
    for kernels in ("cuda", "reference"):
        runner = load_spec(spec, kernels, max_length=40, max_tokens=40)
        assert runner.layout.kv.windows == (None, 20, 20)
        sequence = sequence_in(runner.layout, random_ids(40))
        runner.forward(Batch.of([Span(sequence, 0, 39)]))
        runner.forward(Batch.of([Span(sequence, 39, 40)]))
        results.append(runner.logits(np.zeros(1, np.int32)).cpu())
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)

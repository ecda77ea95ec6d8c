"""Paged attention over mixed batches, with the same bits for a row in any batch.

Keys are read in tiles aligned to absolute position. The context is cut into splits of a fixed
length; each is summed from a fresh state, and the splits are merged in order. A large batch does
all that in one program for each tile of rows. A small one spreads the splits over the card and
merges them in a second kernel, with the same arithmetic.

A layer's pool is [keys, values][KV head][slot][dimension].
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenway_worker.native.backends.cuda.launch import launch
from tokenway_worker.native.backends.cuda.step_inputs import StepInputs
from tokenway_worker.native.backends.interface import Layout

SPLIT = 256
SPREAD_ROWS = 16
"""The most rows for which splits get programs of their own."""
_QUERIES = 64
_PROGRAMS_TO_FILL_A_CARD = 256
# Finite, so that a tile or split which a row cannot see changes nothing rather than making NaN.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _rotate_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pool_slots: int,
    epsilon: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    HAS_NORM: tl.constexpr,
) -> None:
    """For one row and KV head: rotate its queries in place, and cache its key and value."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    group: tl.constexpr = HEADS // KV_HEADS
    half: tl.constexpr = DIM // 2
    member, at = tl.arange(0, PADDED_GROUP)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    is_key, in_head = member == group, at < half
    present = (member <= group) & in_head
    heads = qkv + row * (HEADS + 2 * KV_HEADS) * DIM
    source = heads + tl.where(is_key, HEADS + kv_head, kv_head * group + member) * DIM + at
    first = tl.load(source, present, 0.0).to(tl.float32)
    second = tl.load(source + half, present, 0.0).to(tl.float32)
    if HAS_NORM:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / DIM + epsilon)[:, None]
        first *= factor * _either(is_key, k_norm + at, q_norm + at, in_head)
        second *= factor * _either(is_key, k_norm + half + at, q_norm + half + at, in_head)
    angles = rope + tl.load(positions + row).to(tl.int64) * DIM + at
    cos, sin = tl.load(angles, in_head, 0.0), tl.load(angles + half, in_head, 0.0)
    low = (first * cos - second * sin).to(qkv.dtype.element_ty)
    high = (second * cos + first * sin).to(qkv.dtype.element_ty)
    slot = tl.load(slots + row)
    key = cache + (kv_head * pool_slots + slot) * DIM + at + 0 * member
    tl.store(source, low, present & ~is_key)
    tl.store(source + half, high, present & ~is_key)
    tl.store(key, low, present & is_key)
    tl.store(key + half, high, present & is_key)
    whole = tl.arange(0, 2 * PADDED_HALF)
    value = tl.load(heads + (HEADS + KV_HEADS + kv_head) * DIM + whole, whole < DIM)
    tl.store(cache + ((KV_HEADS + kv_head) * pool_slots + slot) * DIM + whole, value, whole < DIM)


@triton.jit
def _either(
    condition: tl.tensor, then: tl.tensor, otherwise: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    chosen = tl.where(condition, tl.load(then, mask, 0.0), tl.load(otherwise, mask, 0.0))
    return chosen.to(tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    new_peak: tl.tensor,
    new_mass: tl.tensor,
    new_total: tl.tensor,
) -> tl.tensor:
    top = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - top), tl.exp2(new_peak - top)
    return top, mass * old + new_mass * new, total * old[:, None] + new_total * new[:, None]


@triton.jit(do_not_specialize=["max_splits"])
def _attend_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    result: tl.tensor,
    partials: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    pool_slots: int,
    max_splits: int,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    group: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(1).to(tl.int64)
    first_row, end_row = tl.load(tiles + tl.program_id(0)), tl.load(tiles + tl.program_id(0) + 1)
    query, at = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    row, head = (first_row + query // group).to(tl.int64), kv_head * group + query % group
    is_query = row < end_row
    present = is_query[:, None] & (at < DIM)
    q = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * DIM + at, present, 0.0)
    position = tl.load(positions + row, is_query, 0)
    length = tl.load(positions + end_row - 1) + 1
    table = blocks + tl.load(tables + first_row)
    keys = cache + kv_head * pool_slots * DIM
    values = cache + (KV_HEADS + kv_head) * pool_slots * DIM

    all_peak = tl.full((QUERIES,), _NO_SCORE, tl.float32)
    all_mass = tl.zeros((QUERIES,), tl.float32)
    all_total = tl.zeros((QUERIES, PADDED_DIM), tl.float32)
    for split in range(tl.program_id(2), tl.cdiv(length, SPLIT), tl.num_programs(2)):
        peak = tl.full((QUERIES,), _NO_SCORE, tl.float32)
        mass = tl.zeros((QUERIES,), tl.float32)
        total = tl.zeros((QUERIES, PADDED_DIM), tl.float32)
        for start in range(split * SPLIT, tl.minimum(length, split * SPLIT + SPLIT), KEYS):
            token = start + tl.arange(0, KEYS)
            block = tl.load(table + token // BLOCK_SIZE, token < length, 0).to(tl.int64)
            offsets = (block * BLOCK_SIZE + token % BLOCK_SIZE)[:, None] * DIM + at
            # The loads are masked, not only the scores: zero times a stale NaN is NaN.
            written = (token < length)[:, None] & (at < DIM)
            k = tl.load(keys + offsets, written, 0.0)
            visible = token[None, :] <= position[:, None]
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            scores = tl.where(visible, scores, _NO_SCORE)
            top = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.where(visible, tl.exp2(scores - top[:, None]), 0.0)
            fade = tl.exp2(peak - top)
            peak, mass = top, mass * fade + tl.sum(weights, 1)
            v = tl.load(values + offsets, written, 0.0)
            total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        if SPREAD:
            record = partials + ((row * HEADS + head) * max_splits + split) * (DIM + 2)
            tl.store(record[:, None] + at, total, present)
            tl.store(record + DIM, peak, is_query)
            tl.store(record + DIM + 1, mass, is_query)
        else:
            all_peak, all_mass, all_total = _merge(all_peak, all_mass, all_total, peak, mass, total)
    if not SPREAD:
        attended = (all_total / all_mass[:, None]).to(result.dtype.element_ty)
        tl.store(result + (row * HEADS + head)[:, None] * DIM + at, attended, present)


@triton.jit(do_not_specialize=["max_splits"])
def _merge_kernel(
    partials: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    max_splits: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head, at = row * HEADS + tl.program_id(1) + tl.arange(0, 1), tl.arange(0, PADDED_DIM)[None, :]
    peak = tl.full((1,), _NO_SCORE, tl.float32)
    mass, total = tl.zeros((1,), tl.float32), tl.zeros((1, PADDED_DIM), tl.float32)
    for split in range(tl.load(positions + row) // SPLIT + 1):
        record = partials + (head * max_splits + split) * (DIM + 2)
        part = tl.load(record[:, None] + at, at < DIM, 0.0)
        part_peak, part_mass = tl.load(record + DIM), tl.load(record + DIM + 1)
        peak, mass, total = _merge(peak, mass, total, part_peak, part_mass, part)
    attended = (total / mass[:, None]).to(result.dtype.element_ty)
    tl.store(result + head[:, None] * DIM + at, attended, at < DIM)


class PagedAttention:
    def __init__(self, layout: Layout, rope: Tensor, split: int) -> None:
        self._layout, self._rope, self._split = layout, rope, split
        shape = layout.architecture
        self._queries = max(_QUERIES, triton.next_power_of_2(shape.group))
        self.rows_per_tile = self._queries // shape.group
        self._max_splits = triton.cdiv(layout.max_length, split)
        size = (SPREAD_ROWS, shape.heads, self._max_splits, shape.head_dim + 2)
        self._partials = torch.empty(size, dtype=torch.float32, device=rope.device)

    def write(
        self,
        qkv: Tensor,
        cache: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        inputs: StepInputs,
    ) -> None:
        shape = self._layout.architecture
        norms = (qkv, qkv) if q_norm is None else (q_norm, k_norm)
        launch(
            _rotate_kernel,
            (len(qkv), shape.kv_heads),
            *(qkv, cache, *norms, self._rope, inputs.positions, inputs.slots),
            *(cache.shape[2], shape.norm_epsilon),
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            DIM=shape.head_dim,
            PADDED_GROUP=triton.next_power_of_2(shape.group + 1),
            PADDED_HALF=triton.next_power_of_2(shape.head_dim // 2),
            HAS_NORM=q_norm is not None,
        )

    def attend(self, qkv: Tensor, cache: Tensor, inputs: StepInputs) -> Tensor:
        shape, rows, tiles = self._layout.architecture, len(qkv), len(inputs.tiles) - 1
        result = qkv.new_empty(rows, shape.heads * shape.head_dim)
        spread = rows <= SPREAD_ROWS
        ways = min(self._max_splits, triton.cdiv(_PROGRAMS_TO_FILL_A_CARD, tiles * shape.kv_heads))
        padded_dim = max(16, triton.next_power_of_2(shape.head_dim))
        sizes = {"HEADS": shape.heads, "DIM": shape.head_dim, "PADDED_DIM": padded_dim}
        sizes["SPLIT"] = self._split
        launch(
            _attend_kernel,
            (tiles, shape.kv_heads, ways if spread else 1),
            *(qkv, cache, result, self._partials),
            *(inputs.positions, inputs.tables, inputs.tiles, inputs.blocks),
            *(cache.shape[2], self._max_splits, math.log2(math.e) / math.sqrt(shape.head_dim)),
            **sizes,
            KV_HEADS=shape.kv_heads,
            BLOCK_SIZE=self._layout.block_size,
            QUERIES=self._queries,
            KEYS=min(self._split // 2, 64 if padded_dim * qkv.itemsize <= 256 else 32),
            SPREAD=spread,
            num_warps=4,
            num_stages=2,
        )
        if spread:
            arguments = (self._partials, result, inputs.positions, self._max_splits)
            launch(_merge_kernel, (rows, shape.heads), *arguments, **sizes, num_warps=1)
        return result

"""Attention straight from the pages of the KV pool.

The pool is [shelf][layer][KV head][keys, values][page]. So a head's pages lie in long runs, and yet
memory is taken up only shelf by shelf. A page holds 16 tokens, packed as the right side of a
product: keys with the tokens as columns, values with the tokens as terms.

A row's softmax is taken over its whole context at once, in lanes aligned to absolute position, so
it needs no splits and its bits are the same in any chunk.
"""

import numpy as np

from tokenway_worker.native.backends.cpu.kernels.records import Record, StepRows
from tokenway_worker.native.backends.cpu.kernels.rowwise import inverse_rms
from tokenway_worker.native.backends.cpu.kernels.work_sharing import Lease, read_lease, settle
from tokenway_worker.native.backends.cpu.simd.target import (
    HALF_TILE_ROWS,
    LANES,
    PAGE,
    TILE_ROWS,
    inlined,
    kernel,
)
from tokenway_worker.native.backends.cpu.simd.tiles import (
    TILE_COLUMNS,
    Tile,
    accumulate,
    packed_index,
    prefetch_rows,
    store_tile,
    zero_tile,
)
from tokenway_worker.native.backends.cpu.simd.vectors import (
    LOG2_E,
    Element,
    element_bytes,
    first_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    operand_exp2,
    read,
    splat,
    step_depth,
    store,
    store_operand,
    write_element,
)

HEAD_PADDING = 2 * LANES
"""Floats after a head in scratch memory, into which whole vectors may spill."""
_PAGES_AHEAD = 4

Context = tuple[int, int, int]
"""A sequence's place in `blocks`, the tokens to attend to, and the address of its head's keys."""


def scratch_bytes(head_dim: int, score_stride: int) -> int:
    """A tile of heads, one more head, each row's divisor, and a tile of scores."""
    return 4 * ((TILE_ROWS + 1) * (head_dim + HEAD_PADDING) + LANES) + TILE_ROWS * score_stride


@inlined
def _page_bytes(element: Element, shape: Record) -> int:
    size: int = PAGE * shape.head_dim * element_bytes(element)
    return size


@inlined
def _run_bytes(element: Element, shape: Record) -> int:
    """Of one head's keys, or its values, on one shelf."""
    size: int = _page_bytes(element, shape) << shape.shelf_shift
    return size


@inlined
def _page_offset(element: Element, shape: Record, rows: StepRows, table: int, page: int) -> int:
    # Blocks hold a power of two of pages, and shifting is far cheaper than dividing.
    block = rows.blocks[table + (page >> shape.page_shift)]
    number = (block << shape.page_shift) + (page & ((1 << shape.page_shift) - 1))
    shelf, within = number >> shape.shelf_shift, number & ((1 << shape.shelf_shift) - 1)
    offset: int = shelf * shape.shelf_stride + within * _page_bytes(element, shape)
    return offset


@kernel
def _rotate(shape: Record, source: int, scale: int, position: int, target: int) -> None:
    """Normalise one head if it has a `scale`, and apply RoPE."""
    half = shape.head_dim // 2
    angles = shape.rope + 4 * position * shape.head_dim
    factor = inverse_rms(source, shape.head_dim, shape.norm_epsilon) if scale else splat(1)
    # The second half goes last, and overwrites what the first spilled.
    for own, other, sign in ((0, half, -1), (half, 0, 1)):
        for at in range(0, half, LANES):
            x, partner = load(source, own + at), load(source, other + at)
            if scale:
                x = x * factor * load(scale, own + at)
                partner = partner * factor * load(scale, other + at)
            turned = partner * splat(sign) * load(angles, half + at)
            store(target, own + at, x * load(angles, at) + turned)


@kernel
def write_cache(
    element: Element, op: Record, shape: Record, rows: StepRows, row: int, scratch: int
) -> None:
    position, table, head_dim = rows.positions[row], rows.tables[row], shape.head_dim
    slot = position % PAGE
    page = op.cache + _page_offset(element, shape, rows, table, position // PAGE)
    region = _run_bytes(element, shape)
    is_last = row + 1 == len(rows.tables) or rows.tables[row + 1] != table
    for head in range(shape.kv_heads):
        key = op.source + row * op.source_stride + 4 * (shape.heads + head) * head_dim
        value = key + 4 * shape.kv_heads * head_dim
        keys, values = page + 2 * head * region, page + (2 * head + 1) * region
        _rotate(shape, key, op.weights, position, scratch)
        for at in range(head_dim):
            write_element(element, keys, packed_index(element, at, slot, PAGE), read(scratch, at))
            index = packed_index(element, slot, at, head_dim)
            write_element(element, values, index, read(value, at))
        if is_last and (slot + 1) % step_depth(element):
            # The other half of the pair is read too, and zero times a stale NaN is NaN.
            for at in range(head_dim):
                write_element(element, values, packed_index(element, slot + 1, at, head_dim), 0)


@kernel
def attend(
    element: Element, op: Record, shape: Record, rows: StepRows, lease: Lease, scratch: int
) -> bool:
    """A few tokens of one sequence, for all the query heads that share one KV head."""
    item, tile_count = read_lease(lease)[0], len(rows.tiles) - 1
    kv_head, first_row = item // tile_count, rows.tiles[item % tile_count]
    group, head_dim = shape.heads // shape.kv_heads, shape.head_dim
    queries = (rows.tiles[item % tile_count + 1] - first_row) * group
    keys = op.cache + 2 * kv_head * _run_bytes(element, shape)
    head_stride = 4 * (head_dim + HEAD_PADDING)
    heads, rotated = (scratch, head_stride), scratch + TILE_ROWS * head_stride
    divisors = rotated + head_stride
    scores = (divisors + 4 * LANES, shape.score_stride)
    own = op.source + first_row * op.source_stride + 4 * kv_head * group * head_dim
    prefetch_rows(own, op.source_stride, queries // group, 4 * group * head_dim)
    for first in range(0, queries, TILE_ROWS):
        count = min(TILE_ROWS, queries - first)
        for index in range(count):
            row, head = first_row + (first + index) // group, (first + index) % group
            query = own + (row - first_row) * op.source_stride + 4 * head * head_dim
            _rotate(shape, query, op.weights, rows.positions[row], rotated)
            for at in range(0, head_dim, LANES):
                store_operand(element, scratch + index * head_stride, at, load(rotated, at))
        length = rows.positions[first_row + (first + count - 1) // group] + 1
        context = (np.int64(rows.tables[first_row]), length, keys)
        if count <= HALF_TILE_ROWS:
            _score(element, zero_tile(HALF_TILE_ROWS), shape, rows, context, heads, scores)
        else:
            _score(element, zero_tile(TILE_ROWS), shape, rows, context, heads, scores)
        for index in range(count):
            visible = rows.positions[first_row + (first + index) // group] + 1
            total = _exponentiate(element, scores[0] + index * scores[1], visible, length, head_dim)
            store(divisors, index, total)
        if count <= HALF_TILE_ROWS:
            _weigh(element, zero_tile(HALF_TILE_ROWS), shape, rows, context, scores, heads)
        else:
            _weigh(element, zero_tile(TILE_ROWS), shape, rows, context, scores, heads)
        if first == 0 and not settle(lease):
            return False
        for index in range(count):
            row, head = first_row + (first + index) // group, (first + index) % group
            source, target = scratch + index * head_stride, op.target + row * op.target_stride
            column = (kv_head * group + head) * head_dim
            _write_head(element, source, read(divisors, index), head_dim, target, column)
    return True


@inlined
def _score(
    element: Element,
    zeros: Tile,
    shape: Record,
    rows: StepRows,
    context: Context,
    queries: tuple[int, int],
    scores: tuple[int, int],
) -> None:
    table, length, keys = context
    last = (length - 1) // PAGE
    steps = shape.head_dim // step_depth(element)
    stride = PAGE * step_depth(element) * element_bytes(element)
    values = keys + _run_bytes(element, shape)
    for page in range(0, last + 1, TILE_COLUMNS // PAGE):
        first = keys + _page_offset(element, shape, rows, table, page)
        second = keys + _page_offset(element, shape, rows, table, min(page + 1, last))
        region, soon = keys, page + _PAGES_AHEAD
        if soon > last:
            region, soon = values, min(soon - last - 1, last)
        ahead = (
            region + _page_offset(element, shape, rows, table, soon),
            region + _page_offset(element, shape, rows, table, min(soon + 1, last)),
            stride,
        )
        tile = accumulate(element, zeros, steps, queries, (first, second, stride), ahead)
        store_tile(tile, scores[0] + 4 * PAGE * page, scores[1])


@kernel
def _exponentiate(element: Element, scores: int, visible: int, length: int, head_dim: int) -> float:
    """Turn scores into weights in place, with zeros from `visible` to `length`. Returns the sum."""
    whole = visible - visible % LANES
    tail = first_lanes(load(scores, whole), visible - whole, -np.inf)
    peaks = tail
    for at in range(0, whole, LANES):
        peaks = maximum(peaks, load(scores, at))
    scale = splat(LOG2_E / np.sqrt(head_dim))
    shift = splat(-lane_max(peaks)) * scale
    sums = splat(0)
    for at in range(0, whole, LANES):
        weights = operand_exp2(element, multiply_add(load(scores, at), scale, shift))
        sums = sums + weights
        store_operand(element, scores, at, weights)
    weights = operand_exp2(element, multiply_add(tail, scale, shift))
    store_operand(element, scores, whole, weights)
    for at in range(whole + LANES, length, LANES):
        store_operand(element, scores, at, splat(0))
    total: float = lane_sum(sums + weights)
    return total


@inlined
def _weigh(
    element: Element,
    zeros: Tile,
    shape: Record,
    rows: StepRows,
    context: Context,
    weights: tuple[int, int],
    outputs: tuple[int, int],
) -> None:
    table, length, keys = context
    last, depth = (length - 1) // PAGE, step_depth(element)
    column_bytes = depth * element_bytes(element)
    stride, apart = shape.head_dim * column_bytes, LANES * column_bytes
    for column in range(0, shape.head_dim, TILE_COLUMNS):
        values = keys + _run_bytes(element, shape) + column * column_bytes
        tile = zeros
        for page in range(last + 1):
            steps = (min(PAGE, length - page * PAGE) + depth - 1) // depth
            now = values + _page_offset(element, shape, rows, table, page)
            soon = values + _page_offset(
                element, shape, rows, table, min(page + _PAGES_AHEAD, last)
            )
            left = (weights[0] + 4 * (PAGE // depth) * page, weights[1])
            right, ahead = (now, now + apart, stride), (soon, soon + apart, stride)
            tile = accumulate(element, tile, steps, left, right, ahead)
        store_tile(tile, outputs[0] + 4 * column, outputs[1])


@inlined
def _write_head(
    element: Element, source: int, divisor: float, head_dim: int, target: int, column: int
) -> None:
    """Stops at the head's end, because another thread may be writing the next head."""
    whole = head_dim - head_dim % LANES
    for at in range(0, whole, LANES):
        store_operand(element, target, column + at, load(source, at) / splat(divisor))
    for at in range(whole, head_dim):
        store_operand(element, target, column + at, read(source, at) / divisor)

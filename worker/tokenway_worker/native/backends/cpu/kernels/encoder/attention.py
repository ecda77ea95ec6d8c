"""Attention over all rows of an input. One item is one head of a tile of queries.

Each query has a column of the register tile to itself for its scores, and a row for its result. So
keys and values are read where their product left them, a softmax needs no sum across lanes, and no
bit depends on the other queries or inputs. All of it is in float32.
"""

from typing import NamedTuple

import numpy as np

from tokenway_worker.native.backends.cpu.kernels.encoder.row_facts import INPUT_END, INPUT_START
from tokenway_worker.native.backends.cpu.kernels.step import Step, Task
from tokenway_worker.native.backends.cpu.kernels.work_sharing import commit
from tokenway_worker.native.backends.cpu.simd.compiler import inlined, operation
from tokenway_worker.native.backends.cpu.simd.elements import store_operand, write_operand
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element, Number, Tile
from tokenway_worker.native.backends.cpu.simd.target import (
    LANES,
    SHORT_TILE_ROWS,
    TILE_COLUMNS,
    TILE_ROWS,
)
from tokenway_worker.native.backends.cpu.simd.tiles import (
    Rows,
    add_step,
    prefetch_rows,
    row_address,
    store_tile,
    zero_tile,
)
from tokenway_worker.native.backends.cpu.simd.vectors import (
    LOG2_E,
    exp2,
    load,
    maximum,
    read,
    splat,
    store,
    write,
)

QUERIES = TILE_COLUMNS
"""The most rows of a tile."""
_LINE = 4 * QUERIES  # In scratch memory, a line holds one float32 for each query.
_FLOAT32 = Element(Number.FLOAT32, Number.FLOAT32)


class Heads(NamedTuple):
    qkv: Rows
    target: Rows
    heads: int
    head_dim: int


def scratch_bytes(head_dim: int, max_length: int) -> int:
    """Lines for a head, the softmax's sums and the scores. A tile may spill past their ends."""
    return _LINE * (head_dim + TILE_COLUMNS + 1 + max_length + TILE_ROWS)


@operation
def attend_bidirectionally(element: Element, op: Heads, step: Step, task: Task) -> bool:
    tile, head = divmod(task.item, op.heads)
    first_row = int(step.tile_starts[tile])
    count = int(step.tile_ends[tile]) - first_row
    input_start = int(step.blocks[INPUT_START, first_row])
    length = int(step.blocks[INPUT_END, first_row]) - input_start
    width = op.heads * op.head_dim
    column = head * op.head_dim
    queries = Rows(row_address(op.qkv, first_row) + 4 * column, op.qkv.stride)
    keys = Rows(row_address(op.qkv, input_start) + 4 * (width + column), op.qkv.stride)
    values = Rows(keys.address + 4 * width, op.qkv.stride)
    dimensions = task.scratch
    results = Rows(task.scratch, 4 * (op.head_dim + TILE_COLUMNS))  # They replace the dimensions.
    totals = row_address(results, QUERIES)
    scores = totals + _LINE

    _load_queries(queries, count, op.head_dim, dimensions)
    # The processor does not foresee rows so far apart. The next item is mostly the next head.
    head_bytes = 4 * op.head_dim
    prefetch_rows(queries.address + head_bytes, queries.stride, count, head_bytes)
    for key in range(0, length, TILE_ROWS):
        some_keys = Rows(row_address(keys, key), keys.stride)
        prefetch_rows(some_keys.address + head_bytes, keys.stride, TILE_ROWS, head_bytes)
        sums = _multiply(zero_tile(TILE_ROWS), some_keys, 4, Rows(dimensions, _LINE), op.head_dim)
        store_tile(sums, scores + _LINE * key, _LINE)
    for lane in range(0, count, LANES):
        _softmax(scores + 4 * lane, length, totals + 4 * lane)
    for dimension in range(0, op.head_dim, TILE_COLUMNS):
        some_values = Rows(values.address + 4 * dimension, values.stride)
        some_results = Rows(results.address + 4 * dimension, results.stride)
        _weigh_values(scores, count, some_values, length, some_results)

    if not commit(task.lease):
        return False
    for query in range(count):
        target = row_address(op.target, first_row + query)
        source = row_address(results, query)
        _write_scaled(element, source, read(totals, query), op.head_dim, target, column)
        if head == op.heads - 1:
            for padding in range(-width % LANES):
                write_operand(element, target, width + padding, 0)
    return True


@inlined
def _load_queries(queries: Rows, count: int, head_dim: int, lines: int) -> None:
    """Turn rows into columns, scaled so that the softmax can take powers of two."""
    for at in range(0, head_dim * QUERIES, LANES):
        store(lines, at, splat(0))
    scale = np.float32(LOG2_E / np.sqrt(head_dim))
    for query in range(count):
        source = row_address(queries, query)
        for dimension in range(head_dim):
            write(lines, dimension * QUERIES + query, read(source, dimension) * scale)


@inlined
def _multiply(tile: Tile, left: Rows, step_bytes: int, right: Rows, steps: int) -> Tile:
    """Add a tile's rows of `left`, whose terms lie `step_bytes` apart, times `steps` rows."""
    for step in range(steps):
        first = load(row_address(right, step), 0)
        second = load(row_address(right, step), TILE_COLUMNS - LANES)
        terms = left.address + step * step_bytes
        tile = add_step(_FLOAT32, tile, terms, left.stride, first, second)
    return tile


@inlined
def _softmax(scores: int, length: int, totals: int) -> None:
    """For one vector of queries. It leaves the weights undivided, and one over their sum."""
    peaks = load(scores, 0)
    for key in range(1, length):
        peaks = maximum(peaks, load(scores, key * QUERIES))
    sums = splat(0)
    for key in range(length):
        weights = exp2(load(scores, key * QUERIES) - peaks)
        sums = sums + weights
        store(scores, key * QUERIES, weights)
    store(totals, 0, splat(1) / sums)


@inlined
def _weigh_values(scores: int, count: int, values: Rows, length: int, results: Rows) -> None:
    """For each of `count` queries, the weighted sum of a tile's columns of the values."""
    for query in range(0, count, TILE_ROWS):
        weights = Rows(scores + 4 * query, 4)
        target = row_address(results, query)
        if count - query <= SHORT_TILE_ROWS:
            short = _multiply(zero_tile(SHORT_TILE_ROWS), weights, _LINE, values, length)
            store_tile(short, target, results.stride)
        else:
            tall = _multiply(zero_tile(TILE_ROWS), weights, _LINE, values, length)
            store_tile(tall, target, results.stride)


@inlined
def _write_scaled(
    element: Element, source: int, factor: float, size: int, target: int, column: int
) -> None:
    """Write exactly `size` operands, since another thread may write those that follow."""
    in_vectors = size - size % LANES
    for at in range(0, in_vectors, LANES):
        store_operand(element, target, column + at, load(source, at) * splat(factor))
    for at in range(in_vectors, size):
        write_operand(element, target, column + at, read(source, at) * factor)

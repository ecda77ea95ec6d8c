"""Products with packed weights, and the row operations around them.

A matrix is stored in panels of 32 output columns: [panel][step][column][term of the step].
"""

import math

import numpy as np

from tokenway_worker.native.backends.cpu import records
from tokenway_worker.native.backends.cpu.records import Record
from tokenway_worker.native.backends.cpu.target import LANES, PANEL, TILE_ROWS, inlined, kernel
from tokenway_worker.native.backends.cpu.tiles import (
    TILE_COLUMNS,
    Tile,
    accumulate,
    store_tile,
    zero_tile,
)
from tokenway_worker.native.backends.cpu.vectors import (
    Element,
    Vector,
    element_bytes,
    first_lanes,
    lane_sum,
    load,
    multiply_add,
    operand_exp2,
    read_element,
    splat,
    step_depth,
    store,
    store_operand,
)
from tokenway_worker.native.backends.cpu.work_sharing import stretch_start

ROW_BLOCK = 128
"""Rows that pass over a panel together. They stay in the second-level cache for the next panel."""
_STREAM_AHEAD = 16384  # Bytes. A single pass is bound by memory, and this measured best.
HALF_TILE_ROWS = TILE_ROWS // 2
LOG2_E = math.log2(math.e)


@inlined
def packed_index(element: Element, term: int, column: int, columns: int) -> int:
    depth: int = step_depth(element)
    return (term // depth * columns + column) * depth + term % depth


@kernel
def embed(element: Element, op: Record, row: int, token_id: int) -> None:
    panel = op.weights + token_id // PANEL * PANEL * op.depth * element_bytes(element)
    for term in range(op.depth):
        value = read_element(element, panel, packed_index(element, term, token_id % PANEL, PANEL))
        store(op.target + row * op.target_stride, term, value)


@kernel
def gather(op: Record, row: int, source_row: int) -> None:
    for at in range(0, op.depth, LANES):
        value = load(op.source + source_row * op.source_stride, at)
        store(op.target + row * op.target_stride, at, value)


@inlined
def inverse_rms(source: int, size: int, epsilon: float) -> Vector:
    squares = splat(0)
    for at in range(0, size, LANES):
        x = first_lanes(load(source, at), size - at, 0)
        squares = multiply_add(x, x, squares)
    return splat(1 / np.sqrt(lane_sum(squares) / size + epsilon))


@kernel
def rms_norm(element: Element, op: Record, shape: Record, row: int) -> None:
    source, target = op.source + row * op.source_stride, op.target + row * op.target_stride
    factor = inverse_rms(source, shape.hidden_size, shape.norm_epsilon)
    for at in range(0, op.depth, LANES):
        store_operand(element, target, at, load(source, at) * factor * load(op.weights, at))


@inlined
def product_items(panels: int, rows: int) -> int:
    return panels * ((rows + ROW_BLOCK - 1) // ROW_BLOCK)


@kernel
def multiply(
    element: Element, op: Record, rows: int, item: int, team: tuple[int, int], scratch: int
) -> None:
    """One panel times one block of rows, while the weights that follow arrive from memory."""
    panel, first = item % op.panels, item // op.panels * ROW_BLOCK
    end = min(rows, first + ROW_BLOCK)
    step_bytes = PANEL * step_depth(element) * element_bytes(element)
    steps = op.depth // step_depth(element)
    weights = op.weights + panel * steps * step_bytes
    # Spread the fetching over all passes, so that it overlaps all of the arithmetic.
    passes = (end - first + TILE_ROWS - 1) // TILE_ROWS * (PANEL // TILE_COLUMNS)
    pace = (step_bytes + passes - 1) // passes
    ahead = (
        weights + _STREAM_AHEAD if passes == 1 else _weights_after(element, op, rows, item, team)
    )
    for row in range(first, end, TILE_ROWS):
        count = min(TILE_ROWS, end - row)
        left = (op.source + row * op.source_stride, op.source_stride)
        for column in range(0, PANEL, TILE_COLUMNS):
            start = weights + column * step_bytes // PANEL
            right = (start, start + step_bytes // 2, step_bytes)
            fetch = (ahead, ahead + pace // 2, pace)
            sums = scratch + 4 * column
            # A tile taller than `count` computes padding rows, which nothing reads.
            if count == 1:
                _tile_product(element, zero_tile(1), steps, left, right, fetch, sums)
            elif count <= HALF_TILE_ROWS:
                _tile_product(element, zero_tile(HALF_TILE_ROWS), steps, left, right, fetch, sums)
            else:
                _tile_product(element, zero_tile(TILE_ROWS), steps, left, right, fetch, sums)
            ahead += steps * pace
        for offset in range(count):
            _finish_row(element, op, row + offset, panel, scratch + 4 * PANEL * offset)


@inlined
def _weights_after(
    element: Element, op: Record, rows: int, item: int, team: tuple[int, int]
) -> int:
    """The panel that this thread most likely takes next, in this product or the following one."""
    thread, threads = team
    column_bytes = PANEL * element_bytes(element)
    if item + 1 != stretch_start(product_items(op.panels, rows), thread + 1, threads):
        return op.weights + (item + 1) % op.panels * op.depth * column_bytes  # type: ignore[no-any-return]
    panel = stretch_start(product_items(op.next_panels, rows), thread, threads) % op.next_panels
    return op.next_weights + panel * op.next_depth * column_bytes  # type: ignore[no-any-return]


@inlined
def _tile_product(
    element: Element,
    tile: Tile,
    steps: int,
    left: tuple[int, int],
    right: tuple[int, int, int],
    ahead: tuple[int, int, int],
    sums: int,
) -> None:
    store_tile(accumulate(element, tile, steps, left, right, ahead), sums, 4 * PANEL)


@inlined
def _finish_row(element: Element, op: Record, row: int, panel: int, sums: int) -> None:
    low, high = load(sums, 0), load(sums, LANES)
    column, target = panel * PANEL, op.target + row * op.target_stride
    if op.bias:
        low, high = low + load(op.bias, column), high + load(op.bias, column + LANES)
    if op.kind == records.GATED_LINEAR:
        # The panel holds 16 columns of the gate and the same 16 of the up-projection.
        silu = low / (splat(1) + operand_exp2(element, low * splat(-LOG2_E)))
        store_operand(element, target, panel * LANES, silu * high)
        return
    if op.kind == records.ADD_LINEAR:
        low, high = low + load(target, column), high + load(target, column + LANES)
    store(target, column, low)
    store(target, column + LANES, high)

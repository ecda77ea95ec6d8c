"""Products with packed weights.

A matrix is stored in panels of 32 output columns: [panel][step][column][term of the step].
A compact panel holds the same in fewer bits. One item is one panel times one block of rows.
"""

from typing import NamedTuple

from tokenway_worker.native.backends.cpu.kernels import activations
from tokenway_worker.native.backends.cpu.kernels.step import ROWS, Step, Task
from tokenway_worker.native.backends.cpu.kernels.work_sharing import NO_ITEM, commit, share_start
from tokenway_worker.native.backends.cpu.simd import compact, records
from tokenway_worker.native.backends.cpu.simd.compiler import inlined, operation
from tokenway_worker.native.backends.cpu.simd.elements import (
    element_bytes,
    step_depth,
    store_operand,
)
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element, Tile
from tokenway_worker.native.backends.cpu.simd.target import (
    LANES,
    PANEL,
    SHORT_TILE_ROWS,
    TILE_COLUMNS,
    TILE_ROWS,
)
from tokenway_worker.native.backends.cpu.simd.tiles import (
    Columns,
    Rows,
    accumulate,
    prefetch_rows,
    row_address,
    store_tile,
    zero_tile,
)
from tokenway_worker.native.backends.cpu.simd.vectors import load, splat, store, tanh

ROW_BLOCK = 128
"""Rows that pass over a panel together. They stay in the second-level cache for the next panel."""
_STREAM_AHEAD = 8192  # Bytes. A single pass is bound by memory, and this measured best.
_GROUP_ROWS = 4 * TILE_ROWS  # Their sums wait in scratch memory, and are written together.
_SUMS_STRIDE = 4 * PANEL
_SUMS_BYTES = _GROUP_ROWS * _SUMS_STRIDE


class Matrix(NamedTuple):
    panels: int
    panel_bytes: int
    is_compact: bool
    bias: int
    """The address of float32 values, or 0."""


class RowBlock(NamedTuple):
    """Adjacent rows that are multiplied with the same matrix."""

    matrix: int
    start: int
    end: int


class Weights(NamedTuple):
    """One matrix, or one for each expert."""

    matrices: int
    """The address of an array of `Matrix`."""
    panel_count: int
    depth: int
    """The inputs, padded to whole vectors."""
    row_blocks: int
    """The address of an array of `RowBlock`, or 0 if the step's rows all use the first matrix."""
    count_index: int
    """Where `Step.counts` has the number of row blocks."""


class Product(NamedTuple):
    source: Rows
    target: Rows
    weights: Weights
    next_weights: Weights
    """Those of the following product, to fetch early."""
    activation: int = activations.NONE
    """With one, the result is an operand half as wide, and the fields below do not apply."""
    scale: float = 1.0
    softcap: float = 0.0
    adds_to_target: bool = False


class _Pass(NamedTuple):
    """One tile's way through a panel."""

    panel: int
    depth: int
    decodes: bool
    column: int
    ahead: int
    """Memory to fetch meanwhile."""
    ahead_bytes: int


matrix_at = records.array_reader(Matrix)
row_block_at = records.array_reader(RowBlock)


def scratch_bytes(depth: int) -> int:
    """A group's sums, and a compact panel when expanded."""
    return _SUMS_BYTES + 2 * PANEL * depth


@inlined
def is_compact(element: Element, matrix: Matrix) -> bool:
    """Asking the element first lets the compiler drop the branch for all others."""
    return step_depth(element) == 2 and matrix.is_compact


@operation
def multiply(element: Element, op: Product, step: Step, task: Task) -> bool:
    """One panel times one block of rows, while the weights that follow arrive from memory."""
    block_index, panel_index = divmod(task.item, op.weights.panel_count)
    block = _row_block(op.weights, step.counts[ROWS], block_index)
    matrix = matrix_at(op.weights.matrices, block.matrix)
    stored = matrix.panels + panel_index * matrix.panel_bytes
    depth = op.weights.depth
    rows = block.end - block.start

    # Decoding within a pass hides behind the wait for memory. With many passes, it is done once.
    panel = stored
    decodes = is_compact(element, matrix)
    if decodes and rows > _GROUP_ROWS:
        panel = task.scratch + _SUMS_BYTES
        decodes = False
        compact.expand(stored, depth, panel)

    # Spread the fetching over all passes, so that it overlaps all of the arithmetic.
    passes = (rows + TILE_ROWS - 1) // TILE_ROWS * (PANEL // TILE_COLUMNS)
    ahead_bytes = matrix.panel_bytes // passes
    ahead = stored + _STREAM_AHEAD if passes == 1 else _next_panel(op, step, task)

    result_bytes = 4 * PANEL
    if op.activation != activations.NONE:
        result_bytes = 4 * LANES // step_depth(element)
    for group in range(block.start, block.end, _GROUP_ROWS):
        size = min(_GROUP_ROWS, block.end - group)
        sources = Rows(row_address(op.source, group), op.source.stride)
        results = Rows(row_address(op.target, group) + panel_index * result_bytes, op.target.stride)
        for row in range(0, size, TILE_ROWS):
            count = min(TILE_ROWS, size - row)
            left = Rows(row_address(sources, row), sources.stride)
            sums = task.scratch + row * _SUMS_STRIDE
            prefetch_rows(row_address(results, row), results.stride, count, result_bytes)
            for column in range(0, PANEL, TILE_COLUMNS):
                way = _Pass(panel, depth, decodes, column, ahead, ahead_bytes)
                # A tile taller than `count` computes padding rows, which nothing reads.
                if count == 1:
                    _run_pass(element, zero_tile(1), left, way, sums)
                elif count <= SHORT_TILE_ROWS:
                    _run_pass(element, zero_tile(SHORT_TILE_ROWS), left, way, sums)
                else:
                    _run_pass(element, zero_tile(TILE_ROWS), left, way, sums)
                ahead += ahead_bytes
        if is_compact(element, matrix):
            compact.restore_sums(element, stored, sources, size, task.scratch)
        if matrix.bias:
            _add_bias(matrix.bias + 4 * PANEL * panel_index, size, task.scratch)
        if group == block.start and not commit(task.lease):
            return False
        _write_results(element, op, size, task.scratch, results)
    return True


@inlined
def _row_block(weights: Weights, rows: int, index: int) -> RowBlock:
    if weights.row_blocks:
        listed = row_block_at(weights.row_blocks, index)
        return RowBlock(listed.matrix, listed.start, listed.end)
    start = index * ROW_BLOCK
    return RowBlock(0, start, min(rows, start + ROW_BLOCK))


@inlined
def _next_panel(op: Product, step: Step, task: Task) -> int:
    """The panel that this thread most likely takes next, in this product or the following one."""
    weights = op.weights
    item = task.next_item
    if item == NO_ITEM:
        weights = op.next_weights
        items = step.counts[weights.count_index] * weights.panel_count
        item = share_start(items, task.thread, task.threads)
    block_index, panel_index = divmod(item, weights.panel_count)
    block = _row_block(weights, step.counts[ROWS], block_index)
    matrix = matrix_at(weights.matrices, block.matrix)
    return matrix.panels + panel_index * matrix.panel_bytes


@inlined
def _run_pass(element: Element, tile: Tile, left: Rows, way: _Pass, sums: int) -> None:
    if way.decodes:
        tile = compact.accumulate(
            element, tile, way.panel, way.depth, left, way.ahead, way.ahead_bytes
        )
    else:
        steps = way.depth // step_depth(element)
        column_bytes = step_depth(element) * element_bytes(element)
        start = way.panel + way.column * column_bytes
        right = Columns(start, start + LANES * column_bytes, PANEL * column_bytes)
        pace = (way.ahead_bytes + steps - 1) // steps
        ahead = Columns(way.ahead, way.ahead + pace // 2, pace)
        tile = accumulate(element, tile, steps, left, right, ahead)
    store_tile(tile, sums + 4 * way.column, _SUMS_STRIDE)


@inlined
def _add_bias(bias: int, rows: int, sums: int) -> None:
    for at in range(0, rows * PANEL, LANES):
        store(sums, at, load(sums, at) + load(bias, at % PANEL))


@inlined
def _write_results(element: Element, op: Product, rows: int, sums: int, results: Rows) -> None:
    activation = op.activation
    if activation != activations.NONE:
        # The panel holds 16 columns of the gate and the same 16 of the up-projection.
        for row in range(rows):
            gate = load(sums, row * PANEL)
            up = load(sums, row * PANEL + LANES)
            activated = activations.apply(element, activation, gate, up)
            store_operand(element, row_address(results, row), 0, activated)
        return
    scale = splat(op.scale)
    softcap = op.softcap
    adds_to_target = op.adds_to_target
    for row in range(rows):
        target = row_address(results, row)
        for column in range(0, PANEL, LANES):
            x = load(sums, row * PANEL + column) * scale
            if softcap:
                x = splat(softcap) * tanh(x / splat(softcap))
            if adds_to_target:
                x = x + load(target, column)
            store(target, column, x)

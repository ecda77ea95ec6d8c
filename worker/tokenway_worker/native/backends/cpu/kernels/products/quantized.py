"""Products with quantized weights, which stay packed in memory and are decoded in registers.

A panel is [scales][zeros, if any][codes], and its scales and zeros are [group][column]. FP8 codes
lie as a float matrix's weights do, and meet ordinary operands. Integer and MXFP4 codes meet int8
activations, whose scales come from their own row alone.
"""

from typing import NamedTuple

import numpy as np

from tokenway_worker.native.backends.cpu.kernels.products.arguments import (
    Groups,
    Product,
    matrix_at,
    row_block,
)
from tokenway_worker.native.backends.cpu.kernels.products.fetching import plan_fetching
from tokenway_worker.native.backends.cpu.kernels.products.results import (
    GROUP_ROWS,
    SUMS_STRIDE,
    prefetch_results,
    write_results,
)
from tokenway_worker.native.backends.cpu.kernels.step import ROWS, Step, Task
from tokenway_worker.native.backends.cpu.kernels.work_sharing import commit
from tokenway_worker.native.backends.cpu.simd import codes, scaling
from tokenway_worker.native.backends.cpu.simd.codes import STEP_DEPTH
from tokenway_worker.native.backends.cpu.simd.compiler import chosen_by_element, inlined, operation
from tokenway_worker.native.backends.cpu.simd.elements import load_operand, step_depth
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element, Tile
from tokenway_worker.native.backends.cpu.simd.scaling import CHUNK_TRAILER, LARGEST_CODE
from tokenway_worker.native.backends.cpu.simd.target import (
    CACHE_LINE,
    LANES,
    PANEL,
    QUANTIZED_TILE_ROWS,
    SHORT_TILE_ROWS,
    TILE_COLUMNS,
)
from tokenway_worker.native.backends.cpu.simd.tiles import (
    Columns,
    Rows,
    accumulate,
    add_step,
    row_address,
    store_tile,
    zero_tile,
)
from tokenway_worker.native.backends.cpu.simd.vectors import (
    lane_max,
    lane_sum,
    maximum,
    prefetch,
    splat,
    write,
    write_int32,
)

_LEAST_PEAK = 1e-30  # So that a chunk of zeros can be divided by its peak.


class Quantizing(NamedTuple):
    source: Rows
    target: Rows
    width: int
    chunk: int


class _Pass(NamedTuple):
    """One tile's way through a panel."""

    panel: int
    depth: int
    groups: Groups
    column: int
    ahead: int
    """Memory to fetch meanwhile."""
    ahead_bytes: int


@operation
def quantize(element: Element, op: Quantizing, step: Step, task: Task) -> bool:
    """Turn one row of operands into chunks of int8."""
    if not commit(task.lease):
        return False
    source = row_address(op.source, task.item)
    target = row_address(op.target, task.item)
    size = op.chunk
    for start in range(0, op.width, size):
        peaks = splat(_LEAST_PEAK)
        for at in range(start, start + size, LANES):
            x = load_operand(element, source, at)
            peaks = maximum(peaks, maximum(x, splat(0) - x))
        peak = lane_max(peaks)
        factor = splat(np.float32(LARGEST_CODE) / peak)
        sums = splat(0)
        for at in range(0, size, LANES):
            whole_numbers = scaling.rounded(load_operand(element, source, start + at) * factor)
            sums = sums + whole_numbers
            scaling.store_codes(target + at, whole_numbers)
        total = lane_sum(sums)
        # Codes cannot hold a NaN or an infinity, so the scale becomes NaN with the total.
        write(target + size, 0, peak * np.float32(1 / LARGEST_CODE) + (total - total))
        write_int32(target + size, 1, -int(total))
        target += size + CHUNK_TRAILER
    return True


@operation
def multiply(element: Element, op: Product, step: Step, task: Task) -> bool:
    """One panel times one block of rows, while the weights that follow arrive from memory."""
    block_index, panel_index = divmod(task.item, op.weights.panel_count)
    block = row_block(op.weights, step.counts[ROWS], block_index)
    matrix = matrix_at(op.weights.matrices, block.matrix)
    panel = matrix.panels + panel_index * matrix.panel_bytes
    groups = Groups(op.groups.size, op.groups.chunk, op.groups.zeros, op.groups.codes)
    ahead, ahead_bytes = plan_fetching(
        op, step, task, panel, matrix.panel_bytes, block, QUANTIZED_TILE_ROWS
    )
    for group in range(block.start, block.end, GROUP_ROWS):
        size = min(GROUP_ROWS, block.end - group)
        for row in range(0, size, QUANTIZED_TILE_ROWS):
            count = min(QUANTIZED_TILE_ROWS, size - row)
            left = Rows(row_address(op.source, group + row), op.source.stride)
            sums = task.scratch + row * SUMS_STRIDE
            prefetch_results(element, op, step, panel_index, group + row, count)
            for column in range(0, PANEL, TILE_COLUMNS):
                way = _Pass(panel, op.weights.depth, groups, column, ahead, ahead_bytes)
                if count == 1:
                    _run_pass(element, zero_tile(1), left, way, sums)
                elif count <= SHORT_TILE_ROWS or QUANTIZED_TILE_ROWS == SHORT_TILE_ROWS:
                    _run_pass(element, zero_tile(SHORT_TILE_ROWS), left, way, sums)
                else:
                    _run_pass(element, zero_tile(QUANTIZED_TILE_ROWS), left, way, sums)
                ahead += ahead_bytes
        if group == block.start and not commit(task.lease):
            return False
        write_results(element, op, step, matrix, panel_index, group, size, task.scratch)
    return True


@inlined
def _integer_pass(element: Element, zeros: Tile, left: Rows, way: _Pass, sums: int) -> None:
    size = way.groups.chunk
    chunks = way.depth // size
    # Each step fetches twice. What that leaves over is fetched first, so that no line is skipped.
    fetches = 2 * way.depth // STEP_DEPTH
    pace = min(CACHE_LINE, way.ahead_bytes // fetches)
    ahead = way.ahead + way.ahead_bytes - fetches * pace
    for line in range(way.ahead, ahead, CACHE_LINE):
        prefetch(line)
    operands = left.address
    weights = way.panel + way.groups.codes
    column = way.column
    at = column  # In the scales and the zeros.
    group_end = way.groups.size
    totals = zeros
    for chunk in range(chunks):
        if scaling.is_grouped(element) and chunk * size == group_end:
            at += PANEL
            group_end += way.groups.size
        first = codes.load_zeros(element, way.panel + way.groups.zeros, at)
        second = codes.load_zeros(element, way.panel + way.groups.zeros, at + LANES)
        tile = scaling.start_chunk(zeros, operands + size, left.stride, first, second)
        for term in range(0, size, STEP_DEPTH):
            prefetch(ahead)
            prefetch(ahead + pace)
            ahead += 2 * pace
            first = codes.load_codes(element, weights, column)
            second = codes.load_codes(element, weights, column + LANES)
            tile = add_step(element, tile, operands + term, left.stride, first, second)
            weights += codes.step_bytes(element)
        first = splat(1)
        second = splat(1)
        if scaling.is_grouped(element):
            first = scaling.load_scales(element, way.panel, at)
            second = scaling.load_scales(element, way.panel, at + LANES)
        totals = scaling.add_chunk(totals, tile, operands + size, left.stride, first, second)
        operands += size + CHUNK_TRAILER
    if not scaling.is_grouped(element):
        totals = _add_scaled(element, zeros, totals, way.panel, column)
    store_tile(totals, sums + 4 * column, SUMS_STRIDE)


@inlined
def _fp8_pass(element: Element, zeros: Tile, left: Rows, way: _Pass, sums: int) -> None:
    depth = step_depth(element)
    pace = (way.ahead_bytes * depth + way.depth - 1) // way.depth
    at = way.column
    totals = zeros
    for start in range(0, way.depth, way.groups.size):
        done = start // depth
        steps = min(way.groups.size, way.depth - start) // depth
        weights = way.panel + way.groups.codes + start * PANEL + way.column * depth
        right = Columns(weights, weights + LANES * depth, PANEL * depth)
        soon = way.ahead + done * pace
        operands = Rows(left.address + 4 * done, left.stride)
        tile = accumulate(
            element, zeros, steps, operands, right, Columns(soon, soon + pace // 2, pace)
        )
        totals = _add_scaled(element, totals, tile, way.panel, at)
        at += PANEL
    store_tile(totals, sums + 4 * way.column, SUMS_STRIDE)


_run_pass = chosen_by_element(lambda element: _integer_pass if element.is_integer else _fp8_pass)


@inlined
def _add_scaled(element: Element, totals: Tile, sums: Tile, scales: int, at: int) -> Tile:
    first = scaling.load_scales(element, scales, at)
    second = scaling.load_scales(element, scales, at + LANES)
    return scaling.add_scaled(totals, sums, first, second)

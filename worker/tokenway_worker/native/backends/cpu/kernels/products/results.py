"""Finishing a product's sums: the bias, adapters' terms, an activation or a scale."""

from tokenway_worker.native.backends.cpu.kernels import activations
from tokenway_worker.native.backends.cpu.kernels.products.arguments import Addend, Matrix, Product
from tokenway_worker.native.backends.cpu.kernels.step import ADAPTER_TILES, Step
from tokenway_worker.native.backends.cpu.simd.compiler import inlined
from tokenway_worker.native.backends.cpu.simd.elements import (
    step_depth,
    store_operand,
)
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element
from tokenway_worker.native.backends.cpu.simd.target import (
    CACHE_LINE,
    LANES,
    PANEL,
    TILE_ROWS,
)
from tokenway_worker.native.backends.cpu.simd.tiles import (
    Rows,
    prefetch_rows,
    row_address,
)
from tokenway_worker.native.backends.cpu.simd.vectors import load, read_int32, splat, store, tanh

GROUP_ROWS = 4 * TILE_ROWS
"""Their sums wait at the start of scratch memory, and are written together."""
SUMS_STRIDE = 4 * PANEL
SUMS_BYTES = GROUP_ROWS * SUMS_STRIDE


@inlined
def prefetch_results(
    element: Element, op: Product, step: Step, panel_index: int, first_row: int, rows: int
) -> None:
    """Fetch what `write_results` will read and write for these rows."""
    size = _result_bytes(element, op)
    target = row_address(op.target, first_row) + panel_index * size
    prefetch_rows(target, op.target.stride, rows, size)
    if _has_terms(op, step):
        terms = row_address(op.addend.terms, first_row) + panel_index * op.addend.panel_stride
        prefetch_rows(terms, op.addend.terms.stride, rows, CACHE_LINE)
        prefetch_rows(terms + op.addend.second, op.addend.terms.stride, rows, CACHE_LINE)


@inlined
def write_results(
    element: Element,
    op: Product,
    step: Step,
    matrix: Matrix,
    panel_index: int,
    first_row: int,
    rows: int,
    sums: int,
) -> None:
    """Finish the sums of a group of rows, and put them in their place."""
    if matrix.bias:
        _add_bias(matrix.bias + 4 * PANEL * panel_index, rows, sums)
    if _has_terms(op, step):
        _add_terms(op.addend, panel_index, first_row, rows, sums)
    address = row_address(op.target, first_row) + panel_index * _result_bytes(element, op)
    results = Rows(address, op.target.stride)
    if op.activation == activations.NONE:
        _write_plain(op, rows, sums, results)
    elif op.activation == activations.GELU:
        _write_gelu(element, rows, sums, results)
    else:
        _write_gated(element, op.activation, rows, sums, results)


@inlined
def _result_bytes(element: Element, op: Product) -> int:
    """The size of one row's results from one panel."""
    if op.activation == activations.NONE:
        return 4 * PANEL
    if op.activation == activations.GELU:
        return 4 * PANEL // step_depth(element)
    return 4 * LANES // step_depth(element)


@inlined
def _has_terms(op: Product, step: Step) -> bool:
    return bool(step.counts[ADAPTER_TILES] and op.addend.slots)


@inlined
def _add_bias(bias: int, rows: int, sums: int) -> None:
    for at in range(0, rows * PANEL, LANES):
        store(sums, at, load(sums, at) + load(bias, at % PANEL))


@inlined
def _add_terms(addend: Addend, panel_index: int, first_row: int, rows: int, sums: int) -> None:
    for row in range(rows):
        if read_int32(addend.slots, first_row + row) >= 0:
            terms = row_address(addend.terms, first_row + row) + panel_index * addend.panel_stride
            at = row * PANEL
            store(sums, at, load(sums, at) + load(terms, 0))
            store(sums, at + LANES, load(sums, at + LANES) + load(terms + addend.second, 0))


@inlined
def _write_gated(element: Element, activation: int, rows: int, sums: int, results: Rows) -> None:
    """Activate a panel of 16 columns of the gate, and the same 16 of the up-projection."""
    for row in range(rows):
        gate = load(sums, row * PANEL)
        up = load(sums, row * PANEL + LANES)
        activated = activations.apply(element, activation, gate, up)
        store_operand(element, row_address(results, row), 0, activated)


@inlined
def _write_gelu(element: Element, rows: int, sums: int, results: Rows) -> None:
    for row in range(rows):
        for column in range(0, PANEL, LANES):
            activated = activations.gelu(load(sums, row * PANEL + column))
            store_operand(element, row_address(results, row), column, activated)


@inlined
def _write_plain(op: Product, rows: int, sums: int, results: Rows) -> None:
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

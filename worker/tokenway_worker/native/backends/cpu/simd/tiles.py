"""The register tile in which every product accumulates: weights, scores and values alike.

Each output lane sums its own terms in order. So its bits do not depend on the tile's height, on the
rows beside it, or on the thread.
"""

import functools
import itertools
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, models, register_model

from tokenway_worker.native.backends.cpu.simd import llvm
from tokenway_worker.native.backends.cpu.simd.llvm import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    Builder,
    Type,
    Value,
)
from tokenway_worker.native.backends.cpu.simd.target import LANES, TILE_VECTORS, inlined
from tokenway_worker.native.backends.cpu.simd.vectors import VECTOR, Element, step_depth

Tile = Any
TILE_COLUMNS = TILE_VECTORS * LANES
_INT = types.int64


class _TileType(types.Type):
    def __init__(self, rows: int) -> None:
        super().__init__(f"tile{rows}")
        self.rows = rows

    def cells(self) -> "enumerate[tuple[int, int]]":
        return enumerate(itertools.product(range(self.rows), range(TILE_VECTORS)))


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: _TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(FLOATS, tile.rows * TILE_VECTORS))


@intrinsic(prefer_literal=True)
def zero_tile(_: Any, rows: Type) -> Any:
    zeros = ir.Constant(ir.ArrayType(FLOATS, rows.literal_value * TILE_VECTORS), None)
    return llvm.emitter(_TileType(rows.literal_value), (rows,), lambda *_: zeros)


@intrinsic
def store_tile(_: Any, tile: Type, address: Type, stride: Type) -> Any:
    def body(builder: Builder, totals: Value, address: Value, stride: Value) -> None:
        for cell, (row, vector) in tile.cells():
            offset = builder.add(builder.mul(stride, I64(row)), I64(4 * LANES * vector))
            llvm.store(builder, builder.add(address, offset), builder.extract_value(totals, cell))

    return llvm.emitter(types.none, (tile, _INT, _INT), body)


@intrinsic
def add_step(_: Any, element: Type, tile: Type, a: Type, stride: Type, b0: Type, b1: Type) -> Any:
    """Add four bytes of each row at `a`, times the columns `b0` and `b1`."""

    def body(
        builder: Builder, _: Value, totals: Value, a: Value, stride: Value, *columns: Value
    ) -> Value:
        combine = functools.partial(_pair_dot if llvm.is_paired(element) else _product, builder)
        for cell, (row, vector) in tile.cells():
            address = builder.add(a, builder.mul(stride, I64(row)))
            left = llvm.broadcast(builder, llvm.load(builder, address, F32))
            total = combine(builder.extract_value(totals, cell), left, columns[vector])
            totals = builder.insert_value(totals, total, cell)
        return totals

    return llvm.emitter(tile, (element, tile, _INT, _INT, VECTOR, VECTOR), body)


@intrinsic
def _load_columns(_: Any, element: Type, address: Type) -> Any:
    def body(builder: Builder, _: Value, address: Value) -> Value:
        if element == llvm.FLOAT32 or llvm.is_paired(element):
            return llvm.load(builder, address, FLOATS)
        return llvm.widen(builder, element, llvm.load(builder, address, ir.VectorType(I16, LANES)))

    return llvm.emitter(VECTOR, (element, _INT), body)


def _product(builder: Builder, total: Value, a: Value, b: Value) -> Value:
    return llvm.multiply_add(builder, a, b, total)


def _pair_dot(builder: Builder, total: Value, a: Value, b: Value) -> Value:
    pairs = [builder.bitcast(x, llvm.Spelled("<32 x bfloat>")) for x in (b, a)]
    return llvm.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


@intrinsic
def prefetch(_: Any, address: Type) -> Any:
    def body(builder: Builder, address: Value) -> None:
        pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
        for_reading, into_level_one, as_data = I32(0), I32(3), I32(1)
        arguments = (pointer, for_reading, into_level_one, as_data)
        llvm.call(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)

    return llvm.emitter(types.none, (_INT,), body)


@inlined
def packed_index(element: Element, term: int, column: int, columns: int) -> int:
    """An element's place on the right side of a product."""
    depth: int = step_depth(element)
    return (term // depth * columns + column) * depth + term % depth


@inlined
def prefetch_rows(start: int, stride: int, rows: int, size: int) -> None:
    """`size` bytes of each row. The processor does not foresee so long a stride."""
    for row in range(rows):
        for at in range(0, size, 64):
            prefetch(start + row * stride + at)


@inlined
def accumulate(
    element: Element,
    tile: Tile,
    steps: int,
    left: tuple[int, int],
    right: tuple[int, int, int],
    ahead: tuple[int, int, int],
) -> Tile:
    """Add `steps` terms to each sum of the tile.

    `left` is the address of the first row, which gives four bytes a step, and the stride of rows.
    `right` is the addresses of two vectors of columns, and their stride from step to step.
    `ahead` is, in the same form, memory to fetch meanwhile because it is needed next.
    """
    a, row_stride = left
    b0, b1, stride = right
    next0, next1, next_stride = ahead
    for step in range(steps):
        prefetch(next0 + step * next_stride)
        prefetch(next1 + step * next_stride)
        low = _load_columns(element, b0 + step * stride)
        high = _load_columns(element, b1 + step * stride)
        tile = add_step(element, tile, a + 4 * step, row_stride, low, high)
    return tile

"""Reading panels in the 12-bit form that `compact_format` defines."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic

from tokenway_worker.native.backends.cpu.kernels.records import Record
from tokenway_worker.native.backends.cpu.simd import llvm
from tokenway_worker.native.backends.cpu.simd.compact_format import (
    GROUP_BYTES,
    GROUP_TERMS,
    KEPT_BITS,
    LINE,
    ROTATIONS,
    SCALES_BYTES,
    SPARE_BITS,
    STAND_IN,
    STAND_IN_BITS,
    header_bytes,
)
from tokenway_worker.native.backends.cpu.simd.llvm import (
    FLOATS,
    I32,
    I64,
    INTS,
    Builder,
    Type,
    Value,
)
from tokenway_worker.native.backends.cpu.simd.target import LANES, PANEL, inlined
from tokenway_worker.native.backends.cpu.simd.tiles import Tile, add_step, prefetch
from tokenway_worker.native.backends.cpu.simd.vectors import (
    VECTOR,
    Element,
    load,
    read,
    read_element,
    read_integer,
    splat,
    step_depth,
    store,
)

_header_bytes = inlined(header_bytes)


@inlined
def applies(element: Element, op: Record) -> bool:
    """Asking the element first lets the compiler drop the branch for all others."""
    return bool(step_depth(element) == 2 and op.is_compact)


@intrinsic
def _masks(_: Any) -> Any:
    """Hidden from LLVM, which would load a known constant again in every turn of a loop."""
    rotated = [(SPARE_BITS << amount | SPARE_BITS >> 32 - amount) % 2**32 for amount in ROTATIONS]

    def body(builder: Builder) -> Value:
        identity = ir.FunctionType(I32, [I32])
        masks = ir.Constant(ir.ArrayType(FLOATS, 5), None)
        for index, bits in enumerate([STAND_IN_BITS, KEPT_BITS, *rotated]):
            hidden = builder.asm(identity, "", "=r,0", [I32(bits)], side_effect=False)
            vector = builder.bitcast(llvm.broadcast(builder, hidden), FLOATS)
            masks = builder.insert_value(masks, vector, index)
        return masks

    return llvm.emitter(UniTuple(VECTOR, 5), (), body)


@intrinsic
def _decode(_: Any, group: Type, masks: Type) -> Any:
    """Two steps of a panel, each as two vectors of columns."""

    def body(builder: Builder, group: Value, masks: Value) -> Value:
        unpacked = cgutils.unpack_tuple(builder, masks)
        fixed, kept, *parts = (builder.bitcast(mask, INTS) for mask in unpacked)
        vectors, fourth = ir.Constant(ir.ArrayType(FLOATS, 4), None), fixed
        for host, amount in enumerate(ROTATIONS):
            words = llvm.load(builder, builder.add(group, I64(host * LINE)), INTS)
            own = builder.or_(builder.and_(words, kept), fixed)
            vectors = builder.insert_value(vectors, builder.bitcast(own, FLOATS), host)
            arguments = (words, words, llvm.constant(INTS, amount))
            rotated = llvm.call(builder, f"llvm.fshl.v{LANES}i32", INTS, *arguments)
            fourth = builder.or_(builder.and_(rotated, parts[host]), fourth)
        return builder.insert_value(vectors, builder.bitcast(fourth, FLOATS), 3)

    return llvm.emitter(UniTuple(VECTOR, 4), (types.int64, masks), body)


@inlined
def accumulate(
    element: Element,
    tile: Tile,
    panel: int,
    depth: int,
    left: tuple[int, int],
    ahead: tuple[int, int],
) -> Tile:
    """As `tiles.accumulate`, over a whole panel. `ahead` is an address and a size."""
    a, row_stride = left
    soon, pace = ahead[0], -(-ahead[1] // (depth // GROUP_TERMS))
    groups, masks = panel + _header_bytes(depth), _masks()
    for group in range(depth // GROUP_TERMS):
        for third in range(3):
            prefetch(soon + group * pace + third * pace // 3)
        b0, b1, b2, b3 = _decode(groups + group * GROUP_BYTES, masks)
        tile = add_step(element, tile, a + 8 * group, row_stride, b0, b1)
        tile = add_step(element, tile, a + 8 * group + 4, row_stride, b2, b3)
    return tile


@inlined
def expand(panel: int, depth: int, target: int) -> None:
    """Write the panel in 16 bits: still divided by its scales, and with the stand-ins."""
    groups, masks = panel + _header_bytes(depth), _masks()
    for group in range(depth // GROUP_TERMS):
        vectors = _decode(groups + group * GROUP_BYTES, masks)
        for n in range(4):
            store(target, (4 * group + n) * LANES, vectors[n])


@inlined
def _exception_count(panel: int) -> int:
    count: int = read_integer(panel + SCALES_BYTES, 0)
    return count


@inlined
def _exception(panel: int, number: int) -> tuple[int, int, float]:
    """Its term, its column and its value."""
    entry = panel + SCALES_BYTES + 8 * (1 + number)
    index = read_integer(entry, 0)
    return index // (2 * PANEL) * 2 + index % 2, index // 2 % PANEL, read(entry, 1)


@inlined
def restore_sums(element: Element, panel: int, left: tuple[int, int], rows: int, sums: int) -> None:
    """Scale a tile's sums, and add what the stand-ins have left out."""
    for at in range(0, rows * PANEL, LANES):
        store(sums, at, load(sums, at) * load(panel, at % PANEL))
    for number in range(_exception_count(panel)):
        term, column, value = _exception(panel, number)
        missing = value - np.float32(STAND_IN) * read(panel, column)
        for row in range(rows):
            x, at = read_element(element, left[0] + row * left[1], term), row * PANEL + column
            store(sums, at, read(sums, at) + x * missing)


@inlined
def restore_column(panel: int, depth: int, column: int, weights: int) -> None:
    """Turn one expanded column, as float32 at `weights`, into its true values."""
    for term in range(0, depth, LANES):
        store(weights, term, load(weights, term) * splat(read(panel, column)))
    for number in range(_exception_count(panel)):
        term, owner, value = _exception(panel, number)
        if owner == column:
            store(weights, term, value)

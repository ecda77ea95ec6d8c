"""Integer codes in registers: decoding weights, and their products with int8 activations.

A step of a panel holds four inputs for each of its 32 columns, as [column][input]. With 4-bit
codes, a byte holds column c in its low half and column c + 16 in its high half. Decoded, a code is
a byte that stands for `byte - zero`. A `Vector` carries the bits of 64 bytes, or of 16 int32 sums.
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from tokenway_worker.native.backends.cpu.simd import llvm, target
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element, Number, Vector, emits
from tokenway_worker.native.backends.cpu.simd.llvm import FLOATS, I8, I16, I32, I64, INTS, constant
from tokenway_worker.native.backends.cpu.simd.target import LANES, PANEL
from tokenway_worker.native.weights.formats import FP4_VALUES, INT4_MIDDLE

STEP_DEPTH = 4
INT8_ZERO = 128 if target.HAS_VNNI else 0
"""VNNI takes unsigned weights. The other forms take signed ones, whose products fit in 16 bits."""

_MXFP4_ZERO = 16
_ZEROS = {Number.INT8: INT8_ZERO, Number.INT4: INT4_MIDDLE, Number.MXFP4: _MXFP4_ZERO}
_BYTES = ir.VectorType(I8, STEP_DEPTH * LANES)
_WORDS = ir.VectorType(I16, 2 * LANES)


@emits(Element, returns=int)
def step_bytes(_builder: IRBuilder, element: Element) -> Value:
    return I64(PANEL * STEP_DEPTH * element.stored.bits // 8)


@emits(Element, int, int, returns=Vector)
def load_codes(builder: IRBuilder, element: Element, step: Value, column: Value) -> Value:
    """One step of the 16 columns from `column`, which is 0 or 16."""
    if element.stored is Number.INT8:
        return llvm.load(builder, llvm.offset(builder, step, column, STEP_DEPTH), FLOATS)
    shift = llvm.broadcast(builder, builder.trunc(builder.udiv(column, I64(4)), I32))
    shifted = builder.lshr(llvm.load(builder, step, INTS), shift)
    codes = builder.and_(shifted, constant(INTS, 0x0F0F0F0F))
    if element.stored is Number.MXFP4:
        codes = _doubled_fp4(builder, builder.bitcast(codes, _BYTES))
    return builder.bitcast(codes, FLOATS)


@emits(Element, int, int, returns=Vector)
def load_zeros(builder: IRBuilder, element: Element, zeros: Value, index: Value) -> Value:
    """As int32, for 16 columns. If the format has one zero for all, nothing is read."""
    if not element.has_zeros:
        return builder.bitcast(constant(INTS, _ZEROS[element.stored]), FLOATS)
    stored = llvm.load(builder, builder.add(zeros, index), ir.VectorType(I8, LANES))
    return builder.bitcast(builder.zext(stored, INTS), FLOATS)


@emits(Element, Vector, Vector, int, returns=Vector)
def code_values(
    builder: IRBuilder, element: Element, codes: Value, zeros: Value, term: Value
) -> Value:
    """As float32, what one of a step's four inputs stands for in each column."""
    above = builder.sub(I32(24), builder.mul(builder.trunc(term, I32), I32(8)))
    on_top = builder.shl(builder.bitcast(codes, INTS), llvm.broadcast(builder, above))
    shift_down = builder.ashr if _is_signed(element.stored) else builder.lshr
    byte = shift_down(on_top, constant(INTS, 24))
    return builder.sitofp(builder.sub(byte, builder.bitcast(zeros, INTS)), FLOATS)


def dot(stored: Number, builder: IRBuilder, activations: Value, codes: Value, sums: Value) -> Value:
    """Add to each int32 sum the four products of the bytes in its lane. Every form is exact."""
    activations = builder.bitcast(activations, _BYTES)
    codes = builder.bitcast(codes, _BYTES)
    sums = builder.bitcast(sums, INTS)
    if target.HAS_VNNI:
        sums = llvm.call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, codes, activations)
    elif target.HAS_AVX2:
        sums = builder.add(sums, _avx2_dot(builder, stored, activations, codes))
    else:
        sums = builder.add(sums, _generic_dot(builder, activations, codes))
    return builder.bitcast(sums, FLOATS)


def _is_signed(stored: Number) -> bool:
    return _ZEROS[stored] == 0


def _avx2_dot(builder: IRBuilder, stored: Number, activations: Value, codes: Value) -> Value:
    if _is_signed(stored):  # The instruction takes one side unsigned, so the signs change sides.
        activations = _by_halves(builder, "psign.b", _BYTES, activations, codes)
        codes = _by_halves(builder, "psign.b", _BYTES, codes, codes)
    pairs = _by_halves(builder, "pmadd.ub.sw", _WORDS, codes, activations)
    return _by_halves(builder, "pmadd.wd", INTS, pairs, constant(_WORDS, 1))


def _generic_dot(builder: IRBuilder, activations: Value, codes: Value) -> Value:
    """No activation is -128, so a sum of two products fits in 16 bits."""
    a = builder.bitcast(activations, _WORDS)
    b = builder.bitcast(codes, _WORDS)
    eight = constant(_WORDS, 8)
    high = builder.mul(builder.ashr(a, eight), builder.ashr(b, eight))
    low = builder.mul(*(builder.ashr(builder.shl(x, eight), eight) for x in (a, b)))
    pairs = builder.bitcast(builder.add(high, low), INTS)
    sixteen = constant(INTS, 16)
    first = builder.ashr(builder.shl(pairs, sixteen), sixteen)
    return builder.add(first, builder.ashr(pairs, sixteen))


def _doubled_fp4(builder: IRBuilder, codes: Value) -> Value:
    """Twice an FP4 value is a whole number. The zero is added, to make it unsigned."""
    values = [_MXFP4_ZERO + int(2 * value) for value in FP4_VALUES]
    table = ir.Constant(_BYTES, values * 4)
    if target.HAS_VNNI:
        return llvm.call(builder, "llvm.x86.avx512.pshuf.b.512", _BYTES, table, codes)
    if target.HAS_AVX2:
        return _by_halves(builder, "pshuf.b", _BYTES, table, codes)
    size = builder.and_(codes, constant(_BYTES, 7))
    # The doubled values are 0, 1, 2, 3, 4, 6, 8 and 12: the steps grow after codes 4 and 6.
    name = f"llvm.usub.sat.v{_BYTES.count}i8"
    over_four = llvm.call(builder, name, _BYTES, size, constant(_BYTES, 4))
    over_six = llvm.call(builder, name, _BYTES, size, constant(_BYTES, 6))
    size = builder.add(builder.add(size, over_four), builder.add(over_six, over_six))
    zero = constant(_BYTES, _MXFP4_ZERO)
    is_negative = builder.icmp_signed(">", codes, constant(_BYTES, 7))
    return builder.select(is_negative, builder.sub(zero, size), builder.add(zero, size))


def _by_halves(builder: IRBuilder, instruction: str, result: ir.Type, a: Value, b: Value) -> Value:
    """An instruction of AVX2 on vectors that are twice as wide as its own."""
    count = a.type.count // 2
    half = ir.VectorType(result.element, result.count // 2)
    halves = []
    for start in (0, count):
        lanes = _lane_numbers(start, count)
        arguments = [builder.shuffle_vector(x, x, lanes) for x in (a, b)]
        halves.append(llvm.call(builder, f"llvm.x86.avx2.{instruction}", half, *arguments))
    return builder.shuffle_vector(*halves, _lane_numbers(0, result.count))


def _lane_numbers(start: int, count: int) -> Value:
    return ir.Constant(ir.VectorType(I32, count), list(range(start, start + count)))

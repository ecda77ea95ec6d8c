"""The two forms in which products read numbers.

An *element* is a weight, key or value, in the model's dtype: the right side of a product. An
*operand* is an activation on the left side. It is bfloat16 where the processor multiplies bfloat16
in pairs, and float32 otherwise. Either way, one instruction takes four bytes of operands.
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types

from tokenway_worker.native.backends.cpu.simd import llvm, target
from tokenway_worker.native.backends.cpu.simd.intrinsics import NOTHING, Element, Vector, emits
from tokenway_worker.native.backends.cpu.simd.llvm import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    SHORTS,
    constant,
    like,
)

# numba has no 16-bit floats, so the two integer types of that size stand for them.
BFLOAT16 = types.uint16
FLOAT16 = types.int16
FLOAT32 = types.float32


def is_paired(element: types.Type) -> bool:
    """Whether products use the instruction that takes bfloat16 in pairs."""
    return bool(element == BFLOAT16 and target.HAS_BF16_DOT)


@emits(Element, returns=int)
def element_bytes(_builder: IRBuilder, element: types.Type) -> Value:
    return I64(_size(element))


@emits(Element, returns=int)
def step_depth(_builder: IRBuilder, element: types.Type) -> Value:
    """How many terms of a dot product one instruction takes."""
    return I64(2 if is_paired(element) else 1)


@emits(Element, int, int, returns=float)
def read_element(builder: IRBuilder, element: types.Type, base: Value, index: Value) -> Value:
    return _load(builder, element, base, index, F32)


@emits(Element, int, int, float, returns=NOTHING)
def write_element(
    builder: IRBuilder, element: types.Type, base: Value, index: Value, x: Value
) -> None:
    _store(builder, element, base, index, x)


@emits(Element, int, returns=Vector)
def load_columns(builder: IRBuilder, element: types.Type, address: Value) -> Value:
    """One step of 16 columns, as a tile takes them. Pairs stay pairs."""
    if is_paired(element):
        return llvm.load(builder, address, FLOATS)
    return _load(builder, element, address, I64(0), FLOATS)


@emits(Element, int, int, returns=Vector)
def load_operand(builder: IRBuilder, element: types.Type, base: Value, index: Value) -> Value:
    return _load(builder, _operand(element), base, index, FLOATS)


@emits(Element, int, int, Vector, returns=NOTHING)
def store_operand(
    builder: IRBuilder, element: types.Type, base: Value, index: Value, x: Value
) -> None:
    _store(builder, _operand(element), base, index, x)


@emits(Element, int, int, float, returns=NOTHING)
def write_operand(
    builder: IRBuilder, element: types.Type, base: Value, index: Value, x: Value
) -> None:
    _store(builder, _operand(element), base, index, x)


@emits(Element, Vector, returns=Vector)
def operand_exp2(builder: IRBuilder, element: types.Type, x: Value) -> Value:
    """`exp2`, no more exact than an operand keeps."""
    return llvm.exp2(builder, x, degree=3 if is_paired(element) else 6)


def _size(element: types.Type) -> int:
    return 4 if element == FLOAT32 else 2


def _operand(element: types.Type) -> types.Type:
    return element if is_paired(element) else FLOAT32


def _load(
    builder: IRBuilder, element: types.Type, base: Value, index: Value, result: ir.Type
) -> Value:
    address = llvm.offset(builder, base, index, _size(element))
    if element == FLOAT32:
        return llvm.load(builder, address, result)
    stored = llvm.load(builder, address, SHORTS if result == FLOATS else I16)
    if element == BFLOAT16:
        return _from_bfloat16(builder, stored)
    return _from_float16(builder, stored)


def _store(builder: IRBuilder, element: types.Type, base: Value, index: Value, x: Value) -> None:
    if element == BFLOAT16:
        x = _to_bfloat16(builder, x)
    elif element == FLOAT16:
        x = _to_float16(builder, x)
    llvm.store(builder, llvm.offset(builder, base, index, _size(element)), x)


def _from_bfloat16(builder: IRBuilder, stored: Value) -> Value:
    ints = like(stored, I32)
    bits = builder.shl(builder.zext(stored, ints), constant(ints, 16))
    return builder.bitcast(bits, like(stored, F32))


def _from_float16(builder: IRBuilder, stored: Value) -> Value:
    floats = like(stored, F32)
    ints = like(stored, I32)
    if target.HAS_FLOAT16:
        return builder.fpext(builder.bitcast(stored, like(stored, ir.HalfType())), floats)
    # Move sign, exponent and fraction into place, and let a product correct the bias.
    bits = builder.shl(builder.sext(stored, ints), constant(ints, 13))
    bits = builder.and_(bits, constant(ints, 0x8FFFE000))
    return builder.fmul(builder.bitcast(bits, floats), constant(floats, 2.0**112))


def _to_bfloat16(builder: IRBuilder, x: Value) -> Value:
    if target.HAS_BF16_DOT and x.type == FLOATS:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        return builder.bitcast(llvm.call(builder, name, llvm.RawType("<16 x bfloat>"), x), SHORTS)
    bits = builder.bitcast(x, like(x, I32))
    return builder.trunc(_drop_bits(builder, bits, 16), like(x, I16))


def _to_float16(builder: IRBuilder, x: Value) -> Value:
    ints = like(x, I32)
    shorts = like(x, I16)
    if target.HAS_FLOAT16:
        return builder.bitcast(builder.fptrunc(x, like(x, ir.HalfType())), shorts)
    bits = builder.bitcast(builder.fmul(x, constant(x.type, 2.0**-112)), ints)
    magnitude = _drop_bits(builder, builder.and_(bits, constant(ints, 0x7FFFFFFF)), 13)
    largest = constant(ints, 0x7BFF)
    magnitude = builder.select(builder.icmp_unsigned(">", magnitude, largest), largest, magnitude)
    sign = builder.and_(builder.lshr(bits, constant(ints, 16)), constant(ints, 0x8000))
    return builder.trunc(builder.or_(sign, magnitude), shorts)


def _drop_bits(builder: IRBuilder, bits: Value, count: int) -> Value:
    """Shift right, rounding ties to even."""
    shift = constant(bits.type, count)
    under_half = constant(bits.type, 2 ** (count - 1) - 1)
    odd = builder.and_(builder.lshr(bits, shift), constant(bits.type, 1))
    return builder.lshr(builder.add(bits, builder.add(under_half, odd)), shift)

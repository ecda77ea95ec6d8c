"""Small pieces of LLVM IR, from which the intrinsics are put together."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from tokenway_worker.native.backends.cpu.simd import target
from tokenway_worker.native.backends.cpu.simd.target import LANES

Builder = Any
Value = Any
Type = Any

F32, I16, I32, I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

# A kernel learns how numbers are stored from the type of its `element` argument. numba has no
# 16-bit floats, so the two integer types of that size stand for them.
BFLOAT16, FLOAT16, FLOAT32 = types.uint16, types.int16, types.float32


class Spelled(ir.Type):  # type: ignore[misc]
    """A type that LLVM reads but llvmlite cannot write, such as a vector of bfloat."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def _to_string(self) -> str:
        return self._spelling

    def __eq__(self, other: object) -> bool:
        return str(other) == self._spelling

    def __hash__(self) -> int:
        return hash(self._spelling)


def is_paired(element: Type) -> bool:
    """Whether products use the instruction that takes bfloat16 in pairs."""
    return bool(element == BFLOAT16 and target.HAS_BF16_DOT)


def emitter(result: Type, parameters: Sequence[Type], body: Callable[..., Value]) -> Any:
    """What a numba intrinsic returns, given a function of the builder and the arguments."""

    def generate(context: Any, builder: Builder, _signature: Any, arguments: Any) -> Value:
        value = body(builder, *arguments)
        return context.get_dummy_value() if result is types.none else value

    return result(*parameters), generate


def call(builder: Builder, name: str, result: Type, *arguments: Value) -> Value:
    shape = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), arguments)


def like(value: Value, scalar: Type) -> Type:
    """`scalar`, or a vector of it if `value` is a vector."""
    return ir.VectorType(scalar, LANES) if isinstance(value.type, ir.VectorType) else scalar


def constant(kind: Type, number: float) -> Value:
    return ir.Constant(kind, [number] * LANES if isinstance(kind, ir.VectorType) else number)


def load(builder: Builder, address: Value, kind: Type) -> Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def store(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def broadcast(builder: Builder, scalar: Value) -> Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, constant(INTS, 0))


def multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    if target.HAS_FMA:
        return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def polynomial(builder: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = constant(FLOATS, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(builder, total, x, constant(FLOATS, coefficient))
    return total


def exp2(builder: Builder, x: Value, degree: int) -> Value:
    """2 to the nearest whole power, times a Taylor series of the rest. NaN stays NaN."""
    low, high = constant(FLOATS, -127.0), constant(FLOATS, 127.0)
    x = builder.select(builder.fcmp_ordered(">", low, x), low, x)
    x = builder.select(builder.fcmp_ordered("<", high, x), high, x)
    # Adding this leaves the biased exponent in the low bits; that of -127 encodes zero.
    rounder = constant(FLOATS, 1.5 * 2**23 + 127)
    shifted = builder.fadd(x, rounder)
    rest = builder.fsub(x, builder.fsub(shifted, rounder))
    power = builder.shl(builder.bitcast(shifted, INTS), constant(INTS, 23))
    terms = [math.log(2) ** n / math.factorial(n) for n in range(degree + 1)]
    return builder.fmul(polynomial(builder, rest, terms), builder.bitcast(power, FLOATS))


def widen(builder: Builder, element: Type, stored: Value) -> Value:
    """Stored numbers, one or a vector of them, as float32."""
    floats, ints = like(stored, F32), like(stored, I32)
    if element == FLOAT32:
        return stored
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, ints), constant(ints, 16)), floats)
    if target.HAS_FLOAT16:
        return builder.fpext(builder.bitcast(stored, like(stored, ir.HalfType())), floats)
    # Move sign, exponent and fraction into place, and let a product correct the bias.
    bits = builder.shl(builder.sext(stored, ints), constant(ints, 13))
    bits = builder.and_(bits, constant(ints, 0x8FFFE000))
    return builder.fmul(builder.bitcast(bits, floats), constant(floats, 2.0**112))


def narrow(builder: Builder, element: Type, value: Value) -> Value:
    """float32, one or a vector, rounded to the nearest stored number."""
    floats, ints, shorts = like(value, F32), like(value, I32), like(value, I16)
    if element == FLOAT32:
        return value
    if element == FLOAT16 and target.HAS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, like(value, ir.HalfType())), shorts)
    if is_paired(element) and value.type == FLOATS:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        return builder.bitcast(call(builder, name, Spelled("<16 x bfloat>"), value), shorts)
    if element == BFLOAT16:
        return builder.trunc(_drop_bits(builder, builder.bitcast(value, ints), 16), shorts)
    bits = builder.bitcast(builder.fmul(value, constant(floats, 2.0**-112)), ints)
    size = _drop_bits(builder, builder.and_(bits, constant(ints, 0x7FFFFFFF)), 13)
    largest = constant(ints, 0x7BFF)
    size = builder.select(builder.icmp_unsigned(">", size, largest), largest, size)
    sign = builder.and_(builder.lshr(bits, constant(ints, 16)), constant(ints, 0x8000))
    return builder.trunc(builder.or_(sign, size), shorts)


def _drop_bits(builder: Builder, bits: Value, count: int) -> Value:
    """Shift right, rounding ties to even."""
    shift, one = constant(bits.type, count), constant(bits.type, 1)
    half = constant(bits.type, 2 ** (count - 1) - 1)
    odd = builder.and_(builder.lshr(bits, shift), one)
    return builder.lshr(builder.add(bits, builder.add(half, odd)), shift)

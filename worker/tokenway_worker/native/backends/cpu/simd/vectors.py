"""A vector of 16 float32 for numba kernels, and access to memory by address.

LLVM lowers the vector to whatever registers the target has. Addresses are plain integers, so that
a table of operations can hold them.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, models, overload, register_model

from tokenway_worker.native.backends.cpu.simd import llvm
from tokenway_worker.native.backends.cpu.simd.llvm import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    Builder,
    Type,
    Value,
    constant,
    emitter,
)
from tokenway_worker.native.backends.cpu.simd.target import LANES
from tokenway_worker.native.sampling.interface import MIX_ROUNDS

Vector = Any
Element = Any
"""A value whose type says how weights and the KV cache are stored; see `llvm.BFLOAT16`."""


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Type) -> None:
        super().__init__(manager, numba_type, FLOATS)


LOG2_E = math.log2(math.e)
VECTOR = _VectorType("float32x16")
_INT, _FLOAT, _NONE = types.int64, types.float32, types.none
_LANE_NUMBERS = ir.Constant(INTS, list(range(LANES)))


def _define_operator(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Type, b: Type) -> Any:
        return emitter(VECTOR, (a, b), lambda ir, x, y: getattr(ir, instruction)(x, y))

    @overload(symbol, jit_options={"forceinline": True}, strict=False)
    def on_vectors(a: Type, b: Type) -> Any:
        return (lambda a, b: apply(a, b)) if a == b == VECTOR else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _at(builder: Builder, base: Value, index: Value, size: int) -> Value:
    return builder.add(base, builder.mul(index, I64(size)))


@intrinsic
def splat(_: Any, number: Type) -> Any:
    return emitter(VECTOR, (_FLOAT,), llvm.broadcast)


@intrinsic
def load(_: Any, base: Type, index: Type) -> Any:
    """The float32 from `index` on."""
    return emitter(VECTOR, (_INT, _INT), lambda b, p, i: llvm.load(b, _at(b, p, i, 4), FLOATS))


@intrinsic
def store(_: Any, base: Type, index: Type, value: Type) -> Any:
    """Store a vector or one float32."""
    parameters = (_INT, _INT, value if value == VECTOR else _FLOAT)
    return emitter(_NONE, parameters, lambda b, p, i, x: llvm.store(b, _at(b, p, i, 4), x))


@intrinsic
def read(_: Any, base: Type, index: Type) -> Any:
    """One float32."""
    return emitter(_FLOAT, (_INT, _INT), lambda b, p, i: llvm.load(b, _at(b, p, i, 4), F32))


@intrinsic
def read_integer(_: Any, base: Type, index: Type) -> Any:
    """One int32."""
    return emitter(types.int32, (_INT, _INT), lambda b, p, i: llvm.load(b, _at(b, p, i, 4), I32))


@intrinsic
def read_element(_: Any, element: Type, base: Type, index: Type) -> Any:
    def body(builder: Builder, _element: Value, base: Value, index: Value) -> Value:
        address = _at(builder, base, index, element.bitwidth // 8)
        stored = llvm.load(builder, address, F32 if element == llvm.FLOAT32 else I16)
        return llvm.widen(builder, element, stored)

    return emitter(_FLOAT, (element, _INT, _INT), body)


def _narrowing_store(element: Type, stored_as: Type, value: Type) -> Any:
    def body(builder: Builder, _element: Value, base: Value, index: Value, x: Value) -> None:
        address = _at(builder, base, index, stored_as.bitwidth // 8)
        llvm.store(builder, address, llvm.narrow(builder, stored_as, x))

    return emitter(_NONE, (element, _INT, _INT, value if value == VECTOR else _FLOAT), body)


@intrinsic
def write_element(_: Any, element: Type, base: Type, index: Type, value: Type) -> Any:
    return _narrowing_store(element, element, value)


@intrinsic
def store_operand(_: Any, element: Type, base: Type, index: Type, value: Type) -> Any:
    """Store the left side of a later product: bfloat16 if that goes in pairs, else float32."""
    return _narrowing_store(element, element if llvm.is_paired(element) else llvm.FLOAT32, value)


@intrinsic
def element_bytes(_: Any, element: Type) -> Any:
    return emitter(_INT, (element,), lambda *_: I64(element.bitwidth // 8))


@intrinsic
def step_depth(_: Any, element: Type) -> Any:
    """How many terms of a dot product one instruction takes."""
    return emitter(_INT, (element,), lambda *_: I64(2 if llvm.is_paired(element) else 1))


@intrinsic
def multiply_add(_: Any, a: Type, b: Type, c: Type) -> Any:
    return emitter(VECTOR, (a, b, c), llvm.multiply_add)


@intrinsic
def where_at_least(_: Any, a: Type, b: Type, then: Type, otherwise: Type) -> Any:
    def body(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
        return builder.select(builder.fcmp_ordered(">=", a, b), then, otherwise)

    return emitter(VECTOR, (a, b, then, otherwise), body)


@intrinsic
def first_lanes(_: Any, x: Type, count: Type, fill: Type) -> Any:
    """The first `count` lanes of `x`, and `fill` in the others."""

    def body(builder: Builder, x: Value, count: Value, fill: Value) -> Value:
        limit = llvm.broadcast(builder, builder.trunc(count, I32))
        kept = builder.icmp_signed("<", _LANE_NUMBERS, limit)
        return builder.select(kept, x, llvm.broadcast(builder, fill))

    return emitter(VECTOR, (x, _INT, _FLOAT), body)


def _larger(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def maximum(_: Any, a: Type, b: Type) -> Any:
    return emitter(VECTOR, (a, b), _larger)


def _fold(builder: Builder, x: Value, combine: Any) -> Value:
    for distance in (8, 4, 2, 1):
        partners = ir.Constant(INTS, [lane ^ distance for lane in range(LANES)])
        x = combine(x, builder.shuffle_vector(x, x, partners))
    return builder.extract_element(x, I32(0))


@intrinsic
def lane_sum(_: Any, x: Type) -> Any:
    return emitter(_FLOAT, (x,), lambda b, x: _fold(b, x, b.fadd))


@intrinsic
def lane_max(_: Any, x: Type) -> Any:
    return emitter(_FLOAT, (x,), lambda b, x: _fold(b, x, lambda p, q: _larger(b, p, q)))


@intrinsic
def exp2(_: Any, x: Type) -> Any:
    return emitter(VECTOR, (x,), lambda b, x: llvm.exp2(b, x, degree=6))


@intrinsic
def operand_exp2(_: Any, element: Type, x: Type) -> Any:
    """`exp2`, no more exact than `store_operand` keeps."""
    degree = 3 if llvm.is_paired(element) else 6
    return emitter(VECTOR, (element, x), lambda b, _, x: llvm.exp2(b, x, degree))


@intrinsic
def exponential_noise(_: Any, first_token: Type, key_low: Type, key_high: Type) -> Any:
    """-log(1 - u) for 16 tokens, where u is their hash as a fraction."""

    def body(builder: Builder, first: Value, low: Value, high: Value) -> Value:
        first, low, high = (
            llvm.broadcast(builder, builder.trunc(value, I32)) for value in (first, low, high)
        )
        hashed = _mix(builder, builder.xor(builder.add(first, _LANE_NUMBERS), low))
        hashed = _mix(builder, builder.add(hashed, high))
        u, rest = _fraction(builder, hashed), _fraction(builder, builder.not_(hashed))
        # Small noise decides the winner, so it comes from u itself, not from the rounded 1 - u.
        series = builder.fmul(u, llvm.polynomial(builder, u, [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]))
        is_small = builder.fcmp_ordered("<", u, constant(FLOATS, 1 / 16))
        return builder.select(is_small, series, builder.fneg(_log(builder, rest)))

    return emitter(VECTOR, (_INT, _INT, _INT), body)


def _mix(builder: Builder, x: Value) -> Value:
    for shift, factor in MIX_ROUNDS:
        x = builder.xor(x, builder.lshr(x, constant(INTS, shift)))
        x = builder.mul(x, constant(INTS, factor))
    return builder.xor(x, builder.lshr(x, constant(INTS, 16)))


def _fraction(builder: Builder, bits: Value) -> Value:
    scale, half = constant(FLOATS, 2.0**-32), constant(FLOATS, 2.0**-33)
    return llvm.multiply_add(builder, builder.uitofp(bits, FLOATS), scale, half)


def _log(builder: Builder, x: Value) -> Value:
    """With x = m * 2^e and m near 1: e * log(2) + 2 * atanh((m - 1) / (m + 1))."""
    bits, one, fraction_bits = builder.bitcast(x, INTS), constant(FLOATS, 1.0), constant(INTS, 23)
    root_half = builder.bitcast(constant(FLOATS, math.sqrt(0.5)), INTS)
    exponent = builder.ashr(builder.sub(bits, root_half), fraction_bits)
    m = builder.bitcast(builder.sub(bits, builder.shl(exponent, fraction_bits)), FLOATS)
    z = builder.fdiv(builder.fsub(m, one), builder.fadd(m, one))
    series = llvm.polynomial(builder, builder.fmul(z, z), [2, 2 / 3, 2 / 5, 2 / 7])
    whole, log_two = builder.sitofp(exponent, FLOATS), constant(FLOATS, math.log(2))
    return llvm.multiply_add(builder, whole, log_two, builder.fmul(z, series))

"""The sampler's noise, as `sampling/interface.py` defines it."""

import math

from llvmlite.ir import IRBuilder, Value

from tokenway_worker.native.backends.cpu.simd import llvm
from tokenway_worker.native.backends.cpu.simd.intrinsics import Vector, emits
from tokenway_worker.native.backends.cpu.simd.llvm import FLOATS, I32, INTS, LANE_NUMBERS, constant
from tokenway_worker.native.sampling.interface import MIX_ROUNDS


@emits(int, int, int, returns=Vector)
def exponential_noise(
    builder: IRBuilder, first_token: Value, key_low: Value, key_high: Value
) -> Value:
    """-log(1 - u) for 16 tokens, where u is their hash as a fraction."""
    tokens = builder.add(_as_ints(builder, first_token), LANE_NUMBERS)
    hashed = _mix(builder, builder.xor(tokens, _as_ints(builder, key_low)))
    hashed = _mix(builder, builder.add(hashed, _as_ints(builder, key_high)))
    u = _fraction(builder, hashed)
    rest = _fraction(builder, builder.not_(hashed))
    # Small noise decides the winner, so it comes from u itself, not from the rounded 1 - u.
    series = builder.fmul(u, llvm.polynomial(builder, u, [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]))
    is_small = builder.fcmp_ordered("<", u, constant(FLOATS, 1 / 16))
    return builder.select(is_small, series, builder.fneg(_log(builder, rest)))


def _as_ints(builder: IRBuilder, number: Value) -> Value:
    return llvm.broadcast(builder, builder.trunc(number, I32))


def _mix(builder: IRBuilder, x: Value) -> Value:
    for shift, factor in MIX_ROUNDS:
        x = builder.xor(x, builder.lshr(x, constant(INTS, shift)))
        x = builder.mul(x, constant(INTS, factor))
    return builder.xor(x, builder.lshr(x, constant(INTS, 16)))


def _fraction(builder: IRBuilder, bits: Value) -> Value:
    unit = constant(FLOATS, 2.0**-32)
    half_unit = constant(FLOATS, 2.0**-33)
    return llvm.multiply_add(builder, builder.uitofp(bits, FLOATS), unit, half_unit)


def _log(builder: IRBuilder, x: Value) -> Value:
    """With x = m * 2^e and m near 1: e * log(2) + 2 * atanh((m - 1) / (m + 1))."""
    one = constant(FLOATS, 1.0)
    fraction_bits = constant(INTS, 23)
    root_half = builder.bitcast(constant(FLOATS, math.sqrt(0.5)), INTS)
    bits = builder.bitcast(x, INTS)
    exponent = builder.ashr(builder.sub(bits, root_half), fraction_bits)
    m = builder.bitcast(builder.sub(bits, builder.shl(exponent, fraction_bits)), FLOATS)
    z = builder.fdiv(builder.fsub(m, one), builder.fadd(m, one))
    series = llvm.polynomial(builder, builder.fmul(z, z), [2, 2 / 3, 2 / 5, 2 / 7])
    e = builder.sitofp(exponent, FLOATS)
    return llvm.multiply_add(builder, e, constant(FLOATS, math.log(2)), builder.fmul(z, series))

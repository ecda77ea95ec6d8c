"""The activations that a product can end in."""

import math

from tokenway_worker.native.backends.cpu.simd.compiler import inlined
from tokenway_worker.native.backends.cpu.simd.elements import operand_exp2
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element, Vector
from tokenway_worker.native.backends.cpu.simd.vectors import (
    LOG2_E,
    maximum,
    minimum,
    multiply_add,
    splat,
)
from tokenway_worker.native.models.spec import SWISH_LIMIT, SWISH_SLOPE, Activation

NONE = 0
_SILU = 1
_GELU_TANH = 2
_CLAMPED_SWISH = 3
GELU = 4
"""The exact one, and the only one without a gate."""
CODES = {
    Activation.SILU: _SILU,
    Activation.GELU_TANH: _GELU_TANH,
    Activation.CLAMPED_SWISH: _CLAMPED_SWISH,
}

# (1 + tanh(y)) / 2 is sigmoid(2 * y).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Abramowitz and Stegun's formula 7.1.28, within 3e-7: erfc(z) is a polynomial in z to the power of
# -16. Here z is |x| / sqrt(2). The highest term comes first.
_ERFC_COEFFICIENTS = (
    1,
    7.05230784e-2,
    4.22820123e-2,
    9.2705272e-3,
    1.520143e-4,
    2.765672e-4,
    4.30638e-5,
)
_ERFC_TERMS = tuple(c / math.sqrt(2) ** n for n, c in enumerate(_ERFC_COEFFICIENTS))[::-1]


@inlined
def apply(element: Element, activation: int, gate: Vector, up: Vector) -> Vector:
    """The gate times a sigmoid, times the other half."""
    logit = gate
    if activation == _GELU_TANH:
        logit = gate * multiply_add(gate * gate, splat(_GELU_CUBIC), splat(_GELU_LINEAR))
    elif activation == _CLAMPED_SWISH:
        gate = minimum(splat(SWISH_LIMIT), gate)
        up = maximum(splat(-SWISH_LIMIT), minimum(splat(SWISH_LIMIT), up)) + splat(1)
        logit = gate * splat(SWISH_SLOPE)
    return gate / (splat(1) + operand_exp2(element, logit * splat(-LOG2_E))) * up


@inlined
def gelu(x: Vector) -> Vector:
    size = maximum(splat(0) - x, x)
    power = splat(_ERFC_TERMS[0])
    for term in _ERFC_TERMS[1:]:
        power = multiply_add(power, size, splat(term))
    for _ in range(4):
        power = power * power
    return multiply_add(size / power, splat(-0.5), maximum(splat(0), x))

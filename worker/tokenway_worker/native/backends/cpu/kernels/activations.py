"""The activations of a gated product. Each is the gate times a sigmoid, times the other half."""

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
CODES = {
    Activation.SILU: _SILU,
    Activation.GELU_TANH: _GELU_TANH,
    Activation.CLAMPED_SWISH: _CLAMPED_SWISH,
}

# (1 + tanh(y)) / 2 is sigmoid(2 * y).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@inlined
def apply(element: Element, activation: int, gate: Vector, up: Vector) -> Vector:
    logit = gate
    if activation == _GELU_TANH:
        logit = gate * multiply_add(gate * gate, splat(_GELU_CUBIC), splat(_GELU_LINEAR))
    elif activation == _CLAMPED_SWISH:
        gate = minimum(splat(SWISH_LIMIT), gate)
        up = maximum(splat(-SWISH_LIMIT), minimum(splat(SWISH_LIMIT), up)) + splat(1)
        logit = gate * splat(SWISH_SLOPE)
    return gate / (splat(1) + operand_exp2(element, logit * splat(-LOG2_E))) * up

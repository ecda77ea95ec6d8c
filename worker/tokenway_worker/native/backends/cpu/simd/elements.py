"""The two forms in which products of floats read numbers.

An *element* is a weight, key or value, in the model's dtype or in FP8: the right side of a product.
An *operand* is an activation on the left side. It is bfloat16 where the processor multiplies
bfloat16 in pairs, and float32 otherwise. Either way, one instruction takes four bytes of operands.
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from tokenway_worker.native.backends.cpu.simd import floats, llvm, target
from tokenway_worker.native.backends.cpu.simd.intrinsics import (
    NOTHING,
    Element,
    Number,
    Vector,
    emits,
)
from tokenway_worker.native.backends.cpu.simd.llvm import F32, FLOATS, I64


def is_paired(element: Element) -> bool:
    """Whether products use the instruction that takes bfloat16 in pairs."""
    return element.dtype is Number.BFLOAT16 and target.HAS_BF16_DOT


def is_dealt(element: Element) -> bool:
    """Whether a vector of columns comes with the even ones first, and then the odd ones.

    In that order, widening bfloat16 takes half as many instructions in narrow registers.
    """
    return element.stored is Number.BFLOAT16 and not target.HAS_AVX512


@emits(Element, returns=int)
def element_bytes(_builder: IRBuilder, element: Element) -> Value:
    return I64(element.stored.bits // 8)


@emits(Element, returns=int)
def step_depth(_builder: IRBuilder, element: Element) -> Value:
    """How many terms of a dot product one instruction takes."""
    return I64(2 if is_paired(element) else 1)


@emits(Element, int, int, returns=float)
def read_element(builder: IRBuilder, element: Element, base: Value, index: Value) -> Value:
    return _load(builder, element.stored, base, index, F32)


@emits(Element, int, int, returns=Vector)
def load_elements(builder: IRBuilder, element: Element, base: Value, index: Value) -> Value:
    return _load(builder, element.stored, base, index, FLOATS)


@emits(Element, int, int, float, returns=NOTHING)
def write_element(
    builder: IRBuilder, element: Element, base: Value, index: Value, x: Value
) -> None:
    _store(builder, element.stored, base, index, x)


@emits(Element, int, returns=Vector)
def load_columns(builder: IRBuilder, element: Element, address: Value) -> Value:
    """One step of 16 columns, as a tile takes them. Pairs stay pairs, and see `is_dealt`."""
    if is_dealt(element):
        return floats.load_dealt_bfloat16(builder, address)
    if not is_paired(element):
        return floats.load(builder, element.stored, address, FLOATS)
    if element.stored is Number.FP8:
        return floats.load_fp8_pairs(builder, address)
    return llvm.load(builder, address, FLOATS)


@emits(Element, int, int, returns=Vector)
def load_operand(builder: IRBuilder, element: Element, base: Value, index: Value) -> Value:
    return _load(builder, _operand(element), base, index, FLOATS)


@emits(Element, int, int, Vector, returns=NOTHING)
def store_operand(
    builder: IRBuilder, element: Element, base: Value, index: Value, x: Value
) -> None:
    _store(builder, _operand(element), base, index, x)


@emits(Element, int, int, float, returns=NOTHING)
def write_operand(
    builder: IRBuilder, element: Element, base: Value, index: Value, x: Value
) -> None:
    _store(builder, _operand(element), base, index, x)


@emits(Element, Vector, returns=Vector)
def operand_exp2(builder: IRBuilder, element: Element, x: Value) -> Value:
    """`exp2`, no more exact than an operand keeps."""
    return llvm.exp2(builder, x, degree=3 if is_paired(element) else 6)


def _operand(element: Element) -> Number:
    return Number.BFLOAT16 if is_paired(element) else Number.FLOAT32


def _load(builder: IRBuilder, number: Number, base: Value, index: Value, result: ir.Type) -> Value:
    return floats.load(builder, number, llvm.offset(builder, base, index, number.bits // 8), result)


def _store(builder: IRBuilder, number: Number, base: Value, index: Value, x: Value) -> None:
    floats.store(builder, number, llvm.offset(builder, base, index, number.bits // 8), x)

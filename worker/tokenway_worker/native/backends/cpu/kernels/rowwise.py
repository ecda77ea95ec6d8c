"""Kernels that treat each row alone: embedding, gathering and the norm."""

import numpy as np

from tokenway_worker.native.backends.cpu.kernels.records import Record
from tokenway_worker.native.backends.cpu.simd import compact
from tokenway_worker.native.backends.cpu.simd.target import LANES, PANEL, inlined, kernel
from tokenway_worker.native.backends.cpu.simd.tiles import packed_index
from tokenway_worker.native.backends.cpu.simd.vectors import (
    Element,
    Vector,
    first_lanes,
    lane_sum,
    load,
    multiply_add,
    read_element,
    splat,
    store,
    store_operand,
)


@kernel
def embed(element: Element, op: Record, row: int, token_id: int, scratch: int) -> None:
    panel = plain = op.weights + token_id // PANEL * op.panel_bytes
    target = op.target + row * op.target_stride
    if compact.applies(element, op):
        plain = scratch
        compact.expand(panel, op.depth, plain)
    for term in range(op.depth):
        value = read_element(element, plain, packed_index(element, term, token_id % PANEL, PANEL))
        store(target, term, value)
    if compact.applies(element, op):
        compact.restore_column(panel, op.depth, token_id % PANEL, target)


@kernel
def gather(op: Record, row: int, source_row: int) -> None:
    for at in range(0, op.depth, LANES):
        value = load(op.source + source_row * op.source_stride, at)
        store(op.target + row * op.target_stride, at, value)


@inlined
def inverse_rms(source: int, size: int, epsilon: float) -> Vector:
    squares = splat(0)
    for at in range(0, size, LANES):
        x = first_lanes(load(source, at), size - at, 0)
        squares = multiply_add(x, x, squares)
    return splat(1 / np.sqrt(lane_sum(squares) / size + epsilon))


@kernel
def rms_norm(element: Element, op: Record, shape: Record, row: int) -> None:
    source, target = op.source + row * op.source_stride, op.target + row * op.target_stride
    factor = inverse_rms(source, shape.hidden_size, shape.norm_epsilon)
    for at in range(0, op.depth, LANES):
        store_operand(element, target, at, load(source, at) * factor * load(op.weights, at))

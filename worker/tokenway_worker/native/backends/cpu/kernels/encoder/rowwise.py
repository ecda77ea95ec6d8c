"""An encoder's operations that treat each row alone. An item is committed first."""

from typing import NamedTuple

import numpy as np

from tokenway_worker.native.backends.cpu.kernels.encoder.row_facts import TOKEN_TYPE
from tokenway_worker.native.backends.cpu.kernels.step import Step, Task
from tokenway_worker.native.backends.cpu.kernels.work_sharing import commit
from tokenway_worker.native.backends.cpu.simd.compiler import inlined, operation
from tokenway_worker.native.backends.cpu.simd.elements import load_elements
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element
from tokenway_worker.native.backends.cpu.simd.target import LANES
from tokenway_worker.native.backends.cpu.simd.tiles import Rows, row_address
from tokenway_worker.native.backends.cpu.simd.vectors import (
    first_lanes,
    lane_sum,
    load,
    multiply_add,
    splat,
    store,
)


class Lookup(NamedTuple):
    target: Rows
    width: int
    words: Rows
    positions: Rows
    token_types: Rows


class LayerNorm(NamedTuple):
    target: Rows
    width: int
    weight: int
    bias: int
    epsilon: float


@operation
def embed_input(element: Element, op: Lookup, step: Step, task: Task) -> bool:
    if not commit(task.lease):
        return False
    target = row_address(op.target, task.item)
    word = row_address(op.words, step.token_ids[task.item])
    token_type = row_address(op.token_types, step.blocks[TOKEN_TYPE, task.item])
    position = row_address(op.positions, step.positions[task.item])
    for at in range(0, op.width, LANES):
        total = load_elements(element, word, at) + load(token_type, at) + load(position, at)
        store(target, at, first_lanes(total, op.width - at, splat(0)))
    return True


@operation
def layer_norm(element: Element, op: LayerNorm, step: Step, task: Task) -> bool:
    """Normalise the rows of one tile, which are float32, in place."""
    if not commit(task.lease):
        return False
    for row in range(step.tile_starts[task.item], step.tile_ends[task.item]):
        _normalize(op, row_address(op.target, row))
    return True


@inlined
def _normalize(op: LayerNorm, row: int) -> None:
    sums = splat(0)
    for at in range(0, op.width, LANES):
        sums = sums + load(row, at)
    mean = splat(lane_sum(sums) / op.width)
    squares = splat(0)
    for at in range(0, op.width, LANES):
        deviation = first_lanes(load(row, at) - mean, op.width - at, splat(0))
        squares = multiply_add(deviation, deviation, squares)
    factor = splat(1 / np.sqrt(lane_sum(squares) / op.width + op.epsilon))
    for at in range(0, op.width, LANES):
        normed = (load(row, at) - mean) * factor
        store(row, at, multiply_add(normed, load(op.weight, at), load(op.bias, at)))

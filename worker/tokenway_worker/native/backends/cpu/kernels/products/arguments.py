"""The records that describe a product to its kernel."""

import math
from typing import NamedTuple

from tokenway_worker.native.backends.cpu.kernels import activations
from tokenway_worker.native.backends.cpu.simd import records
from tokenway_worker.native.backends.cpu.simd.compiler import inlined
from tokenway_worker.native.backends.cpu.simd.target import TILE_ROWS
from tokenway_worker.native.backends.cpu.simd.tiles import Rows

ROW_BLOCK = math.ceil(128 / TILE_ROWS) * TILE_ROWS
"""Rows that pass over a panel together. They stay in the second-level cache for the next panel.

They make whole tiles, since a tile takes as long for a padding row as for any other.
"""


class Matrix(NamedTuple):
    panels: int
    panel_bytes: int
    is_compact: bool
    bias: int
    """The address of float32 values, or 0."""


class RowBlock(NamedTuple):
    """Adjacent rows that are multiplied with the same matrix."""

    matrix: int
    start: int
    end: int


class Weights(NamedTuple):
    """One matrix, or one for each expert."""

    matrices: int
    """The address of an array of `Matrix`."""
    panel_count: int
    depth: int
    """The inputs, padded to whole vectors."""
    row_blocks: int
    """The address of an array of `RowBlock`, or 0 if the step's rows all use the first matrix."""
    count_index: int
    """Where `Step.counts` has the number of row blocks."""


class Groups(NamedTuple):
    """The parts of a quantized panel, which starts with its scales."""

    size: int = 0
    """How many inputs share a scale."""
    chunk: int = 0
    """In an integer product, how many activations share a scale. It divides `size`."""
    zeros: int = 0
    """In bytes from the panel's start."""
    codes: int = 0


class Addend(NamedTuple):
    """The terms of adapters, which are added to the sums of the rows that have one."""

    slots: int = 0
    """The address of an int32 for each row, negative for no adapter. 0 if the matrix takes none."""
    terms: Rows = Rows(0, 0)
    panel_stride: int = 0
    second: int = 0
    """The bytes from a panel's first vector of terms to its second."""


class Product(NamedTuple):
    source: Rows
    target: Rows
    weights: Weights
    next_weights: Weights
    """Those of the following product, to fetch early."""
    activation: int = activations.NONE
    """With one, the result is an operand, and the next three do not apply. A gate halves it."""
    scale: float = 1.0
    softcap: float = 0.0
    adds_to_target: bool = False
    groups: Groups = Groups()
    addend: Addend = Addend()


matrix_at = records.array_reader(Matrix)
row_block_at = records.array_reader(RowBlock)


@inlined
def row_block(weights: Weights, rows: int, index: int) -> RowBlock:
    if weights.row_blocks:
        listed = row_block_at(weights.row_blocks, index)
        return RowBlock(listed.matrix, listed.start, listed.end)
    start = index * ROW_BLOCK
    return RowBlock(0, start, min(rows, start + ROW_BLOCK))

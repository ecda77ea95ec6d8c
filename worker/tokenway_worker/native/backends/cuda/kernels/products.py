"""Matrix products whose bits do not depend on the tile.

Every output is one accumulator that takes its terms in order, and the depth is never split among
programs. So the tile may change with the number of rows, and a row's result does not.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenway_worker.native.backends.cuda.cards.interface import Card
from tokenway_worker.native.backends.cuda.kernels.chaining import await_inputs, prefetch
from tokenway_worker.native.backends.cuda.kernels.epilogue import Epilogue, apply_epilogue, finish

_ROW_TILES_PER_GROUP = tl.constexpr(8)
_PREFETCHED_LINES = tl.constexpr(8)
_TERMS_PER_LINE = tl.constexpr(64)


@dataclass(frozen=True)
class Tile:
    """The part of a product that one program computes, and how it does so."""

    rows: int
    columns: int
    depth: int
    stages: int
    warps: int = 4
    swapped: bool = False
    """The weights are the left operand, whose side Hopper's tensor cores fix at 64."""
    tma: bool = False
    """The tensor memory accelerator does the loads."""

    def options(self) -> dict[str, int]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if self.warps == 4:
            # Left to itself, ptxas spills a value or two to reach a round number of registers.
            options["maxnreg"] = 255
        return options


class Matrix(NamedTuple):
    """A layer's weights on the card. Stacked experts have one more dimension in front."""

    weight: Tensor
    """[columns, depth]"""
    bias: Tensor | None


@triton.jit
def place_program(row_tiles: tl.tensor, columns: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's row tile and first column.

    Neighbouring programs share a few row tiles and sweep the columns, to reuse the L2 cache.
    """
    group_size = _ROW_TILES_PER_GROUP * tl.cdiv(columns, TILE.columns)
    first_tile = tl.program_id(0) // group_size * _ROW_TILES_PER_GROUP
    height = tl.minimum(row_tiles - first_tile, _ROW_TILES_PER_GROUP)
    place = tl.program_id(0) % group_size
    return first_tile + place % height, place // height * TILE.columns


@triton.jit
def _no_sums(TILE: tl.constexpr) -> tl.tensor:
    if TILE.swapped:
        total = tl.full((TILE.columns, TILE.rows), 0.0, tl.float32)
    else:
        total = tl.full((TILE.rows, TILE.columns), 0.0, tl.float32)
    return total


@triton.jit
def _add_terms(total: tl.tensor, x: tl.tensor, weight: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if TILE.swapped:
        total = tl.dot(weight, tl.trans(x), total, input_precision="ieee")
    else:
        total = tl.dot(x, tl.trans(weight), total, input_precision="ieee")
    return total


@triton.jit
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    has_row: tl.tensor,
    first_column: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A tile of sums, for any rows of `x`."""
    column = first_column + tl.arange(0, TILE.columns)
    has_column = column < columns
    term = tl.arange(0, TILE.depth)[None, :]
    inputs = x + row.to(tl.int64)[:, None] * depth + term
    weights = weight + column.to(tl.int64)[:, None] * depth + term
    total = _no_sums(TILE)
    for start in range(0, depth, TILE.depth):
        has_term = term < depth - start
        x_tile = tl.load(inputs + start, has_row[:, None] & has_term, 0.0)
        weight_tile = tl.load(weights + start, has_column[:, None] & has_term, 0.0)
        total = _add_terms(total, x_tile, weight_tile, TILE)
    if TILE.swapped:
        total = tl.trans(total)
    return total


@triton.jit
def _multiply_with_tma(
    x: tl.tensor,
    weight: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    depth: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The operands are descriptors, which give zeros for what lies outside a matrix."""
    total = _no_sums(TILE)
    for start in range(0, depth, TILE.depth):
        total = _add_terms(
            total, x.load([first_row, start]), weight.load([first_column, start]), TILE
        )
    if TILE.swapped:
        total = tl.trans(total)
    return total


@triton.jit(do_not_specialize=["rows"])
def _product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    weight_address: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    TILE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row_tile, first_column = place_program(tl.cdiv(rows, TILE.rows), columns, TILE)
    first_row = row_tile * TILE.rows
    if CHAINED and TILE.rows <= 32:
        # Few rows are bound by memory, which would idle while the kernel before this one ends.
        column = tl.minimum(first_column + tl.arange(0, TILE.columns), columns - 1)
        term = tl.minimum(tl.arange(0, _PREFETCHED_LINES) * _TERMS_PER_LINE, depth - 1)
        prefetch(weight_address + column.to(tl.int64)[:, None] * depth + term[None, :])
    await_inputs(CHAINED)

    row = first_row + tl.arange(0, TILE.rows)
    if TILE.tma:
        total = _multiply_with_tma(x, weight, first_row, first_column, depth, TILE)
    else:
        total = multiply(x, weight, row, row < rows, first_column, columns, depth, TILE)
    finish(total, bias, residual, result, row, row < rows, first_column, columns, EPILOGUE)


def product(
    card: Card,
    tile: Tile,
    x: Tensor,
    matrix: Matrix,
    epilogue: Epilogue,
    result: Tensor,
    residual: Tensor | None = None,
) -> None:
    """result = epilogue(x @ weight.T + bias) + residual"""
    columns, depth = matrix.weight.shape
    operands: list[Tensor | TensorDescriptor] = [x, matrix.weight]
    if tile.tma:
        # A descriptor that the host makes is part of the launch, so a graph keeps its own copy.
        operands = [
            TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(matrix.weight, [tile.columns, tile.depth]),
        ]
    card.launch(
        _product_kernel,
        (triton.cdiv(len(x), tile.rows) * triton.cdiv(columns, tile.columns),),
        *operands,
        weight_address=matrix.weight,
        bias=matrix.bias,
        residual=residual,
        result=result,
        rows=len(x),
        columns=columns,
        depth=depth,
        TILE=tile,
        EPILOGUE=epilogue,
        **tile.options(),
    )


def cublas_product(
    card: Card,
    x: Tensor,
    matrix: Matrix,
    epilogue: Epilogue,
    result: Tensor,
    residual: Tensor | None = None,
) -> None:
    """The same through cuBLAS, whose bits depend on the number of rows."""
    if epilogue == Epilogue() and matrix.bias is None and result.dtype == x.dtype:
        if residual is None:
            card.call(torch.mm, x, matrix.weight.T, out=result)
        else:
            card.call(torch.addmm, residual, x, matrix.weight.T, out=result)
        return
    sums = x.new_empty(len(x), len(matrix.weight))
    card.call(torch.mm, x, matrix.weight.T, out=sums)
    apply_epilogue(card, sums, matrix.bias, epilogue, result, residual)

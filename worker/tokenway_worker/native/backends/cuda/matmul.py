"""A matrix product whose rows have the same bits in any batch.

Tiles grow with the batch, but every output is always one accumulator that takes its terms in
order, `_DEPTH` at a time: there is no split along the depth, and no autotuning.
"""

import torch
import triton
import triton.language as tl

from tokenway_worker.native.backends.cuda.launch import launch
from tokenway_worker.native.backends.tensor_weights import Matrix

_DEPTH = 64
_ROW_TILES_PER_GROUP = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def _matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    rows: int,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ADDS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs share a few row tiles and sweep the columns, to reuse the L2 cache.
    group_size = _ROW_TILES_PER_GROUP * tl.cdiv(COLUMNS, TILE_COLUMNS)
    first_tile = tl.program_id(0) // group_size * _ROW_TILES_PER_GROUP
    height = tl.minimum(tl.cdiv(rows, TILE_ROWS) - first_tile, _ROW_TILES_PER_GROUP)
    within = tl.program_id(0) % group_size
    row = ((first_tile + within % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    column = (within // height * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)).to(tl.int64)
    term = tl.arange(0, TILE_DEPTH)
    left = x + row[:, None] * DEPTH + term[None, :]
    right = weight + column[None, :] * DEPTH + term[:, None]
    has_row, has_column = row[:, None] < rows, column[None, :] < COLUMNS
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        has_term = term < DEPTH - start
        a = tl.load(left + start, has_row & has_term[None, :], 0.0)
        b = tl.load(right + start, has_column & has_term[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if HAS_BIAS:
        total += tl.load(bias + column[None, :], has_column, 0.0).to(tl.float32)
    target = result + row[:, None] * COLUMNS + column[None, :]
    if ADDS:
        total += tl.load(target, has_row & has_column, 0.0).to(tl.float32)
    tl.store(target, total.to(result.dtype.element_ty), has_row & has_column)


def tile_shape(rows: int, columns: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """Rows, columns, warps and pipeline stages, within 99 KiB of shared memory.

    Few rows are bound by memory: narrow tiles then give every multiprocessor a share of the
    weights. A tile is never under 64 rows, so that Hopper uses one kind of instruction throughout.
    """
    if dtype is torch.float32:
        return 64, 32, 4, 3
    if rows <= 64:
        return (64, 32, 4, 8) if columns <= 8192 else (64, 64, 4, 5)
    return (64, 128, 4, 4) if rows * columns <= 2**21 else (128, 128, 8, 3)


def matmul(x: torch.Tensor, matrix: Matrix, result: torch.Tensor, adds: bool = False) -> None:
    weight, bias = matrix
    rows, (columns, depth) = len(x), weight.shape
    tile_rows, tile_columns, warps, stages = tile_shape(rows, columns, x.dtype)
    launch(
        _matmul_kernel,
        (triton.cdiv(rows, tile_rows) * triton.cdiv(columns, tile_columns),),
        *(x, weight, weight if bias is None else bias, result, rows),
        COLUMNS=columns,
        DEPTH=depth,
        HAS_BIAS=bias is not None,
        ADDS=adds,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
        TILE_DEPTH=_DEPTH,
        num_warps=warps,
        num_stages=stages,
    )

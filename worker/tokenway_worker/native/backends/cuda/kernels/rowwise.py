"""Kernels that treat each row alone: looking rows up, and the norm."""

import triton
import triton.language as tl
from torch import Tensor

from tokenway_worker.native.backends.cuda.cards.interface import Card
from tokenway_worker.native.backends.cuda.kernels.chaining import await_inputs

_VALUES_PER_PROGRAM = 2048


def _tile_of(width: int) -> dict[str, int]:
    """A program takes whole rows. How many depends on their width alone, never on the batch."""
    padded = triton.next_power_of_2(width)
    return {"WIDTH": width, "PADDED": padded, "ROWS": max(1, _VALUES_PER_PROGRAM // padded)}


@triton.jit(do_not_specialize=["rows"])
def _look_up_kernel(
    indices: tl.tensor,
    latest_tokens: tl.tensor,
    table: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    index = tl.load(indices + row, row < rows, 0)
    if latest_tokens is not None:
        latest = tl.load(latest_tokens - 1 - index, index < 0, 0)
        # A failed sampling leaves -1, and its request ends before this row is read.
        index = tl.where(index < 0, tl.maximum(latest, 0), index)
    column = tl.arange(0, PADDED)[None, :]
    present = (row[:, None] < rows) & (column < WIDTH)
    values = tl.load(table + index.to(tl.int64)[:, None] * WIDTH + column, present, 0.0)
    if SCALE != 1:
        values = (values.to(tl.float32) * SCALE).to(values.dtype)
    tl.store(result + row[:, None] * WIDTH + column, values, present)


def look_up(
    card: Card,
    table: Tensor,
    indices: Tensor,
    scale: float = 1.0,
    latest_tokens: Tensor | None = None,
) -> Tensor:
    """table[indices] * scale, where the index -1 - i stands for latest_tokens[i]."""
    result = table.new_empty(len(indices), table.shape[1])
    tile = _tile_of(table.shape[1])
    card.launch(
        _look_up_kernel,
        (triton.cdiv(len(indices), tile["ROWS"]),),
        indices=indices,
        latest_tokens=latest_tokens,
        table=table,
        result=result,
        rows=len(indices),
        SCALE=scale,
        **tile,
        num_warps=8,
    )
    return result


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    present = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * STRIDE + column, present, 0.0).to(tl.float32)
    weights = tl.load(weight + column, column < WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + EPSILON)[:, None]
    tl.store(
        result + row * STRIDE + column, (values * weights).to(result.dtype.element_ty), present
    )


def rms_norm(card: Card, x: Tensor, weight: Tensor, epsilon: float, result: Tensor) -> None:
    """`x` may be some columns of a wider tensor. `result` is laid out alike, or is `x` itself."""
    tile = _tile_of(x.shape[1])
    card.launch(
        _rms_norm_kernel,
        (triton.cdiv(len(x), tile["ROWS"]),),
        x=x,
        weight=weight,
        result=result,
        rows=len(x),
        STRIDE=x.stride(0),
        EPSILON=epsilon,
        **tile,
        num_warps=8,
    )

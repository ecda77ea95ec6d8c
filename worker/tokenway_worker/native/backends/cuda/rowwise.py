"""Kernels that treat each row alone: embedding, norm and activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenway_worker.native.backends.cuda.launch import launch

_CHUNK = 1024


@triton.jit
def _embed_kernel(
    token_ids: tl.tensor,
    latest_tokens: tl.tensor,
    table: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(token_ids + row)
    if token < 0:
        # A failed sampling leaves -1 there, and its request ends before this row is read.
        token = tl.maximum(tl.load(latest_tokens - 1 - token), 0)
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(table + token.to(tl.int64) * WIDTH + column, column < WIDTH)
    tl.store(result + row * WIDTH + column, values, column < WIDTH)


@triton.jit
def _rms_norm_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    result: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    start, column = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, PADDED)
    values = tl.load(x + start + column, column < WIDTH, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
    values *= tl.load(scale + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(result + start + column, values.to(result.dtype.element_ty), column < WIDTH)


@triton.jit
def _gate_kernel(x: tl.tensor, result: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    gate = tl.load(x + 2 * start + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x + 2 * start + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    values = gate * tl.sigmoid(gate) * up
    tl.store(result + start + column, values.to(result.dtype.element_ty), column < WIDTH)


def embed(token_ids: Tensor, latest_tokens: Tensor, table: Tensor) -> Tensor:
    rows, width = len(token_ids), table.shape[1]
    result = table.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, _CHUNK))
    launch(_embed_kernel, grid, token_ids, latest_tokens, table, result, WIDTH=width, CHUNK=_CHUNK)
    return result


def rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    result, width = torch.empty_like(x), x.shape[1]
    sizes = {"WIDTH": width, "PADDED": triton.next_power_of_2(width)}
    launch(_rms_norm_kernel, (len(x),), x, scale, result, epsilon, **sizes, num_warps=8)
    return result


def gate(x: Tensor) -> Tensor:
    """silu of each row's first half, times its second half."""
    rows, width = len(x), x.shape[1] // 2
    result = x.new_empty(rows, width)
    launch(_gate_kernel, (rows, triton.cdiv(width, _CHUNK)), x, result, WIDTH=width, CHUNK=_CHUNK)
    return result

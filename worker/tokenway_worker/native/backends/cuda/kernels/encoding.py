"""The kernels that only an encoder needs: its inputs, layer norm, and attention without a cache.

Each has one form, and attention's tiles are aligned to the start of their input. So an input has
the same bits wherever it lies in a step.
"""

import itertools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenway_worker.native.arrays import Ints
from tokenway_worker.native.backends.cuda.cards.interface import Card
from tokenway_worker.native.backends.cuda.kernels.chaining import await_inputs
from tokenway_worker.native.backends.cuda.kernels.rowwise import row_tile
from tokenway_worker.native.backends.cuda.kernels.softmax import LOG2_E, add_keys, average, no_keys
from tokenway_worker.native.models.encoder_ops import Embeddings, LayerNorm

_ITEM_WORDS = tl.constexpr(3)
"""An item of attention: the first row of its queries, and the first and the end of its input."""


@triton.jit(do_not_specialize=["rows"])
def _embed_kernel(
    inputs: tl.tensor,
    words: tl.tensor,
    token_types: tl.tensor,
    positions: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    present = (row < rows) & (column < WIDTH)
    token = tl.load(inputs + row, row < rows, 0).to(tl.int64)
    token_type = tl.load(inputs + rows + row, row < rows, 0)
    position = tl.load(inputs + 2 * rows + row, row < rows, 0)
    total = tl.load(words + token * WIDTH + column, present, 0.0).to(tl.float32)
    total += tl.load(token_types + token_type * WIDTH + column, present, 0.0)
    total += tl.load(positions + position * WIDTH + column, present, 0.0)
    tl.store(result + row * WIDTH + column, total.to(result.dtype.element_ty), present)


def embed(card: Card, tables: Embeddings[Tensor], inputs: Tensor) -> Tensor:
    """Add up each row's embeddings. `inputs` is [tokens, token types, positions][row]."""
    rows = inputs.shape[1]
    result = tables.words.new_empty(rows, tables.words.shape[1])
    tile = row_tile(tables.words.shape[1])
    card.launch(
        _embed_kernel,
        (triton.cdiv(rows, tile["ROWS"]),),
        inputs=inputs,
        words=tables.words,
        token_types=tables.token_types,
        positions=tables.positions,
        result=result,
        rows=rows,
        **tile,
        num_warps=8,
    )
    return result


@triton.jit(do_not_specialize=["rows"])
def _layer_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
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
    values = tl.load(x + row * WIDTH + column, present, 0.0).to(tl.float32)
    values = tl.where(present, values - (tl.sum(values, 1) / WIDTH)[:, None], 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + EPSILON)[:, None]
    values *= tl.load(weight + column, column < WIDTH, 0.0)
    values += tl.load(bias + column, column < WIDTH, 0.0)
    tl.store(x + row * WIDTH + column, values.to(x.dtype.element_ty), present)


def layer_norm(card: Card, x: Tensor, norm: LayerNorm[Tensor], epsilon: float) -> None:
    """Normalise `x` in place."""
    tile = row_tile(x.shape[1])
    card.launch(
        _layer_norm_kernel,
        (triton.cdiv(len(x), tile["ROWS"]),),
        x=x,
        weight=norm.weight,
        bias=norm.bias,
        rows=len(x),
        EPSILON=epsilon,
        **tile,
        num_warps=8,
    )


@triton.jit
def _bidirectional_kernel(
    qkv: tl.tensor,
    result: tl.tensor,
    items: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    QUERIES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program attends for one item and one head. A tile has as many keys as queries."""
    await_inputs(CHAINED)
    WIDTH: tl.constexpr = HEADS * DIM
    item = items + tl.program_id(0) * _ITEM_WORDS
    row = (tl.load(item) + tl.arange(0, QUERIES)).to(tl.int64)[:, None]
    end = tl.load(item + 2)
    dimension = tl.arange(0, PADDED_DIM)[None, :]
    column = tl.program_id(1) * DIM + dimension
    is_query = (row < end) & (dimension < DIM)
    q = tl.load(qkv + row * (3 * WIDTH) + column, is_query, 0.0)
    state = no_keys(QUERIES, PADDED_DIM)
    for start in range(tl.load(item + 1), end, QUERIES):
        token = start + tl.arange(0, QUERIES)
        source = qkv + token.to(tl.int64)[:, None] * (3 * WIDTH) + column
        is_key = (token[:, None] < end) & (dimension < DIM)
        k = tl.load(source + WIDTH, is_key, 0.0)
        v = tl.load(source + 2 * WIDTH, is_key, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (SCALE * LOG2_E)
        state = add_keys(state, tl.where(token[None, :] < end, scores, -float("inf")), v)
    tl.store(result + row * WIDTH + column, average(state).to(result.dtype.element_ty), is_query)


def _queries_per_item(dtype: torch.dtype) -> int:
    """The height of a tile. float32 is multiplied without tensor cores, in more registers."""
    return 16 if dtype is torch.float32 else 64


def list_items(row_starts: Ints, dtype: torch.dtype) -> Ints:
    """Cut each input into the tiles of queries that `attend` takes."""
    items = []
    for first, end in itertools.pairwise(row_starts.tolist()):
        items += [(row, first, end) for row in range(first, end, _queries_per_item(dtype))]
    return np.array(items, np.int32)


def attend(card: Card, qkv: Tensor, heads: int, items: Tensor) -> Tensor:
    """Each row attends to all rows of its own input."""
    result = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    dim = result.shape[1] // heads
    card.launch(
        _bidirectional_kernel,
        (len(items), heads),
        qkv=qkv,
        result=result,
        items=items,
        HEADS=heads,
        DIM=dim,
        PADDED_DIM=max(16, triton.next_power_of_2(dim)),
        SCALE=dim**-0.5,
        QUERIES=_queries_per_item(qkv.dtype),
        num_stages=2,
        maxnreg=255,
    )
    return result

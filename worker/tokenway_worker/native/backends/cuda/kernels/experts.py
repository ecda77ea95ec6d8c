"""A mixture of experts, routed on the card: the host never learns who chose what.

Each row makes a fixed number of *choices*, so choice c belongs to row c // experts_per_token. The
choices are grouped by expert, and a product reads the weights of the chosen experts only. Every
grid is sized for the worst routing, and programs that find no work end at once.

LoRA adapters use the same groups and products, with a slot in the place of an expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenway_worker.native.backends.cuda.cards.interface import Card
from tokenway_worker.native.backends.cuda.kernels.chaining import await_inputs
from tokenway_worker.native.backends.cuda.kernels.eight_bit import inputs_for
from tokenway_worker.native.backends.cuda.kernels.epilogue import Epilogue, finish
from tokenway_worker.native.backends.cuda.kernels.products import Tile, multiply, place_program
from tokenway_worker.native.backends.cuda.kernels.weights import Columns, Matrix
from tokenway_worker.native.models.spec import Routing

_ROUTED_ROWS = 16
_ROUTED_LOGITS = 2048
"""The most that one program holds in registers."""
_SCANNED_CHOICES = 1024
_SUMMED_ROWS = 4
_SUMMED_COLUMNS = 256


class Choices(NamedTuple):
    experts: Tensor
    """[row, rank]. A row that only pads the step has -1, so that no weights are read for it."""
    weights: Tensor


class Groups(NamedTuple):
    members: Tensor
    """[expert, place]: the choices that went to each expert."""
    sizes: Tensor


@triton.jit(do_not_specialize=["rows"])
def _route_kernel(
    logits: tl.tensor,
    live_rows: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    ROUTING: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, PADDED_EXPERTS)[None, :]
    present = (row < rows) & (expert < ROUTING.experts)
    logit = tl.load(logits + row * ROUTING.experts + expert, present, -float("inf"))
    # A row of NaN must still choose experts that exist. Its weights carry the NaN on.
    merit = tl.where(logit == logit, logit, -float("inf"))
    rank = tl.full((ROWS, PADDED_EXPERTS), -1, tl.int32)
    for place in range(ROUTING.experts_per_token):
        best = tl.max(tl.where(rank < 0, merit, -float("inf")), 1)[:, None]
        chosen = tl.min(tl.where((rank < 0) & (merit == best), expert, PADDED_EXPERTS), 1)
        rank = tl.where(expert == chosen[:, None], place, rank)

    weight = tl.exp(logit - tl.max(merit, 1)[:, None])
    if ROUTING.renormalizes:
        weight = tl.where(rank >= 0, weight, 0.0)
    weight /= tl.sum(weight, 1)[:, None]
    choice = row * ROUTING.experts_per_token + rank
    is_chosen = present & (rank >= 0)
    tl.store(experts + choice, tl.where(row < tl.load(live_rows), expert, -1), is_chosen)
    tl.store(weights + choice, weight, is_chosen)


def route(card: Card, logits: Tensor, routing: Routing, live_rows: Tensor) -> Choices:
    """Choose each row's experts from the router's logits, and weigh them."""
    size = (len(logits), routing.experts_per_token)
    choices = Choices(logits.new_empty(size, dtype=torch.int32), logits.new_empty(size))
    padded_experts = triton.next_power_of_2(routing.experts)
    rows = max(1, min(_ROUTED_ROWS, _ROUTED_LOGITS // padded_experts))
    card.launch(
        _route_kernel,
        (triton.cdiv(len(logits), rows),),
        logits=logits,
        live_rows=live_rows,
        experts=choices.experts,
        weights=choices.weights,
        rows=len(logits),
        ROUTING=routing,
        PADDED_EXPERTS=padded_experts,
        ROWS=rows,
    )
    return choices


@triton.jit(do_not_specialize=["choices", "places"])
def _group_kernel(
    experts: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    choices: tl.tensor,
    places: tl.tensor,
    SCANNED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    expert = tl.program_id(0)
    size = 0
    for start in range(0, choices, SCANNED):
        choice = start + tl.arange(0, SCANNED)
        is_member = tl.load(experts + choice, choice < choices, -1) == expert
        place = size + tl.cumsum(is_member.to(tl.int32), 0) - 1
        tl.store(members + expert * places + place, choice, is_member)
        size += tl.sum(is_member.to(tl.int32), 0)
    tl.store(sizes + expert, size)


def group(card: Card, chosen_experts: Tensor, experts: int) -> Groups:
    """List the choices that went to each expert, in order."""
    rows = len(chosen_experts)
    # A row chooses an expert at most once, so a place for each row is enough.
    groups = Groups(chosen_experts.new_empty(experts, rows), chosen_experts.new_empty(experts))
    card.launch(
        _group_kernel,
        (experts,),
        experts=chosen_experts,
        members=groups.members,
        sizes=groups.sizes,
        choices=chosen_experts.numel(),
        places=rows,
        SCANNED=_SCANNED_CHOICES,
    )
    return groups


@triton.jit(do_not_specialize=["places", "row_tiles", "choices_per_input"])
def _expert_product_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    places: tl.tensor,
    row_tiles: tl.tensor,
    choices_per_input: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    CODING: tl.constexpr,
    EPILOGUE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program finds the expert that its tile of rows belongs to, and computes that tile.

    The groups are cut into tiles, which are numbered from the first expert on.
    """
    await_inputs(CHAINED)
    row_tile, first_column = place_program(row_tiles, columns, TILE)
    each = tl.arange(0, PADDED_EXPERTS)
    tiles = tl.cdiv(tl.load(sizes + each, each < EXPERTS, 0), TILE.rows)
    is_earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert < EXPERTS:
        own_tile = row_tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)
        place = own_tile * TILE.rows + tl.arange(0, TILE.rows)
        has_row = place < tl.load(sizes + expert)
        choice = tl.load(members + expert * places + place, has_row, 0)
        row = choice // choices_per_input
        column = first_column + tl.arange(0, TILE.columns)
        own = Columns(column, column < columns, expert, columns, depth)
        total = multiply(x, x_scales, weight, scales, zeros, row, has_row, own, TILE, CODING)
        if bias is None:
            finish(total, None, None, result, choice, has_row, first_column, columns, EPILOGUE)
        else:
            own_bias = bias + expert * columns
            finish(total, own_bias, None, result, choice, has_row, first_column, columns, EPILOGUE)


def expert_product(
    card: Card,
    tile: Tile,
    x: Tensor,
    stack: Matrix,
    epilogue: Epilogue,
    result: Tensor,
    groups: Groups,
) -> None:
    """Multiply each choice's input by its expert's matrix.

    `result` has a row for each choice. `x` has that too, or one for each row of the step.
    """
    experts = len(stack.weight)
    inputs = inputs_for(card, x, stack)
    choices = len(result)
    # Each expert in use may end in a tile that holds a single row.
    used = min(experts, choices)
    row_tiles = used + (choices - used) // tile.rows
    card.launch(
        _expert_product_kernel,
        (row_tiles * triton.cdiv(stack.columns, tile.columns),),
        x=inputs.values,
        x_scales=inputs.scales,
        **stack.arguments(card),
        bias=stack.bias,
        result=result,
        members=groups.members,
        sizes=groups.sizes,
        places=groups.members.shape[1],
        row_tiles=row_tiles,
        choices_per_input=choices // len(x),
        EXPERTS=experts,
        PADDED_EXPERTS=triton.next_power_of_2(experts),
        TILE=tile,
        EPILOGUE=epilogue,
        **tile.options(),
    )


@triton.jit(do_not_specialize=["rows"])
def _weighted_sum_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = (row < rows) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for rank in tl.static_range(RANKS):
        choice = row * RANKS + rank
        output = tl.load(outputs + choice * WIDTH + column, present, 0.0)
        total += tl.load(weights + choice, row < rows, 0.0) * output.to(tl.float32)
    tl.store(result + row * WIDTH + column, total.to(result.dtype.element_ty), present)


def weighted_sum(card: Card, outputs: Tensor, weights: Tensor) -> Tensor:
    """Add up the outputs of each row's experts, the likeliest first."""
    rows, ranks = weights.shape
    width = outputs.shape[1]
    result = outputs.new_empty(rows, width)
    card.launch(
        _weighted_sum_kernel,
        (triton.cdiv(rows, _SUMMED_ROWS), triton.cdiv(width, _SUMMED_COLUMNS)),
        outputs=outputs,
        weights=weights,
        result=result,
        rows=rows,
        RANKS=ranks,
        WIDTH=width,
        ROWS=_SUMMED_ROWS,
        COLUMNS=_SUMMED_COLUMNS,
    )
    return result

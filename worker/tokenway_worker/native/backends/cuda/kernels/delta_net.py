"""Gated DeltaNet: a short convolution, and then the recurrence.

A prompt goes through the same recurrence as an answer, one token after another, so no cut between
steps changes a bit. There are programs for every row, and those of a sequence's first row do its
work. A program holds its part of the state in registers.

`models/state_layout.py` says how a state lies in its slot.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenway_worker.native.backends.cuda.cards.interface import Card
from tokenway_worker.native.backends.cuda.kernels.chaining import await_inputs
from tokenway_worker.native.models.ops import DeltaNet
from tokenway_worker.native.models.spec import L2_EPSILON
from tokenway_worker.native.models.state_layout import HISTORY
from tokenway_worker.native.scheduling.states import RowStates

# The words of a row's `RowStates`.
_ROWS = tl.constexpr(RowStates._fields.index("rows"))
_SOURCE = tl.constexpr(RowStates._fields.index("source"))
_SAVED = tl.constexpr(RowStates._fields.index("saved"))
"""This word and those after it are slots that get the state after the row."""
_WORDS = tl.constexpr(len(RowStates._fields))

_HISTORY = tl.constexpr(HISTORY)
_L2_EPSILON = tl.constexpr(L2_EPSILON)
_COLUMNS = 512


@triton.jit
def _convolution_kernel(
    qkvz: tl.tensor,
    taps: tl.tensor,
    pool: tl.tensor,
    row_states: tl.tensor,
    mixed: tl.tensor,
    CHANNELS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Mix each channel with its last three inputs. The grid is [row, some channels]."""
    tl.static_assert(_HISTORY == 3)
    await_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    end = row + tl.load(row_states + row * _WORDS + _ROWS)
    if row < end:
        channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        exists = channel < CHANNELS
        source = tl.load(row_states + row * _WORDS + _SOURCE).to(tl.int64)
        last = tl.zeros([COLUMNS], tl.float32)
        second_last = tl.zeros([COLUMNS], tl.float32)
        third_last = tl.zeros([COLUMNS], tl.float32)
        if source >= 0:
            history = pool + source * SLOT_STRIDE + channel
            last = tl.load(history, exists)
            second_last = tl.load(history + CHANNELS, exists)
            third_last = tl.load(history + 2 * CHANNELS, exists)
        own_tap = tl.load(taps + channel, exists)
        last_tap = tl.load(taps + CHANNELS + channel, exists)
        second_tap = tl.load(taps + 2 * CHANNELS + channel, exists)
        third_tap = tl.load(taps + 3 * CHANNELS + channel, exists)
        tl.debug_barrier()  # No thread may overwrite a state that another has yet to read.
        while row < end:
            x = tl.load(qkvz + row * ROW_STRIDE + channel, exists).to(tl.float32)
            total = x * own_tap + last * last_tap + second_last * second_tap
            total += third_last * third_tap
            tl.store(mixed + row * CHANNELS + channel, total * tl.sigmoid(total), exists)
            third_last = second_last
            second_last = last
            last = x
            for field in tl.static_range(_SAVED, _WORDS):
                slot = tl.load(row_states + row * _WORDS + field).to(tl.int64)
                if slot >= 0:
                    target = pool + slot * SLOT_STRIDE + channel
                    tl.store(target, last, exists)
                    tl.store(target + CHANNELS, second_last, exists)
                    tl.store(target + 2 * CHANNELS, third_last, exists)
            row += 1


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + _L2_EPSILON)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)). Where that sum would lose the digits that count, a series takes over."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _recurrence_kernel(
    mixed: tl.tensor,
    qkvz: tl.tensor,
    gates: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    norm: tl.tensor,
    pool: tl.tensor,
    row_states: tl.tensor,
    result: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Update a head's memory with each row, and read it out.

    There is a program for each row and value head, and only those of a sequence's first row work.
    They are neighbours, so that none starts behind thousands of idle ones.
    """
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_WIDTH: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + VALUE_WIDTH
    await_inputs(CHAINED)
    row = (tl.program_id(0) // VALUE_HEADS).to(tl.int64)
    end = row + tl.load(row_states + row * _WORDS + _ROWS)
    if row < end:
        head = tl.program_id(0) % VALUE_HEADS
        term = tl.arange(0, KEY_DIM)
        column = tl.arange(0, VALUE_DIM)
        key_columns = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + term
        value_columns = head * VALUE_DIM + column
        cells = _HISTORY * CHANNELS + (head * KEY_DIM + term[:, None]) * VALUE_DIM + column[None, :]
        source = tl.load(row_states + row * _WORDS + _SOURCE).to(tl.int64)
        memory = tl.zeros([KEY_DIM, VALUE_DIM], tl.float32)
        if source >= 0:
            memory = tl.load(pool + source * SLOT_STRIDE + cells)
        rate = tl.load(decay_rates + head)
        step_bias = tl.load(step_biases + head)
        weight = tl.load(norm + column)
        tl.debug_barrier()  # As in the convolution.
        while row < end:
            inputs = mixed + row * CHANNELS
            query = _unit(tl.load(inputs + key_columns)) * KEY_DIM**-0.5
            key = _unit(tl.load(inputs + KEY_WIDTH + key_columns))
            value = tl.load(inputs + 2 * KEY_WIDTH + value_columns)
            b = tl.load(gates + row * 2 * VALUE_HEADS + head).to(tl.float32)
            a = tl.load(gates + (row * 2 + 1) * VALUE_HEADS + head).to(tl.float32)
            memory *= tl.exp(-rate * _softplus(a + step_bias))
            correction = (value - tl.sum(key[:, None] * memory, 0)) * tl.sigmoid(b)
            memory += key[:, None] * correction[None, :]
            output = tl.sum(query[:, None] * memory, 0)
            output *= tl.rsqrt(tl.sum(output * output) / VALUE_DIM + EPSILON) * weight
            z = tl.load(qkvz + row * (CHANNELS + VALUE_WIDTH) + CHANNELS + value_columns)
            output *= z.to(tl.float32) * tl.sigmoid(z.to(tl.float32))
            tl.store(result + row * VALUE_WIDTH + value_columns, output.to(z.dtype))
            for field in tl.static_range(_SAVED, _WORDS):
                slot = tl.load(row_states + row * _WORDS + field).to(tl.int64)
                if slot >= 0:
                    tl.store(pool + slot * SLOT_STRIDE + cells, memory)
            row += 1


def delta_net(
    card: Card,
    qkvz: Tensor,
    gates: Tensor,
    layer: DeltaNet[Tensor],
    row_states: Tensor,
    pool: Tensor,
    epsilon: float,
) -> Tensor:
    """Take each sequence's rows through one layer, and save its states in `pool`.

    `pool` is this layer's [slot, value]. Rows that pad the step give zeros.
    """
    net = layer.spec
    rows = len(qkvz)
    mixed = qkvz.new_empty(rows, net.channels, dtype=torch.float32)
    result = qkvz.new_empty(rows, net.value_width)
    card.call(result.zero_)
    shared = {"qkvz": qkvz, "pool": pool, "row_states": row_states, "mixed": mixed}
    card.launch(
        _convolution_kernel,
        (rows, triton.cdiv(net.channels, _COLUMNS)),
        **shared,
        taps=layer.convolution,
        CHANNELS=net.channels,
        ROW_STRIDE=qkvz.stride(0),
        SLOT_STRIDE=pool.stride(0),
        COLUMNS=_COLUMNS,
    )
    card.launch(
        _recurrence_kernel,
        (rows * net.value_heads,),
        **shared,
        gates=gates,
        decay_rates=layer.decay_rates,
        step_biases=layer.step_biases,
        norm=layer.norm,
        result=result,
        KEY_HEADS=net.key_heads,
        VALUE_HEADS=net.value_heads,
        KEY_DIM=net.key_dim,
        VALUE_DIM=net.value_dim,
        SLOT_STRIDE=pool.stride(0),
        EPSILON=epsilon,
        num_warps=8,
    )
    return result

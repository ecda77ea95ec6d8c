"""Brings every kind of RoPE into the one form that backends compute.

A backend rotates dimension i of a head with dimension i + head_dim / 2, by a table. Pairs that
should stay as they are get an angle of zero. Other pairings are met by reordering the outputs of
the query and key projections, which changes no product of a query and a key.
"""

import math

import numpy as np
import torch
from torch import Tensor

from tokenway_worker.native.models.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rope,
    YarnScaling,
)

_ROWS_AT_ONCE = 4096  # Bounds the float64 temporaries.


def rope_table(rope: Rope | None, head_dim: int, max_length: int) -> Tensor:
    """A row for each position: the cosines of its angles, then their sines."""
    table = np.zeros((max_length, 2, head_dim // 2), np.float32)
    table[:, 0] = 1
    if rope is not None:
        frequencies = _frequencies(rope, rope.rotated_dims(head_dim), max_length).numpy()
        for start in range(0, max_length, _ROWS_AT_ONCE):
            rows = table[start : start + _ROWS_AT_ONCE, :, : len(frequencies)]
            positions = np.arange(start, start + len(rows), dtype=np.float32)
            # The angles are rounded to float32 as in training; at long positions that shows.
            angles = np.outer(positions, frequencies).astype(np.float64)
            rows[:, 0] = rope.amplitude * np.cos(angles)
            rows[:, 1] = rope.amplitude * np.sin(angles)
    return torch.from_numpy(table).flatten(1)


def head_order(rope: Rope | None, head_dim: int) -> Tensor | None:
    """The checkpoint's dimension for each place in a head, or None if they are the same."""
    if rope is None or (rope.rotated_share == 1 and not rope.is_interleaved):
        return None
    rotated = torch.arange(rope.rotated_dims(head_dim))
    pairs = rotated.view(-1, 2).T if rope.is_interleaved else rotated.view(2, -1)
    unrotated = torch.arange(len(rotated), head_dim).view(2, (head_dim - len(rotated)) // 2)
    return torch.cat([pairs, unrotated], 1).flatten()


def _frequencies(rope: Rope, dims: int, max_length: int) -> Tensor:
    periods: Tensor = rope.theta ** (torch.arange(0, dims, 2).float() / dims)
    frequencies = periods.reciprocal()
    match rope.scaling:
        case None:
            return frequencies
        case LinearScaling(factor):
            return frequencies / factor
        case Llama3Scaling(factor, few_turns, many_turns, original_length):
            turns = original_length / (2 * math.pi / frequencies)
            kept: Tensor = ((turns - few_turns) / (many_turns - few_turns)).clamp(0, 1)
            return (1 - kept) * frequencies / factor + kept * frequencies
        case YarnScaling() as yarn:
            slowed = _yarn_ramp(yarn, rope.theta, dims)
            return slowed / (yarn.factor * periods) + (1 - slowed) * frequencies
        case LongRopeScaling() as long_rope:
            is_long = long_rope.is_long(max_length)
            factors = long_rope.long_factors if is_long else long_rope.short_factors
            return (torch.tensor(factors) * periods).reciprocal()


def _yarn_ramp(yarn: YarnScaling, theta: float, dims: int) -> Tensor:
    """For each pair: 0 if it keeps its frequency, and 1 if it is slowed by the whole factor."""

    def pair_that_turns(times: float) -> float:
        return dims / 2 * math.log(yarn.original_length / (2 * math.pi * times), theta)

    first = pair_that_turns(yarn.beta_fast)
    last = pair_that_turns(yarn.beta_slow)
    if yarn.truncates:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    length = (min(last, dims - 1) - first) or 0.001
    return ((torch.arange(dims // 2) - first) / length).clamp(0, 1)

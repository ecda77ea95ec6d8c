"""The tables of rotary position embedding."""

import math

import numpy as np
import torch
from torch import Tensor

from tokenway_worker.native.models.rope import LinearScaling, Llama3Scaling, Rope


def rope_table(rope: Rope | None, head_dim: int, positions: int) -> Tensor:
    """A row for each position: the cosines of its angles, then their sines."""
    frequencies = _frequencies(rope, head_dim) if rope else torch.zeros(head_dim // 2)
    # The angles are rounded to float32 as in training; at long positions that shows.
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    exact = angles.numpy().astype(np.float64)
    return torch.from_numpy(np.hstack([np.cos(exact), np.sin(exact)]).astype(np.float32))


def _frequencies(rope: Rope, head_dim: int) -> Tensor:
    frequencies: Tensor = 1 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    match rope.scaling:
        case LinearScaling(factor):
            return frequencies / factor
        case Llama3Scaling(factor, few_turns, many_turns, original_length):
            turns = original_length / (2 * math.pi / frequencies)
            kept: Tensor = ((turns - few_turns) / (many_turns - few_turns)).clamp(0, 1)
            return (1 - kept) * frequencies / factor + kept * frequencies
    return frequencies

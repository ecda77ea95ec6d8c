"""The tables of rotary position embedding."""

import math

import numpy as np
import torch

from tokenway_worker.native.models.architecture import Architecture


def rope_table(architecture: Architecture, positions: int) -> torch.Tensor:
    """A row for each position: the cosines of its angles, then their sines."""
    # The angles are rounded to float32 as in training; at long positions that shows.
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), _frequencies(architecture))
    exact = angles.numpy().astype(np.float64)
    return torch.from_numpy(np.hstack([np.cos(exact), np.sin(exact)]).astype(np.float32))


def _frequencies(architecture: Architecture) -> torch.Tensor:
    rope, head_dim = architecture.rope, architecture.head_dim
    frequencies: torch.Tensor = 1 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope.kind == "linear":
        return frequencies / rope.settings[0]
    if rope.kind == "llama3":
        # Pairs that turn often within the trained context stay; slow ones are stretched.
        factor, few_turns, many_turns, trained_context = rope.settings
        turns = trained_context / (2 * math.pi / frequencies)
        kept: torch.Tensor = ((turns - few_turns) / (many_turns - few_turns)).clamp(0, 1)
        return (1 - kept) * frequencies / factor + kept * frequencies
    return frequencies

"""A model's rotary position embedding, as settings. `rope_table.py` has the arithmetic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_length: float


Scaling = LinearScaling | Llama3Scaling


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Scaling | None = None

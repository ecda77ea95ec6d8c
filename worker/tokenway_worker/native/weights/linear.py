"""A linear layer's parameters, on their way from a checkpoint to a backend."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


class WeightFormat(enum.Enum):
    """How `data` encodes the weights."""

    FLOAT = "float32, float16 or bfloat16 values"


@dataclass(frozen=True)
class LinearWeights:
    data: Tensor
    """[output, input], or [expert, output, input] for a stack."""
    bias: Tensor | None = None
    """[output], or [expert, output] for a stack."""
    format: WeightFormat = WeightFormat.FLOAT

    @staticmethod
    def concatenate(parts: Sequence["LinearWeights"]) -> "LinearWeights":
        """One layer that gives the outputs of all `parts`."""
        return parts[0] if len(parts) == 1 else _join(parts, torch.cat)

    @staticmethod
    def stack(experts: Sequence["LinearWeights"]) -> "LinearWeights":
        return _join(experts, torch.stack)

    def select_outputs(self, outputs: Tensor) -> "LinearWeights":
        """A layer that gives these outputs, in this order."""
        bias = None if self.bias is None else self.bias[..., outputs]
        return LinearWeights(self.data[..., outputs, :], bias, self.format)


def _join(parts: Sequence[LinearWeights], join: Callable[[list[Tensor]], Tensor]) -> LinearWeights:
    data = join([part.data for part in parts])
    biases = [part.bias for part in parts if part.bias is not None]
    return LinearWeights(data, join(biases) if biases else None, parts[0].format)

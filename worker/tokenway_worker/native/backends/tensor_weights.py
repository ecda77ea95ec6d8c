"""The packing half of `Ops`, for backends that keep parameters as ordinary torch tensors."""

import torch
from torch import Tensor

from tokenway_worker.native.weights.linear import LinearWeights


class TensorWeights:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device = torch.device(device)
        self._dtype = dtype

    def pack_vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, copy=True)

    def pack_matrix(self, weights: LinearWeights) -> LinearWeights:
        bias = None if weights.bias is None else self._copy(weights.bias)
        return LinearWeights(self._copy(weights.data), bias, weights.format)

    def pack_gated(self, weights: LinearWeights) -> LinearWeights:
        return self.pack_matrix(weights)

    def _copy(self, values: Tensor) -> Tensor:
        return torch.empty(values.shape, dtype=self._dtype, device=self.device).copy_(values)

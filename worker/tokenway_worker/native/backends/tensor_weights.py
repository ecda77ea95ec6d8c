"""Parameters kept as ordinary torch tensors."""

import torch

Matrix = tuple[torch.Tensor, torch.Tensor | None]


class TensorWeights:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device = torch.device(device)
        self._dtype = dtype

    def pack_vector(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.device, self._dtype, copy=True)

    def pack_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        return self.pack_vector(weight), None if bias is None else self.pack_vector(bias)

    def pack_gated(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Matrix:
        return self.pack_matrix(weight, bias)

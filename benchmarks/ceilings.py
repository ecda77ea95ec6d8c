"""What a device can do at best, and what that allows a model."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tokenway_worker.native.models.architecture import Architecture


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, device: str) -> "Ceilings":
        """With torch's own sum and matrix product, taking the best of many runs."""
        is_gpu = device == "cuda"
        side, memory = (
            8192 if is_gpu else 2048,
            torch.ones(2**30 if is_gpu else 2**27, device=device),
        )

        def best(work: Callable[[], torch.Tensor]) -> float:
            times = []
            for _ in range(15):
                began = time.perf_counter()
                work().flatten()[0].item()
                times.append(time.perf_counter() - began)
            return min(times)

        dtypes = (torch.bfloat16,) if is_gpu else (torch.bfloat16, torch.float32)
        squares = [torch.randn(side, side, device=device).to(dtype) for dtype in dtypes]
        product = min(best(lambda square=square: square @ square.T) for square in squares)  # type: ignore[misc]
        return cls(memory.nbytes / best(memory.sum), 2 * side**3 / product)

    def step_seconds(self, shape: Architecture, rows: int, context: float) -> float:
        """One decode step in a 16-bit dtype: the weights once, and each row's keys and values."""
        weights = _layer_weights(shape) + shape.vocab_size * shape.hidden_size
        cache_bytes = rows * context * shape.layers * shape.kv_heads * shape.head_dim * 4
        products = 2 * weights * max(1 / self.bytes_per_second, rows / self.flops)
        return products + cache_bytes / self.bytes_per_second

    def tokens_per_second(self, shape: Architecture, rows: int, prompt: int, output: int) -> float:
        attention = 2 * shape.layers * shape.heads * shape.head_dim * prompt**2
        prefill = rows * (2 * _layer_weights(shape) * prompt + attention) / self.flops
        return (
            rows * output / (prefill + output * self.step_seconds(shape, rows, prompt + output / 2))
        )


def _layer_weights(shape: Architecture) -> int:
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    return shape.layers * shape.hidden_size * (attention + 3 * shape.intermediate_size)

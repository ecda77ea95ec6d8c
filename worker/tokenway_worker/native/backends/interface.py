"""What the engine needs from a backend, beyond the model's operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from tokenway_worker.native.models.architecture import Architecture
from tokenway_worker.native.models.decoder import Operations, Transformer
from tokenway_worker.native.runner.batch import Batch, Ints
from tokenway_worker.native.sampling.interface import SampleBatch, Sampled


@dataclass(frozen=True)
class Layout:
    """The sizes that a backend allocates for."""

    architecture: Architecture
    dtype: torch.dtype
    block_size: int
    max_length: int
    max_tokens: int
    max_sequences: int

    @property
    def block_bytes(self) -> int:
        shape = self.architecture
        elements = 2 * shape.layers * shape.kv_heads * shape.head_dim
        return elements * self.block_size * self.dtype.itemsize

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


class Backend(Operations, Protocol):
    layout: Layout
    is_invariant: bool
    """Whether a row's bits are the same in any batch."""
    cache: torch.Tensor
    """The KV pool, in the backend's own order."""

    def arithmetic(self) -> str:
        """Names all that decides the bits of a result, for the fingerprint."""

    def prepare(self, model: Transformer, blocks: int) -> None:
        """Allocate a KV pool, in place of any earlier one, and get ready to run `model`."""

    def forward(self, batch: Batch) -> None:
        """Launch a step of at most `max_tokens` rows."""

    def logits(self, rows: Ints) -> torch.Tensor:
        """For up to `max_sequences` rows of the latest step. Valid until the next call."""

    def sample(self, logits: torch.Tensor, batch: SampleBatch) -> Callable[[], Sampled]:
        """Launch sampling from the latest `logits`. Calling the result waits for it."""

    def close(self) -> None: ...

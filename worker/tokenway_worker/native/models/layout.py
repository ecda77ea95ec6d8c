"""The sizes that a backend allocates for."""

import functools
from dataclasses import dataclass

import torch

from tokenway_worker.native.models.kv_layout import KvLayout
from tokenway_worker.native.models.spec import ModelSpec


@dataclass(frozen=True)
class Layout:
    spec: ModelSpec
    dtype: torch.dtype
    block_size: int
    max_length: int
    """Of one sequence."""
    max_tokens: int
    """Of one step."""
    max_sequences: int

    @functools.cached_property
    def kv(self) -> KvLayout:
        return KvLayout.of(self.spec)

    def blocks_for(self, tokens: int) -> int:
        """How many blocks these tokens take in one block table."""
        return -(-tokens // self.block_size)

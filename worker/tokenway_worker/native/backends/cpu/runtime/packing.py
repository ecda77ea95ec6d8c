"""Parameters in the order in which the kernels read them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenway_worker.native.backends.cpu.runtime.memory import Arena, round_up
from tokenway_worker.native.backends.cpu.simd import compact_format, target
from tokenway_worker.native.backends.cpu.simd.target import LANES, PANEL

_WEIGHTS_AT_ONCE = 2**18  # Encoding makes many passes, which then stay in the cache.


@dataclass(frozen=True)
class Matrix:
    panels: Tensor
    is_compact: bool
    bias: Tensor | None
    depth: int
    columns: int


class Packer:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._is_paired = dtype is torch.bfloat16 and target.HAS_BF16_DOT
        self._arena = Arena()

    def pack_vector(self, values: Tensor) -> Tensor:
        packed = self._arena.zeros(torch.float32, round_up(len(values), PANEL))
        packed[: len(values)] = values.to(self._dtype)
        return packed

    def pack_matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        columns, depth = round_up(weight.shape[0], PANEL), round_up(weight.shape[1], LANES)
        if weight.shape != (columns, depth):
            weight = functional.pad(weight, (0, depth - weight.shape[1], 0, columns - len(weight)))
        blocks = weight.view(-1, PANEL, depth)
        compact = self._compact_panels(blocks) if self._is_paired else None
        panels = self._plain_panels(blocks) if compact is None else compact
        packed_bias = None if bias is None else self.pack_vector(bias)
        return Matrix(panels, compact is not None, packed_bias, depth, columns)

    def pack_gated(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        def interleave(rows: Tensor) -> Tensor:
            halves = rows.view(2, len(rows) // 2, -1)
            halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % LANES))
            return halves.view(2, -1, LANES, halves.shape[2]).transpose(0, 1).flatten(0, 2)

        return self.pack_matrix(
            interleave(weight), None if bias is None else interleave(bias)[:, 0]
        )

    def _plain_panels(self, blocks: Tensor) -> Tensor:
        ordered = blocks.unflatten(2, (-1, 2 if self._is_paired else 1)).transpose(1, 2)
        return self._arena.zeros(self._dtype, *ordered.shape).copy_(ordered)

    def _compact_panels(self, blocks: Tensor) -> Tensor | None:
        parts = []
        for part in blocks.split(max(1, _WEIGHTS_AT_ONCE // blocks[0].numel())):
            pairs = part.to(torch.bfloat16).view(torch.uint32).numpy()
            if (encoded := compact_format.encode(pairs.transpose(0, 2, 1).copy())) is None:
                return None
            parts.append(encoded)
        panels = self._arena.zeros(torch.uint8, len(blocks), parts[0].shape[1])
        np.concatenate(parts, out=panels.numpy())
        return panels

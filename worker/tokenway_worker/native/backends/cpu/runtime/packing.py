"""Parameters in the order in which the kernels read them.

A matrix is packed a few panels at a time, so that no temporary is as large as the matrix.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenway_worker.native.backends.cpu.kernels import linear
from tokenway_worker.native.backends.cpu.runtime.memory import Arena, round_up
from tokenway_worker.native.backends.cpu.simd import compact_format, target
from tokenway_worker.native.backends.cpu.simd.target import LANES, PANEL
from tokenway_worker.native.weights.linear import LinearWeights

_WEIGHTS_AT_ONCE = 2**18  # So few stay in the processor's cache between the passes of packing.


@dataclass(frozen=True)
class PackedMatrix:
    matrices: list[linear.Matrix]
    """One, or one for each expert."""
    inputs: int
    outputs: int
    """Of a gated matrix, those of one half."""
    panel_count: int

    @property
    def depth(self) -> int:
        return round_up(self.inputs, LANES)


class Packer:
    def __init__(self, dtype: torch.dtype, arena: Arena) -> None:
        self._dtype = dtype
        self._is_paired = dtype is torch.bfloat16 and target.HAS_BF16_DOT
        self._arena = arena

    def pack_vector(self, values: Tensor) -> Tensor:
        return self._arena.zeros(torch.float32, *values.shape).copy_(values)

    def pack_matrix(self, weights: LinearWeights) -> PackedMatrix:
        return self._pack(weights, sections=1)

    def pack_gated(self, weights: LinearWeights) -> PackedMatrix:
        return self._pack(weights, sections=2)

    def _pack(self, weights: LinearWeights, sections: int) -> PackedMatrix:
        """The outputs are so many equal sections, and each panel takes its share of every one."""
        stack = weights.data if weights.data.ndim == 3 else weights.data[None]
        stack = stack.unflatten(1, (sections, -1))
        experts, _, outputs, inputs = stack.shape
        matrices = []
        for expert in range(experts):
            bias = 0
            if weights.bias is not None:
                values = weights.bias.reshape(experts, sections, outputs, 1)[expert]
                bias = self.pack_vector(self._panels(values)[:, :, 0]).data_ptr()
            panels = self._compact_panels(stack[expert]) if self._is_paired else None
            is_compact = panels is not None
            if panels is None:
                panels = self._plain_panels(stack[expert])
            matrices.append(linear.Matrix(panels.data_ptr(), panels[0].nbytes, is_compact, bias))
        return PackedMatrix(matrices, inputs, outputs, _panel_count(stack[0]))

    def _plain_panels(self, weights: Tensor) -> Tensor:
        terms = 2 if self._is_paired else 1
        steps = _depth(weights) // terms
        packed = self._arena.zeros(self._dtype, _panel_count(weights), steps, PANEL, terms)
        for place, panels in self._parts(weights):
            packed[place] = panels.unflatten(2, (steps, terms)).transpose(1, 2)
        return packed

    def _compact_panels(self, weights: Tensor) -> Tensor | None:
        def encode(packed: Tensor) -> bool:
            for place, panels in self._parts(weights):
                bits = panels.view(torch.uint16).numpy()
                if not compact_format.encode(bits, packed[place].numpy()):
                    return False
            return True

        panel_bytes = compact_format.panel_bytes(_depth(weights))
        return self._arena.filled(encode, _panel_count(weights), panel_bytes)

    def _parts(self, weights: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A few panels at a time, each time with their place among all."""
        share = PANEL // len(weights)
        count = max(1, _WEIGHTS_AT_ONCE // (PANEL * _depth(weights)))
        for first in range(0, _panel_count(weights), count):
            outputs = slice(first * share, (first + count) * share)
            yield slice(first, first + count), self._panels(weights[:, outputs])

    def _panels(self, weights: Tensor) -> Tensor:
        """From [section, output, input] to [panel, column, term], rounded and padded with zeros."""
        sections, outputs, inputs = weights.shape
        share = PANEL // sections
        shape = (sections, round_up(outputs, share), _depth(weights))
        if weights.shape != shape:
            weights = torch.nn.functional.pad(
                weights, (0, shape[2] - inputs, 0, shape[1] - outputs)
            )
        panels: Tensor = weights.unflatten(1, (-1, share)).transpose(0, 1).flatten(1, 2)
        return panels.to(self._dtype).contiguous()


def _panel_count(weights: Tensor) -> int:
    sections, outputs, _ = weights.shape
    return round_up(sections * outputs, PANEL) // PANEL


def _depth(weights: Tensor) -> int:
    return round_up(weights.shape[-1], LANES)

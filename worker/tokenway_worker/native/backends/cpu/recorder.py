"""The model's operations on a CPU. They compute nothing: they write a table for `run_program`."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenway_worker.native.backends.cpu import records, target
from tokenway_worker.native.backends.cpu.memory import Arena, round_up
from tokenway_worker.native.backends.cpu.target import LANES, PANEL, TILE_ROWS
from tokenway_worker.native.backends.interface import Layout


@dataclass(frozen=True)
class Matrix:
    panels: Tensor
    bias: Tensor | None
    depth: int
    columns: int


class Recorder:
    """Activations are buffers, one for each role, with zeros in the padding of their rows."""

    cache: Tensor

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._arena = Arena()
        self._step_depth = 2 if layout.dtype is torch.bfloat16 and target.HAS_BF16_DOT else 1
        self._operand = torch.bfloat16 if self._step_depth == 2 else torch.float32
        self._buffers: dict[str, Tensor] = {}
        self._recorded: list[dict[str, int]] = []

    def pack_vector(self, values: Tensor) -> Tensor:
        packed = self._arena.zeros(torch.float32, round_up(len(values), PANEL))
        packed[: len(values)] = values.to(self.layout.dtype)
        return packed

    def pack_matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        columns, depth = round_up(weight.shape[0], PANEL), round_up(weight.shape[1], LANES)
        padded = weight
        if weight.shape != (columns, depth):
            padded = functional.pad(weight, (0, depth - weight.shape[1], 0, columns - len(weight)))
        ordered = padded.view(-1, PANEL, depth // self._step_depth, self._step_depth).transpose(
            1, 2
        )
        panels = self._arena.zeros(self.layout.dtype, *ordered.shape).copy_(ordered)
        return Matrix(panels, None if bias is None else self.pack_vector(bias), depth, columns)

    def pack_gated(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        def interleave(rows: Tensor) -> Tensor:
            halves = rows.view(2, len(rows) // 2, -1)
            halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % LANES))
            return halves.view(2, -1, LANES, halves.shape[2]).transpose(0, 1).flatten(0, 2)

        return self.pack_matrix(
            interleave(weight), None if bias is None else interleave(bias)[:, 0]
        )

    def embed(self, table: Matrix) -> Tensor:
        hidden = self._buffer("hidden", table.depth, torch.float32)
        return self._record(
            records.EMBED, hidden, hidden, weights=table.panels.data_ptr(), depth=table.depth
        )

    def gather(self, x: Tensor) -> Tensor:
        width = round_up(self.layout.architecture.hidden_size, LANES)
        chosen = self._buffer("chosen", width, torch.float32, self.layout.max_sequences)
        return self._record(records.GATHER, x, chosen, depth=width)

    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor:
        width = round_up(self.layout.architecture.hidden_size, LANES)
        normed = self._buffer("normed", width, self._operand)
        return self._record(records.NORM, x, normed, weights=scale.data_ptr(), depth=width)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        result = self._buffer(f"linear {matrix.columns}", matrix.columns, torch.float32)
        return self._product(records.LINEAR, x, matrix, result)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(records.ADD_LINEAR, x, matrix, residual)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        activated = self._buffer("activated", matrix.columns // 2, self._operand)
        return self._product(records.GATED_LINEAR, x, matrix, activated)

    def project(self, x: Tensor, matrix: Matrix) -> Tensor:
        logits = self._buffer("logits", matrix.columns, torch.float32, self.layout.max_sequences)
        return self._product(records.LINEAR, x, matrix, logits)

    def attention(
        self, qkv: Tensor, layer: int, q_norm: Tensor | None, k_norm: Tensor | None
    ) -> Tensor:
        shape, cache = self.layout.architecture, self.cache[layer].data_ptr()
        attended = self._buffer("attended", shape.heads * shape.head_dim, self._operand)
        self._record(records.WRITE_CACHE, qkv, qkv, weights=_address(k_norm), cache=cache)
        return self._record(records.ATTEND, qkv, attended, weights=_address(q_norm), cache=cache)

    def _take_program(self) -> NDArray[np.void]:
        program = np.zeros(len(self._recorded), records.OPERATION)
        for index, fields in enumerate(self._recorded):
            for name, value in fields.items():
                program[name][index] = value
        products = np.flatnonzero(program["panels"])
        for name in ("weights", "depth", "panels"):
            program[f"next_{name}"][products] = program[name][np.roll(products, -1)]
        self._recorded = []
        return program

    def _buffer(self, role: str, width: int, dtype: torch.dtype, rows: int = 0) -> Tensor:
        if role not in self._buffers:
            rows = rows or max(self.layout.max_tokens, self.layout.max_sequences)
            # An odd number of cache lines, so that a tile's rows fall into different cache sets.
            lines = round_up(width, PANEL) * dtype.itemsize // 64 | 1
            size = (round_up(rows, TILE_ROWS), lines * 64 // dtype.itemsize)
            self._buffers[role] = self._arena.zeros(dtype, *size)
        return self._buffers[role]

    def _product(self, kind: int, x: Tensor, matrix: Matrix, result: Tensor) -> Tensor:
        return self._record(
            kind,
            x,
            result,
            weights=matrix.panels.data_ptr(),
            bias=_address(matrix.bias),
            depth=matrix.depth,
            panels=len(matrix.panels),
        )

    def _record(self, kind: int, source: Tensor, result: Tensor, **fields: int) -> Tensor:
        for name, tensor in (("source", source), ("target", result)):
            fields[name] = tensor.data_ptr()
            fields[f"{name}_stride"] = tensor.stride(0) * tensor.itemsize
        self._recorded.append({"kind": kind, **fields})
        return result


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()

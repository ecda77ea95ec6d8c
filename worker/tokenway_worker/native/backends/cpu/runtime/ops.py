"""The model's operations on a CPU. They compute nothing: they write a table for `run_program`."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenway_worker.native.backends.cpu.kernels import records
from tokenway_worker.native.backends.cpu.runtime.memory import round_up
from tokenway_worker.native.backends.cpu.runtime.packing import Matrix, Packer
from tokenway_worker.native.backends.cpu.simd.target import LANES, PANEL, TILE_ROWS
from tokenway_worker.native.backends.interface import Layout


class Recorder(Packer):
    """Activations are buffers, one for each role, with zeros in the padding of their rows."""

    cache: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.dtype)
        self.layout = layout
        self._operand = torch.bfloat16 if self._is_paired else torch.float32
        self._buffers: dict[str, Tensor] = {}
        self._recorded: list[dict[str, int]] = []

    def embed(self, table: Matrix) -> Tensor:
        hidden = self._buffer("hidden", table.depth, torch.float32)
        return self._record(records.EMBED, hidden, hidden, **_fields(table))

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
        shape, cache = self.layout.architecture, self.cache[0, layer].data_ptr()
        attended = self._buffer("attended", shape.heads * shape.head_dim, self._operand)
        self._record(records.WRITE_CACHE, qkv, qkv, weights=_address(k_norm), cache=cache)
        return self._record(records.ATTEND, qkv, attended, weights=_address(q_norm), cache=cache)

    def _take_program(self) -> NDArray[np.void]:
        program = np.zeros(len(self._recorded), records.OPERATION)
        for index, fields in enumerate(self._recorded):
            for name, value in fields.items():
                program[name][index] = value
        products = np.flatnonzero(program["panels"])
        for name in ("weights", "panels", "panel_bytes"):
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
        return self._record(kind, x, result, panels=len(matrix.panels), **_fields(matrix))

    def _record(self, kind: int, source: Tensor, result: Tensor, **fields: int) -> Tensor:
        for name, tensor in (("source", source), ("target", result)):
            fields[name] = tensor.data_ptr()
            fields[f"{name}_stride"] = tensor.stride(0) * tensor.itemsize
        self._recorded.append({"kind": kind, **fields})
        return result


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _fields(matrix: Matrix) -> dict[str, int]:
    return {
        "weights": matrix.panels.data_ptr(),
        "bias": _address(matrix.bias),
        "depth": matrix.depth,
        "panel_bytes": matrix.panels[0].nbytes,
        "is_compact": matrix.is_compact,
    }

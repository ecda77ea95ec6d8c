"""An encoder on a CPU: its operations, which append to a recording, and the runner of that."""

import itertools
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from tokenway_worker.native.backends.cpu.kernels import activations
from tokenway_worker.native.backends.cpu.kernels.encoder import attention, row_facts, rowwise
from tokenway_worker.native.backends.cpu.kernels.step import TILES, Step
from tokenway_worker.native.backends.cpu.runtime.attention import NO_TILING
from tokenway_worker.native.backends.cpu.runtime.buffers import Buffer
from tokenway_worker.native.backends.cpu.runtime.dtypes import element_of
from tokenway_worker.native.backends.cpu.runtime.memory import Arena
from tokenway_worker.native.backends.cpu.runtime.packing import PackedMatrix
from tokenway_worker.native.backends.cpu.runtime.products import ProductOps
from tokenway_worker.native.backends.cpu.runtime.program import Program, Recording
from tokenway_worker.native.backends.cpu.runtime.runner import arithmetic
from tokenway_worker.native.backends.cpu.runtime.threads import Team
from tokenway_worker.native.backends.cpu.simd.tiles import Rows
from tokenway_worker.native.backends.encoder_interface import EncoderBatch
from tokenway_worker.native.models.encoder_ops import (
    Embeddings,
    EncoderBuilder,
    EncoderLayout,
    LayerNorm,
)


class CpuEncoderOps(ProductOps):
    def __init__(self, layout: EncoderLayout, arena: Arena, recording: Recording) -> None:
        super().__init__(layout.dtype, arena, layout.max_tokens)
        self._layout = layout
        self.record_into(recording)

    def pack_table(self, rows: Tensor) -> Tensor:
        return self._arena.zeros(self._dtype, *rows.shape).copy_(rows)

    def embed_inputs(self, tables: Embeddings[Tensor]) -> Buffer:
        x = self._buffer(torch.float32, self._layout.spec.hidden_size)
        op = rowwise.Lookup(
            target=x.rows,
            width=x.width,
            words=_rows(tables.words),
            positions=_rows(tables.positions),
            token_types=_rows(tables.token_types),
        )
        self._recording.add("embedding", rowwise.embed_input, op)
        return x

    def layer_norm(self, x: Buffer, norm: LayerNorm[Tensor]) -> Buffer:
        x = self._as(torch.float32, x)
        op = rowwise.LayerNorm(
            target=x.rows,
            width=x.width,
            weight=norm.weight.data_ptr(),
            bias=norm.bias.data_ptr(),
            epsilon=self._layout.spec.norm_epsilon,
        )
        self._recording.add("norm", rowwise.layer_norm, op, TILES)
        return x

    def gelu_linear(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        result = self._buffer(self._operand, matrix.outputs)
        self._multiply("gelu linear", x, matrix, result, activation=activations.GELU)
        return result

    def bidirectional_attention(self, qkv: Buffer) -> Buffer:
        spec = self._layout.spec
        qkv = self._as(torch.float32, qkv)
        result = self._buffer(self._operand, spec.hidden_size)
        op = attention.Heads(qkv.rows, result.rows, spec.heads, spec.head_dim)
        self._recording.need_scratch(
            attention.scratch_bytes(spec.head_dim, self._layout.max_length)
        )
        self._recording.add("attention", attention.attend_bidirectionally, op, TILES, spec.heads)
        return result


class CpuEncoderRunner:
    is_invariant = True

    def __init__(self, layout: EncoderLayout, threads: int) -> None:
        self.layout = layout
        self._arena = Arena()
        self._team = Team(threads, owner=self)

    def arithmetic(self) -> str:
        return arithmetic()

    def load(self, build: EncoderBuilder) -> None:
        recording = Recording(element_of(self.layout.dtype), self.layout.max_tokens)
        hidden = build(CpuEncoderOps(self.layout, self._arena, recording)).hidden_states()
        self._program = Program(recording, self._team, self._arena)
        self._hidden = hidden.memory[:, : hidden.width]

    def forward(self, batch: EncoderBatch) -> Tensor:
        starts: list[int] = []
        for first, end in itertools.pairwise(batch.row_starts.tolist()):
            starts += range(first, end, attention.QUERIES)
        tiles = np.array([*starts, len(batch)], np.int32)
        tiling = NO_TILING._replace(tile_starts=tiles[:-1], tile_ends=tiles[1:])

        lengths = np.diff(batch.row_starts)
        facts = np.empty((row_facts.COUNT, len(batch)), np.int32)
        facts[row_facts.TOKEN_TYPE] = batch.token_types
        facts[row_facts.INPUT_START] = np.repeat(batch.row_starts[:-1], lengths)
        facts[row_facts.INPUT_END] = np.repeat(batch.row_starts[1:], lengths)

        counts = self._program.counts_for(len(batch))
        counts[TILES] = len(starts)
        no_tables = batch.positions[:0]
        self._program.run(Step(counts, batch.token_ids, batch.positions, no_tables, facts, *tiling))
        return self._hidden[: len(batch)]

    def take_profile(self) -> Counter[str]:
        """The nanoseconds that each kind of operation has taken since the last call."""
        return self._program.take_profile()

    def close(self) -> None:
        self._team.close()


def _rows(table: Tensor) -> Rows:
    return Rows(table.data_ptr(), table[0].nbytes)

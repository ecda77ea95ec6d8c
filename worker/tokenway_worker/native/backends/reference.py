"""Plain torch: slow, easy to read, and the oracle for the other backends."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenway_worker.native.backends.interface import Layout
from tokenway_worker.native.backends.tensor_weights import Matrix, TensorWeights
from tokenway_worker.native.models.decoder import Transformer
from tokenway_worker.native.models.rope import rope_table
from tokenway_worker.native.runner.batch import Batch, Ints
from tokenway_worker.native.sampling.interface import MIX_ROUNDS, NOT_FINITE, SampleBatch, Sampled


class ReferenceBackend(TensorWeights):
    is_invariant = False

    def __init__(self, layout: Layout, device: str = "cpu") -> None:
        super().__init__(device, layout.dtype)
        self.layout = layout
        self._shape = layout.architecture
        self._rope = rope_table(self._shape, layout.max_length).to(self.device)
        self._latest_tokens = np.zeros(0, np.int32)

    def arithmetic(self) -> str:
        return f"reference kernels on {self.device.type}, torch {torch.__version__}"

    def prepare(self, model: Transformer, blocks: int) -> None:
        shape, slots = self._shape, blocks * self.layout.block_size
        self._model = model
        size = (shape.layers, 2, slots, shape.kv_heads, shape.head_dim)
        self.cache = torch.empty(size, dtype=self.layout.dtype, device=self.device)

    def forward(self, batch: Batch) -> None:
        self._batch = batch
        self._hidden: Tensor = self._model.hidden_states()

    def logits(self, rows: Ints) -> Tensor:
        logits: Tensor = self._model.logits(self._hidden[self._indices(rows)])
        return logits

    def sample(self, logits: Tensor, batch: SampleBatch) -> Callable[[], Sampled]:
        sampled = sample(logits.cpu(), batch)
        self._latest_tokens = sampled.tokens
        return lambda: sampled

    def close(self) -> None:
        """Holds nothing but memory."""

    def embed(self, table: Matrix) -> Tensor:
        return table[0][self._indices(self._batch.known_token_ids(self._latest_tokens))]

    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor:
        mean_square = x.float().square().mean(-1, keepdim=True)
        return scale * (x.float() * torch.rsqrt(mean_square + self._shape.norm_epsilon)).to(x.dtype)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, *matrix)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return residual + self.linear(x, matrix)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, -1)
        return functional.silu(gate) * up

    def project(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix).float()

    def attention(
        self, qkv: Tensor, layer: int, q_norm: Tensor | None, k_norm: Tensor | None
    ) -> Tensor:
        shape, batch, block_size = self._shape, self._batch, self.layout.block_size
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        if q_norm is not None and k_norm is not None:
            q, k = self.rms_norm(q, q_norm), self.rms_norm(k, k_norm)
        positions = self._indices(batch.positions)
        q, k = self._rotate(q, positions), self._rotate(k, positions)
        self.cache[layer][:, self._indices(batch.slots(block_size))] = torch.stack([k, v])
        outputs = []
        for first, end in itertools.pairwise(batch.row_starts):
            seen = np.arange(batch.positions[end - 1] + 1, dtype=np.int32)
            blocks = batch.blocks[batch.tables[first] + seen // block_size]
            context = self.cache[layer][:, self._indices(blocks * block_size + seen % block_size)]
            keys, values = context.repeat_interleave(shape.group, 2).transpose(1, 2)
            visible = self._indices(seen) <= positions[first:end, None]
            queries = q[first:end].transpose(0, 1)
            attended = functional.scaled_dot_product_attention(queries, keys, values, visible)
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self._rope[positions, None].chunk(2, -1)
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def _indices(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.int64)


def sample(logits: Tensor, batch: SampleBatch) -> Sampled:
    tokens = np.full(len(logits), NOT_FINITE, np.int32)
    logprobs = np.zeros((len(logits), batch.logprob_width), np.float32)
    logprob_ids = np.zeros(logprobs.shape, np.int32)
    for index, (raw, row) in enumerate(zip(logits, batch.rows, strict=True)):
        if not raw.isfinite().all():
            continue
        token = row["forced"] if row["forced"] >= 0 else _choose(_edited(raw, row, batch), row)
        tokens[index] = token
        if row["logprobs"] >= 0:
            ids = [token, *raw.argsort(descending=True, stable=True)[: row["logprobs"]].tolist()]
            logprob_ids[index, : len(ids)] = ids
            logprobs[index, : len(ids)] = raw.log_softmax(0).numpy()[ids]
    return Sampled(tokens, logprobs, logprob_ids)


def _edited(raw: Tensor, row: np.void, batch: SampleBatch) -> Tensor:
    logits = raw.numpy().copy()
    edits = slice(row["edit_start"], row["edit_end"])
    ids, scales = batch.edit_ids[edits], batch.edit_scales[edits]
    scaled = np.where(logits[ids] > 0, logits[ids] / scales, logits[ids] * scales)
    logits[ids] = scaled + batch.edit_offsets[edits]
    if row["mask"] >= 0:
        bits = np.unpackbits(batch.masks[row["mask"]].view(np.uint8), bitorder="little")
        logits[bits[: len(logits)] == 0] = -np.inf
    return torch.from_numpy(logits)


def _choose(logits: Tensor, row: np.void) -> int:
    if row["temperature"] == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()).double() / float(row["temperature"])).exp()
    ranked = weights.sort(descending=True).values
    if 0 < row["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[row["top_k"] - 1]]
    if row["top_p"] < 1:
        ranked = ranked[ranked.cumsum(0) - ranked < float(row["top_p"]) * ranked.sum()]
    weights[weights < max(float(ranked[-1]), float(row["min_p"]))] = 0
    hashed = _mix(_mix(np.arange(len(logits), dtype=np.uint32) ^ row["key_low"]) + row["key_high"])
    noise = -np.log1p(-(hashed + 0.5) / 2**32)
    return int(np.argmax(weights.numpy() / noise))


def _mix(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, factor in MIX_ROUNDS:
        values = (values ^ (values >> np.uint32(shift))) * np.uint32(factor)
    return values ^ (values >> np.uint32(16))

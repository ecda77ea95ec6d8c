"""What each operation of an encoder means, in plain torch, and the runner that calls them."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from tokenway_worker.native.arrays import Ints
from tokenway_worker.native.backends.encoder_interface import EncoderBatch
from tokenway_worker.native.backends.tensor_weights import TensorWeights
from tokenway_worker.native.models.encoder_ops import (
    Embeddings,
    EncoderBuilder,
    EncoderLayout,
    LayerNorm,
)
from tokenway_worker.native.weights.linear import LinearWeights


class ReferenceEncoderOps(TensorWeights):
    def __init__(self, layout: EncoderLayout, device: str) -> None:
        super().__init__(device, layout.dtype)
        self._spec = layout.spec

    def begin_step(self, batch: EncoderBatch) -> None:
        self._batch = batch

    def pack_table(self, rows: Tensor) -> Tensor:
        return self.pack_matrix(LinearWeights(rows)).data

    def embed_inputs(self, tables: Embeddings[Tensor]) -> Tensor:
        words = tables.words[self._indices(self._batch.token_ids)]
        token_types = tables.token_types[self._indices(self._batch.token_types)]
        positions = tables.positions[self._indices(self._batch.positions)]
        return (words + token_types + positions).to(words.dtype)

    def layer_norm(self, x: Tensor, norm: LayerNorm[Tensor]) -> Tensor:
        epsilon = self._spec.norm_epsilon
        normed = functional.layer_norm(x.float(), x.shape[1:], norm.weight, norm.bias, epsilon)
        return normed.to(x.dtype)

    def linear(self, x: Tensor, matrix: LinearWeights) -> Tensor:
        return functional.linear(x, matrix.data, matrix.bias)

    def gelu_linear(self, x: Tensor, matrix: LinearWeights) -> Tensor:
        return functional.gelu(self.linear(x, matrix))

    def add_linear(
        self, residual: Tensor, x: Tensor, matrix: LinearWeights, scale: float
    ) -> Tensor:
        return residual + self.linear(x, matrix) * scale

    def bidirectional_attention(self, qkv: Tensor) -> Tensor:
        inputs = itertools.pairwise(self._batch.row_starts)
        return torch.cat([self._attend(qkv[first:end]) for first, end in inputs])

    def _attend(self, qkv: Tensor) -> Tensor:
        """Attend among the rows of one input."""
        q, k, v = qkv.reshape(len(qkv), 3, self._spec.heads, -1).permute(1, 2, 0, 3)
        return functional.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)

    def _indices(self, values: Ints) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.int64)


class ReferenceEncoderRunner:
    is_invariant = False

    def __init__(self, layout: EncoderLayout, device: str = "cpu") -> None:
        self.layout = layout
        self._ops = ReferenceEncoderOps(layout, device)

    def arithmetic(self) -> str:
        return f"reference kernels on {self._ops.device.type}, torch {torch.__version__}"

    def load(self, build: EncoderBuilder) -> None:
        self._model = build(self._ops)

    def forward(self, batch: EncoderBatch) -> Tensor:
        self._ops.begin_step(batch)
        return self._model.hidden_states()

    def close(self) -> None:
        """Holds nothing but memory."""

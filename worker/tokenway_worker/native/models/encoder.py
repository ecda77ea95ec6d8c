"""The one encoder, BERT's, which runs over any backend's operations."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from tokenway_worker.native.models.encoder_ops import (
    Embeddings,
    EncoderLayout,
    EncoderOps,
    LayerNorm,
)
from tokenway_worker.native.models.ops import Matrix, Rows, Vector
from tokenway_worker.native.weights.linear import LinearWeights
from tokenway_worker.native.weights.sources import Weights


@dataclass(frozen=True)
class _Layer(Generic[Matrix, Vector]):
    qkv: Matrix
    output: Matrix
    attention_norm: LayerNorm[Vector]
    up: Matrix
    down: Matrix
    mlp_norm: LayerNorm[Vector]


class Encoder(Generic[Rows, Matrix, Vector]):
    def __init__(
        self, layout: EncoderLayout, weights: Weights, ops: EncoderOps[Rows, Matrix, Vector]
    ) -> None:
        loader = _Loader(layout, weights, ops)
        self._ops = ops
        self._embeddings = loader.embeddings()
        self._embedding_norm = loader.norm("embeddings.LayerNorm")
        self._layers = [loader.layer(index) for index in range(layout.spec.layers)]
        weights.check_all_taken()

    def hidden_states(self) -> Rows:
        ops = self._ops
        x = ops.layer_norm(ops.embed_inputs(self._embeddings), self._embedding_norm)
        for layer in self._layers:
            attended = ops.bidirectional_attention(ops.linear(x, layer.qkv))
            x = ops.layer_norm(ops.add_linear(x, attended, layer.output, 1.0), layer.attention_norm)
            activated = ops.gelu_linear(x, layer.up)
            x = ops.layer_norm(ops.add_linear(x, activated, layer.down, 1.0), layer.mlp_norm)
        return x


class _Loader(Generic[Rows, Matrix, Vector]):
    """Takes each parameter from a checkpoint, and packs it for a backend."""

    def __init__(
        self, layout: EncoderLayout, weights: Weights, ops: EncoderOps[Rows, Matrix, Vector]
    ) -> None:
        self._spec = layout.spec
        self._dtype = layout.dtype
        self._weights = weights
        self._ops = ops

    def embeddings(self) -> Embeddings[Vector]:
        spec = self._spec
        return Embeddings(
            words=self._ops.pack_table(self._table("word", spec.vocab_size)),
            positions=self._vector(self._table("position", spec.position_rows)),
            token_types=self._vector(self._table("token_type", spec.token_types)),
        )

    def layer(self, index: int) -> _Layer[Matrix, Vector]:
        pack = self._ops.pack_matrix
        prefix = f"encoder.layer.{index}"
        hidden = self._spec.hidden_size
        width = self._spec.mlp_width
        qkv = [
            self._linear(f"{prefix}.attention.self.{name}", hidden, hidden)
            for name in ("query", "key", "value")
        ]
        return _Layer(
            qkv=pack(LinearWeights.concatenate(qkv)),
            output=pack(self._linear(f"{prefix}.attention.output.dense", hidden, hidden)),
            attention_norm=self.norm(f"{prefix}.attention.output.LayerNorm"),
            up=pack(self._linear(f"{prefix}.intermediate.dense", width, hidden)),
            down=pack(self._linear(f"{prefix}.output.dense", hidden, width)),
            mlp_norm=self.norm(f"{prefix}.output.LayerNorm"),
        )

    def norm(self, name: str) -> LayerNorm[Vector]:
        # Checkpoints that were converted from TensorFlow keep its names.
        parts = ("gamma", "beta") if f"{name}.gamma" in self._weights else ("weight", "bias")
        values = [self._weights.take(f"{name}.{part}", self._spec.hidden_size) for part in parts]
        return LayerNorm(*map(self._vector, values))

    def _table(self, kind: str, rows: int) -> Tensor:
        name = f"embeddings.{kind}_embeddings.weight"
        return self._weights.take(name, rows, self._spec.hidden_size)

    def _linear(self, name: str, outputs: int, inputs: int) -> LinearWeights:
        data = self._weights.take(f"{name}.weight", outputs, inputs)
        return LinearWeights(data, self._weights.take(f"{name}.bias", outputs))

    def _vector(self, values: Tensor) -> Vector:
        """Pack values as float32, rounded to those that the model's dtype holds."""
        return self._ops.pack_vector(values.to(self._dtype).float())

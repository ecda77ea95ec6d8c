"""A model's parameters: taking each from a checkpoint, and packing it for a backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.ops import Attention, Experts, Matrix, Ops, Rows, Vector
from tokenway_worker.native.models.rope_table import head_order, rope_table
from tokenway_worker.native.models.spec import (
    Activation,
    AttentionSpec,
    ExpertStorage,
    MlpSpec,
    QkNorm,
    Routing,
)
from tokenway_worker.native.weights.linear import LinearWeights
from tokenway_worker.native.weights.sources import Weights


@dataclass(frozen=True)
class DenseMlp(Generic[Matrix]):
    activation: Activation
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Layer(Generic[Matrix, Vector]):
    attention_input_norm: Vector | None
    qkv: Matrix
    attention: Attention[Vector]
    output: Matrix
    attention_output_norm: Vector | None
    mlp_input_norm: Vector | None
    mlp: DenseMlp[Matrix] | Experts[Matrix]
    mlp_output_norm: Vector | None


@dataclass(frozen=True)
class Parameters(Generic[Matrix, Vector]):
    embedding: Matrix
    head: Matrix
    layers: list[Layer[Matrix, Vector]]
    final_norm: Vector


class ParameterLoader(Generic[Rows, Matrix, Vector]):
    """Packs each matrix before it takes the next, so that the checkpoint is never all in memory."""

    def __init__(self, layout: Layout, weights: Weights, ops: Ops[Rows, Matrix, Vector]) -> None:
        self._layout = layout
        self._spec = layout.spec
        self._names = layout.spec.names
        self._weights = weights
        self._ops = ops
        self._rope_tables = {
            rope: ops.pack_vector(rope_table(rope, layout.spec.head_dim, layout.max_length))
            for rope in dict.fromkeys(layer.attention.rope for layer in layout.spec.layers)
        }

    def load(self) -> Parameters[Matrix, Vector]:
        # The largest matrices go first, while there is most room for a second copy.
        embedding, head = self._embedding_and_head()
        layers = [self._layer(index) for index in range(len(self._spec.layers))]
        final_norm = self._norm("model.norm")
        self._weights.check_all_taken()
        return Parameters(embedding, head, layers, final_norm)

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        shape = (self._spec.vocab_size, self._spec.hidden_size)
        table = self._weights.take("model.embed_tokens.weight", *shape)
        embedding = self._ops.pack_matrix(LinearWeights(table))
        name = "lm_head.weight"
        if self._spec.ties_embeddings and name not in self._weights:
            return embedding, embedding
        head = self._weights.take(name, *shape)
        if torch.equal(head, table):
            return embedding, embedding
        del table
        return embedding, self._ops.pack_matrix(LinearWeights(head))

    def _layer(self, index: int) -> Layer[Matrix, Vector]:
        layer = self._spec.layers[index]
        prefix = f"model.layers.{index}"

        def norm(name: str | None) -> Vector | None:
            return None if name is None else self._norm(f"{prefix}.{name}")

        return Layer(
            attention_input_norm=norm(layer.norms.attention_input),
            qkv=self._qkv(prefix, index),
            attention=self._attention(prefix, index),
            output=self._output(prefix, layer.attention.has_output_bias),
            attention_output_norm=norm(layer.norms.attention_output),
            mlp_input_norm=norm(layer.norms.mlp_input),
            mlp=self._mlp(prefix, layer.mlp),
            mlp_output_norm=norm(layer.norms.mlp_output),
        )

    def _qkv(self, prefix: str, index: int) -> Matrix:
        spec = self._spec
        attention = spec.layers[index].attention
        widths = (spec.query_width, spec.kv_width, spec.kv_width)
        qkv = self._fused(prefix, self._names.qkv, widths, attention.has_qkv_bias)
        order = head_order(attention.rope, spec.head_dim)
        if order is not None:
            heads = torch.arange(spec.qkv_width).view(-1, spec.head_dim)
            rotated_heads = spec.heads + spec.kv_heads
            heads[:rotated_heads] = heads[:rotated_heads, order]
            qkv = qkv.select_outputs(heads.flatten())
        return self._ops.pack_matrix(qkv)

    def _attention(self, prefix: str, index: int) -> Attention[Vector]:
        spec = self._spec
        attention = spec.layers[index].attention
        q_norm = self._qk_norm(f"{prefix}.self_attn.q_norm", attention, spec.query_width)
        k_norm = self._qk_norm(f"{prefix}.self_attn.k_norm", attention, spec.kv_width)
        sinks = None
        if attention.has_sinks:
            sinks = self._ops.pack_vector(self._vector(f"{prefix}.self_attn.sinks", spec.heads))
        place = self._layout.kv.places[index]
        return Attention(attention, place, self._rope_tables[attention.rope], q_norm, k_norm, sinks)

    def _qk_norm(self, name: str, attention: AttentionSpec, width: int) -> Vector | None:
        head_dim = self._spec.head_dim
        if attention.qk_norm is QkNorm.NONE:
            return None
        weight = self._norm_weight(
            name, width if attention.qk_norm is QkNorm.ALL_HEADS else head_dim
        )
        order = head_order(attention.rope, head_dim)
        if order is not None:
            weight = weight.view(-1, head_dim)[:, order].flatten()
        return self._ops.pack_vector(weight)

    def _output(self, prefix: str, has_bias: bool) -> Matrix:
        shape = (self._spec.hidden_size, self._spec.query_width)
        return self._ops.pack_matrix(self._linear(f"{prefix}.self_attn.o_proj", shape, has_bias))

    def _mlp(self, prefix: str, mlp: MlpSpec) -> DenseMlp[Matrix] | Experts[Matrix]:
        if mlp.routing:
            return self._experts(prefix, mlp, mlp.routing)
        ops = self._ops
        widths = (mlp.width, mlp.width)
        gate_up = ops.pack_gated(self._fused(prefix, self._names.gate_up, widths, mlp.has_bias))
        shape = (self._spec.hidden_size, mlp.width)
        down = ops.pack_matrix(self._linear(f"{prefix}.mlp.down_proj", shape, mlp.has_bias))
        return DenseMlp(mlp.activation, gate_up, down)

    def _experts(self, prefix: str, mlp: MlpSpec, routing: Routing) -> Experts[Matrix]:
        ops = self._ops
        names = self._names
        hidden = self._spec.hidden_size

        def stack(parts: Sequence[str], outputs: int, inputs: int) -> LinearWeights:
            shape = (routing.experts, outputs, inputs)
            return self._stack([f"{prefix}.{part}" for part in parts], shape, mlp.has_bias)

        router = self._linear(f"{prefix}.{names.router}", (routing.experts, hidden), mlp.has_bias)
        down = ops.pack_matrix(stack([names.expert_down], hidden, mlp.width))
        gate_up = stack(names.expert_gate_up, 2 * mlp.width, hidden)
        if names.expert_storage is ExpertStorage.INTERLEAVED:
            gate_up = gate_up.select_outputs(torch.arange(2 * mlp.width).view(-1, 2).T.flatten())
        return Experts(
            routing, mlp.activation, ops.pack_matrix(router), ops.pack_gated(gate_up), down
        )

    def _stack(
        self, names: Sequence[str], shape: tuple[int, int, int], has_bias: bool
    ) -> LinearWeights:
        """One projection of all experts, whose outputs the `names` share equally."""
        experts, outputs, inputs = shape
        match self._names.expert_storage:
            case ExpertStorage.STACKED:
                return self._linear(names[0], shape, has_bias)
            case ExpertStorage.INTERLEAVED:
                data = self._weights.take(names[0], experts, inputs, outputs)
                return LinearWeights(
                    data.mT, self._weights.take(f"{names[0]}_bias", experts, outputs)
                )
            case ExpertStorage.SEPARATE:
                part_shape = (outputs // len(names), inputs)
                matrices = []
                for expert in range(experts):
                    own_names = [name.format(expert=expert) for name in names]
                    parts = [self._linear(name, part_shape, has_bias) for name in own_names]
                    matrices.append(LinearWeights.concatenate(parts))
                return LinearWeights.stack(matrices)

    def _fused(
        self, prefix: str, names: Sequence[str], widths: Sequence[int], has_bias: bool
    ) -> LinearWeights:
        """Projections of the hidden state as one, whether or not the checkpoint has fused them."""
        if len(names) == 1:
            widths = [sum(widths)]
        parts = [
            self._linear(f"{prefix}.{name}", (width, self._spec.hidden_size), has_bias)
            for name, width in zip(names, widths, strict=True)
        ]
        return LinearWeights.concatenate(parts)

    def _linear(self, name: str, shape: tuple[int, ...], has_bias: bool) -> LinearWeights:
        data = self._weights.take(f"{name}.weight", *shape)
        bias = self._weights.take(f"{name}.bias", *shape[:-1]) if has_bias else None
        return LinearWeights(data, bias)

    def _norm(self, name: str) -> Vector:
        return self._ops.pack_vector(self._norm_weight(name, self._spec.hidden_size))

    def _norm_weight(self, name: str, size: int) -> Tensor:
        return self._vector(f"{name}.weight", size) + self._spec.norm_offset

    def _vector(self, name: str, size: int) -> Tensor:
        """In float32, with the values that the model's dtype holds."""
        return self._weights.take(name, size).to(self._layout.dtype).float()

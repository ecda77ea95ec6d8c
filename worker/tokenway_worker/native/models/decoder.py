"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share, written over a backend's operations."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tokenway_worker.native.models.architecture import Architecture
from tokenway_worker.native.weights.sources import Weights

Packed = Any
"""Parameters in a backend's own layout."""
Rows = Any
"""A backend's activations: one row for each token of the step."""


class Operations(Protocol):
    def pack_vector(self, values: torch.Tensor) -> Packed: ...

    def pack_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Packed: ...

    def pack_gated(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Packed:
        """The gate's rows, followed by the up-projection's."""

    def embed(self, table: Packed) -> Rows: ...

    def rms_norm(self, x: Rows, scale: Packed) -> Rows: ...

    def linear(self, x: Rows, matrix: Packed) -> Rows: ...

    def add_linear(self, residual: Rows, x: Rows, matrix: Packed) -> Rows:
        """May overwrite `residual`."""

    def gated_linear(self, x: Rows, matrix: Packed) -> Rows:
        """silu(gate(x)) * up(x)"""

    def attention(self, qkv: Rows, layer: int, q_norm: Packed, k_norm: Packed) -> Rows:
        """Normalise heads if asked, rotate, write to the cache, and attend causally over it."""

    def project(self, x: Rows, matrix: Packed) -> Rows:
        """`linear`, in float32."""


@dataclass(frozen=True)
class _Layer:
    attention_norm: Packed
    qkv: Packed
    q_norm: Packed
    k_norm: Packed
    output: Packed
    mlp_norm: Packed
    gate_up: Packed
    down: Packed


class Transformer:
    def __init__(self, shape: Architecture, weights: Weights, ops: Operations) -> None:
        self._ops = ops
        table = weights.take("model.embed_tokens.weight", shape.vocab_size, shape.hidden_size)
        self._embedding = self._head = ops.pack_matrix(table)
        if not shape.tied_embeddings or "lm_head.weight" in weights:
            head = weights.take("lm_head.weight", shape.vocab_size, shape.hidden_size)
            if not torch.equal(head, table):
                self._head = ops.pack_matrix(head)
        self._layers = [_load_layer(shape, weights, ops, index) for index in range(shape.layers)]
        self._norm = ops.pack_vector(weights.take("model.norm.weight", shape.hidden_size))
        weights.check_all_taken()

    def hidden_states(self) -> Rows:
        ops = self._ops
        x = ops.embed(self._embedding)
        for index, layer in enumerate(self._layers):
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm), layer.qkv)
            attended = ops.attention(qkv, index, layer.q_norm, layer.k_norm)
            x = ops.add_linear(x, attended, layer.output)
            activated = ops.gated_linear(ops.rms_norm(x, layer.mlp_norm), layer.gate_up)
            x = ops.add_linear(x, activated, layer.down)
        return x

    def logits(self, x: Rows) -> Rows:
        return self._ops.project(self._ops.rms_norm(x, self._norm), self._head)


def _load_layer(shape: Architecture, weights: Weights, ops: Operations, index: int) -> _Layer:
    prefix = f"model.layers.{index}"

    def scale(name: str, size: int) -> Packed:
        return ops.pack_vector(weights.take(f"{prefix}.{name}.weight", size))

    def stacked(
        part: str, inputs: int, biased: bool, **outputs: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        names = {f"{prefix}.{part}.{name}_proj": size for name, size in outputs.items()}
        weight = torch.cat([weights.take(f"{n}.weight", size, inputs) for n, size in names.items()])
        biases = [weights.take(f"{n}.bias", size) for n, size in names.items() if biased]
        return weight, torch.cat(biases) if biased else None

    hidden, inner = shape.hidden_size, shape.intermediate_size
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    return _Layer(
        scale("input_layernorm", hidden),
        ops.pack_matrix(*stacked("self_attn", hidden, shape.qkv_bias, q=queries, k=keys, v=keys)),
        scale("self_attn.q_norm", shape.head_dim) if shape.qk_norm else None,
        scale("self_attn.k_norm", shape.head_dim) if shape.qk_norm else None,
        ops.pack_matrix(*stacked("self_attn", queries, shape.output_bias, o=hidden)),
        scale("post_attention_layernorm", hidden),
        ops.pack_gated(*stacked("mlp", hidden, shape.mlp_bias, gate=inner, up=inner)),
        ops.pack_matrix(*stacked("mlp", inner, shape.mlp_bias, down=hidden)),
    )

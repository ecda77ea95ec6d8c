"""The keys of `config.json` that mean the same in most families."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from tokenway.errors import ConfigError, quoted
from tokenway_worker.native.models.config import Config, unsupported
from tokenway_worker.native.models.rope import Rope
from tokenway_worker.native.models.rope_config import read_rope, rope_settings
from tokenway_worker.native.models.spec import (
    Activation,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Routing,
)

FULL = "full_attention"
SLIDING = "sliding_attention"

_MOST_LAYERS = 1024
_LARGEST_HEAD = 256
_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
}


def refuse_unknown_arithmetic(config: Config) -> None:
    """Refuse the keys with which transformers changes any family, and the engine does not."""
    config.refuse("per_layer_config", "use_bidirectional_attention")
    if config.get("is_causal") is False:
        raise unsupported("is_causal set to false")


def read_text_config(config: Config) -> Config:
    """The text half of a multimodal checkpoint."""
    text = config.section("text_config")
    refuse_unknown_arithmetic(text)
    if text.get("quantization_config") != config.get("quantization_config"):
        text.refuse("quantization_config")  # It is read from the top level.
    return text


def read_model(config: Config, layers: Iterable[LayerSpec]) -> ModelSpec:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError("config.json: num_key_value_heads must divide num_attention_heads")
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=read_head_dim(config),
        max_positions=config.count("max_position_embeddings", 2048),
        layers=tuple(layers),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        ties_embeddings=config.flag("tie_word_embeddings"),
    )


def read_layer_count(config: Config) -> int:
    count = config.count("num_hidden_layers")
    if count > _MOST_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {_MOST_LAYERS}")
    return count


def read_head_dim(config: Config) -> int:
    even_share = config.count("hidden_size") // config.count("num_attention_heads")
    head_dim = config.count("head_dim", even_share)
    if head_dim % 2 or head_dim > _LARGEST_HEAD:
        raise unsupported(f"a head_dim of {head_dim}, which is odd or above {_LARGEST_HEAD}")
    return head_dim


def read_attention(config: Config, rope: Rope | None = None) -> AttentionSpec:
    """Llama's attention without biases, and with Llama's RoPE unless it is given another."""
    scale = 1 / math.sqrt(read_head_dim(config))
    return AttentionSpec(scale, rope or read_whole_rope(config))


def read_biased_attention(config: Config, rope: Rope | None = None) -> AttentionSpec:
    """Llama's attention, in which `attention_bias` gives all four projections a bias."""
    has_bias = config.flag("attention_bias")
    return replace(read_attention(config, rope), has_qkv_bias=has_bias, has_output_bias=has_bias)


def read_whole_rope(config: Config, layer_type: str | None = None) -> Rope:
    """The RoPE of a family that rotates all of a head."""
    rope = read_rope(rope_settings(config, layer_type), read_head_dim(config))
    if rope.rotated_share != 1:
        raise unsupported("partial_rotary_factor in this family")
    return rope


def read_layer_types(
    config: Config, is_other: Callable[[int], bool], other: str = SLIDING
) -> list[str]:
    """`FULL` or `other` for each layer. Older files list none, and then `is_other` decides."""
    count = read_layer_count(config)
    if not config.has("layer_types"):
        return [other if is_other(index) else FULL for index in range(count)]
    types = [str(entry) for entry in config.entries("layer_types", count)]
    for layer_type in types:
        if layer_type not in (FULL, other):
            raise unsupported(f"{quoted(layer_type)} in layer_types")
    return types


def with_window(attention: AttentionSpec, config: Config, layer_type: str) -> AttentionSpec:
    if layer_type == FULL:
        return attention
    return replace(attention, window=config.optional_count("sliding_window"))


def read_mlp(config: Config, key: str = "hidden_act", default: str = "silu") -> MlpSpec:
    name = str(config.get(key) or default)
    if name not in _ACTIVATIONS:
        raise unsupported(f"{key} {quoted(name)}")
    return MlpSpec(config.count("intermediate_size"), _ACTIVATIONS[name])


def read_sparse_layers(config: Config, dense: MlpSpec, experts: MlpSpec) -> list[MlpSpec]:
    """Each layer's MLP, in the families that may leave some layers dense."""
    step = config.count("decoder_sparse_step", 1)
    mlps = []
    for index in range(read_layer_count(config)):
        is_dense = (index + 1) % step != 0 or index in config.entries("mlp_only_layers")
        mlps.append(dense if is_dense else experts)
    return mlps


def read_routing(config: Config) -> Routing:
    key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    routing = Routing(config.count(key), config.count("num_experts_per_tok"))
    if routing.experts_per_token > routing.experts:
        raise config.invalid("num_experts_per_tok", f"at most {key}")
    return routing

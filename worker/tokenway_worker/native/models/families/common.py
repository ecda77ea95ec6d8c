"""The keys of `config.json` that mean the same in most families."""

import math
from collections.abc import Iterable

from tokenway.errors import ConfigError, quoted
from tokenway_worker.native.models.config import Config, unsupported
from tokenway_worker.native.models.rope import LinearScaling, Llama3Scaling, Rope, Scaling
from tokenway_worker.native.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec


def read_model(config: Config, layers: Iterable[LayerSpec]) -> ModelSpec:
    heads = config.count("num_attention_heads")
    spec = ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=read_head_dim(config),
        max_positions=config.count("max_position_embeddings", 2048),
        layers=tuple(layers),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        ties_embeddings=config.flag("tie_word_embeddings"),
    )
    if spec.heads % spec.kv_heads or spec.head_dim % 2:
        raise ConfigError(
            "config.json: num_key_value_heads must divide num_attention_heads, "
            "and head_dim must be even"
        )
    return spec


def read_head_dim(config: Config) -> int:
    even_share = config.count("hidden_size") // config.count("num_attention_heads")
    return config.count("head_dim", even_share)


def read_attention(config: Config) -> AttentionSpec:
    return AttentionSpec(scale=1 / math.sqrt(read_head_dim(config)), rope=_read_rope(config))


def read_mlp(config: Config) -> MlpSpec:
    if config.get("hidden_act") not in (None, "silu"):
        raise unsupported(f"hidden_act {quoted(config.get('hidden_act'))}")
    return MlpSpec(config.count("intermediate_size"))


def _read_rope(config: Config) -> Rope:
    values = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        section = config.section(key)
        if section.has("type"):  # Older checkpoints call it that.
            values["rope_type"] = section.get("type")
        values.update(section.values)
    settings = Config(values)
    if settings.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor")
    return Rope(settings.number("rope_theta", 10000), _read_scaling(settings))


def _read_scaling(settings: Config) -> Scaling | None:
    match settings.get("rope_type"):
        case None | "default":
            return None
        case "linear":
            return LinearScaling(settings.number("factor"))
        case "llama3":
            return Llama3Scaling(
                settings.number("factor"),
                settings.number("low_freq_factor"),
                settings.number("high_freq_factor"),
                settings.number("original_max_position_embeddings"),
            )
        case other:
            raise unsupported(f"the RoPE type {quoted(other)}")

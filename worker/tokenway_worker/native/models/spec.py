"""A model's shape, read from its `config.json`. What the engine cannot compute is refused here."""

from dataclasses import dataclass
from typing import Any

from tokenway.errors import ConfigError, quoted

_FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"
    settings: tuple[float, ...] = ()
    """In the order of `_ROPE_SETTINGS`."""


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: Rope
    max_positions: int
    sliding_window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False

    @property
    def group(self) -> int:
        """Query heads that share a KV head."""
        return self.heads // self.kv_heads


def read_architecture(config: dict[str, Any]) -> Architecture:
    family = _family(config)
    if config.get("quantization_config"):
        raise _unsupported("quantized weights (quantization_config)")
    if config.get("hidden_act", "silu") != "silu":
        raise _unsupported(f"hidden_act {quoted(config['hidden_act'])}")
    hidden_size, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    attention_bias = family in ("llama", "qwen3") and _flag(config, "attention_bias")
    architecture = Architecture(
        vocab_size=_count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_count(config, "intermediate_size"),
        layers=_count(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=_count(config, "num_key_value_heads", heads),
        head_dim=_count(config, "head_dim", 128 if family == "qwen3" else hidden_size // heads),
        norm_epsilon=_positive(config, "rms_norm_eps", 1e-6),
        rope=_rope(config),
        max_positions=_count(config, "max_position_embeddings", 2048),
        sliding_window=_sliding_window(config, family),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and _flag(config, "mlp_bias"),
        qk_norm=family == "qwen3",
        tied_embeddings=_flag(config, "tie_word_embeddings"),
    )
    if heads % architecture.kv_heads or architecture.head_dim % 2:
        raise ConfigError(
            "config.json: num_key_value_heads must divide num_attention_heads, "
            "and head_dim must be even"
        )
    return architecture


def context_length(architecture: Architecture, wanted: int | None) -> int:
    """Within its window, sliding attention is ordinary attention."""
    window = architecture.sliding_window or architecture.max_positions
    if wanted is None:
        return min(window, architecture.max_positions)
    if wanted > architecture.max_positions:
        raise ConfigError(
            f"max_model_len is {wanted}, but the model's max_position_embeddings is "
            f"{architecture.max_positions}"
        )
    if wanted > window:
        raise _unsupported(f"a max_model_len above the model's sliding_window of {window}")
    return wanted


def _unsupported(what: str) -> ConfigError:
    return ConfigError(f"the native engine does not support {what}; use --engine vllm")


def _family(config: dict[str, Any]) -> str:
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise _unsupported("a model that needs its own code (auto_map)")
    names = config.get("architectures")
    if not names and config.get("model_type") in _FAMILIES.values():
        return str(config["model_type"])
    if not isinstance(names, list) or not names or str(names[0]) not in _FAMILIES:
        raise _unsupported(f"the architecture {quoted(names or config.get('model_type'))}")
    return _FAMILIES[names[0]]


def _rope(config: dict[str, Any]) -> Rope:
    settings = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        given = config.get(key) or {}
        if not isinstance(given, dict):
            raise ConfigError(f"config.json: {key} must be an object")
        # Older checkpoints call the kind `type`.
        settings |= ({"rope_type": given["type"]} if "type" in given else {}) | given
    kind = str(settings.get("rope_type") or "default")
    if kind not in _ROPE_SETTINGS:
        raise _unsupported(f"the RoPE type {quoted(kind)}")
    if settings["partial_rotary_factor"] not in (None, 1):
        raise _unsupported("partial_rotary_factor")
    values = tuple(_positive(settings, name) for name in _ROPE_SETTINGS[kind])
    return Rope(_positive(settings, "rope_theta", 10000), kind, values)


def _sliding_window(config: dict[str, Any], family: str) -> int | None:
    slides = family == "mistral" or (family != "llama" and _flag(config, "use_sliding_window"))
    if not slides or config.get("sliding_window", 4096) is None:
        return None
    return _count(config, "sliding_window", 4096)


def _flag(config: dict[str, Any], key: str) -> bool:
    if config.get(key) not in (None, False, True):
        raise ConfigError(f"config.json: {key} must be true or false, not {quoted(config[key])}")
    return bool(config.get(key))


def _positive(config: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 2**62:
        raise ConfigError(f"config.json: {key} must be a number above 0, not {quoted(value)}")
    return float(value)


def _count(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = _positive(config, key, default)
    if not value.is_integer():
        raise ConfigError(f"config.json: {key} must be a whole number, not {value}")
    return int(value)

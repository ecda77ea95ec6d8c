"""Reading RoPE from a `config.json`, in the spelling of transformers 4 or of transformers 5."""

import math
from dataclasses import replace

from tokenway.errors import quoted
from tokenway_worker.native.models.config import Config, unsupported
from tokenway_worker.native.models.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rope,
    YarnScaling,
)

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_UNSUPPORTED_KEYS = ("alpha", "short_mscale", "long_mscale", "llama_4_scaling_beta")


def rope_settings(config: Config, layer_type: str | None = None) -> Config:
    """The keys about RoPE, from wherever the file has them.

    A family whose kinds of layer have their own RoPE names the kind. `rope_scaling` then applies
    to full attention alone.
    """
    sections = [config.section("rope_parameters")]
    if layer_type:
        if sections[0].has("rope_type") or sections[0].has("rope_theta"):
            raise config.invalid("rope_parameters", "keyed by layer type in this family")
        sections = [sections[0].section(layer_type)]
    if layer_type in (None, "full_attention"):
        sections.append(config.section("rope_scaling"))
    shared_keys = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
    values = {key: config.get(key) for key in shared_keys}
    for section in sections:
        if section.has("type"):  # Older checkpoints call it that.
            values["rope_type"] = section.get("type")
        values.update(section.values)
    if layer_type is None and config.has(_ORIGINAL_LENGTH):  # It wins in transformers too.
        values[_ORIGINAL_LENGTH] = config.get(_ORIGINAL_LENGTH)
    return Config(values)


def read_rope(settings: Config, head_dim: int) -> Rope:
    settings.refuse(*_UNSUPPORTED_KEYS)
    if any(isinstance(value, dict) for value in settings.values.values()):
        raise unsupported("rope_parameters by layer type in this family")
    share = settings.number("partial_rotary_factor", 1)
    rope = Rope(settings.number("rope_theta", 10000), rotated_share=share)
    dims = rope.rotated_dims(head_dim)
    if share != 1 and dims not in range(2, head_dim + 1, 2):
        raise settings.invalid("partial_rotary_factor", "an even part of a head's dimensions")
    match settings.get("rope_type"):
        # Dynamic scaling begins beyond max_position_embeddings, which no sequence passes.
        case None | "default" | "dynamic":
            return rope
        case "linear":
            return replace(rope, scaling=LinearScaling(settings.number("factor")))
        case "llama3":
            return _with_llama3(rope, settings)
        case "yarn":
            return _with_yarn(rope, settings)
        case "longrope":
            return _with_long_rope(rope, settings, dims // 2)
        case other:
            raise unsupported(f"the RoPE type {quoted(other)}")


def _with_llama3(rope: Rope, settings: Config) -> Rope:
    scaling = Llama3Scaling(
        settings.number("factor"),
        settings.number("low_freq_factor"),
        settings.number("high_freq_factor"),
        _original_length(settings),
    )
    return replace(rope, scaling=scaling)


def _with_yarn(rope: Rope, settings: Config) -> Rope:
    if rope.theta == 1:
        raise settings.invalid("rope_theta", "above 1")
    factor = _factor(settings)
    scaling = YarnScaling(
        factor,
        settings.number("beta_fast", 32),
        settings.number("beta_slow", 1),
        _original_length(settings),
        settings.with_defaults(truncate=True).flag("truncate"),
    )
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        amplitude = 1 + growth * settings.number("mscale")
        amplitude /= 1 + growth * settings.number("mscale_all_dim")
    return replace(rope, scaling=scaling, amplitude=settings.number("attention_factor", amplitude))


def _with_long_rope(rope: Rope, settings: Config, pairs: int) -> Rope:
    original_length = _original_length(settings)
    scaling = LongRopeScaling(
        settings.numbers("short_factor", pairs),
        settings.numbers("long_factor", pairs),
        original_length,
    )
    amplitude = math.sqrt(1 + math.log(max(_factor(settings), 1), max(original_length, 2)))
    return replace(rope, scaling=scaling, amplitude=settings.number("attention_factor", amplitude))


def _original_length(settings: Config) -> float:
    if settings.has(_ORIGINAL_LENGTH):
        return settings.number(_ORIGINAL_LENGTH)
    return settings.number("max_position_embeddings")


def _factor(settings: Config) -> float:
    if settings.has("factor"):
        return settings.number("factor")
    return settings.number("max_position_embeddings") / _original_length(settings)

"""Finding the `hf_overrides` that do not do what their author meant."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import structlog

from tokenway.errors import ConfigError

log = structlog.get_logger()

_Config = Mapping[str, Any]
_Reader = Callable[[_Config], object]
_TEXT = "text_config"
_READ_ELSEWHERE = {"eos_token_id", "dtype", "torch_dtype"}


def unused_overrides(stored: _Config, config: _Config, read_model: _Reader) -> dict[str, str]:
    """The options that have no effect, each with the reason.

    `config` is `stored` with the overrides. Whatever `read_model` refuses is left to others.
    """
    reasons = {}
    for key, without in _without_each_new_key(stored, config):
        with contextlib.suppress(ConfigError):
            if read_model(without) == read_model(config):
                is_misplaced = _TEXT in stored and not key.startswith(_TEXT)
                reason = f"unused outside {_TEXT}" if is_misplaced else "unused"
                reasons[f"hf_overrides.{key}"] = reason
    return reasons


def warn_of_mistaken_overrides(stored: _Config, config: _Config, read_model: _Reader) -> None:
    for option, reason in unused_overrides(stored, config, read_model).items():
        log.warning("option has no effect", option=option, reason=reason)
    if _rope_theta(stored) and not _rope_theta(config):
        log.warning(
            "hf_overrides removes the checkpoint's rope_theta, so the family's default applies",
            removed=_rope_theta(stored),
        )


def _without_each_new_key(stored: _Config, config: _Config) -> Iterator[tuple[str, _Config]]:
    known = stored.keys() | _READ_ELSEWHERE
    if config.get("architectures") != stored.get("architectures"):
        known.discard("architectures")  # It chooses the family only without a known model_type.
    for key in sorted(config.keys() - known):
        yield key, {name: value for name, value in config.items() if name != key}
    if isinstance(stored.get(_TEXT), dict) and isinstance(config[_TEXT], dict):
        for key, without in _without_each_new_key(stored[_TEXT], config[_TEXT]):
            yield f"{_TEXT}.{key}", {**config, _TEXT: without}


def _rope_theta(config: _Config) -> object:
    sections = (config, config.get("rope_parameters"), config.get("rope_scaling"))
    thetas = (section.get("rope_theta") for section in sections if isinstance(section, dict))
    return next(filter(None, thetas), None)

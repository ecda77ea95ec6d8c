"""Engine options from files and flags: merging them, and remembering where each came from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenway.errors import ConfigError, printable, quoted
from tokenway_common.config.engine import peer_options
from tokenway_common.config.engine.options import EngineOptions, SamplingDefaults
from tokenway_common.config.reading.files import as_object, read_json
from tokenway_common.config.reading.suggestions import describe, nearest

FLAGS = "command line"
Rename = Callable[[str, Any], tuple[str, Any]]


@dataclass(frozen=True)
class Setting:
    """One option as the user wrote it."""

    key: str
    value: Any
    origin: str
    key_path: str = ""
    """Where it stands in a deployment file."""

    @property
    def place(self) -> str:
        key = self.key_path or self.key
        return f"{self.origin}: {key if key.isprintable() else quoted(key)}"


Layer = Sequence[Setting]


@dataclass(frozen=True)
class ResolvedOptions:
    options: EngineOptions
    origins: dict[str, str]
    neutral: dict[str, Setting] = field(default_factory=dict)
    """Options of other engines, set to a value that asks for nothing."""

    def inactive(self, device: str) -> dict[str, str]:
        why = "the native engine lacks it, and this value asks for nothing"
        return self.options.inactive(device) | dict.fromkeys(self.neutral, why)


def layer_of(values: Mapping[str, Any], origin: str) -> Layer:
    return [Setting(key, value, origin) for key, value in values.items()]


def read_sidecar(path: Path) -> Layer:
    return sidecar_layer(read_json(path), path)


def sidecar_layer(content: object, path: Path) -> Layer:
    values = as_object(content, path)
    values.pop("$schema", None)  # For editors.
    return layer_of(values, printable(path))


def merge_layers(
    layers: Iterable[Layer], problems: list[str], rename: Rename = lambda *same: same
) -> tuple[dict[str, Any], dict[str, Setting]]:
    """Values and their sources by option name. A later layer beats an earlier one, key by key."""
    values: dict[str, Any] = {}
    sources: dict[str, Setting] = {}
    for layer in layers:
        seen: dict[str, Setting] = {}
        for setting in layer:
            name, value = rename(option_name(setting.key), setting.value)
            if name in seen and values[name] != value:
                earlier = seen[name].key_path or seen[name].key
                problems.append(f"{setting.place}: contradicts {earlier}, the same option")
            values[name] = value
            sources[name] = seen[name] = setting
    return values, sources


def option_name(key: str) -> str:
    return key.removeprefix("--").replace("-", "_")


def resolve_options(layers: Sequence[Layer]) -> ResolvedOptions:
    """Validate the native engine's options, reporting all problems together."""
    problems: list[str] = []
    values, sources = merge_layers(layers, problems, peer_options.translate)
    neutral = {}
    for name in [name for name in values if name not in EngineOptions.model_fields]:
        value = values.pop(name)
        if name not in peer_options.NEUTRAL_VALUES:
            problems.append(f"{sources[name].place}: {_unknown(name, value)}")
        elif value is None or peer_options.is_neutral(name, value):
            neutral[name] = sources[name]
        else:
            problems.append(
                f"{sources[name].place}: the native engine does not support {quoted(value)}; "
                "use --engine vllm or --engine sglang"
            )
    values = {name: value for name, value in values.items() if value is not None}
    problems += _overridden_problems(layers, sources)
    try:
        options = EngineOptions(**values)
    except ValidationError as error:
        raise ConfigError(*problems, *_explain(error, sources)) from None
    if problems:
        raise ConfigError(*problems)
    return ResolvedOptions(options, {name: sources[name].origin for name in values}, neutral)


def _overridden_problems(layers: Sequence[Layer], winners: dict[str, Setting]) -> list[str]:
    """A wrong value is wrong even while a flag hides it."""
    problems = []
    for setting in (setting for layer in layers for setting in layer):
        name, value = peer_options.translate(option_name(setting.key), setting.value)
        hidden = winners[name].origin != setting.origin
        if hidden and name in EngineOptions.model_fields and value is not None:
            try:
                EngineOptions(**{name: value})
            except ValidationError as error:
                problems += _explain(error, {name: setting})
    return problems


def _unknown(name: str, value: object) -> str:
    if name in peer_options.MISLEADING:
        return peer_options.MISLEADING[name]
    if name in SamplingDefaults.model_fields:
        return "is a sampling default; put it inside override_generation_config"
    valid = [*EngineOptions.model_fields, *peer_options.SGLANG_NAMES, *peer_options.NEUTRAL_VALUES]
    if isinstance(value, dict) and (inner := [key for key in value if option_name(key) in valid]):
        return f"unknown option; {', '.join(inner)} must stand at the top level, not inside it"
    return f"unknown option{nearest(name, valid) or '; docs/configuration.md lists them'}"


def _explain(error: ValidationError, sources: dict[str, Setting]) -> list[str]:
    problems = []
    for detail in error.errors():
        if not detail["loc"]:
            origins = dict.fromkeys(source.origin for source in sources.values())
            problems.append(f"{', '.join(origins)}: {describe(detail)}")
            continue
        name, *inner = map(str, detail["loc"])
        cause = describe(detail)
        if detail["type"] == "extra_forbidden":
            cause = f"unknown key{nearest(inner[-1], SamplingDefaults.model_fields)}"
            if inner[-1] in EngineOptions.model_fields:
                cause = "must stand at the top level"
        problems.append(f"{'.'.join([sources[name].place, *inner])}: {cause}")
    return problems

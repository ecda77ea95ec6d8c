"""Checking a sidecar against the installed engine's own argument class."""

import dataclasses
import json
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pydantic

from tokenway.errors import ConfigError, quoted
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.config.engine.sidecar import (
    Layer,
    Rename,
    Setting,
    merge_layers,
    resolve_options,
)
from tokenway_common.config.reading.suggestions import describe, nearest

# What the worker itself acts on, whichever engine runs the model.
_SHARED = (
    "served_model_name",
    "tokenizer",
    "chat_template",
    "revision",
    "download_dir",
    "hf_overrides",
    "generation_config",
    "override_generation_config",
    "device",
)
Objection = tuple[Callable[[Any], object], str]
"""A test of whether a value would break the worker's contract, and the reason."""

ONE_MACHINE = "a worker owns all of its engine's processes, on one machine; add replicas instead"
ONLY_GENERATION = "a worker generates text"
MODEL_IN_SIDECAR: Objection = (lambda value: True, "name the model on the command line")
_COMMON_OBJECTIONS: dict[str, Objection] = {
    "nnodes": (lambda value: value != 1, ONE_MACHINE),
    "node_rank": (bool, ONE_MACHINE),
    "skip_tokenizer_init": (bool, "constraints need the tokenizer"),
    "stream_interval": (lambda value: value != 1, "a worker never holds a token back"),
}


@dataclass(frozen=True)
class Dialect:
    """One engine's arguments."""

    argument_class: type
    objections: Mapping[str, Objection]
    rename: Rename = lambda *same: same
    shared_names: Mapping[str, str] = field(default_factory=dict)
    """The engine's own names for shared options."""
    nested_classes: Mapping[str, type] = field(default_factory=dict)
    """For arguments that are declared as plain mappings."""
    inactive: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Arguments:
    for_engine: dict[str, Any]
    shared: EngineOptions
    inactive: dict[str, str]


def check_against(dialect: Dialect, layers: Sequence[Layer]) -> Arguments:
    problems: list[str] = []
    values, sources = merge_layers(layers, problems, dialect.rename)
    hints, for_engine, shared = _hints(dialect.argument_class), {}, []
    objections = {**_COMMON_OBJECTIONS, **dialect.objections}
    for name, value in values.items():
        place, common = sources[name].place, dialect.shared_names.get(name, name)
        objects, reason = objections.get(name, (lambda value: False, ""))
        if value is None and name in hints:
            continue
        if common in _SHARED:
            shared.append(
                Setting(common, value, sources[name].origin, sources[name].key_path or name)
            )
        if name == "dtype" and isinstance(value, str):
            value = value.lower()
        if objects(value):
            problems.append(f"{place}: {reason}")
        elif name in hints and name not in ("served_model_name", "chat_template"):
            known = dialect.nested_classes.get(name, hints[name])
            try:
                if unknown := list(_unknown_keys(known, value, place)):
                    raise ConfigError(*unknown)
                for_engine[name] = _convert(hints[name], value, place)
            except ConfigError as error:
                problems += error.problems
        elif common not in _SHARED:
            problems.append(f"{place}: unknown option{nearest(name, hints)}")
    try:
        options = resolve_options([shared]).options
    except ConfigError as error:
        raise ConfigError(*dict.fromkeys([*problems, *error.problems])) from None
    if problems:
        raise ConfigError(*problems)
    return Arguments(
        for_engine, options, {n: why for n, why in dialect.inactive.items() if n in values}
    )


def _hints(holder: type) -> dict[str, Any]:
    """By field. An annotation that resolves only for type checkers allows anything."""
    names = getattr(holder, "__struct_fields__", None) or [
        f.name for f in dataclasses.fields(holder) if f.init
    ]
    hints = dict.fromkeys((name for name in names if not name.startswith("_")), Any)
    for owner in reversed(holder.__mro__):
        for name, annotation in getattr(owner, "__annotations__", {}).items():
            if name in hints:
                single = type("Field", (), {"__annotations__": {name: annotation}})
                try:
                    scope = vars(sys.modules[owner.__module__])
                    hints[name] = typing.get_type_hints(single, scope, include_extras=True)[name]
                except (NameError, TypeError, AttributeError):
                    hints[name] = Any
    return hints


def _unknown_keys(hint: Any, value: object, place: str) -> Iterator[str]:
    holders = [
        each
        for each in (hint, *typing.get_args(hint))
        if isinstance(each, type) and dataclasses.is_dataclass(each)
    ]
    if holders and isinstance(value, dict):
        hints = _hints(holders[0])
        for key, inner in value.items():
            if key in hints:
                yield from _unknown_keys(hints[key], inner, f"{place}.{key}")
            else:
                yield f"{place}.{key}: unknown key{nearest(key, hints)}"


def _convert(hint: Any, value: Any, place: str) -> Any:
    """As JSON, so that a mapping may stand for a class and text for an enum, but not "1" for 1."""
    for metadata in getattr(hint, "__metadata__", ()):
        choices = getattr(metadata, "choices", None)
        if choices and isinstance(value, str) and value not in choices:
            raise ConfigError(
                f"{place}: must be one of {', '.join(map(str, choices))}, not {quoted(value)}"
            )
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    settings = pydantic.ConfigDict(arbitrary_types_allowed=True)
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(tuple[hint], config=settings)
        # Inside a class its own validators decide, which often take more than the annotation says.
        return adapter.validate_json(json.dumps([value]), strict=not isinstance(value, dict))[0]
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        inner = [
            str(key)
            for key in detail["loc"][1:]
            if isinstance(value, dict) and f'"{key}"' in json.dumps(value)
        ]
        raise ConfigError(f"{'.'.join([place, *inner])}: {describe(detail)}") from None
    except (pydantic.PydanticUserError, NotImplementedError):
        return value  # pydantic cannot describe this type, so the engine checks it at start.

"""A YAML or JSON file as plain values that know where they stand."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tokenway.errors import ConfigError, printable, quoted
from tokenway_common.config.reading.files import read_text
from tokenway_common.config.reading.strict_json import JsonError, parse_json
from tokenway_common.link import limits

YAML_BYTES = 256 * 2**10
MAX_VALUES = 50_000
"""After aliases are expanded."""
KeyPath = tuple[str | int, ...]
_CORE = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Node:
    value: Any
    file: Path | None = None
    """None for a value that came from Python."""
    path: KeyPath = ()
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def __getitem__(self, key: str | int) -> "Node":
        """The value is None if there is nothing under `key`."""
        value = None
        if isinstance(self.value, dict):
            value = self.value.get(key)
        elif isinstance(self.value, list) and isinstance(key, int):
            value = self.value[key]
        return Node(value, self.file, (*self.path, key), self.lines)

    def items(self) -> Iterator[tuple[str, "Node"]]:
        """A mapping's entries, without those that are null."""
        if not isinstance(self.value, dict | None):
            raise ConfigError(f"{self.place}: must be a mapping, not {quoted(self.value)}")
        return ((str(k), self[k]) for k, value in (self.value or {}).items() if value is not None)

    def elements(self) -> list["Node"]:
        """A single item stands for a list of one."""
        if isinstance(self.value, list):
            return [self[index] for index in range(len(self.value))]
        return [] if self.value is None else [self]

    @property
    def origin(self) -> str:
        if self.file is None:
            return "Python"
        known = (self.path[:length] for length in range(len(self.path), -1, -1))
        line = next((self.lines[path] for path in known if path in self.lines), None)
        return printable(self.file) + (f":{line}" if line else "")

    @property
    def key_path(self) -> str:
        parts = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        return "".join(parts).removeprefix(".")

    @property
    def place(self) -> str:
        return f"{self.origin}: {self.key_path}" if self.path else self.origin


def read_document(path: Path) -> Node:
    text = read_text(path, YAML_BYTES)
    is_json = path.suffix.lower() == ".json"
    try:
        strict = parse_json(text) if is_json else None
    except JsonError as error:
        raise ConfigError(f"{printable(path)}: {error}") from None
    reader = _YamlReader(path)
    try:
        # JSON is YAML, which gives it line numbers, but YAML allows no tabs for indentation.
        value = reader.read(text.replace("\t", " ") if is_json else text)
    except ConfigError:
        if not is_json:
            raise
    return Node(strict if is_json else value, path, (), reader.lines)


class _YamlReader:
    """Builds only mappings, lists and scalars, so a file can make no object and run no code."""

    def __init__(self, path: Path) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._name = printable(path)
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = 2 * limits.JSON_DEPTH
        self._values = 0

    def read(self, text: str) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                roots = [r for r in self._yaml.compose_all(text) if r.tag != f"{_CORE}null"]
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            cause = ", ".join(str(part) for part in (error.context, error.problem) if part)
            if "\\t" in cause:
                cause = "YAML allows no tab here; use spaces"
            place = (
                f"{self._name}:{mark.line + 1}: column {mark.column + 1}" if mark else self._name
            )
            raise ConfigError(f"{place}: invalid YAML: {cause}") from None
        except (YAMLError, RecursionError, ValueError, AssertionError) as error:
            raise ConfigError(f"{self._name}: invalid YAML: {str(error).splitlines()[0]}") from None
        if not roots:
            raise ConfigError(f"{self._name}: the file is empty but for comments")
        if len(roots) > 1:
            raise self._error(roots[1], "a second YAML document starts here; a file holds one")
        return self._build(roots[0], (), 0)

    def _build(self, node: Any, path: KeyPath, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(node, f"aliases expand to more than the limit of {MAX_VALUES} values")
        if depth > limits.JSON_DEPTH:
            raise self._error(node, f"nested deeper than {limits.JSON_DEPTH} levels")
        self.lines.setdefault(path, node.start_mark.line + 1)
        kind = str(node.tag).removeprefix(_CORE)
        if isinstance(node, nodes.MappingNode) and kind == "map":
            return self._mapping(node, path, depth)
        if isinstance(node, nodes.SequenceNode) and kind == "seq":
            return [self._build(item, (*path, n), depth + 1) for n, item in enumerate(node.value)]
        if isinstance(node, nodes.ScalarNode) and kind in ("str", "timestamp", "value"):
            return node.value
        if isinstance(node, nodes.ScalarNode) and kind in ("null", "bool", "int", "float"):
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise self._error(node, f"{quoted(node.value)} is not a valid {kind}") from None
        raise self._error(node, f"the tag {quoted(str(node.tag))} is not allowed")

    def _mapping(self, node: Any, path: KeyPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        sources: list[Any] = []
        for key, value in node.value:
            if key.tag == f"{_CORE}merge":
                sources += value.value if isinstance(value, nodes.SequenceNode) else [value]
            elif not isinstance(key, nodes.ScalarNode):
                raise self._error(key, "a key must be plain text")
            elif key.value in own:
                raise self._error(key, f"the key {quoted(key.value)} is given twice")
            else:
                self.lines.setdefault((*path, key.value), key.start_mark.line + 1)
                own[key.value] = self._build(value, (*path, key.value), depth + 1)
        for source in sources:
            if not isinstance(merged := self._build(source, path, depth + 1), dict):
                raise self._error(source, "only a mapping can be merged with <<")
            own = merged | own
        return own

    def _error(self, node: Any, cause: str) -> ConfigError:
        return ConfigError(f"{self._name}:{node.start_mark.line + 1}: {cause}")

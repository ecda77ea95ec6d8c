"""Reading a configuration file, with a limit on its size and its name in every error."""

import json
from pathlib import Path
from typing import Any

from tokenway.errors import ConfigError, printable
from tokenway_common.config.reading.strict_json import JsonError, parse_json

CONFIG_BYTES = 2**20
_JSON_KINDS = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}


def read_text(path: Path, limit: int = CONFIG_BYTES) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    name = printable(path)
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{name}: {(error.strerror or 'cannot be read').lower()}") from None
    if len(content) > limit:
        raise ConfigError(f"{name}: is larger than the limit of {limit} bytes")
    try:
        text = content.decode(json.detect_encoding(content)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{name}: line {line}: not valid {error.encoding.upper()}; save it in UTF-8 encoding"
        ) from None
    if not text.strip():
        raise ConfigError(f"{name}: the file is empty")
    return text


def read_json(path: Path, limit: int = CONFIG_BYTES, *, lenient: bool = False) -> Any:
    """The value in a JSON file. `lenient` is as in `parse_json`."""
    try:
        return parse_json(read_text(path, limit), lenient=lenient)
    except JsonError as error:
        raise ConfigError(f"{printable(path)}: {error}") from None


def as_object(value: object, path: Path) -> dict[str, Any]:
    """The content of the file at `path`, which must be a JSON object."""
    if not isinstance(value, dict):
        kind = _JSON_KINDS.get(type(value), "a number")
        raise ConfigError(f"{printable(path)}: the top level must be a JSON object, not {kind}")
    return value

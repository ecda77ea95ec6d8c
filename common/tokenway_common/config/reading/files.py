"""Reading configuration files, whichever editor or shell wrote them."""

import codecs
import contextlib
import json
from pathlib import Path
from typing import Any

from tokenway.errors import ConfigError, printable
from tokenway_common.config.reading.strict_json import JsonError, parse_json

CONFIG_BYTES = 2**20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_KINDS = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}


def read_text(path: Path, limit: int = CONFIG_BYTES) -> str:
    name = printable(path)
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except IsADirectoryError:
        raise ConfigError(f"{name}: is a directory, not a file") from None
    except OSError as error:
        raise ConfigError(f"{name}: {(error.strerror or 'cannot be read').lower()}") from None
    if len(content) > limit:
        raise ConfigError(f"{name}: is larger than the limit of {limit} bytes")
    try:
        text = content.decode(_encoding(content)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{name}: line {line}: not valid {error.encoding.upper()}; save it in UTF-8 encoding"
        ) from None
    if not text.strip():
        raise ConfigError(f"{name}: the file is empty")
    return text


def read_json(path: Path, limit: int = CONFIG_BYTES, *, lenient: bool = False) -> Any:
    """`lenient` takes what Python's own writer makes, such as `Infinity` in a checkpoint."""
    text = read_text(path, limit)
    if lenient:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    try:
        return parse_json(text)
    except JsonError as error:
        raise ConfigError(f"{printable(path)}: {error}") from None


def as_object(value: object, path: Path) -> dict[str, Any]:
    if not isinstance(value, dict):
        kind = _JSON_KINDS.get(type(value), "a number")
        raise ConfigError(f"{printable(path)}: the top level must be a JSON object, not {kind}")
    return value


def _encoding(content: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of its first ASCII character.
    if len(content) >= 4 and (content[0] == 0) != (content[1] == 0):
        return "utf-16-be" if content[0] == 0 else "utf-16-le"
    return "utf-8"

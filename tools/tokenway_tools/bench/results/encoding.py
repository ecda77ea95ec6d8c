"""The one encoder of results. Any Python value becomes strict JSON, so no finished run is lost."""

import argparse
import base64
import dataclasses
import datetime
import decimal
import enum
import json
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Set

import pydantic

from tokenway.errors import printable

_MAX_DEPTH = 48
_LONGEST_INTEGER_BITS = 4096  # Python refuses to print or parse much longer ones in decimal.

Json = bool | int | float | str | list["Json"] | dict[str, "Json"] | None
_Parents = tuple[int, ...]
"""The ids of the containers around a value."""


def encode(value: object) -> str:
    return json.dumps(_plain(value, ()), allow_nan=False, indent=1) + "\n"


def _plain(value: object, parents: _Parents) -> Json:
    if id(value) in parents:
        return f"<cycle back to a {type(value).__name__}>"
    if len(parents) >= _MAX_DEPTH:
        return f"<nested deeper than {_MAX_DEPTH} levels>"
    try:
        return _convert(value, (*parents, id(value)))
    except Exception as error:  # An object's own methods may raise anything.
        return printable(f"<{type(value).__name__} that raised {type(error).__name__}>")


def _convert(value: object, parents: _Parents) -> Json:
    match value:
        case None | bool():
            return value
        case enum.Enum():
            return _plain(value.value if isinstance(value.value, str) else value.name, parents)
        case str():
            return printable(value)
        case os.PathLike():
            return printable(os.fsdecode(value))
        case bytes() | bytearray() | memoryview():
            return _bytes(bytes(value))
        case numbers.Integral():
            return _integer(int(value))
        case numbers.Real() | decimal.Decimal():
            return _real(float(value))
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
        case type():
            return printable(f"{value.__module__}.{value.__qualname__}")
        case complex() | range():
            return str(value)
    return _convert_container(value, parents)


def _convert_container(value: object, parents: _Parents) -> Json:
    if (fields := _fields(value)) is not None:
        return _mapping(fields, parents)
    if isinstance(value, Set):
        return sorted((_plain(each, parents) for each in value), key=_numbers_first)
    if isinstance(value, list | tuple):
        return [_plain(each, parents) for each in value]
    kind = type(value)
    if kind.__module__.partition(".")[0] in ("numpy", "torch"):
        # Arrays, tensors and their scalars; then dtypes and devices, whose text is their meaning.
        return _plain(value.tolist() if hasattr(value, "tolist") else str(value), parents)
    # Not its repr, which may be huge or hold a secret.
    return printable(f"<{kind.__module__}.{kind.__name__} object>")


def _fields(value: object) -> Iterable[tuple[object, object]] | None:
    """The keys and values of whatever becomes a JSON object."""
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, pydantic.BaseModel):
        return list(value)
    if isinstance(value, argparse.Namespace):
        return vars(value).items()
    return None


def _mapping(fields: Iterable[tuple[object, object]], parents: _Parents) -> Json:
    converted: dict[str, Json] = {}
    # Text keys first, so that they keep their spelling when 1 and "1" collide.
    for key, value in sorted(fields, key=lambda field: not isinstance(field[0], str)):
        name = _plain(key, parents)
        if not isinstance(name, str):
            name = json.dumps(name)
        while name in converted:
            name += f" ({type(key).__name__})"
        converted[name] = _plain(value, parents)
    return converted


def _integer(number: int) -> Json:
    return number if number.bit_length() <= _LONGEST_INTEGER_BITS else hex(number)


def _real(number: float) -> Json:
    if math.isnan(number):
        return None
    return str(number) if math.isinf(number) else number


def _bytes(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return f"base64:{base64.b64encode(content).decode()}"


def _numbers_first(plain: Json) -> tuple[float, str]:
    if isinstance(plain, int | float):
        return plain, ""
    return math.inf, json.dumps(plain)

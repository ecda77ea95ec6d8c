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
from typing import Any

import pydantic

from tokenway.errors import printable

_MAX_DEPTH = 48
_LONGEST_INTEGER_BITS = 4096  # Python refuses to print or parse much longer ones in decimal.


def encode(value: object) -> str:
    return json.dumps(_plain(value, ()), allow_nan=False, indent=1) + "\n"


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    if id(value) in parents:
        return f"<cycle back to a {type(value).__name__}>"
    if len(parents) >= _MAX_DEPTH:
        return f"<nested deeper than {_MAX_DEPTH} levels>"
    try:
        return _convert(value, (*parents, id(value)))
    except Exception as error:  # An object's own methods may raise anything.
        return printable(f"<{type(value).__name__} that raised {type(error).__name__}>")


def _convert(value: Any, parents: tuple[int, ...]) -> Any:
    library, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return (
            _plain(value.value, parents) if isinstance(value.value, str) else _plain(value.name, ())
        )
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, os.PathLike):
        return printable(os.fsdecode(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return _bytes(bytes(value))
    if library in ("numpy", "torch") and not isinstance(value, numbers.Real):
        # Arrays, tensors and their scalars; then dtypes and devices, whose text is their meaning.
        if hasattr(value, "tolist"):
            return _plain(value.tolist(), parents)
        return _plain(list(value) if isinstance(value, tuple) else str(value), parents)
    if isinstance(value, numbers.Integral):
        return int(value) if int(value).bit_length() <= _LONGEST_INTEGER_BITS else hex(int(value))
    if isinstance(value, numbers.Real | decimal.Decimal):
        number = float(value)
        return number if math.isfinite(number) else None if math.isnan(number) else str(number)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, type):
        return printable(f"{value.__module__}.{value.__qualname__}")
    if (fields := _fields(value)) is not None:
        return _mapping(fields, parents)
    if isinstance(value, Set):
        return sorted((_plain(each, parents) for each in value), key=_order)
    if isinstance(value, list | tuple):
        return [_plain(each, parents) for each in value]
    # Not its repr, which may be huge or hold a secret.
    is_small = isinstance(value, complex | range)
    return str(value) if is_small else printable(f"<{type(value).__module__}.{kind} object>")


def _fields(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, pydantic.BaseModel):
        return list(value)
    return vars(value).items() if isinstance(value, argparse.Namespace) else None


def _mapping(fields: Iterable[tuple[Any, Any]], parents: tuple[int, ...]) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    # Text keys first, so that they keep their spelling when 1 and "1" collide.
    for key, value in sorted(fields, key=lambda field: not isinstance(field[0], str)):
        name = plain if isinstance(plain := _plain(key, parents), str) else json.dumps(plain)
        while name in converted:
            name += f" ({type(key).__name__})"
        converted[name] = _plain(value, parents)
    return converted


def _bytes(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return f"base64:{base64.b64encode(content).decode()}"


def _order(plain: Any) -> tuple[bool, Any]:
    return (False, plain) if isinstance(plain, int | float) else (True, json.dumps(plain))

"""Turning a validation failure into a sentence that helps."""

import difflib
from collections.abc import Iterable

from pydantic_core import ErrorDetails

from tokenway.errors import quoted

_WANTED_TYPES = {
    "int_type": "an integer",
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


def nearest(key: str, valid: Iterable[str]) -> str:
    """The end of a message that suggests the closest valid key, or nothing if none is close."""
    matches = difflib.get_close_matches(key[:100].lower(), list(valid), n=1, cutoff=0.6)
    return f"; did you mean {matches[0]}?" if matches else ""


def describe(error: ErrorDetails) -> str:
    """Says what is wrong with a value, from one of pydantic's errors, without its location."""
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] in _WANTED_TYPES:
        message = f"must be {_WANTED_TYPES[error['type']]}"
    else:
        message = error["msg"].replace("Input should", "must").replace("a valid ", "a ")
    given = error["input"]
    shown = str(given).lower() if isinstance(given, bool) else quoted(given)
    return f"{message[0].lower()}{message[1:]}, not {shown}"

"""Turning a validation failure into a sentence that helps."""

import difflib
from collections.abc import Iterable

from pydantic_core import ErrorDetails

from tokenway.errors import quoted


def nearest(key: str, valid: Iterable[str]) -> str:
    """ "; did you mean ...?", or nothing if no valid key is close."""
    matches = difflib.get_close_matches(key[:100].lower(), list(valid), n=1, cutoff=0.6)
    return f"; did you mean {matches[0]}?" if matches else ""


def describe(error: ErrorDetails) -> str:
    """One of pydantic's errors, without its location."""
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    message = error["msg"].replace("Input should", "must").replace("a valid ", "a ")
    message = message.replace("a integer", "an integer").replace("a boolean", "true or false")
    message = message.partition(" or instance of ")[0].replace("a dictionary", "a mapping")
    given = error["input"]
    shown = str(given).lower() if isinstance(given, bool) else quoted(given)
    return f"{message[0].lower()}{message[1:]}, not {shown}"

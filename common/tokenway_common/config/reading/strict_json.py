"""A JSON parser that accepts only what the standard allows, and says why it refuses."""

import json
import math
import re
from typing import Any, NoReturn

from tokenway.errors import quoted
from tokenway_common.link import limits

_HINTS = (
    (r"//|/\*|#", "JSON has no comments"),
    (r"[“”‘’]", 'curly quotes are not JSON; use straight double quotes (")'),
    (r"'", 'JSON needs double quotes ("), not single ones'),
    (r"True|False|None", "Python's True, False and None are true, false and null in JSON"),
    (r"[^\x00-\x7f]", "an invisible or non-ASCII character stands outside a string"),
    (r"\x00", "a NUL character stands here"),
)


class JsonError(ValueError):
    pass


def parse_json(text: str) -> Any:
    """Unlike `json.loads`: no NaN or infinity, no key twice, no lone surrogate, bounded depth."""
    try:
        value = json.loads(
            text, object_pairs_hook=_unique, parse_constant=_refuse_number, parse_float=_finite
        )
    except json.JSONDecodeError as error:
        raise JsonError(f"line {error.lineno}, column {error.colno}: {_cause(error)}") from None
    except _NotANumber as error:
        raise JsonError(_locate_number(text, str(error))) from None
    except RecursionError:
        raise JsonError(f"nested deeper than {limits.JSON_DEPTH} levels") from None
    except JsonError:
        raise
    except ValueError:
        raise JsonError("a number has too many digits") from None
    if text.count("{") + text.count("[") > limits.JSON_DEPTH or "\\ud" in text or "\\uD" in text:
        _check_nodes(value)
    return value


class _NotANumber(Exception):
    pass


def _refuse_number(literal: str) -> NoReturn:
    raise _NotANumber(literal)


def _finite(literal: str) -> float:
    value = float(literal)
    return value if math.isfinite(value) else _refuse_number(literal)


def _locate_number(text: str, literal: str) -> str:
    tokens = re.finditer(r'"(?:[^"\\]|\\.)*+"|[^\s",:\[\]{}]+', text)
    at = next(token.start() for token in tokens if token.group() == literal)
    line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
    return f"line {line}, column {column}: {literal[:40]} is not a finite number, which JSON needs"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise JsonError(f"the key {quoted(key)} is given twice")
        mapping[key] = value
    return mapping


def _check_nodes(root: Any) -> None:
    level = [root]
    for _ in range(limits.JSON_DEPTH + 1):
        below: list[Any] = []
        for node in level:
            if isinstance(node, dict):
                below += [*node, *node.values()]
            elif isinstance(node, list):
                below += node
            elif isinstance(node, str) and re.search("[\ud800-\udfff]", node):
                raise JsonError(f"the string {quoted(node)} holds half of a surrogate pair")
        if not (level := below):
            return
    raise JsonError(f"nested deeper than {limits.JSON_DEPTH} levels")


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if (before.endswith(",") and rest[:1] in ("}", "]")) or "trailing comma" in error.msg:
        return "JSON allows no trailing comma"
    if not rest.strip() or error.msg.startswith("Unterminated"):
        return "the text ends before the JSON does; it may be cut short"
    if error.msg.startswith("Invalid"):
        return f"invalid JSON: {error.msg.removesuffix(' at').lower()} in a string"
    for pattern, hint in _HINTS:
        if re.match(pattern, rest):
            return hint
    if error.msg == "Extra data":
        return "more text follows the JSON value"
    return f"invalid JSON: {error.msg[0].lower()}{error.msg[1:]}, found {quoted(rest[:20])}"

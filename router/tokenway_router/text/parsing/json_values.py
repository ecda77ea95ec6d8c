"""Copying a value that a model writes, in JSON or as a Python literal, into strict JSON.

The copy is passed on as it is made, and is a valid beginning of JSON at every moment.
"""

import json
import re

from tokenway_common.link import limits
from tokenway_router.text.parsing.reader import Malformed, Reader, Sink, Steps
from tokenway_router.text.tokenizing.markers import Markers

_QUOTES = ('"""', "'''", '"', "'")
_WORD = re.compile(r"[-+.0-9A-Za-z]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
_ESCAPES = dict(zip("bfnrt\"'/\\", "\b\f\n\r\t\"'/\\", strict=True))
_CHUNK = 256
_HEX_DIGITS = tuple("0123456789abcdefABCDEF")

quote = json.JSONEncoder(ensure_ascii=False).encode


def escape(text: str) -> str:
    """`text` as it stands between the quotes of a JSON string."""
    return quote(text)[1:-1]


def copy_value(reader: Reader, sink: Sink, depth: int = 0) -> Steps[None]:
    if depth >= limits.JSON_DEPTH:
        raise Malformed
    yield from reader.space()
    first = yield from reader.peek()
    if first == "{":
        yield from _copy_object(reader, sink, depth)
    elif first in ("[", "("):
        yield from _copy_array(reader, sink, depth)
    elif first in _QUOTES:
        sink('"')
        yield from _copy_string(reader, lambda text: sink(escape(text)))
        sink('"')
    else:
        word = yield from reader.run(_WORD)
        if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
            raise Malformed
        sink(_CONSTANTS.get(word, word))


def read_value(reader: Reader) -> Steps[str]:
    """The next value, whole, as JSON text."""
    pieces: list[str] = []
    yield from copy_value(reader, pieces.append)
    return "".join(pieces)


def read_string(reader: Reader) -> Steps[str]:
    pieces: list[str] = []
    yield from _copy_string(reader, pieces.append)
    return "".join(pieces)


def has_item(reader: Reader, closer: str, is_first: bool) -> Steps[bool]:
    """Read on to the next item of a list with commas, or else past the list's `closer`."""
    if not is_first and (yield from reader.expect(",", closer)) == closer:
        return False
    yield from reader.space()
    return not (yield from reader.accept(closer))


def to_json(text: str, markers: Markers) -> str | None:
    """The JSON text of a value that has arrived whole, or None if `text` is not one value."""
    reader = Reader(markers)
    pieces: list[str] = []
    steps = copy_value(reader, pieces.append)
    try:
        # A reader's every step costs as much as the text that it holds, so it gets a little.
        for start in range(0, len(text) + 1, _CHUNK):
            reader.add(text[start : start + _CHUNK], is_last=start + _CHUNK > len(text))
            next(steps, None)
    except Malformed:
        return None
    if reader.rest().strip():
        return None
    return "".join(pieces)


def _copy_object(reader: Reader, sink: Sink, depth: int) -> Steps[None]:
    sink((yield from reader.character()))
    separator = ""
    while (yield from has_item(reader, "}", is_first=not separator)):
        key = yield from read_string(reader)
        yield from reader.expect(":")
        sink(f"{separator}{quote(key)}: ")
        yield from copy_value(reader, sink, depth + 1)
        separator = ", "
    sink("}")


def _copy_array(reader: Reader, sink: Sink, depth: int) -> Steps[None]:
    opener = yield from reader.character()
    closer = "]" if opener == "[" else ")"
    sink("[")
    separator = ""
    while (yield from has_item(reader, closer, is_first=not separator)):
        sink(separator)
        yield from copy_value(reader, sink, depth + 1)
        separator = ", "
    sink("]")


def _copy_string(reader: Reader, sink: Sink) -> Steps[None]:
    """Pass on the characters that a quoted string stands for."""
    closer = yield from reader.expect(*_QUOTES)
    as_data = reader.markers.as_data
    while True:
        found = yield from reader.copy_until((closer, "\\"), lambda text: sink(as_data(text)))
        if found == closer:
            return
        sink((yield from _read_escape(reader)))


def _read_escape(reader: Reader) -> Steps[str]:
    """What follows a backslash. As in Python, an unknown escape stands for itself."""
    letter = yield from reader.character()
    if letter != "u":
        return _ESCAPES.get(letter, "\\" + reader.markers.as_data(letter))
    units = yield from _read_code_unit(reader)
    is_first_half = 0xD8 <= units[0] <= 0xDB
    if is_first_half and (yield from reader.accept("\\u")):
        units += yield from _read_code_unit(reader)
    return units.decode("utf-16-be", "replace")


def _read_code_unit(reader: Reader) -> Steps[bytes]:
    digits = ""
    for _ in range(4):
        digits += yield from reader.expect(*_HEX_DIGITS)
    return bytes.fromhex(digits)

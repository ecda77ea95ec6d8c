"""Reading an argument that stands between tags, without quotes. Its schema gives its type."""

from dataclasses import dataclass

from pydantic import JsonValue

from tokenway_router.text.grammars.value_types import ValueType
from tokenway_router.text.parsing.answer import Answer
from tokenway_router.text.parsing.json_values import copy_value, escape, quote, to_json
from tokenway_router.text.parsing.reader import Malformed, Reader, Sink, Steps

_NULLS = ("null", "None")
_TYPE_BY_FIRST_CHARACTER = {
    "{": "object",
    "[": "array",
    '"': "string",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}


@dataclass(frozen=True, slots=True)
class ValueEnd:
    """How a format ends a value."""

    closers: tuple[str, ...]
    followers: tuple[str, ...]
    """A closer is part of the value unless one of these comes next."""


def unquoted(value: JsonValue) -> str:
    """A value as it is written between tags."""
    return value if isinstance(value, str) else quote(value)


def copy_tagged_value(answer: Answer, value_type: ValueType, end: ValueEnd) -> Steps[None]:
    """Pass on a value as JSON, and read up to the tag that follows its closer."""
    reader = answer.reader
    if value_type.is_text:
        yield from _copy_text(answer, "null" in value_type.json_types, end)
    elif (yield from reader.sees(*_json_openers(value_type))):
        yield from copy_value(reader, answer.add_arguments, depth=1)
        yield from _copy_to_end(reader, end, _refuse_all_but_space)
    else:
        pieces: list[str] = []
        yield from _copy_to_end(reader, end, pieces.append)
        answer.add_arguments(_cast("".join(pieces), value_type, reader))


def _json_openers(value_type: ValueType) -> tuple[str, ...]:
    """The first characters that show a value to be JSON, and not text that resembles it."""
    if value_type.is_quoted:
        return ("{", "[", '"')
    return () if "string" in value_type.json_types else ("{", "[")


def _copy_text(answer: Answer, may_be_null: bool, end: ValueEnd) -> Steps[None]:
    reader = answer.reader
    if may_be_null:
        nulls = [null + closer for null in _NULLS for closer in end.closers]
        if (yield from reader.accept(*nulls)):
            answer.add_arguments("null")
            return
    answer.add_arguments('"')
    yield from _copy_to_end(reader, end, lambda text: answer.add_arguments(escape(text)))
    answer.add_arguments('"')


def _copy_to_end(reader: Reader, end: ValueEnd, sink: Sink) -> Steps[None]:
    as_data = reader.markers.as_data
    while closer := (yield from reader.copy_until(end.closers, lambda text: sink(as_data(text)))):
        spacing = yield from reader.space()
        if not (yield from reader.peek()) or (yield from reader.sees(*end.followers)):
            return
        sink(closer + spacing)
    raise Malformed


def _refuse_all_but_space(text: str) -> None:
    if text.strip():
        raise Malformed


def _cast(text: str, value_type: ValueType, reader: Reader) -> str:
    """`text` as the value that it spells, unless the schema asks for a string instead."""
    value = to_json(text, reader.markers)
    if value is None:
        return quote(text)
    spelled_type = _TYPE_BY_FIRST_CHARACTER.get(value[0], "number")
    if spelled_type not in value_type.json_types and "string" in value_type.json_types:
        return quote(text)
    return value

"""What an answer may hold. Its parser and its grammar are both made from this."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import JsonValue

JsonObject = dict[str, JsonValue]


class Thinking(enum.Enum):
    CLOSED = enum.auto()
    """The answer has no reasoning."""
    POSSIBLE = enum.auto()
    """The model may begin with reasoning."""
    OPEN = enum.auto()
    """The prompt has begun the reasoning."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    """The JSON Schema of the arguments, as the caller gave it."""
    is_enforced: bool = False
    """Whether a grammar holds the arguments to `parameters`."""
    field: str = ""
    """Where `parameters` stands in the request, for error messages."""


@dataclass(frozen=True, slots=True)
class AnswerPlan:
    thinking: Thinking = Thinking.CLOSED
    tools: Mapping[str, Tool] = field(default_factory=dict)
    """The tools that may be called, by name. Without any, calls are not looked for."""
    must_call: bool = False
    single_call: bool = False
    constrains_text: bool = False
    """Whether the caller's own constraint decides any text of the answer."""
    has_grammar: bool = False


@dataclass(frozen=True, slots=True)
class Call:
    """A call in the history of a conversation."""

    id: str
    name: str
    arguments: JsonObject

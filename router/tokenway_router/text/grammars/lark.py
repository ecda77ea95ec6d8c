"""Putting together a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Iterable, Sequence

from llguidance import regex_to_lark

from tokenway.errors import Reason, TokenwayError, invalid
from tokenway_common.link import limits
from tokenway_router.text.plan import JsonObject
from tokenway_router.text.tokenizing.markers import Markers

ANY_TEXT = "/(?s:.*)/"
LINE_BREAKS = r"/\n{1,2}/?"
"""What may stand between parts. It is bounded, or a model could fill its answer with it."""
_MOST_SCHEMA_BYTES = 4 * limits.CONSTRAINT_BYTES
"""A schema that repeats adds nothing to a grammar, but each copy was work to make."""


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark has no raw DEL.


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"


def escaped(text: str) -> str:
    """A regular expression that matches `text`. Rust's syntax forbids some of Python's escapes."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def repeated(item: str, separator: str, only_once: bool) -> str:
    if only_once:
        return item
    return f"{item} ({separator} {item})*"


class Lark:
    """Collects rules. Each method returns an expression for use in further rules.

    llguidance's lexer takes the longest match and never goes back. So two alternatives may begin
    alike only if they are cut into the same terminals.
    """

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._names: dict[str, str] = {}
        """By definition."""
        self._size = 0
        self._schema_bytes = 0

    def grammar(self, start: str) -> str:
        rules = (name + definition for definition, name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, expression: str) -> str:
        return self._define("rule_", f": {expression}")

    def terminal(self, expression: str) -> str:
        return self._define("TERMINAL_", f": {expression}")

    def first_match(self, terminal: str) -> str:
        """`terminal`, ended as soon as it matches, whatever else could have gone on."""
        return self._define("rule_", f"[lazy]: {terminal}")

    def json(self, schema: JsonObject) -> str:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        self._schema_bytes += len(text)
        if self._schema_bytes > _MOST_SCHEMA_BYTES:
            raise _too_large()
        return self.rule(f"%json {text}")

    def literal(self, text: str) -> str:
        """Exactly `text`, with its tags as tokens where the tokenizer has them."""
        pieces = re.split("([\ud800-\udfff])", self.markers.mark(text))
        return " ".join(self._piece(piece) for piece in pieces if piece)

    def is_token(self, tag: str) -> bool:
        return self.markers.mark(tag) != tag

    def text_through(self, tag: str, text: str = ANY_TEXT) -> str:
        """Some `text`, and then the first `tag`."""
        if self.is_token(tag):
            return f"{self.terminal(text)} {self.literal(tag)}"
        return self.first_match(f"({text}) {string(tag)}")

    def text_without(self, tags: Sequence[str], text: str = ANY_TEXT) -> str:
        """A terminal's expression for `text` that holds none of `tags`."""
        spelled = [escaped(tag) for tag in tags if not self.is_token(tag)]
        if not spelled:
            return text  # No regular expression matches a tag that is a token.
        return f"(({text}) & ~{regex('(?s:.*)(' + '|'.join(spelled) + ')(?s:.*)')})"

    def _piece(self, piece: str) -> str:
        token_id = self.markers.token_ids.get(piece)
        if token_id is None:
            return string(piece)
        return f"<[{token_id}]>"

    def _define(self, prefix: str, definition: str) -> str:
        if definition not in self._names:
            self._names[definition] = f"{prefix}{len(self._names)}"
            self._size += len(definition)
        if self._size > limits.CONSTRAINT_BYTES:
            raise _too_large()
        return self._names[definition]


def _too_large() -> TokenwayError:
    return invalid(
        f"the grammar of the tools and the constraint is larger than "
        f"{limits.CONSTRAINT_BYTES} bytes; make fewer tools strict, or allow fewer",
        field="tools",
        reason=Reason.TOO_LARGE,
    )

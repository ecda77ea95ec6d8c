"""Reading text that arrives in pieces, as if it were all there.

A parser is a generator that takes its input with `yield from reader.…`. Each such step pauses
until enough has arrived to decide it, so no result depends on where the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from tokenway_router.text.tokenizing.markers import Markers

Result = TypeVar("Result")
Steps = Generator[None, None, Result]
Sink = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")


class Malformed(Exception):
    """The text does not go on as its format demands, or ends too early."""


class Reader:
    """Takes literals in their usual spelling, and returns text with its tags still marked."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._unread = ""
        self._has_ended = False
        self._since_mark: list[str] = []

    def add(self, text: str, is_last: bool) -> None:
        self._unread += text
        self._has_ended = is_last

    def mark(self) -> None:
        self._since_mark = []

    def since_mark(self) -> str:
        """All that has been read since `mark`."""
        return "".join(self._since_mark)

    def rest(self) -> str:
        """Read all that has arrived."""
        return self._advance(len(self._unread))

    def peek(self) -> Steps[str]:
        """The next character, which stays unread, or "" at the end."""
        while not self._unread and not self._has_ended:
            yield
        return self._unread[:1]

    def character(self) -> Steps[str]:
        if not (yield from self.peek()):
            raise Malformed
        return self._advance(1)

    def sees(self, *literals: str) -> Steps[str]:
        """The first of `literals` that comes next, which stays unread, or "" if none does."""
        for literal in literals:
            marked = _marked(self.markers, literal)
            while self._may_grow_into(marked):
                yield
            if self._unread.startswith(marked):
                return literal
        return ""

    def accept(self, *literals: str) -> Steps[str]:
        """Read the first of `literals` that comes next and return it, or "" if none does."""
        literal = yield from self.sees(*literals)
        self._advance(len(_marked(self.markers, literal)))
        return literal

    def expect(self, *literals: str) -> Steps[str]:
        """Skip white space, and read one of `literals`."""
        yield from self.space()
        literal = yield from self.accept(*literals)
        if not literal:
            raise Malformed
        return literal

    def space(self) -> Steps[str]:
        return self.run(_SPACE)

    def run(self, characters: re.Pattern[str]) -> Steps[str]:
        """Read the longest run of `characters`, a pattern such as `[a-z]*`."""
        pieces = []
        while (yield from self.peek()):
            match = characters.match(self._unread)
            assert match
            pieces.append(self._advance(match.end()))
            if self._unread:
                break
        return "".join(pieces)

    def copy_until(self, literals: tuple[str, ...], sink: Sink) -> Steps[str]:
        """Pass on the text before the first of `literals`. Read that and return it, or ""."""
        literal = yield from self.copy_before(literals, sink)
        return (yield from self.accept(literal))

    def copy_before(self, literals: tuple[str, ...], sink: Sink) -> Steps[str]:
        """Like `copy_until`, but the literal stays unread."""
        find_start = _first_characters(self.markers, literals).search
        while self._unread or (yield from self.peek()):
            start = find_start(self._unread)
            if start is None:
                sink(self.rest())
                continue
            if start.start():
                sink(self._advance(start.start()))
            if literal := (yield from self.sees(*literals)):
                return literal
            sink(self._advance(1))
        return ""

    def _may_grow_into(self, marked: str) -> bool:
        is_shorter = len(self._unread) < len(marked)
        return is_shorter and not self._has_ended and marked.startswith(self._unread)

    def _advance(self, length: int) -> str:
        text = self._unread[:length]
        self._unread = self._unread[length:]
        self._since_mark.append(text)
        return text


@functools.lru_cache(maxsize=1024)
def _marked(markers: Markers, literal: str) -> str:
    return markers.mark(literal)


@functools.lru_cache(maxsize=256)
def _first_characters(markers: Markers, literals: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(markers.mark(literal)[0]) for literal in literals))

"""Finding stop strings and tags in text that arrives in pieces."""

from collections.abc import Sequence


class Scanner:
    """Releases text as soon as no pattern can begin in it."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._first_characters = frozenset(pattern[0] for pattern in patterns)
        self._longest = max(map(len, patterns))
        self._held = ""

    def feed(self, text: str, armed: bool = True) -> tuple[str, str | None]:
        """The text before the earliest match, and the text after it or None without a match.

        While not `armed`, matches pass as text, but one that is still incomplete can count later.
        """
        old, text = len(self._held), self._held + text
        if self._first_characters.isdisjoint(text):
            return text, None
        if armed:
            starts = ((text.find(p, max(0, old - len(p) + 1)), len(p)) for p in self._patterns)
            if found := min((match for match in starts if match[0] >= 0), default=None):
                self._held = ""
                return text[: found[0]], text[sum(found) :]
        keep = len(text)
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._first_characters and self._could_grow(text[start:]):
                keep = start
                break
        self._held = text[keep:]
        return text[:keep], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_grow(self, tail: str) -> bool:
        return any(len(p) > len(tail) and p.startswith(tail) for p in self._patterns)

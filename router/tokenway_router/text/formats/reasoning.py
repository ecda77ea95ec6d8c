"""Separating a leading `<think>` section from the answer."""

from tokenway_router.text.scanner import Scanner

OPEN_TAG, _CLOSE_TAG = "<think>", "</think>"


class ReasoningParser:
    def __init__(self, opened_by_prompt: bool) -> None:
        self._undecided: str | None = None if opened_by_prompt else ""
        self._closer = Scanner([_CLOSE_TAG]) if opened_by_prompt else None
        self._strips_newlines = opened_by_prompt

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Returns reasoning and answer text."""
        if self._undecided is not None:
            text = self._undecided + text
            start = text.lstrip()
            if start.startswith(OPEN_TAG):
                self._closer, self._strips_newlines = Scanner([_CLOSE_TAG]), True
                text = start.removeprefix(OPEN_TAG)
            elif OPEN_TAG.startswith(start) and not final and len(text) < 64:
                self._undecided = text
                return "", ""
            self._undecided = None
        if self._closer is None:
            return "", self._after_tag(text)
        reasoning, rest = self._closer.feed(self._after_tag(text))
        if rest is None:
            return reasoning + (self._closer.flush() if final else ""), ""
        self._closer, self._strips_newlines = None, True
        return reasoning, self._after_tag(rest)

    def _after_tag(self, text: str) -> str:
        """The line breaks after either tag belong to the markup."""
        if self._strips_newlines:
            text = text.lstrip("\n")
            self._strips_newlines = not text
        return text

"""Text from ids, one at a time. The pieces add up to the decoding of all the ids together."""

import codecs
from collections.abc import Sequence
from typing import Protocol

from tokenway_router.text.tokenizing.vocabulary import Vocabulary

_LONGEST_UNFINISHED = 8


class Detokenizer(Protocol):
    def add(self, token_id: int) -> str: ...

    def flush(self) -> str:
        """What was held back as possibly part of a character."""


def new_detokenizer(vocabulary: Vocabulary, context: Sequence[int]) -> Detokenizer:
    """`context` is the end of the text being continued. It decides if a leading space stays."""
    return _ByteLevel(vocabulary) if vocabulary.is_byte_level else _Windowed(vocabulary, context)


class _ByteLevel:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._table = vocabulary.visible_bytes
        self._held = b""

    def add(self, token_id: int) -> str:
        if token_id >= len(self._table):
            return ""
        data = self._held + self._table[token_id]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        return self._held.decode(errors="replace")


class _Windowed:
    """Decodes new tokens behind the last ones delivered, and takes the difference."""

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._held: list[int] = []
        words = (i for i in reversed(context) if self._is_word(i))
        word = next(words, None)
        if word is None and any(i in vocabulary.byte_token_ids for i in context):
            word = next(filter(self._is_word, range(len(vocabulary.visible_bytes))), None)
        self._anchor = [] if word is None else [word]

    def add(self, token_id: int) -> str:
        if not self._is_visible(token_id):
            return ""
        self._held.append(token_id)
        # One bad byte turns its whole run into replacement characters, so a run waits for its end.
        if token_id in self._vocabulary.byte_token_ids:
            return ""
        text = self.flush()
        if text.endswith("\ufffd") and len(self._held) < _LONGEST_UNFINISHED:
            return ""
        self._anchor, self._held = self._held, []
        return text

    def flush(self) -> str:
        decode = self._vocabulary.decode
        return decode(self._anchor + self._held)[len(decode(self._anchor)) :]

    def _is_visible(self, token_id: int) -> bool:
        table = self._vocabulary.visible_bytes
        return token_id < len(table) and table[token_id] != b""

    def _is_word(self, token_id: int) -> bool:
        return self._is_visible(token_id) and token_id not in self._vocabulary.byte_token_ids

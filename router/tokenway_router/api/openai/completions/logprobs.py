"""Log probabilities in the two shapes that OpenAI has for them.

They can be a thousand times the size of their text, so they are encoded as they arrive.
"""

import codecs
from collections.abc import Sequence
from typing import Protocol

from pydantic_core import to_json

from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.http.bodies import JsonObject


class Logprobs(Protocol):
    def add(self, entries: Sequence[pb.TokenLogprobs]) -> None: ...

    def take(self) -> bytes:
        """The JSON of what was added since the last call."""


class ChatLogprobs:
    def __init__(self) -> None:
        self._content = _EncodedList()

    def add(self, entries: Sequence[pb.TokenLogprobs]) -> None:
        for entry in entries:
            top = [_chat_token(each) for each in entry.top]
            self._content.append({**_chat_token(entry.chosen), "top_logprobs": top})

    def take(self) -> bytes:
        return b'{"content":%b}' % self._content.take()


class CompletionLogprobs:
    def __init__(self) -> None:
        self._tokens = _EncodedList()
        self._token_logprobs = _EncodedList()
        self._top_logprobs = _EncodedList()
        self._text_offsets = _EncodedList()
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def add_unscored(self, token: bytes) -> None:
        """Add a token without a logprob: a prompt's first, which has nothing before it."""
        self._add_token(token, None, None)

    def add(self, entries: Sequence[pb.TokenLogprobs]) -> None:
        for entry in entries:
            top: dict[str, float] = {}
            for each in (*entry.top, entry.chosen):
                top.setdefault(_spelling(each.token), each.logprob)
            self._add_token(entry.chosen.token, entry.chosen.logprob, top)

    def take(self) -> bytes:
        return b'{"tokens":%b,"token_logprobs":%b,"top_logprobs":%b,"text_offset":%b}' % (
            self._tokens.take(),
            self._token_logprobs.take(),
            self._top_logprobs.take(),
            self._text_offsets.take(),
        )

    def _add_token(self, token: bytes, logprob: float | None, top: dict[str, float] | None) -> None:
        self._tokens.append(_spelling(token))
        self._token_logprobs.append(logprob)
        self._top_logprobs.append(top)
        self._text_offsets.append(self._offset)
        self._offset += len(self._characters.decode(token))


class _EncodedList:
    def __init__(self) -> None:
        self._items: list[bytes] = []

    def append(self, item: object) -> None:
        self._items.append(to_json(item))

    def take(self) -> bytes:
        encoded = b"[%b]" % b",".join(self._items)
        self._items.clear()
        return encoded


def _chat_token(entry: pb.Logprob) -> JsonObject:
    return {"token": _spelling(entry.token), "logprob": entry.logprob, "bytes": list(entry.token)}


def _spelling(token: bytes) -> str:
    """Parts of characters are written as OpenAI writes them, so that they stay distinct."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)

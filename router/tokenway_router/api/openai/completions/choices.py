"""One choice of a reply, in OpenAI's shapes. A whole reply is one chunk that holds everything."""

import codecs
from collections.abc import Sequence
from typing import Any, Protocol

from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.openai.bodies import CompletionBody, JsonObject
from tokenway_router.requests.generation import Generation


class Choice(Protocol):
    def render(self, deltas: Sequence[pb.Delta], is_chunk: bool) -> JsonObject:
        """The fields that follow from these deltas, which come after those already rendered."""


class ChatChoice:
    def __init__(self, wants_logprobs: bool) -> None:
        self._wants_logprobs = wants_logprobs
        self._calls = 0
        self._has_begun = False

    def render(self, deltas: Sequence[pb.Delta], is_chunk: bool) -> JsonObject:
        message: JsonObject = {} if self._has_begun else {"role": "assistant"}
        message["content"], self._has_begun = "".join([delta.text for delta in deltas]), True
        if reasoning := "".join([delta.reasoning for delta in deltas]):
            # Clients are split between the two names.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := [self._call(call, is_chunk) for delta in deltas for call in delta.tool_calls]:
            message["tool_calls"], message["content"] = calls, message["content"] or None
        logprobs = None
        if self._wants_logprobs:
            entries = [entry for delta in deltas for entry in delta.logprobs]
            logprobs = {
                "content": [
                    _token(entry.chosen) | {"top_logprobs": [_token(each) for each in entry.top]}
                    for entry in entries
                ]
            }
        return {"delta" if is_chunk else "message": message, "logprobs": logprobs}

    def _call(self, call: pb.ToolCall, is_chunk: bool) -> JsonObject:
        self._calls += 1
        function = {"name": call.name, "arguments": call.arguments_json}
        index = {"index": self._calls - 1} if is_chunk else {}
        return {**index, "id": call.id, "type": "function", "function": function}


class CompletionChoice:
    def __init__(self, body: CompletionBody, prompt: object, generation: Generation) -> None:
        self._wants_logprobs, self._must_echo = body.logprobs is not None, body.echo
        self._prompt, self._generation = prompt, generation
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def render(self, deltas: Sequence[pb.Delta], is_chunk: bool) -> JsonObject:
        text = "".join([delta.text for delta in deltas])
        logprobs: dict[str, list[Any]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        if self._must_echo:
            self._must_echo, prepared = False, self._generation.prepared
            vocabulary, ids = prepared.model.text.vocabulary, prepared.job.prompt_ids
            is_text = isinstance(self._prompt, str)
            text = (str(self._prompt) if is_text else vocabulary.decode(ids, False)) + text
            self._add(logprobs, vocabulary.token_bytes(ids[0]), None, None)
        if not self._wants_logprobs:
            return {"text": text, "logprobs": None}
        for entry in (each for d in deltas for each in (*d.prompt_logprobs, *d.logprobs)):
            top: dict[str, float] = {}
            for each in (*entry.top, entry.chosen):
                top.setdefault(_spelling(each.token), each.logprob)
            self._add(logprobs, entry.chosen.token, entry.chosen.logprob, top)
        return {"text": text, "logprobs": logprobs}

    def _add(
        self, logprobs: dict[str, list[Any]], token: bytes, value: object, top: object
    ) -> None:
        row = (_spelling(token), value, top, self._offset)
        for column, cell in zip(logprobs.values(), row, strict=True):
            column.append(cell)
        self._offset += len(self._characters.decode(token))


def _token(entry: pb.Logprob) -> JsonObject:
    return {"token": _spelling(entry.token), "logprob": entry.logprob, "bytes": list(entry.token)}


def _spelling(token: bytes) -> str:
    """Parts of characters are written as OpenAI writes them, so that they stay distinct."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)

"""The reply to a chat or text completion: its choices, as chunks or as one object."""

import time
from collections.abc import Iterator, Sequence

from pydantic_core import to_json

from tokenway.errors import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.http.bodies import JsonObject
from tokenway_router.api.http.reply import Reply, speculation_usage
from tokenway_router.api.http.writing import event, open_member, slices
from tokenway_router.api.openai.completions.bodies import ChatBody, ChoicesBody
from tokenway_router.api.openai.completions.choices import Choice
from tokenway_router.api.openai.conventions import has_lost_its_fingerprint
from tokenway_router.api.openai.errors import error_object
from tokenway_router.requests.generation import Generation

_DONE = b"data: [DONE]\n\n"


class CompletionReply(Reply):
    def __init__(self, body: ChoicesBody, answer_id: str, choices: Sequence[Choice]) -> None:
        self._n = body.n
        self._model = body.model
        self._options = body.stream_options
        self._choices = choices
        self._changed: dict[Choice, None] = {}
        self._is_chat = isinstance(body, ChatBody)
        self._head = _identity(body, answer_id)
        self._head["created"] = int(time.time())
        self._opening = b""
        """The JSON of every chunk, up to its list of choices."""

    async def start(self, index: int, started: pb.Started, generation: Generation) -> None:
        self._head["model"] = self._model or started.model
        self._head["system_fingerprint"] = started.fingerprint
        self._opening = open_member(self._head, "choices")
        await self._choices[index].start(generation)

    async def add(self, index: int, delta: pb.Delta) -> None:
        choice = self._choices[index]
        if await choice.add(delta):
            self._changed[choice] = None

    def finish(self, index: int, finished: pb.Finished) -> None:
        choice = self._choices[index]
        choice.finished = finished
        if has_lost_its_fingerprint(finished):
            self._head["system_fingerprint"] = None
            self._opening = open_member(self._head, "choices")
        self._changed[choice] = None

    def take_events(self) -> bytes:
        usage = b""
        if self._options.include_usage:
            so_far = self._usage() if self._options.continuous_usage_stats else None
            usage = b',"usage":%b' % to_json(so_far)
        chunks = []
        for choice in self._changed:
            members = self._take_chat_prompt(choice) + usage
            chunks.append(event(b"%b[%b]%b}" % (self._opening, self._take(choice), members)))
        self._changed.clear()
        return b"".join(chunks)

    def last_events(self, error: TokenwayError | None) -> bytes:
        if error:
            return event(to_json({"error": error_object(error)})) + _DONE
        if self._options.include_usage:
            return event(to_json({**self._head, "choices": [], "usage": self._usage()})) + _DONE
        return _DONE

    def whole(self) -> Iterator[bytes]:
        yield self._opening
        for index, choice in enumerate(self._choices):
            yield b"," if index else b"["
            yield self._take(choice)
        yield b"]"
        yield self._take_chat_prompt(self._choices[0])
        yield b',"usage":%b}' % to_json(self._usage())

    def _take(self, choice: Choice) -> bytes:
        """A choice's JSON. In a text completion, it also tells of the choice's own prompt."""
        return choice.take(b"" if self._is_chat else choice.take_prompt_members())

    def _take_chat_prompt(self, choice: Choice) -> bytes:
        """The members that tell of a chat's one prompt, and so stand beside the choices."""
        return choice.take_prompt_members() if self._is_chat else b""

    def _usage(self) -> JsonObject:
        prompt = 0
        cached = 0
        reasoning = 0
        drafted = 0
        accepted = 0
        # A prompt counts once, however many choices it has.
        for siblings in slices(self._choices, self._n):
            usages = [choice.finished.usage for choice in siblings if choice.finished]
            prompt += max(choice.prompt_tokens for choice in siblings)
            cached += min((usage.cached_tokens for usage in usages), default=0)
            reasoning += sum(usage.reasoning_tokens for usage in usages)
            drafted += sum(usage.drafted_tokens for usage in usages)
            accepted += sum(usage.accepted_tokens for usage in usages)
        completion = sum(choice.completion_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": reasoning,
                **speculation_usage(drafted, accepted),
            },
        }


def _identity(body: ChoicesBody, answer_id: str) -> JsonObject:
    """The `id` and the `object` of a reply, or of each of its chunks."""
    if not isinstance(body, ChatBody):
        return {"id": f"cmpl-{answer_id}", "object": "text_completion"}
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return {"id": f"chatcmpl-{answer_id}", "object": kind}

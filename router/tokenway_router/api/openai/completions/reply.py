"""Writing the generations of one HTTP request, as server-sent events or as one JSON object."""

import asyncio
import json
import time
from dataclasses import dataclass, field

from aiohttp import web

from tokenway.enum_names import finish_reason_name
from tokenway.errors import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.openai.bodies import ChatBody, Generating, JsonObject
from tokenway_router.api.openai.choices import Choice
from tokenway_router.api.openai.errors import error_body
from tokenway_router.requests.call import Call
from tokenway_router.requests.generation import Generation

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(slots=True)
class _Part:
    index: int
    choice: Choice
    generation: Generation
    deltas: list[pb.Delta] = field(default_factory=list)
    tokens: int = 0
    has_started: bool = False
    finished: pb.Finished | None = None


class Reply:
    def __init__(self, call: Call, body: Generating, request_id: str) -> None:
        self._call, self._body = call, body
        self._parts: dict[str, _Part] = {}
        self._is_chat = isinstance(body, ChatBody)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: JsonObject = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{request_id}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
        }

    def add(self, generation: Generation, choice: Choice) -> None:
        self._parts[generation.request_id] = _Part(len(self._parts), choice, generation)

    async def whole(self) -> web.Response:
        while self._call.generations:
            await self._receive()

        def encode() -> str:
            choices = [self._render(part, is_chunk=False) for part in self._parts.values()]
            return _encode({**self._head, "choices": choices, "usage": self._usage()})

        is_large = getattr(self._body, "logprobs", None) not in (None, False) or self._body.n > 8
        return web.json_response(text=await asyncio.to_thread(encode) if is_large else encode())

    async def stream(self, request: web.Request) -> web.StreamResponse:
        # A refusal should be a status, so the header waits for acceptance or the first heartbeat.
        while not all(part.has_started for part in self._parts.values()):
            if not await self._receive():
                break
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        await response.prepare(request)
        options = self._body.stream_options
        changed = list(self._parts.values())
        try:
            while True:
                chunks = [self._chunk(part) for part in changed if part.deltas or part.finished]
                if chunks or not changed:
                    await response.write("".join(chunks).encode() or b": waiting\n\n")
                if not self._call.generations:
                    break
                changed = await self._receive()
            ending = {**self._head, "choices": [], "usage": self._usage()}
            last = _event(ending) if options.include_usage else ""
        except TokenwayError as error:
            last = _event(error_body(error))
        await response.write_eof(f"{last}data: [DONE]\n\n".encode())
        return response

    async def _receive(self) -> list[_Part]:
        """The parts that changed. None means that it is time for a heartbeat."""
        changed = {}
        for event in (await self._call.collect()).responses:
            part = changed[event.request_id] = self._parts[event.request_id]
            match event.WhichOneof("event"):
                case "delta":
                    part.deltas.append(event.delta)
                    part.tokens += len(event.delta.token_ids)
                case "started":
                    part.has_started = True
                    self._head["model"] = self._body.model or event.started.model
                    self._head["system_fingerprint"] = event.started.fingerprint
                case "finished":
                    part.finished = event.finished
                case "failed":
                    raise TokenwayError.from_proto(event.failed)
        return list(changed.values())

    def _chunk(self, part: _Part) -> str:
        chunk = {**self._head, "choices": [self._render(part, is_chunk=True)]}
        options = self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return _event(chunk)

    def _render(self, part: _Part, is_chunk: bool) -> JsonObject:
        deltas, part.deltas = part.deltas, []
        choice = {"index": part.index, **part.choice.render(deltas, is_chunk)}
        choice["finish_reason"] = (
            finish_reason_name(part.finished.reason) if part.finished else None
        )
        if self._body.return_token_ids:
            choice["token_ids"] = [token for delta in deltas for token in delta.token_ids]
        return choice

    def _usage(self) -> JsonObject:
        parts = [part for part in self._parts.values() if part.has_started]
        # A prompt counts once, however many choices it has.
        firsts = [part for part in parts if part.index % self._body.n == 0]
        prompt = sum(len(part.generation.prepared.job.prompt_ids) for part in firsts)
        completion = sum(part.tokens for part in parts)
        finished = [part.finished for part in parts if part.finished]
        groups = [finished[at : at + self._body.n] for at in range(0, len(finished), self._body.n)]
        cached = sum(min(each.usage.cached_tokens for each in group) for group in groups)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _event(payload: JsonObject) -> str:
    # Some clients split lines at these too, and JSON does not escape them.
    text = _encode(payload)
    if not text.isascii():
        text = (
            text.replace("\x85", "\\u0085")
            .replace("\u2028", "\\u2028")
            .replace("\u2029", "\\u2029")
        )
    return f"data: {text}\n\n"

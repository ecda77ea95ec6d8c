"""Sending one request, and noting when each part of its answer arrives."""

import argparse
import json
import ssl
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp

from tokenway import AsyncClient, TokenwayError
from tokenway.errors import ServiceError
from tokenway_common.service.addresses import join_address
from tokenway_tools.bench.load.datasets import Prompt
from tokenway_tools.cli import flags
from tokenway_tools.redaction import redacted

_LONGEST_EVENT = 2**24


@dataclass(slots=True)
class Measurement:
    scheduled: float
    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """Of the chunks that carried tokens."""
    texts: list[str] = field(default_factory=list)
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    failure: str | None = None
    """A short cause, to count by."""
    detail: str = ""


class Failure(Exception):
    def __init__(self, cause: str, detail: object = "") -> None:
        self.cause, self.detail = cause, str(detail)[:300]


class BenchClient(Protocol):
    async def first_model(self) -> str: ...

    async def send(self, prompt: Prompt, options: dict[str, Any], into: Measurement) -> None:
        """Raises `Failure`."""

    async def close(self) -> None: ...


def new_client(args: argparse.Namespace) -> BenchClient:
    return GrpcClient(args) if args.backend == "grpc" else OpenAiClient(args)


class GrpcClient:
    def __init__(self, args: argparse.Namespace) -> None:
        target = (args.base_url or join_address(args.host, args.port or 50051)).rpartition("://")[2]
        key, tls = flags.api_key(args), flags.client_tls(args)
        # No resuming: a benchmark must show a lost stream.
        self._client = AsyncClient(target, api_key=key, tls=tls, resume_timeout=0)

    async def first_model(self) -> str:
        if not (models := await self._client.list_models()):
            raise ServiceError("the router serves no model yet")
        return models[0].name

    async def send(self, prompt: Prompt, options: dict[str, Any], into: Measurement) -> None:
        try:
            async with self._client.stream(
                prompt.content, max_tokens=prompt.output_tokens, **options
            ) as stream:
                async for delta in stream:
                    into.arrivals.append(time.perf_counter())
                    into.texts.append(delta.text)
        except TokenwayError as error:
            raise Failure(error.code.name.lower(), error.message) from None
        usage = stream.answer.usage
        into.prompt_tokens, into.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        into.output_tokens = len(stream.answer.token_ids)

    async def close(self) -> None:
        await self._client.close()


class OpenAiClient:
    def __init__(self, args: argparse.Namespace) -> None:
        self._is_chat = args.backend == "openai-chat"
        key, tls = flags.api_key(args, "OPENAI_API_KEY"), flags.client_tls(args)
        local = f"{'https' if tls else 'http'}://{join_address(args.host, args.port or 8000)}"
        self._base = (
            (args.base_url or local).rstrip("/").removesuffix("" if args.endpoint else "/v1")
        )
        self._url = self._base + (args.endpoint or f"/v1{'/chat' * self._is_chat}/completions")
        context = ssl.create_default_context(cafile=tls.ca if tls else None)
        if tls and tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
        self._server_name = tls.server_name if tls else None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=context, keepalive_timeout=2),
            headers={"Authorization": f"Bearer {key}"} if key and "@" not in self._base else {},
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def first_model(self) -> str:
        url = f"{self._base.removesuffix('/v1')}/v1/models"
        try:
            async with self._session.get(url, server_hostname=self._server_name) as reply:
                return str((await reply.json())["data"][0]["id"])
        except (aiohttp.ClientError, LookupError, TypeError, ValueError):
            raise ServiceError(f"{redacted(url)} lists no model; name one with --model") from None

    async def send(self, prompt: Prompt, options: dict[str, Any], into: Measurement) -> None:
        body = {**options, "stream": True, "stream_options": {"include_usage": True}}
        if self._is_chat:
            body["messages"] = [{"role": "user", "content": prompt.content}]
            body["max_completion_tokens"] = prompt.output_tokens
        else:
            body["prompt"], body["max_tokens"] = prompt.content, prompt.output_tokens
        try:
            async with self._session.post(
                self._url, json=body, server_hostname=self._server_name
            ) as reply:
                if reply.status != 200:
                    detail = (await reply.content.read(300)).decode(errors="replace")
                    raise Failure(f"http_{reply.status}", detail)
                await _read_events(reply.content, into)
        except (aiohttp.ClientError, OSError) as error:
            raise Failure(
                "no_end" if into.arrivals else "connection", type(error).__name__
            ) from None

    async def close(self) -> None:
        await self._session.close()


async def _read_events(content: aiohttp.StreamReader, into: Measurement) -> None:
    rest, has_ended = b"", False
    async for data in content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > _LONGEST_EVENT:
            raise Failure("broken_event", "an event is larger than 16 MiB")
        for line in lines:
            if line.startswith(b"data:"):
                payload = line[5:].strip()
                try:
                    has_ended |= payload == b"[DONE]" or _note_event(json.loads(payload), now, into)
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    raise Failure("broken_event", payload.decode(errors="replace")) from None
    if not has_ended:
        raise Failure("no_end", "the stream closed without a finish reason or [DONE]")
    if not into.arrivals:
        raise Failure("no_tokens", "the stream ended without any answer")


def _note_event(event: dict[str, Any], now: float, into: Measurement) -> bool:
    """Returns whether the event ends the answer."""
    if "error" in event:
        raise Failure("error_event", event["error"])
    choice = (event.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    text = (
        choice.get("text")
        or delta.get("content")
        or delta.get("reasoning")
        or delta.get("reasoning_content")
    )
    ids, has_ended = choice.get("token_ids"), bool(choice.get("finish_reason"))
    # A token may have no text yet. But a chunk may also only announce the role, or the end.
    is_announcement = (has_ended and into.arrivals) or ("role" in delta and not has_ended)
    if text or ids or delta.get("tool_calls") or (choice and not is_announcement):
        into.arrivals.append(now)
        into.texts.append("" + (text or ""))
    if ids:
        into.output_tokens = (into.output_tokens or 0) + len(ids)
    if usage := event.get("usage"):
        into.prompt_tokens, into.output_tokens = (
            int(usage["prompt_tokens"]),
            int(usage["completion_tokens"]),
        )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        into.cached_tokens = None if cached is None else int(cached)
    return has_ended

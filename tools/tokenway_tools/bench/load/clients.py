"""Sending one request over gRPC or HTTP, and noting when each part of its answer arrives."""

import argparse
import ssl
import time
from typing import Protocol

import aiohttp

from tokenway import AsyncClient, ClientTls, TokenwayError
from tokenway.client.request import GenerateOptions
from tokenway.errors import ServiceError
from tokenway_common.service.addresses import join_address
from tokenway_tools.bench.load.datasets import Prompt
from tokenway_tools.bench.load.events import read_events
from tokenway_tools.bench.load.measurement import Failure, Measurement
from tokenway_tools.cli import flags
from tokenway_tools.redaction import redacted


class BenchClient(Protocol):
    """A connection to the server that is measured."""

    async def first_model(self) -> str: ...

    async def send(self, prompt: Prompt, options: GenerateOptions, into: Measurement) -> None:
        """Stream one answer into the measurement, or raise `Failure`."""

    async def close(self) -> None: ...


def new_client(args: argparse.Namespace) -> BenchClient:
    return GrpcClient(args) if args.backend == "grpc" else OpenAiClient(args)


class GrpcClient:
    def __init__(self, args: argparse.Namespace) -> None:
        address = args.base_url or join_address(args.host, args.port or 50051)
        self._client = AsyncClient(
            address.rpartition("://")[2],
            api_key=flags.api_key(args),
            tls=flags.client_tls(args),
            resume_timeout=0,  # A benchmark must show a lost stream.
        )

    async def first_model(self) -> str:
        models = await self._client.list_models()
        if not models:
            raise ServiceError("the router serves no model yet")
        return models[0].name

    async def send(self, prompt: Prompt, options: GenerateOptions, into: Measurement) -> None:
        options = options | {"max_tokens": prompt.output_tokens}
        try:
            async with self._client.stream(prompt.content, **options) as stream:
                async for delta in stream:
                    into.arrivals.append(time.perf_counter())
                    into.texts.append(delta.text)
        except TokenwayError as error:
            raise Failure(error.code.name.lower(), error.message) from None
        into.prompt_tokens = stream.answer.usage.prompt_tokens
        into.cached_tokens = stream.answer.usage.cached_tokens
        into.output_tokens = len(stream.answer.token_ids)

    async def close(self) -> None:
        await self._client.close()


class OpenAiClient:
    def __init__(self, args: argparse.Namespace) -> None:
        tls = flags.client_tls(args)
        scheme = "https" if tls else "http"
        base = args.base_url or f"{scheme}://{join_address(args.host, args.port or 8000)}"
        base = base.rstrip("/")
        api_root = f"{base.removesuffix('/v1')}/v1"
        self._is_chat = args.backend == "openai-chat"
        self._models_url = f"{api_root}/models"
        if args.endpoint:
            self._url = base + args.endpoint
        elif self._is_chat:
            self._url = f"{api_root}/chat/completions"
        else:
            self._url = f"{api_root}/completions"
        headers = {}
        key = flags.api_key(args, "OPENAI_API_KEY")
        if key and "@" not in base:  # A password in the URL takes the same header.
            headers["Authorization"] = f"Bearer {key}"
        self._server_name = tls.server_name if tls else None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_ssl_context(tls), keepalive_timeout=2),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def first_model(self) -> str:
        url = self._models_url
        try:
            async with self._session.get(url, server_hostname=self._server_name) as reply:
                listing = await reply.json()
            return str(listing["data"][0]["id"])
        except (aiohttp.ClientError, LookupError, TypeError, ValueError):
            raise ServiceError(f"{redacted(url)} lists no model; name one with --model") from None

    async def send(self, prompt: Prompt, options: GenerateOptions, into: Measurement) -> None:
        body = {**options, "stream": True, "stream_options": {"include_usage": True}}
        if self._is_chat:
            body["messages"] = [{"role": "user", "content": prompt.content}]
            body["max_completion_tokens"] = prompt.output_tokens
        else:
            body["prompt"] = prompt.content
            body["max_tokens"] = prompt.output_tokens
        request = self._session.post(self._url, json=body, server_hostname=self._server_name)
        try:
            async with request as reply:
                if reply.status != 200:
                    detail = await reply.content.read(300)
                    raise Failure(f"http_{reply.status}", detail.decode(errors="replace"))
                await read_events(reply.content, into)
        except (aiohttp.ClientError, OSError) as error:
            cause = "no_end" if into.arrivals else "connection"
            raise Failure(cause, type(error).__name__) from None

    async def close(self) -> None:
        await self._session.close()


def _ssl_context(tls: ClientTls | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca if tls else None)
    if tls and tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context

"""The HTTP routes: OpenAI's, vLLM's tokenizer routes, probes and metrics."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from typing import TypeVar

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from tokenway.errors import TokenwayError, invalid, quoted, unavailable
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.reading.strict_json import JsonError, parse_json
from tokenway_common.link import limits
from tokenway_router.access.tenants import Tenant
from tokenway_router.api.openai import bodies, translation
from tokenway_router.api.openai.bodies import SomeBody
from tokenway_router.api.openai.choices import ChatChoice, Choice, CompletionChoice
from tokenway_router.api.openai.errors import error_response
from tokenway_router.api.openai.reply import Reply
from tokenway_router.requests.call import new_request_id
from tokenway_router.requests.generation import Generation
from tokenway_router.router import Router

Translated = TypeVar("Translated")

_OPEN_PATHS = ("/health", "/ready")
_INLINE_BYTES = 32_768
_BODY_SECONDS = 60
_TENANT = "tokenway.tenant"
_REQUEST_ID = "tokenway.request_id"


def build_application(router: Router) -> web.Application:
    routes = _Routes(router)
    application = web.Application(middlewares=[routes.guard], client_max_size=limits.MESSAGE_BYTES)
    application.on_response_prepare.append(_add_request_id)
    application.add_routes(
        [
            web.post("/v1/chat/completions", routes.chat),
            web.post("/v1/completions", routes.complete),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.models),
            web.post("/tokenize", routes.tokenize),
            web.post("/detokenize", routes.detokenize),
            web.get("/health", routes.health),
            web.get("/ready", routes.ready),
            web.get("/metrics", routes.metrics),
        ]
    )
    return application


class _Routes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._created = int(time.time())

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("x-request-id", "")
        request[_REQUEST_ID] = given if re.fullmatch("[ -~]{1,120}", given) else new_request_id()
        try:
            if request.path not in _OPEN_PATHS:
                authorization = request.headers.get("authorization", "")
                request[_TENANT] = self._router.authenticate(authorization)
            return await handler(request)
        except TokenwayError as error:
            return error_response(error)
        except web.HTTPClientError as error:
            cause = f"{request.method} {quoted(request.path)}: {error.reason.lower()}"
            if error.status == 413:
                cause = f"the body is larger than the limit of {limits.MESSAGE_BYTES} bytes"
            return error_response(invalid(cause), error.status)
        except ConnectionError:
            return web.Response(status=499)  # The client has left, and nobody reads this.

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body, requests = await _read(request, bodies.ChatBody, translation.chat_requests)
        return await self._generate(request, body, requests, lambda *_: ChatChoice(body.logprobs))

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body, requests = await _read(
            request, bodies.CompletionBody, translation.completion_requests
        )

        def new_choice(index: int, generation: Generation) -> Choice:
            return CompletionChoice(body, body.prompt[index // body.n], generation)

        return await self._generate(request, body, requests, new_choice)

    async def models(self, request: web.Request) -> web.Response:
        cards = {
            model.name: {
                "id": model.name,
                "object": "model",
                "created": self._created,
                "owned_by": "tokenway",
                "root": model.name,
                "max_model_len": model.max_model_len or None,
            }
            for model in self._router.catalog.list_models()
        }
        if (name := request.match_info.get("name")) is None:
            return web.json_response({"object": "list", "data": list(cards.values())})
        if name not in cards:
            raise TokenwayError(StatusCode.NOT_FOUND, f"the model {quoted(name)} is not served")
        return web.json_response(cards[name])

    async def tokenize(self, request: web.Request) -> web.Response:
        _, asked = await _read(request, bodies.TokenizeBody, translation.tokenize_request)
        reply = await self._router.tokenize(asked, request[_TENANT])
        tokens = list(reply.token_ids)
        return web.json_response(
            {"count": len(tokens), "max_model_len": reply.max_model_len, "tokens": tokens}
        )

    async def detokenize(self, request: web.Request) -> web.Response:
        def translate(body: bodies.DetokenizeBody) -> pb.DetokenizeRequest:
            return pb.DetokenizeRequest(model=body.model, token_ids=body.tokens)

        _, asked = await _read(request, bodies.DetokenizeBody, translate)
        reply = await self._router.detokenize(asked, request[_TENANT])
        return web.json_response({"prompt": reply.text})

    async def health(self, _request: web.Request) -> web.Response:
        return web.json_response({"status": "live"})

    async def ready(self, _request: web.Request) -> web.Response:
        if not self._router.is_ready:
            raise unavailable("shutting down" if self._router.draining else "no worker is ready")
        return web.json_response({"status": "ready"})

    async def metrics(self, _request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._router.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})

    async def _generate(
        self,
        request: web.Request,
        body: bodies.Generating,
        requests: list[pb.GenerateRequest],
        new_choice: Callable[[int, Generation], Choice],
    ) -> web.StreamResponse:
        request_id = body.request_id or request[_REQUEST_ID]
        tenant: Tenant = request[_TENANT]
        with self._router.open_call(tenant) as call:
            reply = Reply(call, body, request_id)
            for index, each in enumerate(requests):
                each.request_id = request_id if len(requests) == 1 else f"{request_id}-{index}"
                generation = call.submit(each, traceparent=request.headers.get("traceparent", ""))
                reply.add(generation, new_choice(index, generation))
            return await (reply.stream(request) if body.stream else reply.whole())


async def _read(
    request: web.Request, kind: type[SomeBody], translate: Callable[[SomeBody], Translated]
) -> tuple[SomeBody, Translated]:
    if (request.content_length or 0) > limits.MESSAGE_BYTES:
        raise web.HTTPRequestEntityTooLarge(limits.MESSAGE_BYTES, request.content_length or 0)
    content = None
    with contextlib.suppress(TimeoutError, web.RequestPayloadError):
        async with asyncio.timeout(_BODY_SECONDS):
            content = await request.read()
    if content is None:
        raise invalid(f"the body is damaged, or did not arrive within {_BODY_SECONDS} seconds")

    def parse() -> tuple[SomeBody, Translated]:
        try:
            body = bodies.validate(kind, parse_json(content.decode("utf-8-sig")))
        except (JsonError, UnicodeDecodeError) as error:
            raise invalid(f"the body is not JSON in UTF-8: {error}") from None
        return body, translate(body)

    return parse() if len(content) <= _INLINE_BYTES else await asyncio.to_thread(parse)


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if _REQUEST_ID in request:
        response.headers["x-request-id"] = request[_REQUEST_ID]

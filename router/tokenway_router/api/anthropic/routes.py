"""Anthropic's routes."""

from aiohttp import web

from tokenway_router.api.anthropic import bodies, translation
from tokenway_router.api.anthropic.reply import MessageReply
from tokenway_router.api.http.exchange import Exchange, Route
from tokenway_router.api.http.writing import json_response

PATH = "/v1/messages"


async def _create_message(exchange: Exchange) -> web.StreamResponse:
    body, request = await exchange.read(bodies.MessagesBody, translation.generate_request)
    return await exchange.generate(body, [request], MessageReply(body, exchange.answer_id(body)))


async def _count_tokens(exchange: Exchange) -> web.Response:
    _, request = await exchange.read(bodies.PromptBody, translation.tokenize_request)
    tokenized = await exchange.router.tokenize(request, exchange.tenant)
    return json_response({"input_tokens": len(tokenized.token_ids)})


ROUTES = (
    Route("POST", PATH, _create_message),
    Route("POST", f"{PATH}/count_tokens", _count_tokens),
)

"""The route of the Responses API."""

from aiohttp import web

from tokenway_router.api.http.exchange import Exchange, Route
from tokenway_router.api.openai.responses import bodies, translation
from tokenway_router.api.openai.responses.reply import ResponseReply

PATH = "/v1/responses"


async def _create_response(exchange: Exchange) -> web.StreamResponse:
    body, request = await exchange.read(bodies.ResponsesBody, translation.generate_request)
    return await exchange.generate(body, [request], ResponseReply(body, exchange.answer_id(body)))


ROUTES = (Route("POST", PATH, _create_response),)

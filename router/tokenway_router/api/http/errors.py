"""What the dialects' errors have in common."""

import math
from collections.abc import Callable
from typing import NamedTuple

import structlog
from aiohttp import web
from grpc import StatusCode

from tokenway.errors import Reason, TokenwayError, printable
from tokenway_router.api.http.bodies import JsonObject
from tokenway_router.api.http.writing import json_response

log = structlog.get_logger()

# Claude Code, LangChain and LiteLLM know an overflow only by these phrases.
_OVERFLOW = "the request exceeds the context window, as its prompt is too long"


class ErrorReply(NamedTuple):
    status: int
    body: JsonObject


ErrorFormat = Callable[[TokenwayError], ErrorReply]
"""A dialect's way to write a failure."""


def error_fields(error: TokenwayError) -> JsonObject:
    """The members of the `error` object that every dialect has."""
    message = printable(error.message)
    if error.reason is Reason.CONTEXT_LENGTH_EXCEEDED:
        message = f"{_OVERFLOW}: {message}"
    return {
        "message": message,
        "reason": error.reason.value,
        "field": printable(error.field) or None,
    }


def error_response(error: TokenwayError, reply: ErrorReply) -> web.Response:
    response = json_response(reply.body, reply.status)
    if error.retry_after:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
    if error.reason is Reason.INVALID_API_KEY:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def log_unexpected(request_id: str) -> TokenwayError:
    """Logs the exception that is being handled, and returns what the client is told of it."""
    log.exception("request failed in the router", request_id=request_id)
    return TokenwayError(StatusCode.INTERNAL, "the router failed; its log has the cause")

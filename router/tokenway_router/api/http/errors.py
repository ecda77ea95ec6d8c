"""What the dialects' errors have in common."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from aiohttp import web

from tokenway.errors import Reason, TokenwayError, printable
from tokenway_router.api.http.bodies import JsonObject
from tokenway_router.api.http.writing import json_response

# Claude Code, LangChain and LiteLLM know an overflow only by these phrases.
_OVERFLOW = "the request exceeds the context window, as its prompt is too long"


class ErrorReply(NamedTuple):
    status: int
    body: JsonObject


ErrorFormat = Callable[[TokenwayError], ErrorReply]
"""A dialect's way to write a failure."""


def error_fields(error: TokenwayError, field_names: Mapping[str, str]) -> JsonObject:
    """The members of the `error` object that every dialect has.

    `field_names` has the dialect's names for those fields that the protocol calls otherwise.
    """
    message = printable(error.message)
    if error.reason is Reason.CONTEXT_LENGTH_EXCEEDED:
        message = f"{_OVERFLOW}: {message}"
    field = field_names.get(error.field) or printable(error.field)
    return {"message": message, "reason": error.reason.value, "field": field or None}


def error_response(error: TokenwayError, reply: ErrorReply) -> web.Response:
    response = json_response(reply.body, reply.status)
    if error.retry_after:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
    if error.reason is Reason.INVALID_API_KEY:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response

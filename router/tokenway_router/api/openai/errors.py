"""Failures in OpenAI's shape."""

import math
import re

from aiohttp import web
from grpc import StatusCode

from tokenway.errors import Reason, TokenwayError, printable
from tokenway_router.api.openai.bodies import JsonObject

_KINDS = {
    StatusCode.INVALID_ARGUMENT: (400, "invalid_request_error", None),
    StatusCode.UNAUTHENTICATED: (401, "authentication_error", "invalid_api_key"),
    StatusCode.NOT_FOUND: (404, "invalid_request_error", "model_not_found"),
    StatusCode.FAILED_PRECONDITION: (409, "server_error", "model_changed"),
    # Not a 5xx, which clients would send again to kill more workers.
    StatusCode.ABORTED: (422, "invalid_request_error", "request_crashed_workers"),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_error", "rate_limit_exceeded"),
    StatusCode.UNAVAILABLE: (503, "server_error", "unavailable"),
    StatusCode.DEADLINE_EXCEEDED: (504, "server_error", "timeout"),
}
_UNEXPECTED = (500, "server_error", None)


def error_body(error: TokenwayError) -> JsonObject:
    _, kind, code = _KINDS.get(error.code, _UNEXPECTED)
    if error.reason is Reason.CONTEXT_LENGTH_EXCEEDED:
        code = "context_length_exceeded"
    # OpenAI's `param` is a top-level field of the body.
    param = re.split(r"[.\[]", printable(error.field))[0] or None
    return {
        "error": {"message": printable(error.message), "type": kind, "param": param, "code": code}
    }


def error_response(error: TokenwayError, status: int | None = None) -> web.Response:
    status = status or _KINDS.get(error.code, _UNEXPECTED)[0]
    response = web.json_response(error_body(error), status=status)
    if error.retry_after:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response

"""Failures in OpenAI's shape."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tokenway.errors import Reason, TokenwayError
from tokenway_router.api.http.bodies import JsonObject
from tokenway_router.api.http.errors import ErrorReply, error_fields


class _Kind(NamedTuple):
    status: int
    type: str
    code: str | None = None


_BAD_REQUEST = _Kind(400, "invalid_request_error")
_UNEXPECTED = _Kind(500, "server_error")
_KINDS = {
    Reason.INVALID_REQUEST: _BAD_REQUEST,
    Reason.UNSUPPORTED: _BAD_REQUEST,
    Reason.TOO_LARGE: _BAD_REQUEST,
    Reason.CONTEXT_LENGTH_EXCEEDED: _Kind(400, "invalid_request_error", "context_length_exceeded"),
    Reason.INVALID_API_KEY: _Kind(401, "authentication_error", "invalid_api_key"),
    Reason.PERMISSION_DENIED: _Kind(403, "permission_error", "permission_denied"),
    Reason.MODEL_NOT_FOUND: _Kind(404, "invalid_request_error", "model_not_found"),
    Reason.MODEL_CHANGED: _Kind(409, "server_error", "model_changed"),
    # Not a 5xx, which clients would send again to kill more workers.
    Reason.REQUEST_CRASHED_WORKERS: _Kind(422, "invalid_request_error", "request_crashed_workers"),
    Reason.BUSY: _Kind(429, "rate_limit_error", "rate_limit_exceeded"),
    Reason.UNAVAILABLE: _Kind(503, "server_error", "unavailable"),
    Reason.TIMEOUT: _Kind(504, "server_error", "timeout"),
}


def error_object(error: TokenwayError, field_names: Mapping[str, str] | None = None) -> JsonObject:
    kind = _KINDS.get(error.reason, _UNEXPECTED)
    fields = error_fields(error, field_names or {})
    # OpenAI's `param` is a top-level field of the body.
    param = re.split(r"[.\[]", str(fields["field"] or ""))[0] or None
    return {**fields, "type": kind.type, "param": param, "code": kind.code}


def error_reply(error: TokenwayError, field_names: Mapping[str, str] | None = None) -> ErrorReply:
    status = _KINDS.get(error.reason, _UNEXPECTED).status
    return ErrorReply(status, {"error": error_object(error, field_names)})

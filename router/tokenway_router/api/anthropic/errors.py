"""Failures in Anthropic's shape."""

from typing import NamedTuple

from tokenway.errors import Reason, TokenwayError
from tokenway_router.api.http.errors import ErrorReply, error_fields


class _Kind(NamedTuple):
    status: int
    type: str


_BAD_REQUEST = _Kind(400, "invalid_request_error")
_UNEXPECTED = _Kind(500, "api_error")
_KINDS = {
    Reason.INVALID_REQUEST: _BAD_REQUEST,
    Reason.UNSUPPORTED: _BAD_REQUEST,
    Reason.TOO_LARGE: _BAD_REQUEST,
    Reason.CONTEXT_LENGTH_EXCEEDED: _BAD_REQUEST,
    Reason.INVALID_API_KEY: _Kind(401, "authentication_error"),
    Reason.PERMISSION_DENIED: _Kind(403, "permission_error"),
    Reason.MODEL_NOT_FOUND: _Kind(404, "not_found_error"),
    Reason.MODEL_CHANGED: _Kind(409, "conflict_error"),
    Reason.REQUEST_CRASHED_WORKERS: _Kind(422, "invalid_request_error"),
    Reason.BUSY: _Kind(429, "rate_limit_error"),
    Reason.TIMEOUT: _Kind(504, "timeout_error"),
    Reason.UNAVAILABLE: _Kind(529, "overloaded_error"),
}
_FIELD_NAMES = {
    "constraint": "output_config.format",
    "prompt": "messages",
    "reasoning_effort": "output_config.effort",
    "stop": "stop_sequences",
}


def error_reply(error: TokenwayError) -> ErrorReply:
    kind = _KINDS.get(error.reason, _UNEXPECTED)
    fields = {"type": kind.type, **error_fields(error, _FIELD_NAMES)}
    if error.field == "thread":  # On this code, the official client goes on without a thread.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return ErrorReply(kind.status, {"type": "error", "error": fields})

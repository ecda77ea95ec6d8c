"""The errors that cross module and process boundaries."""

import enum
import itertools
import reprlib
from typing import Self

from grpc import StatusCode

from tokenway.v1 import inference_pb2 as pb


class ConfigError(Exception):
    """Bad usage or configuration. Commands print each problem and exit with 2."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class ServiceError(Exception):
    """A service cannot start or go on. Commands print it and exit with 1."""


class Reason(enum.StrEnum):
    """Why a request failed. Programs branch on this; the message is for people."""

    INVALID_REQUEST = "invalid_request"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    UNSUPPORTED = "unsupported"
    """The request is valid, but this model or its engine cannot honour it."""
    TOO_LARGE = "too_large"
    INVALID_API_KEY = "invalid_api_key"
    PERMISSION_DENIED = "permission_denied"
    MODEL_NOT_FOUND = "model_not_found"
    MODEL_CHANGED = "model_changed"
    REQUEST_CRASHED_WORKERS = "request_crashed_workers"
    BUSY = "busy"
    UNAVAILABLE = "unavailable"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    INTERNAL = "internal"

    @classmethod
    def named(cls, name: str) -> Self | None:
        """The reason of this name, or None for one that only a later release knows."""
        return cls.__members__.get(name.upper())


_STATUS_CODES = {code.value[0]: code for code in StatusCode}
_USUAL_REASONS = {
    StatusCode.INVALID_ARGUMENT: Reason.INVALID_REQUEST,
    StatusCode.UNAUTHENTICATED: Reason.INVALID_API_KEY,
    StatusCode.PERMISSION_DENIED: Reason.PERMISSION_DENIED,
    StatusCode.NOT_FOUND: Reason.MODEL_NOT_FOUND,
    StatusCode.FAILED_PRECONDITION: Reason.MODEL_CHANGED,
    StatusCode.ABORTED: Reason.REQUEST_CRASHED_WORKERS,
    StatusCode.RESOURCE_EXHAUSTED: Reason.TOO_LARGE,
    StatusCode.UNAVAILABLE: Reason.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED: Reason.TIMEOUT,
    StatusCode.CANCELLED: Reason.CANCELLED,
}


class TokenwayError(Exception):
    """A request failed.

    `reason` says why, and `field` names the part of the request that is at fault, if one is.
    `retry_after` is set, in seconds, when the fleet is only busy.
    """

    def __init__(
        self,
        code: StatusCode,
        message: str,
        retry_after: float | None = None,
        *,
        reason: Reason | None = None,
        field: str = "",
    ) -> None:
        super().__init__(code, message, retry_after)
        self.code = code
        self.message = message
        self.retry_after = retry_after
        self.reason = reason or _usual_reason(code, retry_after)
        self.field = field

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"

    @property
    def retryable(self) -> bool:
        """Whether sending or resuming the request again may succeed."""
        return self.code is StatusCode.UNAVAILABLE or self.retry_after is not None

    def to_proto(self) -> pb.Failed:
        return pb.Failed(
            code=self.code.value[0],
            message=printable(self.message),
            retryable=self.retryable,
            retry_after_ms=round(1000 * (self.retry_after or 0)),
            reason=self.reason,
            field=printable(self.field),
        )

    @classmethod
    def from_proto(cls, failed: pb.Failed) -> Self:
        return cls(
            _STATUS_CODES.get(failed.code, StatusCode.UNKNOWN),
            failed.message,
            failed.retry_after_ms / 1000 or None,
            reason=Reason.named(failed.reason),
            field=failed.field,
        )


def _usual_reason(code: StatusCode, retry_after: float | None) -> Reason:
    if retry_after is not None:
        return Reason.BUSY
    return _USUAL_REASONS.get(code, Reason.INTERNAL)


def invalid(message: str, *, field: str = "", reason: Reason | None = None) -> TokenwayError:
    return TokenwayError(StatusCode.INVALID_ARGUMENT, message, reason=reason, field=field)


def unsupported(message: str, *, field: str = "") -> TokenwayError:
    return invalid(message, field=field, reason=Reason.UNSUPPORTED)


def context_exceeded(message: str, *, field: str) -> TokenwayError:
    return invalid(message, field=field, reason=Reason.CONTEXT_LENGTH_EXCEEDED)


def busy(message: str, retry_after: float = 1.0) -> TokenwayError:
    return TokenwayError(StatusCode.RESOURCE_EXHAUSTED, message, retry_after)


def unavailable(message: str) -> TokenwayError:
    return TokenwayError(StatusCode.UNAVAILABLE, message)


def deadline_passed() -> TokenwayError:
    return TokenwayError(StatusCode.DEADLINE_EXCEEDED, "the deadline has passed")


def printable(text: object) -> str:
    """Valid UTF-8 for any text: the stray bytes of a file name become `\\xff` escapes."""
    try:
        return str(text).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return str(text).encode("utf-8", "backslashreplace").decode()


def quoted(value: object, limit: int = 80) -> str:
    """A user's value, escaped and cut short, for a message. A huge one costs no more."""
    text = _BriefRepr(limit).repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


class _BriefRepr(reprlib.Repr):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxlist = self.maxtuple = self.maxdict = 10
        # It leaves out the middle of what is too long, which must lie beyond `limit`.
        self.maxstring = self.maxlong = self.maxother = 2 * limit + 8

    def repr_bytes(self, value: bytes, level: int) -> str:
        return repr(value[: self.maxstring])

    def repr_dict(self, value: dict[object, object], level: int) -> str:
        first = dict(itertools.islice(value.items(), self.maxdict + 1))  # It would sort all keys.
        return super().repr_dict(first, level)

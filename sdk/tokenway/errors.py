"""The errors that cross module and process boundaries."""

from typing import Self

from grpc import StatusCode

from tokenway.v1 import inference_pb2 as pb

_CODES = {code.value[0]: code for code in StatusCode}


class ConfigError(Exception):
    """Bad usage or configuration. Commands print each problem and exit with 2."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class ServiceError(Exception):
    """A service cannot start or go on. Commands print it and exit with 1."""


class TokenwayError(Exception):
    """A request failed. `retry_after` is set, in seconds, when the fleet is only busy."""

    def __init__(self, code: StatusCode, message: str, retry_after: float | None = None) -> None:
        super().__init__(code, message, retry_after)
        self.code = code
        self.message = message
        self.retry_after = retry_after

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
        )

    @classmethod
    def from_proto(cls, failed: pb.Failed) -> Self:
        code = _CODES.get(failed.code, StatusCode.UNKNOWN)
        return cls(code, failed.message, failed.retry_after_ms / 1000 or None)


def invalid(message: str) -> TokenwayError:
    return TokenwayError(StatusCode.INVALID_ARGUMENT, message)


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
    """A user's value, escaped and cut short, for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."

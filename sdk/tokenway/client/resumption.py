"""When and where a client tries again, apart from any I/O."""

import random
import time
import urllib.parse
from collections.abc import Sequence
from typing import Any

import grpc

from tokenway.client.answer import Answer
from tokenway.errors import ConfigError, Reason, TokenwayError, unavailable
from tokenway.transport import FIELD_KEY, PUSHBACK_KEY, REASON_KEY
from tokenway.v1 import inference_pb2 as pb

Metadata = tuple[tuple[str, str], ...]
CUT_SHORT = "the stream ended before the answer did"
UNARY_TIMEOUT = 600.0  # Tokenizing for a model at zero replicas waits for its first worker.


def target_list(target: str | Sequence[str]) -> list[str]:
    targets = [target] if isinstance(target, str) else list(target)
    if not targets:
        raise ConfigError("a client needs at least one target")
    return targets


def rotation(first: int, count: int) -> list[int]:
    return [(first + step) % count for step in range(count)]


def call_metadata(api_key: str | None, traceparent: str | None = None) -> Metadata:
    pairs = (("authorization", api_key and f"Bearer {api_key}"), ("traceparent", traceparent))
    return tuple((key, value) for key, value in pairs if value)


def from_rpc_error(error: Any) -> TokenwayError:
    """`error` is an `RpcError` of either gRPC API, which share no typed base."""
    code, details = error.code(), error.details() or ""
    trailers = {key: value for key, value in error.trailing_metadata() or ()}  # noqa: C416
    # A proxy or a closing server cuts a stream with RST_STREAM, which gRPC reports under these.
    was_cut = code in (grpc.StatusCode.INTERNAL, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN)
    if was_cut and "x-request-id" not in trailers:
        return unavailable(details)
    pushback = trailers.get(PUSHBACK_KEY, "")
    return TokenwayError(
        code,
        details,
        int(pushback) / 1000 if pushback.isdigit() else None,
        reason=Reason.named(trailers.get(REASON_KEY, "")),
        field=urllib.parse.unquote(trailers.get(FIELD_KEY, "")),
    )


class Resumption:
    """Follows one answer over as many calls as it takes."""

    def __init__(
        self, request: pb.GenerateRequest, timeout: float | None, patience: float, targets: int
    ) -> None:
        self.answer = Answer()
        self._request = request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._patience = patience
        self._targets = targets
        self._failures = 0
        self._failing_since = 0.0
        self._interrupted = False
        self._prompt_logprobs_to_skip = 0

    def next_request(self) -> pb.GenerateRequest:
        if self._request.HasField("resume"):
            self._request.resume.token_ids[:] = self.answer.token_ids
            self._prompt_logprobs_to_skip = len(self.answer.prompt_logprobs)
        return self._request

    def time_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def receive(self, response: pb.GenerateResponse) -> pb.Delta | None:
        """Record an event, and return what is new in it for the caller."""
        event = response.WhichOneof("event")
        if event == "started":
            self._request.request_id = response.request_id
            self._request.resume.state = response.started.resume_state
        elif event == "delta":
            self._failures = 0
            if response.delta.resume_state:
                self._request.resume.state = response.delta.resume_state
            if self._prompt_logprobs_to_skip:
                repeated = min(self._prompt_logprobs_to_skip, len(response.delta.prompt_logprobs))
                del response.delta.prompt_logprobs[:repeated]
                self._prompt_logprobs_to_skip -= repeated
        self.answer.add(response)
        return response.delta if event == "delta" else None

    def pause_after(self, error: TokenwayError) -> float:
        """The seconds to wait before the next call. Raises `error` if there should be none."""
        started, is_busy = self._request.HasField("resume"), error.retry_after is not None
        # A busy fleet is waited for only by an answer that was interrupted.
        self._interrupted |= started and not is_busy
        if not error.retryable or (is_busy and not self._interrupted):
            raise error from None
        if self._failures == 0:
            self._failing_since = time.monotonic()
        self._failures += 1
        if self._failures < self._targets:
            return 0.0
        # A request that never started has lost nothing, so its caller hears at once.
        if not started or time.monotonic() - self._failing_since >= self._patience:
            raise error from None
        pause = error.retry_after or min(1.0, 0.025 * 2 ** min(self._failures, 6))
        left = self.time_left()
        return min(pause * random.uniform(1, 1.25), pause * 2 if left is None else left)

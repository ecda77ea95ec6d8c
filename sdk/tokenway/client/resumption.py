"""When and where a client continues an answer, apart from any waiting."""

import contextlib
import random
import time
from collections.abc import Iterator
from typing import Any

import grpc

from tokenway.client.answer import Answer
from tokenway.client.routers import Routers
from tokenway.errors import unavailable
from tokenway.transport import error_from_rpc
from tokenway.v1 import inference_pb2 as pb

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0


class Resumption:
    """Follows one answer over as many calls as it takes."""

    def __init__(
        self,
        routers: Routers[Any],
        request: pb.GenerateRequest,
        *,
        timeout: float | None,
        resume_timeout: float,
        traceparent: str | None,
    ) -> None:
        self.answer = Answer()
        self._routers = routers
        self._request = request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._resume_timeout = resume_timeout
        self._metadata = routers.metadata(traceparent)
        self._index: int | None = None
        self._failure = unavailable("the request has not been sent")
        self._failures = 0
        self._failing_since = 0.0
        self._was_interrupted = False
        self._prompt_logprobs_to_skip = 0

    @contextlib.contextmanager
    def call(self) -> Iterator[Any]:
        """Open the next `Generate` stream. Leaving the block cancels it, and notes its failure."""
        if self._has_started:
            self._request.resume.token_ids[:] = self.answer.token_ids
            self._prompt_logprobs_to_skip = len(self.answer.prompt_logprobs)
        if self._index is None:
            self._index = self._routers.current
        else:
            self._index = self._routers.leave(self._index)
        stub = self._routers.stubs[self._index].inference
        call = stub.Generate(self._request, timeout=self._time_left(), metadata=self._metadata)
        try:
            yield call
            self._failure = unavailable("the stream ended before the answer did")
        except grpc.RpcError as error:
            self._failure = error_from_rpc(error)
        finally:
            call.cancel()

    def receive(self, response: pb.GenerateResponse) -> bool:
        """Record an event, and return whether it is a delta for the caller."""
        event = response.WhichOneof("event")
        if event == "started":
            self._request.request_id = response.request_id
            self._request.resume.state = response.started.resume_state
        elif event == "delta":
            self._receive_delta(response.delta)
        self.answer.add(response)
        return response.HasField("delta")

    def pause_before_retry(self) -> float:
        """The seconds to wait before the next call. Raises the failure if there should be none."""
        failure = self._failure
        is_busy = failure.retry_after is not None
        if self._has_started and not is_busy:
            self._was_interrupted = True
        # A busy fleet is waited for only by an answer that was interrupted.
        if not failure.retryable or (is_busy and not self._was_interrupted):
            raise failure from None
        if self._failures == 0:
            self._failing_since = time.monotonic()
        self._failures += 1
        if self._failures < len(self._routers):
            return 0.0
        # A request that never started has lost nothing, so its caller hears at once.
        if not self._has_started or time.monotonic() - self._failing_since >= self._resume_timeout:
            raise failure from None
        pause = (failure.retry_after or self._backoff()) * random.uniform(1, 1.25)
        time_left = self._time_left()
        return pause if time_left is None else min(pause, time_left)

    @property
    def _has_started(self) -> bool:
        return self._request.HasField("resume")

    def _receive_delta(self, delta: pb.Delta) -> None:
        self._failures = 0
        if delta.resume_state:
            self._request.resume.state = delta.resume_state
        if self._prompt_logprobs_to_skip:
            repeated = min(self._prompt_logprobs_to_skip, len(delta.prompt_logprobs))
            del delta.prompt_logprobs[:repeated]
            self._prompt_logprobs_to_skip -= repeated

    def _backoff(self) -> float:
        doublings = min(self._failures - 1, 10)
        return min(_FIRST_PAUSE_SECONDS * 2.0**doublings, _LONGEST_PAUSE_SECONDS)

    def _time_left(self) -> float | None:
        if self._deadline is None:
            return None
        return max(0.0, self._deadline - time.monotonic())

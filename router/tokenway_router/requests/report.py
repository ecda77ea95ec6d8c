"""What a request leaves behind: its line in the log, its metrics and its span."""

import time

import structlog
from grpc import StatusCode

from tokenway.errors import TokenwayError
from tokenway_common.link import limits
from tokenway_common.service.garbage_collector import release_frames
from tokenway_common.service.tracing import Span
from tokenway_router.metrics import AnswerFacts, RouterMetrics

log = structlog.get_logger()

CANCELLED = TokenwayError(StatusCode.CANCELLED, "cancelled by the client")


class Report:
    """Gathers the facts of one request. It holds none of its text, nor any error's message."""

    def __init__(self, request_id: str, tenant: str, span: Span, metrics: RouterMetrics) -> None:
        self.span = span
        self.model = ""
        self.version = ""
        self.workers: list[str] = []
        """The addresses of the workers that accepted it, in order."""
        self.migrations = 0
        self.cached_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.request_id = request_id[: limits.REQUEST_ID_BYTES]
        self._tenant = tenant
        self._metrics = metrics
        self._arrived_at = time.monotonic()
        self._queue_seconds: float | None = None
        self._first_token_seconds: float | None = None

    def on_scheduled(self, cached_tokens: int) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = self._elapsed()
            self.cached_tokens = cached_tokens

    def on_output(self) -> None:
        if self._first_token_seconds is None:
            self._first_token_seconds = self._elapsed()

    def on_migration(self, cause: str) -> None:
        self.migrations += 1
        self._metrics.count_migration(self.model, cause)
        log.info("request moved", request_id=self.request_id, cause=cause, **self.span.log_fields)

    def end(self, outcome: str | TokenwayError, prompt_tokens: int, generated_tokens: int) -> None:
        """Record the request's end.

        `outcome` is a finish reason or an error. Tokens count only if there was any output.
        """
        error = outcome if isinstance(outcome, TokenwayError) else None
        name = outcome.code.name.lower() if isinstance(outcome, TokenwayError) else outcome
        seconds = self._elapsed()
        facts: dict[str, str | int] = {
            "request_id": self.request_id,
            "model": self.model,
            "version": self.version,
            "outcome": name,
            "migrations": self.migrations,
        }
        if error:
            release_frames(error)
            facts["reason"] = error.reason.value
        if self._first_token_seconds is not None:
            facts["prompt_tokens"] = prompt_tokens
            facts["cached_tokens"] = self.cached_tokens
            facts["generated_tokens"] = generated_tokens
            if self.drafted_tokens:
                facts["drafted_tokens"] = self.drafted_tokens
                facts["accepted_tokens"] = self.accepted_tokens
            answer = AnswerFacts(
                prompt_tokens=prompt_tokens,
                cached_tokens=self.cached_tokens,
                generated_tokens=generated_tokens,
                drafted_tokens=self.drafted_tokens,
                accepted_tokens=self.accepted_tokens,
                queue_seconds=min(self._queue_seconds or 0, self._first_token_seconds),
                first_token_seconds=self._first_token_seconds,
                seconds=seconds,
            )
            self._metrics.count_answer(self.model, self._tenant, answer)
        self._metrics.count_request(self.model, self.version, self._tenant, name)
        if error and error.retry_after:
            self._metrics.count_refusal(self.model, self._tenant)
        is_fault = error is not None and error.code is not StatusCode.CANCELLED
        self.span.end(name if is_fault else "", **facts)
        log.info("request ended", **facts, **self._log_only_fields(seconds))

    def _log_only_fields(self, seconds: float) -> dict[str, object]:
        fields: dict[str, object] = {"workers": self.workers, "seconds": round(seconds, 3)}
        if self._queue_seconds is not None:
            fields["queue_seconds"] = round(self._queue_seconds, 3)
        if self._first_token_seconds is not None:
            fields["first_token_seconds"] = round(self._first_token_seconds, 3)
        if self._tenant:
            fields["tenant"] = self._tenant
        return fields | self.span.log_fields

    def _elapsed(self) -> float:
        return time.monotonic() - self._arrived_at


def unexpected_error(request_id: str) -> TokenwayError:
    """Log the exception that is being handled, and return what its client is told."""
    log.exception("request failed in the router", request_id=request_id)
    return TokenwayError(StatusCode.INTERNAL, "the router failed; its log has the cause")

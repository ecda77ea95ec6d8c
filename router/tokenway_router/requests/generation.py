"""One request's life in the router, whichever API it came by."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import structlog
from grpc import StatusCode

from tokenway.enum_names import finish_reason_name
from tokenway.errors import (
    TokenwayError,
    deadline_passed,
    invalid,
    unavailable,
)
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import limits
from tokenway_common.link import worker_pb2 as link
from tokenway_common.service.tracing import Tracing
from tokenway_router.access.quotas import Quotas
from tokenway_router.access.tenants import Tenant
from tokenway_router.metrics import RouterMetrics
from tokenway_router.models.catalog import Catalog
from tokenway_router.models.version import ModelVersion
from tokenway_router.placement.placement import Placement, Placer
from tokenway_router.pool.worker_view import WorkerView
from tokenway_router.requests.preparation import (
    Prepared,
    check_sizes,
    prepare,
    read_resume_state,
)
from tokenway_router.requests.transcript import Events, Transcript

log = structlog.get_logger()

_INLINE_BYTES = 16_384
"""A request of ids up to this size is prepared faster than a thread could be woken."""


@dataclass(slots=True)
class Services:
    catalog: Catalog
    placer: Placer
    quotas: Quotas
    metrics: RouterMetrics
    tracing: Tracing
    text_threads: Executor
    draining: bool = False


class Generation:
    """Runs by callbacks. It calls `notify` when `take` has something, and ends exactly once."""

    prepared: Prepared
    """Set before the `started` event."""

    def __init__(
        self,
        services: Services,
        request: pb.GenerateRequest,
        tenant: Tenant,
        traceparent: str,
        notify: Callable[["Generation"], None],
    ) -> None:
        self.request_id = request.request_id
        self.has_ended = False
        self._services, self._tenant, self._notify = services, tenant, notify
        self._span = services.tracing.span("router.generate", traceparent)
        self._began, self._first_token_at = time.monotonic(), 0.0
        self._model, self._held_bytes = "", -1
        self._transcript: Transcript | None = None
        self._placement: Placement | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._started: pb.Started | None = None
        self._has_started = False
        self._final: pb.GenerateResponse | None = None
        self._migrations = 0

    def begin(self, request: pb.GenerateRequest, timeout: float | None) -> None:
        try:
            if self._services.draining:
                raise unavailable("the router is shutting down")
            check_sizes(request)
            if timeout is not None and timeout <= 0:
                raise invalid("timeout must be above 0", field="timeout")
            self._services.quotas.acquire(self._tenant, size := request.ByteSize())
        except TokenwayError as error:
            self.fail(error)
            return
        self._held_bytes = size
        if timeout is not None and timeout < limits.TIMEOUT_SECONDS:
            self._deadline = asyncio.get_running_loop().call_later(
                timeout, self.fail, deadline_passed()
            )
            self._expires_at = self._began + timeout
        self._preparing = asyncio.create_task(self._prepare(request))

    def take(self, into: Events) -> None:
        if self._started is not None:
            into.add(request_id=self.request_id, started=self._started)
            self._started = None
        if self._transcript:
            self._transcript.take(into, self.request_id)
        if self._final is not None:
            into.append(self._final)
            self._final = None

    def fail(self, error: TokenwayError) -> None:
        if not self.has_ended:
            self._final = pb.GenerateResponse(request_id=self.request_id, failed=error.to_proto())
            self._end(error.code.name.lower(), error)

    def discard(self, error: TokenwayError) -> None:
        """Fail, and drop what the client has not taken, even a finished answer."""
        self.fail(error)
        if self._transcript and self._transcript.drop_untaken():
            self._final = pb.GenerateResponse(request_id=self.request_id, failed=error.to_proto())

    def new_start(self) -> link.Start:
        start = link.Start(request_id=self.request_id, traceparent=self._span.traceparent)
        if self._deadline:
            start.timeout_seconds = self._expires_at - time.monotonic()
        return start

    def on_accepted(self, worker: WorkerView) -> None:
        assert self._transcript
        state = self.prepared.state
        before = (state.fingerprint, state.reproducible)
        if not self._transcript.token_ids and not self._has_started:
            state.fingerprint, state.reproducible = worker.fingerprint, True
        if worker.fingerprint != state.fingerprint or not worker.description.batch_invariant:
            state.reproducible = False
        if not self._has_started:
            self._announce_start()
        elif before != (state.fingerprint, state.reproducible):
            self._transcript.announce_state(state.SerializeToString())

    def on_progress(self) -> None:
        transcript = self._transcript
        assert transcript
        if not self._first_token_at:
            self._first_token_at = time.monotonic()
        if transcript.finish_reason:
            self._finish(transcript, transcript.finish_reason)
        else:
            self._notify(self)

    def on_migration(self, cause: str) -> None:
        self._migrations += 1
        self._services.metrics.migrations.labels(self._model, cause).inc()
        log.info("request moved", request_id=self.request_id, cause=cause, **self._span.log_fields)

    async def _prepare(self, request: pb.GenerateRequest) -> None:
        services = self._services
        try:
            state = read_resume_state(request)
            asked = state.model if state else request.model
            self._model = await services.catalog.name_for(asked, is_resume=state is not None)
            services.catalog.ongoing[self._model] += 1
            model = await services.catalog.served(
                self._model, state.weights_digest if state else ""
            )
            arguments = (request, model, self._tenant, state)
            if request.HasField("token_ids") and self._held_bytes <= _INLINE_BYTES:
                self.prepared, transcript = _prepare_and_replay(*arguments)
            else:
                self.prepared, transcript = await asyncio.get_running_loop().run_in_executor(
                    services.text_threads, _prepare_and_replay, *arguments
                )
            self._preparing, self._transcript = None, transcript
            if transcript.finish_reason:
                self._announce_start()
                self._finish(transcript, transcript.finish_reason)
            else:
                self._placement = Placement(services.placer, self.prepared, transcript, self)
                self._placement.place()
        except TokenwayError as error:
            self._preparing = None
            self.fail(error)
        except Exception:
            self._preparing = None
            log.exception("request failed in the router", request_id=self.request_id)
            self.fail(
                TokenwayError(StatusCode.INTERNAL, "the router failed; its log has the cause")
            )

    def _announce_start(self) -> None:
        state, self._has_started = self.prepared.state, True
        self._started = pb.Started(
            model=self._model,
            seed=state.sampling.seed,
            fingerprint=state.fingerprint,
            resume_state=state.SerializeToString(),
        )
        self._notify(self)

    def _finish(self, transcript: Transcript, reason: pb.FinishReason) -> None:
        usage = pb.Usage(
            prompt_tokens=len(self.prepared.job.prompt_ids),
            completion_tokens=len(transcript.token_ids),
            cached_tokens=self._placement.cached_tokens if self._placement else 0,
        )
        finished = pb.Finished(
            reason=reason,
            usage=usage,
            migration_count=self._migrations,
            reproducible=self.prepared.state.reproducible,
        )
        self._final = pb.GenerateResponse(request_id=self.request_id, finished=finished)
        self._end(finish_reason_name(reason), None)

    def _end(self, outcome: str, error: TokenwayError | None) -> None:
        self.has_ended = True
        services, placement, ended = self._services, self._placement, time.monotonic()
        for pending in (self._preparing, self._deadline):
            if pending:
                pending.cancel()
        self._preparing = self._deadline = self._placement = None
        if self._held_bytes >= 0:
            services.quotas.release(self._tenant, self._held_bytes)
        if self._model:
            services.catalog.ongoing[self._model] -= 1
        counts = {}
        if placement and self._transcript and self._first_token_at:
            job = self.prepared.job
            counts = {
                "prompt_tokens": len(job.prompt_ids),
                "cached_tokens": placement.cached_tokens or 0,
                "generated_tokens": len(self._transcript.token_ids) - len(job.generated_ids),
            }
            times = (self._began, self._first_token_at, ended)
            services.metrics.record_answer(self._model, times, **counts)
        services.metrics.record_outcome(self._model, outcome, error)
        facts: dict[str, Any] = {
            "request_id": self.request_id,
            "model": self._model,
            "outcome": outcome,
            **counts,
        }
        # Only the code of an error: its message may quote the request.
        is_fault = error is not None and error.code is not StatusCode.CANCELLED
        self._span.end(outcome if is_fault else "", migrations=self._migrations, **facts)
        tenant = {"tenant": self._tenant.name} if self._tenant.name else {}
        seconds = round(ended - self._began, 3)
        log.info("request ended", **facts, seconds=seconds, **tenant, **self._span.log_fields)
        self._notify(self)
        if placement:
            placement.close()


def _prepare_and_replay(
    request: pb.GenerateRequest, model: ModelVersion, tenant: Tenant, state: link.ResumeState | None
) -> tuple[Prepared, Transcript]:
    prepared = prepare(request, model, tenant, state)
    transcript = Transcript(prepared)
    for token_id in request.resume.token_ids:
        if transcript.finish_reason:
            raise invalid(
                "resume.token_ids go on past the end of the answer", field="resume.token_ids"
            )
        transcript.add(token_id)
    transcript.drop_untaken()  # The client has all this.
    return prepared, transcript

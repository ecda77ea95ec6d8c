"""The requests of all routers on one engine: admitting them, and sending each event home."""

import asyncio
import hashlib
import itertools
import time
import uuid
from dataclasses import dataclass, field

import structlog
from grpc import StatusCode

from tokenway.enum_names import finish_reason_name
from tokenway.errors import (
    ServiceError,
    TokenwayError,
    busy,
    deadline_passed,
    invalid,
    unavailable,
)
from tokenway.v1 import fleet_pb2
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import limits
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import check_job
from tokenway_common.service.tracing import Span, Tracing
from tokenway_worker.engines.interface import Engine, Outcome, Updates
from tokenway_worker.service.admission import Admission, QueueLimits
from tokenway_worker.service.metrics import WorkerMetrics
from tokenway_worker.service.outbox import Outbox

log = structlog.get_logger()

HEARTBEAT_SECONDS = 0.5
_CANCELLED = TokenwayError(StatusCode.CANCELLED, "cancelled")


@dataclass(eq=False)
class RouterLink:
    outbox: Outbox = field(default_factory=Outbox)
    requests: dict[int, "_Request"] = field(default_factory=dict)
    """By the router's id."""


@dataclass(slots=True, eq=False)
class _Request:
    id: int
    router: RouterLink
    link_id: int
    name: str
    span: Span
    prompt_tokens: int
    deadline: asyncio.TimerHandle | None = None
    starting: asyncio.Task[None] | None = None


class Dispatcher:
    def __init__(self, engine: Engine, queue: QueueLimits, tracing: Tracing) -> None:
        self.description, assets = engine.describe()
        self.assets = assets.SerializeToString(deterministic=True)
        self.description.boot_id = uuid.uuid4().hex[:12]
        self.description.assets_digest = hashlib.sha256(self.assets).hexdigest()
        self.metrics = WorkerMetrics(self.load)
        self.draining = False
        self.step = 0
        self._engine, self._tracing = engine, tracing
        self._admission = Admission(queue, self.description.max_running)
        self._ids = itertools.count()
        self._requests: dict[int, _Request] = {}
        self._routers: set[RouterLink] = set()
        self._cached: set[bytes] = set()
        self._engine_load: fleet_pb2.Load | None = None
        self._progress_at = time.monotonic()

    @property
    def is_idle(self) -> bool:
        return not self._requests

    def load(self) -> fleet_pb2.Load:
        """The engine's report is a step old, so requests are counted here."""
        load, waiting = fleet_pb2.Load(), self._admission.waiting
        if self._engine_load is not None:
            load.CopyFrom(self._engine_load)
        load.waiting = max(waiting, min(load.waiting, len(self._requests)))
        load.running = len(self._requests) - load.waiting
        load.pending_tokens = max(load.pending_tokens, self._admission.waiting_tokens)
        return load

    def connect(self) -> RouterLink:
        router = RouterLink()
        router.outbox.message().description.CopyFrom(self.description)
        router.outbox.add_cache_changes(True, list(self._cached))
        self._routers.add(router)
        return router

    def disconnect(self, router: RouterLink) -> None:
        self._routers.discard(router)
        router.outbox.close()
        for link_id in list(router.requests):
            self.cancel(router, link_id)

    def start(self, router: RouterLink, start: link.Start) -> None:
        if router.outbox.closed:
            return
        job, span = start.job, self._tracing.span("worker.generate", start.traceparent)
        if self.is_idle:
            self._progress_at = time.monotonic()
        self.cancel(router, start.id)
        name = start.request_id[:128]
        request = _Request(next(self._ids), router, start.id, name, span, len(job.prompt_ids))
        self._requests[request.id] = router.requests[start.id] = request
        try:
            if self.draining:
                raise unavailable("the worker is shutting down")
            check_job(job, self.description)
            if len(job.generated_ids) >= max(1, job.max_tokens):
                raise invalid("resume.token_ids already reach max_tokens", field="resume.token_ids")
            tokens = len(job.prompt_ids) + len(job.generated_ids)
            for displaced in self._admission.admit(request.id, job.tenant, tokens):
                self._abort(displaced, busy("the queue is full, and this tenant holds the most"))
        except TokenwayError as error:
            self._end(request, error)
            return
        if start.HasField("timeout_seconds") and start.timeout_seconds < limits.TIMEOUT_SECONDS:
            request.deadline = asyncio.get_running_loop().call_later(
                max(0, start.timeout_seconds), self._abort, request.id, deadline_passed()
            )
        request.starting = asyncio.create_task(self._hand_to_engine(request, job))

    def cancel(self, router: RouterLink, link_id: int) -> None:
        if request := router.requests.get(link_id):
            self._abort(request.id, _CANCELLED)

    def drain(self) -> None:
        self.draining = True
        self._wake_routers()

    def disconnect_all(self) -> None:
        for router in list(self._routers):
            self.disconnect(router)

    async def relay_updates(self) -> None:
        """Runs until the engine dies."""
        async for updates in self._engine.updates():
            self._relay(updates)
        raise ServiceError("the engine has stopped")

    async def keep_watch(self, stall_seconds: float) -> None:
        """Sends heartbeats, and raises once the engine has had work and no step for too long."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for request_id in self._admission.overdue():
                self._abort(request_id, busy("the request waited too long in the worker's queue"))
            for router in [router for router in self._routers if router.outbox.closed]:
                self.disconnect(router)
            self._wake_routers()
            if self._requests and time.monotonic() - self._progress_at > stall_seconds:
                raise ServiceError(f"the engine has finished no step in {stall_seconds:g} seconds")

    async def _hand_to_engine(self, request: _Request, job: link.Job) -> None:
        try:
            await self._engine.start(request.id, job)
        except TokenwayError as error:
            self._end(request, error)
        except Exception:
            log.exception("request failed to start", request_id=request.name)
            cause = "the engine could not start the request; the worker's log has the cause"
            self._end(request, TokenwayError(StatusCode.INTERNAL, cause))
        else:
            request.router.outbox.message().accepted.append(request.link_id)
        request.starting = None

    def _relay(self, updates: Updates) -> None:
        requests, metrics = self._requests, self.metrics
        if updates.step != self.step:
            self.step, self._progress_at = updates.step, time.monotonic()
        for request_id, cached in updates.scheduled:
            if request := requests.get(request_id):
                metrics.queue_time.observe(self._admission.scheduled(request_id))
                metrics.prompt_tokens.inc(request.prompt_tokens)
                metrics.cached_tokens.inc(cached := min(cached, request.prompt_tokens))
                message = request.router.outbox.message()
                message.scheduled.add(id=request.link_id, cached_tokens=cached)
        for request_id, position, entries in updates.prompt_logprobs:
            if request := requests.get(request_id):
                request.router.outbox.add_prompt_logprobs(request.link_id, position, entries)
        tokens: dict[RouterLink, list[tuple[int, int, int, pb.TokenLogprobs | None]]] = {}
        for request_id, token_id, position, logprobs in updates.tokens:
            if request := requests.get(request_id):
                row = (request.link_id, token_id, position, logprobs)
                tokens.setdefault(request.router, []).append(row)
        for router, rows in tokens.items():
            router.outbox.add_tokens(rows)
        for request_id, outcome in updates.endings:
            if request := requests.get(request_id):
                self._end(request, outcome)
        for stored, changes in itertools.groupby(updates.cache_changes, lambda change: change[0]):
            hashes = [block_hash for _, block_hash in changes]
            (self._cached.update if stored else self._cached.difference_update)(hashes)
            for router in self._routers:
                router.outbox.add_cache_changes(stored, hashes)
        metrics.generated_tokens.inc(len(updates.tokens))
        metrics.preemptions.inc(updates.preemptions)
        self._engine_load = updates.load
        self._wake_routers()

    def _wake_routers(self) -> None:
        for router in self._routers:
            router.outbox.message(weight=0)

    def _abort(self, request_id: int, error: TokenwayError) -> None:
        if request := self._requests.get(request_id):
            if request.starting:
                request.starting.cancel()
            self._engine.cancel(request_id)
            self._end(request, error)

    def _end(self, request: _Request, outcome: Outcome) -> None:
        del self._requests[request.id], request.router.requests[request.link_id]
        self._admission.release(request.id)
        if request.deadline:
            request.deadline.cancel()
        if isinstance(outcome, TokenwayError):
            result, ending = outcome.code.name.lower(), link.Ending(failed=outcome.to_proto())
        else:
            result, ending = finish_reason_name(outcome), link.Ending(reason=outcome)
        if outcome is not _CANCELLED:
            ending.id = request.link_id
            request.router.outbox.message().endings.append(ending)
        self.metrics.requests.labels(result).inc()
        failed = ending.HasField("failed") and outcome is not _CANCELLED
        request.span.end(result if failed else "", request_id=request.name, outcome=result)
        log.info(
            "request ended", request_id=request.name, outcome=result, **request.span.log_fields
        )

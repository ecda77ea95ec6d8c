"""The jobs of one call: kept running on some worker through refusals, drains and deaths."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Iterator

from grpc import StatusCode

from tokenway.errors import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_router.placement.ticket import Ticket
from tokenway_router.pool.worker_view import WorkerView
from tokenway_router.requests.pooling.preparation import PreparedJobs
from tokenway_router.requests.report import Report, unexpected_error
from tokenway_router.requests.services import Services
from tokenway_router.requests.starts import new_start

_JOBS_PER_WORKER = 4
"""A worker always has its next job at hand, and one large call does not fill its queue."""


class WorkersReplaced(Exception):
    """The workers that began the call are gone, and those that are left give other numbers."""


class JobSet:
    """Runs a call's jobs, a few at a time, on workers of one version and one arithmetic."""

    def __init__(
        self, services: Services, prepared: PreparedJobs, report: Report, expires_at: float | None
    ) -> None:
        self.placer = services.placer
        self.prepared = prepared
        self.report = report
        self.expires_at = expires_at
        self.arithmetic = ""
        """That of the first worker to get a job."""
        self._last_result_at = 0.0
        self._catalog = services.catalog
        self._name = prepared.version.name
        self._jobs = [_Job(self, job) for job in prepared.jobs]
        # The first job decides the arithmetic, and a worker that can run the longest input can run
        # them all.
        by_length = sorted(self._jobs, key=lambda job: -job.ticket.needs.context_tokens)
        self._unstarted = deque(by_length)
        self._under_way: set[_Job] = set()
        self._counted = 0
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, has_waited: bool) -> list[bytes]:
        """Each input's result. A call that `has_waited` for a worker also waits for room."""
        for index, job in enumerate(self._unstarted):
            # The first job speaks for the call: if it is admitted, the others wait for room.
            job.ticket.is_owed = has_waited or index > 0
        try:
            self._start_more()
            await self._outcome
            return [row for job in self._jobs for row in job.rows]
        finally:
            self._unstarted.clear()
            while self._under_way:
                self._under_way.pop().leave()
            self._count_ongoing()
            # Without these references, counting frees the results, and the collector need not.
            while self._jobs:
                del self._jobs.pop().ticket

    # What its jobs call.

    def on_result(self, job: "_Job") -> None:
        self._last_result_at = time.monotonic()
        self.report.on_output()
        self._under_way.remove(job)
        self._start_more()
        if not (self._under_way or self._outcome.done()):
            self._outcome.set_result(None)

    def last_active_at(self) -> float:
        """When a worker last held one of its jobs."""
        if any(job.worker for job in self._under_way):
            return time.monotonic()
        return self._last_result_at

    def check_workers_remain(self, able: list[WorkerView]) -> None:
        """Raise if the call should begin again. With no worker at all, it waits for one."""
        if able:
            is_replaced = self.arithmetic not in ("", able[0].kind.arithmetic)
        else:
            served = [version.id for version in self._catalog.versions(self._name)]
            is_replaced = bool(served) and self.prepared.version.id not in served
        if is_replaced:
            raise WorkersReplaced

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Let an exception end this call, and not the link, queue or timer in which it arose."""
        try:
            yield
        except (TokenwayError, WorkersReplaced) as error:
            self._fail(error)
        except Exception:
            self._fail(unexpected_error(self.report.request_id))

    def _fail(self, error: Exception) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def _start_more(self) -> None:
        versions = self._catalog.versions(self._name)
        workers = sum(each.worker_count for each in versions if each.id == self.prepared.version.id)
        most = _JOBS_PER_WORKER * max(1, workers)
        while self._unstarted and len(self._under_way) < most and not self._outcome.done():
            job = self._unstarted.popleft()
            self._under_way.add(job)
            job.place()
        self._count_ongoing()

    def _count_ongoing(self) -> None:
        """Count each unfinished job as a request for the autoscaler. The call counts the first."""
        further = max(0, len(self._unstarted) + len(self._under_way) - 1)
        self._catalog.ongoing[self._name] += further - self._counted
        self._counted = further


class _Job:
    """Listens to the worker that has one job. Its result does not depend on which that is."""

    def __init__(self, owner: JobSet, job: link.Job) -> None:
        self.ticket = Ticket(self.place, owner.prepared.version, job, is_open_ended=False)
        self.rows: list[bytes] = []
        self._owner = owner
        self.worker: WorkerView | None = None
        self._attempt = 0
        self._is_accepted = False
        self._is_running = False

    def place(self) -> None:
        """Send the job to a worker, or wait in the queue, which calls this again."""
        owner = self._owner
        ticket = self.ticket
        with owner.failing_alone():
            ticket.arithmetic = owner.arithmetic
            ticket.is_bound = bool(owner.arithmetic)
            owner.check_workers_remain(owner.placer.candidates(ticket))
            if ticket.waiting_since is not None:
                # A job that waits behind others of its own call is not stuck.
                ticket.waiting_since = max(ticket.waiting_since, owner.last_active_at())
            if workers := owner.placer.place(ticket):
                self._send(workers)

    def leave(self) -> None:
        """Leave the queue or the worker."""
        self._owner.placer.queue.remove(self.ticket.wake)
        if self.worker:
            self.worker.abandon(self._attempt, cancel=True)
            self.worker = None

    def on_accepted(self) -> None:
        worker = self.worker
        assert worker
        self.ticket.on_accepted()
        self._is_accepted = True
        self._is_running = worker.requests <= worker.description.max_running
        workers = self._owner.report.workers
        if worker.address not in workers:
            workers.append(worker.address)

    def on_scheduled(self, cached_tokens: int) -> None:
        self._is_running = True
        self._owner.report.on_scheduled(cached_tokens)

    def on_pooled(self, values: bytes) -> None:
        size = self._owner.prepared.row_bytes
        if len(values) == size * len(self.ticket.job.pooling.lengths):
            self.rows = [values[start : start + size] for start in range(0, len(values), size)]

    def on_ending(self, outcome: pb.FinishReason | TokenwayError) -> None:
        worker = self.worker
        assert worker
        self.worker = None
        with self._owner.failing_alone():
            if isinstance(outcome, TokenwayError):
                if not outcome.retryable or (self._is_accepted and not self.ticket.is_owed):
                    raise outcome
                self._owner.placer.note_refusal(self.ticket, worker, outcome)
                self.place()
            elif self.rows:
                self._owner.on_result(self)
            else:
                cause = "a worker ended a job without one result for each input"
                raise TokenwayError(StatusCode.INTERNAL, cause)

    def on_lost(self) -> None:
        worker = self.worker
        assert worker
        self.worker = None
        if not worker.is_shutting_down:
            self.ticket.on_crash(worker, self._is_running)
        if self._is_accepted:
            self.ticket.is_owed = True
            self._owner.report.on_migration("drain" if worker.is_shutting_down else "loss")
        self.place()

    def offer_move(self, to: WorkerView) -> None:
        """A job is soon done, so a draining worker finishes it."""

    def on_prompt_logprobs(self, position: int, entries: list[pb.TokenLogprobs]) -> None:
        """Only a generation has these."""

    def on_speculated(self, drafted: int, accepted: int) -> None:
        """Only a generation has these."""

    def on_token(self, token_id: int, position: int, logprobs: pb.TokenLogprobs | None) -> None:
        """Only a generation has these."""

    def _send(self, workers: list[WorkerView]) -> None:
        owner = self._owner
        worker, prefill = owner.placer.routing.choose(workers, self.ticket.job)
        owner.arithmetic = worker.kind.arithmetic
        start = new_start(self.ticket, owner.report, owner.expires_at)
        self._is_accepted = False
        self._is_running = False
        self.worker = worker
        self._attempt = worker.start(self, start, prefill)

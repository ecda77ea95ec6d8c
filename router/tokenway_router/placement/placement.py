"""Keeping one answer running on some worker, through refusals, drains and deaths."""

import time
from typing import Protocol

from grpc import StatusCode

from tokenway.errors import TokenwayError, busy, unavailable
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_router.models.catalog import Catalog, no_worker, other_weights
from tokenway_router.placement.routing import Routing
from tokenway_router.pool.connection import MAX_BACKOFF_SECONDS
from tokenway_router.pool.pool import Pool
from tokenway_router.pool.worker_view import WorkerView
from tokenway_router.requests.preparation import Prepared
from tokenway_router.requests.transcript import Transcript
from tokenway_router.settings import RouterSettings


class Owner(Protocol):
    def new_start(self) -> link.Start:
        """With all but the job and its id."""

    def on_accepted(self, worker: WorkerView) -> None: ...

    def on_progress(self) -> None:
        """The transcript has grown, or has ended."""

    def on_migration(self, cause: str) -> None: ...

    def fail(self, error: TokenwayError) -> None: ...


class Placer:
    """What placements share, and those that wait for a worker."""

    def __init__(self, settings: RouterSettings, pool: Pool, catalog: Catalog) -> None:
        self.settings, self.pool, self.catalog = settings, pool, catalog
        self.routing = Routing(settings.routing)
        self.waiting: dict[str, dict[Placement, None]] = {}
        """By model, oldest first."""

    def retry_all(self) -> None:
        for waiting in list(self.waiting.values()):
            for placement in list(waiting):
                if placement in waiting:
                    placement.place()

    def retry_oldest(self, model: str) -> None:
        if waiting := self.waiting.get(model):
            next(iter(waiting)).place()

    def vacate_draining(self) -> None:
        for worker in [worker for worker in self.pool.workers.values() if worker.draining]:
            for listener in list(worker.listeners.values()):
                listener.consider_moving()


class Placement:
    def __init__(
        self, placer: Placer, prepared: Prepared, transcript: Transcript, owner: Owner
    ) -> None:
        self.cached_tokens: int | None = None
        self._placer, self._prepared = placer, prepared
        self._transcript, self._owner = transcript, owner
        self._name = prepared.model.name
        self._worker: WorkerView | None = None
        self._attempt = 0
        self._was_interrupted = bool(prepared.state.fingerprint)
        self._is_accepted = False
        self._refusals: dict[WorkerView, TokenwayError] = {}
        self._lost: set[str] = set()
        """Boot ids of the workers that vanished under this answer since its last token."""
        self._lost_at = 0.0
        self._waiting_since: float | None = None

    def place(self) -> None:
        if self._is_suspect():
            return
        cap = self._prepared.model.config.max_ongoing_requests
        able = self._able_workers()
        free = [
            w for w in able if w not in self._refusals and not (cap and len(w.listeners) >= cap)
        ]
        if free:
            self._start_on(free)
        elif (
            able and all(worker in self._refusals for worker in able) and not self._was_interrupted
        ):
            self._owner.fail(self._refusals[able[0]])
        else:
            self._wait(able)

    def close(self) -> None:
        self._stop_waiting()
        if worker := self._worker:
            self._worker = None
            worker.abandon(self._attempt, cancel=not self._worker_ends_it())
            self._placer.retry_oldest(self._name)

    def on_accepted(self) -> None:
        assert self._worker
        self._is_accepted, self._waiting_since = True, None
        self._refusals.clear()
        self._owner.on_accepted(self._worker)

    def on_scheduled(self, cached_tokens: int) -> None:
        if self.cached_tokens is None:
            self.cached_tokens = cached_tokens

    def on_prompt_logprobs(self, position: int, entries: list[pb.TokenLogprobs]) -> None:
        self._transcript.add_prompt_logprobs(position, entries)
        self._owner.on_progress()

    def on_token(self, token_id: int, position: int, logprobs: pb.TokenLogprobs | None) -> None:
        transcript = self._transcript
        if position != len(transcript.token_ids):
            cause = f"a worker sent token {position} where {len(transcript.token_ids)} was due"
            self._owner.fail(TokenwayError(StatusCode.INTERNAL, cause))
            return
        if self._lost:
            self._lost.clear()
        transcript.add(token_id, logprobs)
        self._owner.on_progress()

    def on_ending(self, outcome: pb.FinishReason | TokenwayError) -> None:
        worker, self._worker = self._worker, None
        if not isinstance(outcome, TokenwayError):
            self._transcript.end(outcome or pb.FINISH_REASON_STOP)
            self._owner.on_progress()
        elif worker and outcome.retryable and (self._was_interrupted or not self._is_accepted):
            self._refusals[worker] = outcome
            self.place()
        else:
            self._owner.fail(outcome)

    def on_lost(self) -> None:
        worker, self._worker = self._worker, None
        assert worker
        if not worker.draining:
            self._lost.add(worker.boot_id)
            self._lost_at = time.monotonic()
        self._migrate("drain" if worker.draining else "loss", worker)

    def consider_moving(self) -> None:
        """Leave a draining worker only for one that will give the same tokens."""
        worker = self._worker
        if worker is None or not self._can_continue_from(worker):
            return
        cap = self._prepared.model.config.max_ongoing_requests
        for other in self._able_workers():
            has_room = other.requests < min(cap or 2**31, other.description.max_running)
            if has_room and other.fingerprint == worker.fingerprint:
                if worker.description.batch_invariant or not self._transcript.token_ids:
                    worker.abandon(self._attempt, cancel=True)
                    self._worker = None
                    self._migrate("drain", worker)
                return

    def _migrate(self, cause: str, worker: WorkerView) -> None:
        if not self._can_continue_from(worker):
            message = "the worker was lost, and its engine cannot continue a constrained answer"
            self._owner.fail(unavailable(message))
            return
        if self._is_accepted:
            self._was_interrupted = True
            self._owner.on_migration(cause)
        self.place()

    def _can_continue_from(self, worker: WorkerView) -> bool:
        is_in_grammar = self._prepared.job.HasField("constraint") and self._transcript.token_ids
        return not is_in_grammar or link.FEATURE_CONSTRAINT_RESUME in worker.description.features

    def _is_suspect(self) -> bool:
        """Holds back a request that may be killing its workers, and fails it once that is sure.

        A worker that comes back with the same boot id did not die: a proxy had cut the link.
        """
        dead = self._lost - self._placer.pool.workers.keys()
        if len(dead) < self._placer.settings.max_crashes:
            return False
        if time.monotonic() - self._lost_at < 2 * MAX_BACKOFF_SECONDS:
            self._placer.waiting.setdefault(self._name, {})[self] = None
        else:
            message = f"{len(dead)} workers died under this request, so it is not tried again"
            self._owner.fail(TokenwayError(StatusCode.ABORTED, message))
        return True

    def _able_workers(self) -> list[WorkerView]:
        job, state = self._prepared.job, self._prepared.state
        able = [
            worker
            for worker in self._placer.pool.serving(self._name)
            if worker.description.weights_digest == state.weights_digest
            and worker.description.max_request_tokens >= len(job.prompt_ids) + job.max_tokens
        ]
        return [worker for worker in able if worker.fingerprint == state.fingerprint] or able

    def _start_on(self, workers: list[WorkerView]) -> None:
        self._stop_waiting()
        start = self._owner.new_start()
        start.job.CopyFrom(self._prepared.job)
        if self._transcript.token_ids:
            start.job.generated_ids[:] = self._transcript.token_ids
            start.job.ClearField("prompt_logprobs")
        self._worker, prefill = self._placer.routing.choose(workers, start.job)
        self._attempt, self._is_accepted = self._worker.start(self, start, prefill), False

    def _wait(self, able: list[WorkerView]) -> None:
        self._refusals.clear()
        waiting, now = self._placer.waiting.setdefault(self._name, {}), time.monotonic()
        most = self._prepared.model.config.max_queued_requests
        is_new = self not in waiting and not self._was_interrupted
        self._waiting_since = self._waiting_since or now
        seconds = self._placer.catalog.wait_seconds(self._name)
        if is_new and most is not None and len(waiting) >= most:
            self._owner.fail(busy(f"{most} requests already wait for {self._name}"))
        elif now - self._waiting_since < seconds:
            waiting[self] = None
        elif able:
            self._owner.fail(busy(f"no worker of {self._name} had room for {seconds:g} seconds"))
        elif self._has_only_other_weights():
            self._owner.fail(other_weights(self._name))
        else:
            self._owner.fail(no_worker(self._name, seconds))

    def _has_only_other_weights(self) -> bool:
        digests = {w.description.weights_digest for w in self._placer.pool.serving(self._name)}
        return bool(digests) and self._prepared.state.weights_digest not in digests

    def _stop_waiting(self) -> None:
        if (waiting := self._placer.waiting.get(self._name)) is not None:
            waiting.pop(self, None)
            if not waiting:
                del self._placer.waiting[self._name]

    def _worker_ends_it(self) -> bool:
        ids, job = self._transcript.token_ids, self._prepared.job
        return bool(ids) and (len(ids) >= job.max_tokens or ids[-1] in job.stop_token_ids)

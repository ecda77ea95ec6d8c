"""Sees to it that every worker of a model has the adapters that admins have loaded."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import structlog

from tokenway.errors import TokenwayError
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.adapter_changes import AdapterChanges
from tokenway_router.pool.pool import Pool
from tokenway_router.pool.worker_view import Role, WorkerView

log = structlog.get_logger()

RETRY_SECONDS = 5.0


@dataclass
class _Refusal:
    change: link.AdapterChange
    cause: str
    retry_at: float


class AdapterKeeper:
    """Learns of changes from the workers, and passes each on to those that lack it.

    It calls `on_change`, which must call `refresh`, when a change is made or a worker refuses one.
    """

    def __init__(self, pool: Pool, on_change: Callable[[], None]) -> None:
        self.changes: defaultdict[str, AdapterChanges] = defaultdict(AdapterChanges)
        """By the model's first name."""
        self._pool = pool
        self._on_change = on_change
        self._senders: dict[WorkerView, asyncio.Task[None]] = {}
        self._refusals: dict[WorkerView, dict[str, _Refusal]] = {}
        self._progress = asyncio.Event()

    def refresh(self) -> None:
        """Learn the workers' changes, and keep a sender for each worker that takes adapters."""
        workers = [each for each in self._pool.workers.values() if each.takes_adapters]
        for worker in workers:
            if worker.role is Role.DRAINING:  # Its model may have been removed, and forgotten.
                continue
            known = self._changes_for(worker)
            for change in worker.adapter_changes.latest.values():
                known.record(change)
        for gone in self._senders.keys() - set(workers):
            self._senders.pop(gone).cancel()
            del self._refusals[gone]
        for worker in workers:
            if worker not in self._senders:
                self._refusals[worker] = {}
                self._senders[worker] = asyncio.create_task(self._keep_up_to_date(worker))
        self._announce_progress()

    def forget(self, models: Collection[str]) -> None:
        for model in models:
            self.changes.pop(model, None)

    def current(self, worker: WorkerView, name: str) -> link.Adapter | None:
        """The worker's adapter of this name, unless a change that it lacks will replace that."""
        held = worker.adapters.get(name)
        change = self._changes_for(worker).latest.get(name)
        if held is None or change is None or worker.role is Role.DRAINING:
            return held
        applies = name in worker.adapter_changes.latest or held.digest == change.configured_digest
        if applies and worker.adapter_changes.lacks(change):
            return None
        return held

    def refusals(self, worker: WorkerView) -> dict[str, str]:
        """By adapter, why this worker does not have it."""
        refusals = self._refusals.get(worker, {})
        return {
            name: each.cause for name, each in refusals.items() if self._is_due(worker, each.change)
        }

    async def spread(self, model: str, change: link.AdapterChange) -> list[str]:
        """Wait until each worker has taken or refused a change, and return the refusals."""
        self.changes[model].record(change)
        self._on_change()
        name = change.adapter.name
        while True:
            workers = [each for each in self._pool.serving(model) if each.takes_adapters]
            behind = [each for each in workers if each.adapter_changes.lacks(change)]
            causes = [self.refusals(worker).get(name) for worker in behind]
            if all(causes):
                return [
                    f"{each.address}: {cause}" for each, cause in zip(behind, causes, strict=True)
                ]
            await self._progress.wait()

    def close(self) -> None:
        for sender in self._senders.values():
            sender.cancel()

    async def _keep_up_to_date(self, worker: WorkerView) -> None:
        while True:
            if change := self._next_change(worker):
                await self._send(worker, change)
                continue
            seconds = RETRY_SECONDS if self.refusals(worker) else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._progress.wait()

    def _next_change(self, worker: WorkerView) -> link.AdapterChange | None:
        if worker.role is Role.DRAINING:
            return None
        for name, change in self._changes_for(worker).latest.items():
            refusal = self._refusals[worker].get(name)
            is_paused = refusal and refusal.change is change and time.monotonic() < refusal.retry_at
            if worker.adapter_changes.lacks(change) and not is_paused:
                return change
        return None

    async def _send(self, worker: WorkerView, change: link.AdapterChange) -> None:
        name = change.adapter.name
        try:
            await self._pool.change_adapter(worker, change, is_new=False)
        except TokenwayError as error:
            if self.refusals(worker).get(name) != error.message:
                log.warning(
                    "adapter refused", adapter=name, address=worker.address, cause=error.message
                )
            retry_at = time.monotonic() + RETRY_SECONDS
            self._refusals[worker][name] = _Refusal(change, error.message, retry_at)
            self._on_change()
            return
        self._refusals[worker].pop(name, None)
        # The worker's own report comes over its stream, and may be behind this answer.
        while self._is_due(worker, change):
            await self._progress.wait()

    def _is_due(self, worker: WorkerView, change: link.AdapterChange) -> bool:
        """Whether this is the latest change for its name, and the worker lacks it."""
        is_latest = self._changes_for(worker).latest.get(change.adapter.name) is change
        return is_latest and worker.adapter_changes.lacks(change)

    def _changes_for(self, worker: WorkerView) -> AdapterChanges:
        return self.changes[worker.kind.model_names[0]]

    def _announce_progress(self) -> None:
        self._progress.set()
        self._progress = asyncio.Event()

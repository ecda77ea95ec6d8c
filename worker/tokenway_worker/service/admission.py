"""Which requests a worker takes, so that overload means quick refusals and not long queues."""

import time
from collections import Counter
from dataclasses import dataclass

from tokenway.errors import busy


@dataclass(frozen=True)
class QueueLimits:
    requests: int | None = None
    """Beyond those that the engine can run at once. Default: four times those."""
    tokens: int = 2**19
    seconds: float = 60.0


@dataclass(slots=True)
class _Waiting:
    tenant: str
    tokens: int
    since: float


class Admission:
    """A request counts as waiting until the engine schedules it."""

    def __init__(self, limits: QueueLimits, max_running: int) -> None:
        self._limits = limits
        queued = 4 * max_running if limits.requests is None else limits.requests
        self._capacity = max_running + queued
        self._tenants: dict[int, str] = {}
        self._held: Counter[str] = Counter()
        self._waiting: dict[int, _Waiting] = {}  # Oldest first.
        self._waiting_tokens = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def waiting_tokens(self) -> int:
        return self._waiting_tokens

    def admit(self, request_id: int, tenant: str, tokens: int) -> list[int]:
        """Raises if the queue is full. Returns the waiting requests that must make room.

        Those belong to tenants that hold more than this one would, so nobody can fill the queue
        and lock the others out.
        """
        displaced: list[int] = []
        held, freed = self._held.copy(), 0
        while self._is_full(len(displaced), tokens - freed):
            victim = self._newest_of_largest(held, displaced, more_than=held[tenant] + 1)
            if victim is None:
                raise busy("the worker's queue is full")
            displaced.append(victim)
            held[self._waiting[victim].tenant] -= 1
            freed += self._waiting[victim].tokens
        self._tenants[request_id] = tenant
        self._held[tenant] += 1
        self._waiting[request_id] = _Waiting(tenant, tokens, time.monotonic())
        self._waiting_tokens += tokens
        return displaced

    def scheduled(self, request_id: int) -> float:
        """Returns how long the request has waited."""
        if (waiting := self._waiting.pop(request_id, None)) is None:
            return 0.0
        self._waiting_tokens -= waiting.tokens
        return time.monotonic() - waiting.since

    def release(self, request_id: int) -> None:
        self.scheduled(request_id)
        if (tenant := self._tenants.pop(request_id, None)) is not None:
            self._held[tenant] -= 1
            if not self._held[tenant]:
                del self._held[tenant]

    def overdue(self) -> list[int]:
        cutoff = time.monotonic() - self._limits.seconds
        return [key for key, waiting in self._waiting.items() if waiting.since < cutoff]

    def _is_full(self, leaving: int, more_tokens: int) -> bool:
        if len(self._tenants) - leaving >= self._capacity:
            return True
        # One request alone may exceed the token limit, or it could never be served.
        others_wait = len(self._waiting) > leaving
        return others_wait and self._waiting_tokens + more_tokens > self._limits.tokens

    def _newest_of_largest(
        self, held: Counter[str], taken: list[int], more_than: int
    ) -> int | None:
        for tenant, count in held.most_common():
            if count <= more_than:
                break
            for key in reversed(self._waiting):
                if self._waiting[key].tenant == tenant and key not in taken:
                    return key
        return None

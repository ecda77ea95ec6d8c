"""The slots for recurrent states, and which snapshot gives way when they run short.

There are few, so the order matters more than for KV blocks. Time is counted in admitted sequences,
and the oldest snapshot goes first.
"""

import enum

from tokenway_worker.native.scheduling.block_pool import BlockPool, CacheKey


class Snapshot(enum.Enum):
    PROMPT = enum.auto()
    """Near a prompt's end. A hit does not renew it, since the conversation has moved on."""
    SHARED = enum.auto()
    """Where prompts branch, or any other that has been hit. Each further hit renews it."""
    ANSWER = enum.auto()
    """It starts out old, since it saves only the answer, and a template may rewrite that."""


class SlotPool(BlockPool):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._now = 0
        self._times = [0] * size
        self._is_shared = [False] * size

    def admit(self, source: int | None) -> None:
        """Count a sequence, which holds the snapshot `source` to start from."""
        self._now += 1
        if source is not None:
            self.share([source])
            if self._is_shared[source]:
                self._times[source] = self._now
            self._is_shared[source] = True

    def is_shared(self, slot: int) -> bool:
        return self._is_shared[slot]

    def has_room_for(self, kind: Snapshot) -> bool:
        time = self._time_of(kind)
        return bool(self._empty) or any(self._times[slot] <= time for slot in self._idle)

    def take(self) -> int:
        if not self._empty:
            self.forget(self._key_of[min(self._idle, key=self._times.__getitem__)])
        return super().take()

    def offer(self, slot: int, key: CacheKey, kind: Snapshot) -> None:
        """Release a snapshot into the cache."""
        self._times[slot] = self._time_of(kind)
        self._is_shared[slot] = kind is Snapshot.SHARED
        self.store(slot, key)
        self.release([slot])

    def renew(self, key: CacheKey) -> None:
        slot = self.find(key)
        if slot is not None:
            self._times[slot] = self._now

    def _time_of(self, kind: Snapshot) -> int:
        return self._now - (self.size // 2 if kind is Snapshot.ANSWER else 0)

"""The slots for recurrent states, and which snapshot gives way when they run short.

There are few, so the order matters more than for KV blocks. Time is counted in admitted sequences,
and the oldest snapshot goes first. A hit renews only a shared one, since a conversation moves on to
a later one. A *spare* one, which the next turn is unlikely to need, starts out old.
"""

import enum

from tokenway_worker.native.scheduling.block_pool import BlockPool, CacheKey


class Snapshot(enum.Enum):
    PROMPT = enum.auto()
    ANSWER = enum.auto()
    SHARED = enum.auto()
    """Where prompts branch, or any other that has been hit."""


class SlotPool(BlockPool):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._now = 0
        self._times = [0] * size
        self.kinds = [Snapshot.PROMPT] * size

    def admit(self, source: int | None) -> None:
        """Count a sequence, which holds the snapshot `source` to start from."""
        self._now += 1
        if source is not None:
            self.share([source])
            if self.kinds[source] is Snapshot.SHARED:
                self._times[source] = self._now
            self.kinds[source] = Snapshot.SHARED

    def has_room(self, is_spare: bool) -> bool:
        time = self._time_of_new(is_spare)
        return bool(self._empty) or any(self._times[slot] <= time for slot in self._idle)

    def take(self) -> int:
        if not self._empty:
            self.forget(self._key_of[min(self._idle, key=self._times.__getitem__)])
        return super().take()

    def offer(self, slot: int, key: CacheKey, kind: Snapshot, is_spare: bool) -> None:
        """Release a snapshot into the cache."""
        self._times[slot] = self._time_of_new(is_spare)
        self.kinds[slot] = kind
        self.store(slot, key)
        self.release([slot])

    def renew(self, key: CacheKey) -> None:
        slot = self.find(key)
        if slot is not None:
            self._times[slot] = self._now

    def _time_of_new(self, is_spare: bool) -> int:
        return self._now - (self.size // 2 if is_spare else 0)

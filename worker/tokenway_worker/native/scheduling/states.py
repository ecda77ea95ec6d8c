"""Which slots of the state pool a step's recurrent layers read and write.

A running sequence has one slot of its own, which each step updates in place. Unlike keys and
values, a state cannot be cut back to an earlier position. So a *snapshot* is copied out at those
block boundaries from which a later request may go on, and each drafted row gets a slot too. Both
are left out where the pool has no room.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenway_worker.native.scheduling.block_pool import CacheKey
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.scheduling.sequence import Sequence, Span
from tokenway_worker.native.scheduling.slot_pool import SlotPool, Snapshot

NO_SLOT = -1
_TEMPLATE_TAIL = 8
"""A chat template may write a prompt's last tokens otherwise once the answer is history."""


class RowStates(NamedTuple):
    """What a backend does about one row."""

    rows: int
    """In a sequence's first row, how many it has. Otherwise 0."""
    source: int
    """In a sequence's first row, the slot to start from. `NO_SLOT` is a state of zeros."""
    saved: int
    snapshot: int
    """Each of these two gets the state after this row, unless it is `NO_SLOT`."""


@dataclass(slots=True)
class _Held:
    own: int
    source: int
    """What its next step reads: a snapshot or nothing at first, and then its own."""
    start: int
    known: int
    """The tokens that it had when it was admitted."""
    prompt_end: int
    """The position of the last snapshot that no template's rewriting of the answer can spoil."""
    spare: Snapshot
    """The answer's, unless the conversation has been seen to keep its answers as they were."""
    branch: int | None
    """The position up to which it repeats an earlier prompt, if that deserves a snapshot."""
    borrowed: list[int]
    """The snapshot that it starts from, until its first step is done."""
    snapshots: dict[int, int] = field(default_factory=dict)
    """By position, until they are offered to the cache."""
    drafts: dict[int, int] = field(default_factory=dict)
    """By position, while a draft is checked."""
    latest_key: CacheKey | None = None
    """Of the answer's latest snapshot, which the next one replaces."""

    @property
    def slots(self) -> list[int]:
        return [self.own, *self.borrowed, *self.snapshots.values(), *self.drafts.values()]

    def snapshot_at(self, position: int) -> Snapshot | None:
        if position == self.branch:
            return Snapshot.SHARED
        if position == self.prompt_end:
            return Snapshot.PROMPT
        return Snapshot.ANSWER if position >= self.known else None


def least_slots_for_drafts(limits: SchedulerLimits) -> int:
    """The smallest pool in which a lone sequence can still draft once the cache has filled."""
    return 7 if limits.prefix_caching else 4


class States:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.pool = SlotPool(limits.state_slots)
        self._block_size = limits.block_size
        self._caches = limits.prefix_caching
        self._held: dict[Sequence, _Held] = {}
        self._has_admitted = False

    def has_snapshot(self, block_hash: bytes) -> bool:
        return self.pool.find(_key(block_hash)) is not None

    def can_attach(self, sequence: Sequence, cached_blocks: int) -> bool:
        found = self._find(sequence, cached_blocks)
        return self.pool.available > len(found) - self.pool.count_held(found)

    def attach(self, sequence: Sequence, cached_blocks: int, shared_blocks: int) -> None:
        """Start it after `cached_blocks`. It has `shared_blocks` in common with an earlier prompt.

        A third prompt is likely to share as much, as with a system message.
        """
        found = self._find(sequence, cached_blocks)
        source_kind = self.pool.kinds[found[0]] if found else None
        shares_more = shared_blocks > cached_blocks + 1
        # What a next turn shares beyond the last prompt is the answer, and no branch.
        keeps_answers = source_kind is Snapshot.ANSWER or (
            source_kind is Snapshot.PROMPT and shares_more
        )
        self.pool.admit(found[0] if found else None)
        self._has_admitted = True
        size = self._block_size
        start = cached_blocks * size
        prompt_end = (sequence.prompt_length - 1 - _TEMPLATE_TAIL) // size * size
        if prompt_end < start < sequence.prompt_length:
            prompt_end = start
        self._held[sequence] = _Held(
            own=self.pool.take(),
            source=found[0] if found else NO_SLOT,
            start=start,
            known=len(sequence.tokens),
            prompt_end=prompt_end,
            spare=Snapshot.PROMPT if keeps_answers else Snapshot.ANSWER,
            branch=shared_blocks * size if shares_more and not keeps_answers else None,
            borrowed=found,
        )

    def detach(self, sequence: Sequence) -> None:
        self.pool.release(self._held.pop(sequence).slots)

    def forget(self, sequence: Sequence) -> None:
        for block_hash in sequence.hashes[: sequence.filled_blocks]:
            self.pool.forget(_key(block_hash))

    def longest_draft(self) -> int:
        """The longest draft that leaves the latest snapshots alone. A lost one costs a prompt."""
        kept = min(self.pool.idle, self.pool.size // 2)
        # The row before a draft takes a slot too, and so may a new snapshot.
        return max(0, self.pool.available - kept - 2)

    def reserve_draft(self, sequence: Sequence, length: int) -> None:
        """Take a slot for each of a draft's rows, and for the row before them."""
        positions = range(sequence.computed, sequence.computed + length + 1)
        self._held[sequence].drafts = {position: self.pool.take() for position in positions}

    def settle_draft(self, sequence: Sequence, computed: int) -> None:
        """Keep the state after `computed` tokens, and drop all later ones."""
        held = self._held[sequence]
        if computed in held.drafts:
            self.pool.release([held.own])
            held.own = held.source = held.drafts.pop(computed)
        rejected = [position for position in held.snapshots if position > computed]
        self.pool.release([*held.drafts.values(), *map(held.snapshots.pop, rejected)])
        held.drafts = {}

    def rows_of(self, span: Span) -> list[RowStates]:
        """The slots of a span's rows. Call this once a step, after the drafts are added."""
        held = self._held[span.sequence]
        saved = held.drafts or {span.end: held.own}
        positions = range(span.start + 1, span.end + len(span.draft) + 1)
        rows = [
            RowStates(0, NO_SLOT, saved.get(position, NO_SLOT), self._snapshot(held, position))
            for position in positions
        ]
        rows[0] = rows[0]._replace(rows=len(rows), source=held.source)
        held.source = held.own
        return rows

    def begin_plan(self) -> None:
        """Release the snapshots that the last step started from. Steps run in order."""
        if not self._has_admitted:
            return
        self._has_admitted = False
        for sequence, held in self._held.items():
            self.pool.release(held.borrowed)
            held.borrowed = []
            # However long an answer takes, this snapshot is new when the next turn comes.
            blocks = held.prompt_end // self._block_size
            if held.spare is not Snapshot.PROMPT and 0 < blocks <= len(sequence.hashes):
                self.pool.renew(_key(sequence.hashes[blocks - 1]))

    def commit(self, sequence: Sequence) -> None:
        """Offer the snapshots within its `filled_blocks` to the cache."""
        held = self._held[sequence]
        filled = sequence.filled_blocks * self._block_size
        for position in [each for each in held.snapshots if each <= filled]:
            key = _key(sequence.hashes[position // self._block_size - 1])
            kind = held.snapshot_at(position)
            assert kind
            if kind is Snapshot.ANSWER and self.pool.find(key) is None:
                if held.latest_key:
                    self.pool.forget(held.latest_key)
                held.latest_key = key
            self.pool.offer(held.snapshots.pop(position), key, kind, kind is held.spare)

    def check(self) -> None:
        self.pool.check(slot for held in self._held.values() for slot in held.slots)

    def _find(self, sequence: Sequence, cached_blocks: int) -> list[int]:
        slot = self.pool.find(_key(sequence.hashes[cached_blocks - 1])) if cached_blocks else None
        return [] if slot is None else [slot]

    def _snapshot(self, held: _Held, position: int) -> int:
        if position % self._block_size or not self._caches:
            return NO_SLOT
        kind = held.snapshot_at(position)
        if kind is None:
            return NO_SLOT
        if not self.pool.has_room(kind is held.spare):
            if kind is Snapshot.PROMPT:
                held.prompt_end = held.start  # The snapshot that it started from has to do.
            return NO_SLOT
        held.snapshots[position] = self.pool.take()
        return held.snapshots[position]


def _key(block_hash: bytes) -> CacheKey:
    """A snapshot's key. Its table is not the first, whose changes a pool keeps for routers."""
    return -1, block_hash

"""Who holds which KV block, and which blocks the prefix cache can offer."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is held, empty, or idle: unheld but still cached, until its space is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: list[tuple[bool, bytes]] = []

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, cached: Sequence[int], fresh: int) -> list[int] | None:
        """Hold `cached` and `fresh` more blocks, or nothing at all if they do not fit."""
        if fresh + sum(block in self._idle for block in cached) > self.available:
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = [*cached, *(self._vacant_block() for _ in range(fresh))]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a chain is evicted from its tail and its head stays useful.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def store(self, block: int, block_hash: bytes) -> None:
        """Offer a held, full block to later requests."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._changes.append((True, block_hash))

    def forget(self, block: int) -> None:
        """Take a held block out of the cache."""
        if (block_hash := self._hash_of.pop(block, None)) is not None:
            del self._block_of[block_hash]
            self._changes.append((False, block_hash))

    def take_changes(self) -> list[tuple[bool, bytes]]:
        changes, self._changes = self._changes, []
        return changes

    def check(self, held: Iterable[int]) -> None:
        """Assert the pool's invariants, given every block that a sequence holds."""
        counts = Counter(held)
        assert self._holders == [counts[block] for block in range(self.size)]
        assert sorted([*counts, *self._empty, *self._idle]) == list(range(self.size))
        assert {block: key for key, block in self._block_of.items()} == self._hash_of
        assert self._idle.keys() <= self._hash_of.keys()
        assert self._hash_of.keys().isdisjoint(self._empty)

    def _vacant_block(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._idle.popitem(last=False)
        self.forget(block)
        return block

"""The order in which waiting sequences get their turn."""

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

from tokenway_worker.native.scheduling.sequence import Sequence


class _Entry(NamedTuple):
    priority: int
    arrival: int
    sequence: Sequence


class WaitingQueue:
    """Preempted sequences first; then the tenant that runs least; then priority; then arrival."""

    def __init__(self) -> None:
        self._preempted: list[Sequence] = []
        self._heaps: dict[str, list[_Entry]] = {}  # By tenant.
        self._arrivals = itertools.count()
        self._lengths: dict[Sequence, int] = {}
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._lengths)

    def add(self, sequence: Sequence) -> None:
        self._lengths[sequence] = len(sequence.tokens)
        self.tokens += len(sequence.tokens)
        if sequence.was_scheduled:
            self._preempted.append(sequence)
        else:
            entry = _Entry(sequence.priority, next(self._arrivals), sequence)
            heapq.heappush(self._heaps.setdefault(sequence.tenant, []), entry)

    def peek(self, running_by_tenant: Counter[str]) -> Sequence:
        if self._preempted:
            return self._preempted[-1]

        def rank(entry: _Entry) -> tuple[int, int]:
            return running_by_tenant[entry.sequence.tenant], entry.arrival

        return min((heap[0] for heap in self._heaps.values()), key=rank).sequence

    def remove(self, sequence: Sequence) -> None:
        self.tokens -= self._lengths.pop(sequence)
        if sequence.was_scheduled:
            self._preempted.remove(sequence)
            return
        heap = self._heaps[sequence.tenant]
        if heap[0].sequence is sequence:
            heapq.heappop(heap)
        else:
            heap[:] = [entry for entry in heap if entry.sequence is not sequence]
            heapq.heapify(heap)
        if not heap:
            del self._heaps[sequence.tenant]

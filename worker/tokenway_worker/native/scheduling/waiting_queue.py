"""The order in which waiting sequences get their turn."""

import heapq
import itertools
from collections import Counter

from tokenway_worker.native.scheduling.sequence import Sequence

_Entry = tuple[int, int, Sequence]


class WaitingQueue:
    """Preempted sequences first; then the tenant that runs least; then priority; then arrival."""

    def __init__(self) -> None:
        self._preempted: list[Sequence] = []
        self._by_tenant: dict[str, list[_Entry]] = {}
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
            entry = (sequence.priority, next(self._arrivals), sequence)
            heapq.heappush(self._by_tenant.setdefault(sequence.tenant, []), entry)

    def peek(self, running: Counter[str]) -> Sequence:
        if self._preempted:
            return self._preempted[-1]
        tenant = min(self._by_tenant, key=lambda t: (running[t], self._by_tenant[t][0][1]))
        return self._by_tenant[tenant][0][2]

    def remove(self, sequence: Sequence) -> None:
        self.tokens -= self._lengths.pop(sequence)
        if sequence.was_scheduled:
            self._preempted.remove(sequence)
            return
        heap = self._by_tenant[sequence.tenant]
        if heap[0][2] is sequence:
            heapq.heappop(heap)
        else:
            heap[:] = [entry for entry in heap if entry[2] is not sequence]
            heapq.heapify(heap)
        if not heap:
            del self._by_tenant[sequence.tenant]

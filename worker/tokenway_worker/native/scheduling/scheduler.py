"""Which tokens each step computes.

A sequence has tokens known and tokens computed, and a step closes the gap within a budget. So
prefill, decode, cache hits and recovery from preemption are all one case.
"""

from collections import Counter
from dataclasses import dataclass, field

from tokenway_common.link.block_hash import extend_block_hashes
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.sequence import Sequence, Span
from tokenway_worker.native.scheduling.waiting_queue import WaitingQueue


@dataclass(frozen=True)
class SchedulerLimits:
    max_sequences: int
    max_tokens: int
    block_size: int
    chunked_prefill: bool = True
    prefix_caching: bool = True


@dataclass(slots=True)
class Plan:
    spans: list[Span] = field(default_factory=list)
    admitted: list[tuple[Sequence, int]] = field(default_factory=list)
    """Sequences scheduled for the first time, with their cached tokens."""
    preemptions: int = 0


class Scheduler:
    def __init__(self, pool: BlockPool, limits: SchedulerLimits) -> None:
        self.pool = pool
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}  # In order of admission.
        self._limits = limits
        self._tenants: Counter[str] = Counter()

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence, *, poisoned: bool = False) -> None:
        """End a sequence. The blocks of a `poisoned` one leave the cache too.

        A launched step may still write to its blocks. They can be handed on all the same, because
        steps run in order and only committed blocks are cached.
        """
        sequence.ended = True
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        if poisoned:
            for block in sequence.block_tables[0]:
                self.pool.forget(block)
        self._evict(sequence)

    def plan(self) -> Plan:
        plan = Plan()
        budget, block_size = self._limits.max_tokens, self._limits.block_size
        for sequence in list(self.running):
            if budget == 0 or (plan.preemptions and sequence not in self.running):
                break
            known = len(sequence.tokens) + (sequence.pending_row is not None)
            if known >= sequence.max_length:
                continue
            if known > len(sequence.block_tables[0]) * block_size and not self._grow(
                sequence, plan
            ):
                break
            start = sequence.computed
            sequence.computed = end = min(known, start + budget)
            plan.spans.append(Span(sequence, start, end))
            budget -= end - start
        if self.waiting and not plan.preemptions:
            self._admit(plan, budget)
        return plan

    def commit(self, plan: Plan) -> None:
        """Offer the cache the blocks that a completed step has filled."""
        if not self._limits.prefix_caching:
            return
        block_size = self._limits.block_size
        for span in plan.spans:
            sequence, end = span.sequence, span.end
            if end // block_size > sequence.stored_blocks and sequence.block_tables[0]:
                hashes = self._hashes(sequence)
                for index in range(sequence.stored_blocks, end // block_size):
                    self.pool.store(sequence.block_tables[0][index], hashes[index])
                sequence.stored_blocks = end // block_size

    def pending_tokens(self) -> int:
        """Tokens to compute before every sequence is down to one a step."""
        gaps = [len(sequence.tokens) - sequence.computed for sequence in self.running]
        return self.waiting.tokens + sum([gap for gap in gaps if gap > 1])

    def _grow(self, sequence: Sequence, plan: Plan) -> bool:
        """Add a block, preempting the newest sequences for it. So the oldest always advances."""
        while (blocks := self.pool.acquire((), 1)) is None:
            newest = next(reversed(self.running))
            self._evict(newest)
            self.waiting.add(newest)
            plan.preemptions += 1
            if newest is sequence:
                return False
        sequence.block_tables[0].extend(blocks)
        return True

    def _admit(self, plan: Plan, budget: int) -> None:
        limits = self._limits
        being_filled = {self._first_missing(s.sequence) for s in plan.spans if s.end - s.start > 1}
        while self.waiting and budget and len(self.running) < limits.max_sequences:
            sequence = self.waiting.peek(self._tenants)
            known = len(sequence.tokens)
            cached = self.pool.cached_prefix(self._readable_hashes(sequence))
            start = len(cached) * limits.block_size
            sequence.stored_blocks = len(cached)
            missing = self._first_missing(sequence)
            if missing is not None and missing in being_filled:
                break  # One step later, the prefix that it shares comes from the cache.
            if known - start > budget and not limits.chunked_prefill:
                break
            # Blocks for the whole prompt, or two long prompts would keep preempting each other.
            blocks = self.pool.acquire(cached, -(-known // limits.block_size) - len(cached))
            if blocks is None:
                break
            self.waiting.remove(sequence)
            self.running[sequence] = None
            self._tenants[sequence.tenant] += 1
            sequence.block_tables[0].extend(blocks)
            sequence.computed = end = min(known, start + budget)
            plan.spans.append(Span(sequence, start, end))
            budget -= end - start
            being_filled.add(missing)
            if not sequence.was_scheduled:
                sequence.was_scheduled = True
                plan.admitted.append((sequence, start))

    def _evict(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._tenants[sequence.tenant] -= 1
        if not self._tenants[sequence.tenant]:
            del self._tenants[sequence.tenant]
        self.pool.release(sequence.block_tables[0])
        del sequence.block_tables[0][:]
        sequence.computed = sequence.stored_blocks = 0

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        block_size = self._limits.block_size
        extend_block_hashes(sequence.hashes, sequence.tokens, block_size, sequence.cache_salt)
        return sequence.hashes

    def _readable_hashes(self, sequence: Sequence) -> list[bytes]:
        if not (self._limits.prefix_caching and sequence.reads_cache):
            return []
        # The last token is always computed, because its logits are needed.
        return self._hashes(sequence)[: (len(sequence.tokens) - 1) // self._limits.block_size]

    def _first_missing(self, sequence: Sequence) -> bytes | None:
        hashes = self._readable_hashes(sequence)
        return hashes[sequence.stored_blocks] if sequence.stored_blocks < len(hashes) else None

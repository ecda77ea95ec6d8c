"""Which tokens each step computes.

A sequence has tokens known and tokens computed, and a step closes the gap within a budget. So
prefill, decode, cache hits and recovery from preemption are all one case.
"""

from collections import Counter
from dataclasses import dataclass, field

from tokenway_worker.engines.interface import Scheduled
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.block_tables import BlockTables
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.scheduling.sequence import Decoding, Sequence, Span
from tokenway_worker.native.scheduling.states import RowStates
from tokenway_worker.native.scheduling.waiting_queue import WaitingQueue


@dataclass(slots=True)
class Plan:
    decoding: Decoding = field(default_factory=Decoding)
    spans: list[Span] = field(default_factory=list)
    """The other spans, whose rows come last: prompts, or else tokens with a draft."""
    filling: list[Span] = field(default_factory=list)
    """Those of both kinds that complete a block, and have no draft."""
    drafted: int = 0
    """The tokens in the drafts. A step that has any is committed before the next is planned."""
    admitted: list[Scheduled] = field(default_factory=list)
    """Sequences that are scheduled for the first time."""
    preemptions: int = 0

    def __len__(self) -> int:
        """The number of sequences in the step."""
        return len(self.decoding.sequences) + len(self.spans)


class Scheduler:
    def __init__(self, pool: BlockPool, limits: SchedulerLimits) -> None:
        self.pool = pool
        self.limits = limits
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}  # In order of admission.
        self._tables = BlockTables(pool, limits)
        self._running_by_tenant: Counter[str] = Counter()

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
            self._tables.forget(sequence)
        self._evict(sequence)

    def plan(self) -> Plan:
        plan = Plan()
        budget = self.limits.max_tokens
        running = list(self.running)
        # None is admitted while a prompt is unfinished, so only the newest can be behind.
        behind = running.pop() if running and _gap(running[-1]) > 1 else None
        self._decode(running[:budget], plan)
        budget -= len(plan.decoding.sequences)
        if behind and behind in self.running and budget > 0:
            budget -= self._catch_up(behind, plan, budget)
        if not plan.preemptions and self._may_admit(budget):
            self._admit(plan, budget)
        return plan

    def longest_draft(self) -> int:
        """The most drafted tokens that a step could take now."""
        return self.limits.max_tokens

    def add_draft(self, plan: Plan, sequence: Sequence, draft: tuple[int, ...]) -> None:
        """Let a decoding sequence check a draft, if there are blocks. A draft preempts nobody."""
        end = sequence.computed
        length = end + len(draft)
        if length > sequence.capacity and not self._tables.grow(sequence, length):
            draft = draft[: sequence.capacity - end]
        if not draft:
            return
        index = plan.decoding.sequences.index(sequence)
        del plan.decoding.sequences[index]
        del plan.decoding.positions[index]
        plan.filling = [span for span in plan.filling if span.sequence is not sequence]
        plan.spans.append(Span(sequence, end - 1, end, draft))
        plan.drafted += len(draft)

    def row_states(self, plan: Plan) -> list[RowStates]:
        """What recurrent layers read and write in each row of a step whose drafts are added."""
        return []

    def commit_draft(self, span: Span, computed: int) -> None:
        """Note how far a span with a draft was right. Only that much is offered to the cache."""
        sequence = span.sequence
        sequence.computed = computed
        self._tables.shrink(sequence, computed)
        if computed // self.limits.block_size > sequence.filled_blocks:
            self._tables.commit(sequence, computed // self.limits.block_size)

    def commit(self, filling: list[Span]) -> None:
        """Note that a step is complete, given its plan's `filling`."""
        for span in filling:
            # A sequence that has ended or was preempted meanwhile has no tables.
            if span.sequence.block_tables:
                self._tables.commit(span.sequence, span.end // self.limits.block_size)

    def pending_tokens(self) -> int:
        """Tokens to compute before every sequence is down to one a step."""
        if not self.running:
            return self.waiting.tokens
        gap = _gap(next(reversed(self.running)))  # Only the newest can be behind.
        return self.waiting.tokens + (gap if gap > 1 else 0)

    def check(self) -> None:
        """Assert that every block is accounted for, and that none is held without need."""
        held = [self._tables.held(sequence) for sequence in self.running]
        self.pool.check(block for blocks in held for block in blocks)
        for sequence, blocks in zip(self.running, held, strict=True):
            assert len(blocks) <= self.limits.most_blocks(sequence.computed)

    def _decode(self, sequences: list[Sequence], plan: Plan) -> None:
        """Give each a row. This is the hottest loop, so it reads as little of them as it can."""
        decoding = plan.decoding
        block_size = self.limits.block_size
        for sequence in sequences:
            position = sequence.computed
            end = position + 1
            if end >= sequence.max_length:  # Its last token is pending.
                continue
            offset = position % block_size
            # One that was just preempted is at position 0, and so are all after it.
            if offset == 0 and not (position and self._grow(sequence, end, plan)):
                break
            sequence.computed = end
            decoding.sequences.append(sequence)
            decoding.positions.append(position)
            if offset == block_size - 1:
                plan.filling.append(Span(sequence, position, end))

    def _catch_up(self, sequence: Sequence, plan: Plan, budget: int) -> int:
        """Give it as many rows as it needs and the budget allows. Returns their number."""
        start = sequence.computed
        end = min(len(sequence.tokens), start + budget)
        if end > sequence.capacity and not self._grow(sequence, end, plan):
            return 0
        self._add_span(Span(sequence, start, end), plan)
        return end - start

    def _add_span(self, span: Span, plan: Plan) -> None:
        span.sequence.computed = span.end
        plan.spans.append(span)
        if span.end % self.limits.block_size < span.end - span.start:
            plan.filling.append(span)

    def _grow(self, sequence: Sequence, length: int, plan: Plan) -> bool:
        """Add blocks, preempting the newest sequences for them. So the oldest always advances."""
        while not self._tables.grow(sequence, length):
            newest = next(reversed(self.running))
            self._evict(newest)
            self.waiting.add(newest)
            plan.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _may_admit(self, budget: int) -> bool:
        return bool(self.waiting) and budget > 0 and len(self.running) < self.limits.max_sequences

    def _admit(self, plan: Plan, budget: int) -> None:
        tables = self._tables
        prefilling = [span.sequence for span in plan.spans if span.end - span.start > 1]
        being_filled = {tables.readable_hash(each, each.filled_blocks) for each in prefilling}
        while self._may_admit(budget):
            sequence = self.waiting.peek(self._running_by_tenant)
            cached_blocks = tables.cached_blocks(sequence)
            first_missing = tables.readable_hash(sequence, cached_blocks)
            if first_missing is not None and first_missing in being_filled:
                break  # One step later, the prefix that it shares comes from the cache.
            start = cached_blocks * self.limits.block_size
            end = min(len(sequence.tokens), start + budget)
            if end < len(sequence.tokens) and not self.limits.chunked_prefill:
                break
            if not tables.attach(sequence, cached_blocks):
                break
            self._start(Span(sequence, start, end), plan)
            being_filled.add(first_missing)
            budget -= end - start

    def _start(self, span: Span, plan: Plan) -> None:
        sequence = span.sequence
        self.waiting.remove(sequence)
        self.running[sequence] = None
        self._running_by_tenant[sequence.tenant] += 1
        self._tables.grow(sequence, span.end)  # `attach` has seen to it that there is room.
        self._add_span(span, plan)
        if not sequence.was_scheduled:
            sequence.was_scheduled = True
            plan.admitted.append(Scheduled(sequence.id, span.start))

    def _evict(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._running_by_tenant[sequence.tenant] -= 1
        if not self._running_by_tenant[sequence.tenant]:
            del self._running_by_tenant[sequence.tenant]
        self._tables.detach(sequence)
        sequence.computed = 0


def _gap(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed

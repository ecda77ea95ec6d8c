"""The scheduler of a model that has recurrent layers, and so a state beside its KV blocks."""

from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.block_tables import BlockTables
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.scheduling.scheduler import Plan, Scheduler
from tokenway_worker.native.scheduling.sequence import Sequence, Span
from tokenway_worker.native.scheduling.states import RowStates, States


class _TablesWithStates(BlockTables):
    """A cached prefix counts only as far as a snapshot of the state."""

    def __init__(self, pool: BlockPool, limits: SchedulerLimits, states: States) -> None:
        super().__init__(pool, limits)
        self._states = states

    def cached_blocks(self, sequence: Sequence) -> int:
        count = super().cached_blocks(sequence)
        while count and not self._states.has_snapshot(sequence.hashes[count - 1]):
            count -= 1
        return count

    def attach(self, sequence: Sequence, cached_blocks: int) -> bool:
        shared_blocks = super().cached_blocks(sequence)
        if not self._states.can_attach(sequence, cached_blocks):
            return False
        if not super().attach(sequence, cached_blocks):
            return False
        self._states.attach(sequence, cached_blocks, shared_blocks)
        return True

    def commit(self, sequence: Sequence, filled_blocks: int) -> None:
        super().commit(sequence, filled_blocks)
        self._states.commit(sequence)

    def detach(self, sequence: Sequence) -> None:
        self._states.detach(sequence)
        super().detach(sequence)

    def forget(self, sequence: Sequence) -> None:
        self._states.forget(sequence)
        super().forget(sequence)


class HybridScheduler(Scheduler):
    def __init__(self, pool: BlockPool, limits: SchedulerLimits) -> None:
        super().__init__(pool, limits)
        self.states = States(limits)
        self._tables = _TablesWithStates(pool, limits, self.states)

    def plan(self) -> Plan:
        self.states.begin_plan()
        return super().plan()

    def longest_draft(self) -> int:
        return self.states.longest_draft()

    def add_draft(self, plan: Plan, sequence: Sequence, draft: tuple[int, ...]) -> None:
        drafted = plan.drafted
        super().add_draft(plan, sequence, draft[: self.longest_draft()])
        if plan.drafted > drafted:
            self.states.reserve_draft(sequence, plan.drafted - drafted)

    def commit_draft(self, span: Span, computed: int) -> None:
        self.states.settle_draft(span.sequence, computed)
        super().commit_draft(span, computed)

    def row_states(self, plan: Plan) -> list[RowStates]:
        decoding = zip(plan.decoding.sequences, plan.decoding.positions, strict=True)
        spans = [Span(sequence, position, position + 1) for sequence, position in decoding]
        return [row for span in (*spans, *plan.spans) for row in self.states.rows_of(span)]

    def check(self) -> None:
        super().check()
        self.states.check()


def make_scheduler(blocks: int, limits: SchedulerLimits) -> Scheduler:
    kind = HybridScheduler if limits.state_slots else Scheduler
    return kind(BlockPool(blocks), limits)

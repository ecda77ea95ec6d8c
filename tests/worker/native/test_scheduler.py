from hypothesis import given, settings
from hypothesis import strategies as st

from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.scheduler import Scheduler, SchedulerLimits
from tokenway_worker.native.scheduling.sequence import Sequence


def scheduler(blocks=100, sequences=8, tokens=64, **limits):
    return Scheduler(BlockPool(blocks), SchedulerLimits(sequences, tokens, 4, **limits))


def step(on):
    plan = on.plan()
    on.commit(plan)
    for span in plan.spans:
        sequence, end = span.sequence, span.end
        if end == len(sequence.tokens):
            sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.max_length:
                on.remove(sequence)
    on.pool.check(block for sequence in on.running for block in sequence.block_tables[0])
    return plan


def admitted_order(on, sequences):
    for sequence in sequences:
        on.add(sequence)
    order = []
    while on.waiting:
        order += [sequence.id for sequence, _ in step(on).admitted]
    return order


ARRIVAL = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(1, 12))


@settings(max_examples=200)
@given(st.lists(ARRIVAL | st.integers(0, 20), max_size=25), st.integers(1, 30), st.booleans())
def test_any_traffic_ends_with_every_block_returned(events, budget, caching):
    on, sequences = scheduler(blocks=8, sequences=4, tokens=budget, prefix_caching=caching), []
    events = list(events)
    while events or on.running or on.waiting:
        event = events.pop(0) if events else None
        if isinstance(event, tuple):
            sequences.append(Sequence(len(sequences), list(event[0]), len(event[0]) + event[1]))
            on.add(sequences[-1])
        elif event is not None and event < len(sequences) and not sequences[event].ended:
            on.remove(sequences[event])
        oldest, has_work = next(iter(on.running), None), bool(on.running or on.waiting)
        plan = step(on)
        assert sum(span.end - span.start for span in plan.spans) <= budget
        assert len(plan.spans) <= 4
        assert bool(plan.spans) == has_work
        assert oldest is None or plan.spans[0].sequence is oldest
    assert (on.pool.available, on.pending_tokens()) == (8, 0)


def test_lower_priority_runs_first_and_then_arrival():
    sequences = [Sequence(n, [n], 2, priority=p) for n, p in enumerate([0, 5, -1, 0])]
    assert admitted_order(scheduler(sequences=1), sequences) == [2, 0, 3, 1]


def test_one_tenants_priority_does_not_pass_another_tenant():
    greedy = [Sequence(n, [n], 9, priority=-100, tenant="greedy") for n in range(5)]
    modest = Sequence(5, [5], 9, tenant="modest")
    assert admitted_order(scheduler(sequences=2), [*greedy, modest])[:2] == [0, 5]


def test_a_burst_computes_its_shared_prefix_once():
    on = scheduler()
    for n in range(3):
        on.add(Sequence(n, [1] * 16 + [n], 30))
    assert [cached for _ in range(2) for _, cached in step(on).admitted] == [0, 16, 16]


def test_a_salt_keeps_caches_apart():
    on, hits = scheduler(), []
    for salt in (b"a", b"b", b"a"):
        on.add(Sequence(0, [1] * 9, 10, cache_salt=salt))
        hits += [cached for _, cached in step(on).admitted]
    assert hits == [0, 0, 8]


def test_the_least_recently_used_prefix_is_evicted_first():
    on, hits = scheduler(blocks=5), []
    for token in (1, 2, 1, 3, 1, 2):
        on.add(Sequence(0, [token] * 9, 10))
        hits += [cached for _, cached in step(on).admitted]
    assert hits == [0, 0, 8, 0, 8, 0]

"""How threads divide the items of a phase, without locks.

Each thread has a stretch of the items, so that it reads memory in order, and takes from the others'
once its own is done. A phase ends when its items are done, whoever did them.

A thread may lose its core in the middle of an item, as when the router shares the machine. So it
works under a lease, in its own scratch memory, and must `settle` the lease before it writes a
result. Its neighbour, tired of waiting, does the same item under the same lease. Only the first to
settle writes, and both would write the same bits.
"""

import numpy as np
from numpy.typing import NDArray

from tokenway_worker.native.backends.cpu.simd import atomics
from tokenway_worker.native.backends.cpu.simd.target import inlined, kernel

Counters = NDArray[np.int64]
Lease = tuple[int, int]
"""The address of a thread's slot, and the ticket in it. The ticket 0 is no lease."""

_YIELD_AFTER_NS = 40_000
_FIELD_BITS = 24
_FIELD = 2**_FIELD_BITS - 1


def new_counters(phases: int, threads: int) -> Counters:
    """Items claimed from each thread's stretch, and then items done.

    A thread's row ends with the slot for its lease, in a cache line of its own.
    """
    return np.zeros((threads + 1, phases + 16), np.int64)


@inlined
def _address(counters: Counters, row: int, phase: int) -> int:
    return np.int64(counters.ctypes.data) + row * counters.strides[0] + 8 * phase  # type: ignore[return-value]


@inlined
def _slot(counters: Counters, thread: int) -> int:
    address: int = _address(counters, thread, counters.shape[1] - 8)
    return address


@inlined
def stretch_start(items: int, thread: int, threads: int) -> int:
    return items * thread // threads


@kernel
def claim(counters: Counters, phase: int, items: int, thread: int, tried: int) -> tuple[int, int]:
    """An unclaimed item or -1, and how many stretches this thread has now seen exhausted."""
    threads = len(counters) - 1
    while tried < threads:
        owner = (thread + tried) % threads
        start, end = stretch_start(items, owner, threads), stretch_start(items, owner + 1, threads)
        counter = _address(counters, owner, phase)
        if start + atomics.observe(counter) < end:
            item = start + atomics.fetch_add(counter, 1)
            if item < end:
                return item, tried
        tried += 1
    return -1, tried


@inlined
def ticket(phase: int, item: int, done: int) -> int:
    """`done` counts the holder's unreported items, this one too. Whoever settles reports them."""
    return (phase << _FIELD_BITS | item) << _FIELD_BITS | done


@inlined
def take_lease(counters: Counters, thread: int, phase: int, item: int, done: int) -> Lease:
    lease = _slot(counters, thread), ticket(phase, item, done)
    atomics.publish(lease[0], lease[1])
    return lease


@inlined
def read_lease(lease: Lease) -> tuple[int, int]:
    """Its item and its `done`."""
    return lease[1] >> _FIELD_BITS & _FIELD, lease[1] & _FIELD


@inlined
def settle(lease: Lease) -> bool:
    """Whether this thread is the one to write the item's result."""
    is_first: bool = atomics.clear_if_equal(lease[0], lease[1])
    return is_first


@kernel
def finish_phase(
    counters: Counters, thread: int, phase: int, items: int, done: int, patience_ns: int
) -> Lease:
    """Report `done` items and wait for the rest. Returns early with a lease that seems stalled."""
    threads = len(counters) - 1
    counter, slot = _address(counters, threads, phase), _slot(counters, (thread + 1) % threads)
    if done:
        atomics.fetch_add(counter, done)
    began = atomics.nanoseconds()
    while atomics.observe(counter) < items:
        waited = atomics.nanoseconds() - began
        if waited > patience_ns:
            held = atomics.observe(slot)
            if held and held >> 2 * _FIELD_BITS == phase:
                return slot, held
        if waited < _YIELD_AFTER_NS:
            atomics.pause()
        else:
            atomics.yield_core()
    return slot, 0

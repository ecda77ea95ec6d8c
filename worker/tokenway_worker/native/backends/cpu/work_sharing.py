"""How threads divide the items of a phase, without locks.

Each thread has a stretch of the items, so that it reads memory in order, and takes from the others'
once its own is done. A phase ends when its items are done, whoever did them. So a thread that is
late or descheduled holds up nobody, unless it is in the middle of an item.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from tokenway_worker.native.backends.cpu import llvm
from tokenway_worker.native.backends.cpu.llvm import I32, I64, Builder, Type, Value
from tokenway_worker.native.backends.cpu.target import IS_X86, inlined, kernel

Counters = NDArray[np.int64]
_SPINS_BEFORE_YIELD = 2000


def new_counters(phases: int, threads: int) -> Counters:
    """Items claimed from each thread's stretch, and then items done. A row spans cache lines."""
    return np.zeros((threads + 1, phases + 16), np.int64)


@intrinsic
def _fetch_add(_: Any, address: Type, amount: Type) -> Any:
    def body(builder: Builder, address: Value, amount: Value) -> Value:
        pointer = builder.inttoptr(address, I64.as_pointer())
        return builder.atomic_rmw("add", pointer, amount, "acq_rel")

    return llvm.emitter(types.int64, (types.int64, types.int64), body)


@intrinsic
def _observe(_: Any, address: Type) -> Any:
    def body(builder: Builder, address: Value) -> Value:
        return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)

    return llvm.emitter(types.int64, (types.int64,), body)


@intrinsic
def _pause(_: Any) -> Any:
    def body(builder: Builder) -> None:
        if IS_X86:
            llvm.call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return llvm.emitter(types.none, (), body)


@intrinsic
def _yield_core(_: Any) -> Any:
    return llvm.emitter(types.none, (), lambda builder: llvm.call(builder, "sched_yield", I32))


@inlined
def _address(counters: Counters, row: int, phase: int) -> int:
    return np.int64(counters.ctypes.data) + row * counters.strides[0] + 8 * phase  # type: ignore[return-value]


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
        if start + _observe(counter) < end:
            item = start + _fetch_add(counter, 1)
            if item < end:
                return item, tried
        tried += 1
    return -1, tried


@kernel
def finish_phase(counters: Counters, phase: int, items: int, done: int) -> None:
    """Report this thread's items, and wait for the rest."""
    counter = _address(counters, len(counters) - 1, phase)
    if done:
        _fetch_add(counter, done)
    spins = 0
    while _observe(counter) < items:
        spins += 1
        if spins < _SPINS_BEFORE_YIELD:
            _pause()
        else:
            _yield_core()

"""What threads need to agree inside a kernel: atomic words, waiting, and a clock."""

import time

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from tokenway_worker.native.backends.cpu.simd import llvm
from tokenway_worker.native.backends.cpu.simd.intrinsics import NOTHING, emits
from tokenway_worker.native.backends.cpu.simd.llvm import I32, I64
from tokenway_worker.native.backends.cpu.simd.target import IS_X86


def _word(builder: IRBuilder, address: Value) -> Value:
    return builder.inttoptr(address, I64.as_pointer())


@emits(int, int, returns=int)
def fetch_add(builder: IRBuilder, address: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", _word(builder, address), amount, "acq_rel")


@emits(int, returns=int)
def load_acquire(builder: IRBuilder, address: Value) -> Value:
    return builder.load_atomic(_word(builder, address), "acquire", 8)


@emits(int, int, returns=NOTHING)
def store_release(builder: IRBuilder, address: Value, value: Value) -> None:
    builder.store_atomic(value, _word(builder, address), "release", 8)


@emits(int, int, returns=bool)
def clear_if_equal(builder: IRBuilder, address: Value, expected: Value) -> Value:
    result = builder.cmpxchg(_word(builder, address), expected, I64(0), "acq_rel", "acquire")
    return builder.extract_value(result, 1)


@emits(returns=NOTHING)
def pause(builder: IRBuilder) -> None:
    if IS_X86:
        llvm.call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@emits(returns=NOTHING)
def yield_core(builder: IRBuilder) -> None:
    llvm.call(builder, "sched_yield", I32)


@emits(returns=int)
def nanoseconds(builder: IRBuilder) -> Value:
    timespec = cgutils.alloca_once(builder, I64, size=2)
    llvm.call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
    seconds = builder.load(timespec)
    rest = builder.load(builder.gep(timespec, [I32(1)]))
    return builder.add(builder.mul(seconds, I64(10**9)), rest)

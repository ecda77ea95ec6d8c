"""What threads need to agree inside a kernel: atomic words, waiting, and a clock."""

import time
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from tokenway_worker.native.backends.cpu.simd import llvm
from tokenway_worker.native.backends.cpu.simd.llvm import I32, I64, Builder, Type, Value
from tokenway_worker.native.backends.cpu.simd.target import IS_X86

_INT = types.int64


def _word(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I64.as_pointer())


@intrinsic
def fetch_add(_: Any, address: Type, amount: Type) -> Any:
    def body(builder: Builder, address: Value, amount: Value) -> Value:
        return builder.atomic_rmw("add", _word(builder, address), amount, "acq_rel")

    return llvm.emitter(_INT, (_INT, _INT), body)


@intrinsic
def observe(_: Any, address: Type) -> Any:
    return llvm.emitter(_INT, (_INT,), lambda b, at: b.load_atomic(_word(b, at), "acquire", 8))


@intrinsic
def publish(_: Any, address: Type, value: Type) -> Any:
    def body(builder: Builder, address: Value, value: Value) -> None:
        builder.store_atomic(value, _word(builder, address), "release", 8)

    return llvm.emitter(types.none, (_INT, _INT), body)


@intrinsic
def clear_if_equal(_: Any, address: Type, expected: Type) -> Any:
    def body(builder: Builder, address: Value, expected: Value) -> Value:
        result = builder.cmpxchg(_word(builder, address), expected, I64(0), "acq_rel", "acquire")
        return builder.extract_value(result, 1)

    return llvm.emitter(types.boolean, (_INT, _INT), body)


@intrinsic
def pause(_: Any) -> Any:
    def body(builder: Builder) -> None:
        if IS_X86:
            llvm.call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return llvm.emitter(types.none, (), body)


@intrinsic
def yield_core(_: Any) -> Any:
    return llvm.emitter(types.none, (), lambda builder: llvm.call(builder, "sched_yield", I32))


@intrinsic
def nanoseconds(_: Any) -> Any:
    def body(builder: Builder) -> Value:
        timespec = cgutils.alloca_once(builder, I64, size=2)
        llvm.call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
        seconds, rest = (builder.load(builder.gep(timespec, [I32(n)])) for n in range(2))
        return builder.add(builder.mul(seconds, I64(10**9)), rest)

    return llvm.emitter(_INT, (), body)

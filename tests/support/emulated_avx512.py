"""A pytest plugin that runs the kernels' code for AVX-512, BF16 and VNNI on a processor with AVX2.

    pytest -p tests.support.emulated_avx512 tests/worker/native/cpu

The kernels choose their tiles and layouts as they would there. LLVM splits the wide vectors, and
the few instructions that the kernels name are spelled out here, as Intel's manual defines them.
Processes that a test starts are not affected.
"""

import importlib
from unittest import mock

from llvmlite import ir
from numba.core import codegen

_SIMD = "tokenway_worker.native.backends.cpu.simd"
# The last one keeps these kernels apart from the real ones in the cache.
_ADDED = ",+avx512f,+avx512bw,+avx512vnni,+avx512bf16,+emulated"

with mock.patch.object(
    codegen, "get_host_cpu_features", return_value=codegen.get_host_cpu_features() + _ADDED
):
    target = importlib.import_module(f"{_SIMD}.target")
assert "emulated" in target.FEATURES, "the target was chosen before this plugin was loaded"

llvm = importlib.import_module(f"{_SIMD}.llvm")
_real_call = llvm.call


def _ints(number):
    return llvm.constant(llvm.INTS, number)


def _flushed(builder, x):
    """The bits of float32 lanes, with a zero for each subnormal number."""
    bits = builder.bitcast(x, llvm.INTS)
    is_tiny = builder.icmp_unsigned("==", builder.and_(bits, _ints(0x7F800000)), _ints(0))
    return builder.select(is_tiny, builder.and_(bits, _ints(0x80000000)), bits)


def _dot_of_pairs(builder, result, total, a, b):
    def flushed(x):
        return builder.bitcast(_flushed(builder, x), result)

    pairs = [builder.bitcast(x, llvm.INTS) for x in (a, b)]
    odd = [builder.and_(x, _ints(0xFFFF0000)) for x in pairs]
    even = [builder.shl(x, _ints(16)) for x in pairs]
    for factors in (odd, even):
        total = llvm.multiply_add(builder, *map(flushed, (*factors, total)))
    return flushed(total)


def _round_to_bfloat16(builder, result, x):
    bits = _flushed(builder, x)
    is_odd = builder.and_(builder.lshr(bits, _ints(16)), _ints(1))
    rounded = builder.add(bits, builder.add(is_odd, _ints(0x7FFF)))
    quiet = builder.or_(bits, _ints(0x400000))
    bits = builder.select(builder.fcmp_unordered("uno", x, x), quiet, rounded)
    return builder.bitcast(builder.trunc(builder.lshr(bits, _ints(16)), llvm.SHORTS), result)


def _dot_of_bytes(builder, _result, total, unsigned, signed):
    wide = ir.VectorType(llvm.I32, 64)
    products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    for term in range(4):
        lanes = ir.Constant(llvm.INTS, list(range(term, 64, 4)))
        total = builder.add(total, builder.shuffle_vector(products, products, lanes))
    return total


def _looked_up(builder, table, places):
    found = table
    for lane in map(llvm.I32, range(table.type.count)):
        value = builder.extract_element(table, builder.extract_element(places, lane))
        found = builder.insert_element(found, value, lane)
    return found


def _permute_words(builder, result, table, indices):
    return _looked_up(builder, table, builder.and_(indices, llvm.constant(result, 31)))


def _shuffle_bytes(builder, result, table, indices):
    quarters = ir.Constant(result, [lane // 16 * 16 for lane in range(64)])
    places = builder.or_(quarters, builder.and_(indices, llvm.constant(result, 15)))
    zeros = llvm.constant(result, 0)
    is_cleared = builder.icmp_signed("<", indices, zeros)
    return builder.select(is_cleared, zeros, _looked_up(builder, table, places))


_INSTRUCTIONS = {
    "llvm.x86.avx512bf16.dpbf16ps.512": _dot_of_pairs,
    "llvm.x86.avx512bf16.cvtneps2bf16.512": _round_to_bfloat16,
    "llvm.x86.avx512.vpdpbusd.512": _dot_of_bytes,
    "llvm.x86.avx512.permvar.hi.512": _permute_words,
    "llvm.x86.avx512.pshuf.b.512": _shuffle_bytes,
}


def _call(builder, name, result, *arguments):
    if "avx512" in name:
        return _INSTRUCTIONS[name](builder, result, *arguments)
    return _real_call(builder, name, result, *arguments)


llvm.call = _call


def pytest_report_header():
    return f"emulating {target.instruction_set()}"

"""The CPU kernels for processors with other instructions than this machine's."""

import platform
import sys

import pytest

from tests.support.programs import ROOT, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets are x86-64"),
]

CHECK = """
import sys, torch
from tests.support.stepping import small_spec
from tests.worker.native.cpu import test_quantized
from tokenway_worker.native.backends.cpu.runtime.runner import CpuRunner
from tokenway_worker.native.backends.cpu.simd import target
from tokenway_worker.native.models.adapter_slots import AdapterLimits
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.spec import QkNorm
from tokenway_worker.native.startup.self_check import check_kernels
spec = small_spec({"qk_norm": QkNorm.EACH_HEAD}, heads=6, head_dim=40)
layout = Layout(spec, getattr(torch, sys.argv[1]), 16, 128, 128, 4)
check_kernels(lambda layout: CpuRunner(layout, 2), layout, "cpu", AdapterLimits(2, 16))
for name in sys.argv[2:]:
    test_quantized.check_product(getattr(test_quantized, name), layout.dtype)
print(target.instruction_set())
"""


@pytest.mark.parametrize(
    ("name", "features", "dtype", "formats", "expected"),
    [
        ("haswell", "+avx2,+fma,+f16c", "bfloat16", ["int8", "mxfp4", "fp8"], "AVX2"),
        ("x86-64", "", "float16", ["int8", "mxfp4"], "SSE"),
    ],
)
def test_kernels_are_right_and_invariant(name, features, dtype, formats, expected):
    env = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    done = run(sys.executable, "-c", CHECK, dtype, *formats, env=env, cwd=ROOT)
    assert done.stdout.strip() == expected, done.stderr


@pytest.mark.parametrize(
    "tests",
    [
        "cpu/test_attention.py cpu/test_fp8_cache.py cpu/test_compact_weights.py",
        "cpu/test_quantized.py cpu/test_experts.py cpu/test_low_rank.py",
        "cpu/test_encoder.py pooling/test_pooling_engine.py test_invariance.py test_hybrids.py",
    ],
    ids=["attention", "products", "models"],
)
def test_the_kernels_for_avx512_pass_their_tests_in_emulation(tests):
    paths = [f"tests/worker/native/{path}" for path in tests.split()]
    options = ("-p", "tests.support.emulated_avx512", "-k", "not cuda and not reference-")
    done = run(sys.executable, "-m", "pytest", *options, *paths, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "emulating AVX-512 BF16" in done.stdout

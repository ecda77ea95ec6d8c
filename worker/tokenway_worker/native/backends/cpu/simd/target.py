"""What the processor offers, and how kernels are compiled for it.

Intrinsics are chosen before compiling, because LLVM aborts the process on an instruction that the
target lacks. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` select a lesser target.
"""

import contextlib
import hashlib
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from llvmlite import binding
from numba.core import config
from numba.core.codegen import get_host_cpu_features

_listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(name[1:] for name in _listed.split(",") if name.startswith("+"))
IS_X86 = platform.machine() in ("x86_64", "AMD64")
HAS_AVX512 = "avx512f" in FEATURES
HAS_BF16_DOT = "avx512bf16" in FEATURES
HAS_FMA = "fma" in FEATURES or not IS_X86
HAS_FLOAT16 = "f16c" in FEATURES or not IS_X86

LANES = 16
PANEL = 2 * LANES
"""Columns of a packed weight matrix that are stored together."""
PAGE = LANES
"""Tokens whose keys are stored together."""
# The accumulators of a tile must fit in the vector registers, with room left for the operands.
TILE_ROWS, TILE_VECTORS = (8, 2) if HAS_AVX512 else (4, 1)
HALF_TILE_ROWS = TILE_ROWS // 2


def instruction_set() -> str:
    if HAS_AVX512:
        return "AVX-512 BF16" if HAS_BF16_DOT else "AVX-512"
    if IS_X86:
        return "AVX2" if HAS_FMA else "SSE"
    return platform.machine()


def _source_digest() -> str:
    folder = Path(__file__).parent.parent
    files = [*sorted(folder.rglob("*.py")), folder.parent.parent / "sampling/interface.py"]
    versions = f"{numba.__version__} {llvmlite.__version__}".encode()
    return hashlib.sha256(b"".join([versions, *(f.read_bytes() for f in files)])).hexdigest()[:12]


SOURCE_DIGEST = _source_digest()

# No fastmath: a sum keeps the order in which it is written. No runtime: nothing allocates, and
# counting references to shared arrays would make the threads fight over cache lines.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
kernel = numba.njit(no_cpython_wrapper=True, **_OPTIONS)
inlined = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)


def entry_point(function: Callable[..., Any]) -> Any:
    """A kernel that Python calls, kept on disk between runs.

    numba would key its cache on the function's own file and miss a change in any other.
    """
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    target = f"{config.CPU_NAME or binding.get_host_cpu_name()} {_listed}"
    name = f"{SOURCE_DIGEST}-{hashlib.sha256(target.encode()).hexdigest()[:8]}"
    folder = Path(config.CACHE_DIR or Path(home, "tokenway", "kernels"), name)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    usual, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        return numba.njit(cache=os.access(folder, os.W_OK), **_OPTIONS)(function)
    finally:
        config.CACHE_DIR = usual

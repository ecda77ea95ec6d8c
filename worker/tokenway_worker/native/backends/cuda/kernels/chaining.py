"""Dependent launches: a kernel starts, and fetches its code, while the one before it ends."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Wait until all earlier kernels have ended.

    Every program of every kernel calls this before it loads or stores anything, even a program
    that has nothing to do: a kernel that ended without waiting would let the next one overtake.
    """
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Ask for lines of memory to be brought into the L2 cache, which is safe before the wait."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [addresses.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )

"""The rate of a loop of only float32 multiply-adds, which no product in float32 exceeds."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from tokenway_worker.native.backends.cpu.runtime.dtypes import element_of
from tokenway_worker.native.backends.cpu.simd.target import TILE_COLUMNS, TILE_ROWS
from tokenway_worker.native.backends.cpu.simd.tiles import add_step, store_tile, zero_tile
from tokenway_worker.native.backends.cpu.simd.vectors import load

_FLOAT32 = element_of(torch.float32)


def multiply_add_flops(threads: int) -> float:
    steps = 10**8
    memory = np.zeros((threads, 4096), np.float32)
    _multiply_add(memory.ctypes.data, 1)  # Compiles it.
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(_multiply_add, [row.ctypes.data for row in memory], [steps] * threads))
        seconds = time.perf_counter() - began
    return 2 * TILE_ROWS * TILE_COLUMNS * steps * threads / seconds


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _multiply_add(memory: int, steps: int) -> None:
    """The kernels' tile, with operands that stay in registers and the first-level cache."""
    tile = zero_tile(TILE_ROWS)
    columns = load(memory, 0)
    for step in range(steps):
        tile = add_step(_FLOAT32, tile, memory + 4 * (step & 15), 64, columns, columns)
    store_tile(tile, memory, 4 * TILE_COLUMNS)

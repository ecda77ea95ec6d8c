"""Memory for activations."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenway_worker.native.backends.cpu.runtime.memory import Arena, round_up
from tokenway_worker.native.backends.cpu.simd.target import CACHE_LINE, PANEL, TILE_ROWS
from tokenway_worker.native.backends.cpu.simd.tiles import Rows


@dataclass(frozen=True, eq=False)
class Buffer:
    """An operation's result. The operation pads each row with zeros to whole vectors."""

    memory: Tensor
    width: int

    @property
    def rows(self) -> Rows:
        return Rows(self.memory.data_ptr(), self.memory[0].nbytes)


class _Size(NamedTuple):
    dtype: torch.dtype
    rows: int
    columns: int


class BufferPool:
    """Hands a buffer's memory out again once nothing refers to the buffer.

    By then no later operation can name it as an input. So a model of any depth takes a few buffers,
    which stay in the processor's caches.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._unused: dict[_Size, list[Tensor]] = defaultdict(list)

    def take(self, dtype: torch.dtype, rows: int, width: int) -> Buffer:
        # An odd number of cache lines, so that a tile's rows fall into different cache sets.
        lines = round_up(width, PANEL) * dtype.itemsize // CACHE_LINE | 1
        # A tile that starts at the last row reads on beyond it.
        size = _Size(dtype, rows + TILE_ROWS, lines * CACHE_LINE // dtype.itemsize)
        unused = self._unused[size]
        memory = unused.pop() if unused else self._arena.zeros(*size)
        buffer = Buffer(memory, width)
        weakref.finalize(buffer, unused.append, memory)
        return buffer

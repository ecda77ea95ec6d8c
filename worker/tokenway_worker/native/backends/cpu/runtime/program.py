"""A recorded chain of operations, and the table from which the threads run it."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from tokenway_worker.native.backends.cpu.kernels.linear import Product
from tokenway_worker.native.backends.cpu.kernels.program import (
    Arguments,
    Kernel,
    Operation,
    Table,
    kernel_address,
    run_program,
)
from tokenway_worker.native.backends.cpu.kernels.step import FIRST_EXPERT_BLOCKS, ROWS, Step
from tokenway_worker.native.backends.cpu.runtime.memory import Arena, round_up
from tokenway_worker.native.backends.cpu.runtime.threads import Team
from tokenway_worker.native.backends.cpu.simd.intrinsics import Element
from tokenway_worker.native.backends.cpu.simd.records import Record

_MEMORY_PAGE = 4096


@dataclass
class _Recorded:
    name: str
    kernel: int
    arguments: Record
    count_index: int
    items_per_count: int


class Recording:
    """A program in the making, for steps of up to `max_rows` rows."""

    def __init__(self, element: Element, max_rows: int) -> None:
        self.element = element
        self.max_rows = max_rows
        self.operations: list[_Recorded] = []
        self.counts = FIRST_EXPERT_BLOCKS
        self.scratch_bytes = _MEMORY_PAGE

    def add(
        self,
        name: str,
        kernel: Kernel[Arguments],
        arguments: Arguments,
        per: int = ROWS,
        items: int = 1,
    ) -> None:
        """Append an operation that has `items` items for each of `Step.counts[per]`."""
        address = kernel_address(kernel, self.element, arguments)
        self.operations.append(_Recorded(name, address, arguments, per, items))

    def need_scratch(self, size: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, round_up(size, _MEMORY_PAGE))

    def new_count(self) -> int:
        """A place in `Step.counts` for a kernel to fill."""
        self.counts += 1
        return self.counts - 1


class Program:
    def __init__(self, recording: Recording, team: Team, arena: Arena) -> None:
        self.counts = recording.counts
        self.names = [each.name for each in recording.operations]
        self._element = recording.element
        self._team = team
        self._durations_ns = np.zeros(len(self.names), np.int64)
        _link_products(recording.operations)
        self.operations = [
            Operation(
                each.kernel, arena.store([each.arguments]), each.count_index, each.items_per_count
            )
            for each in recording.operations
        ]
        scratch = arena.zeros(torch.uint8, team.size, recording.scratch_bytes)
        self._table = Table(
            arena.store(self.operations), len(self.names), scratch.data_ptr(), scratch.stride(0)
        )

    def run(self, step: Step) -> None:
        arguments = (self._element, self._table, step, self._durations_ns)
        self._team.run(
            run_program, *arguments, phases=len(self.names), most_threads=self._team.size
        )

    def take_profile(self) -> Counter[str]:
        """The nanoseconds that each kind of operation has taken since the last call."""
        profile: Counter[str] = Counter()
        for name, duration in zip(self.names, self._durations_ns.tolist(), strict=True):
            profile[name] += duration
        self._durations_ns[:] = 0
        return profile


def _link_products(operations: list[_Recorded]) -> None:
    """Tell each product the weights of the next."""
    next_weights = None
    for each in reversed(operations):
        if isinstance(each.arguments, Product):
            product = each.arguments
            each.arguments = product._replace(next_weights=next_weights or product.weights)
            next_weights = product.weights

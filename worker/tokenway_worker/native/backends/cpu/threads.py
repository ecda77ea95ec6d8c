"""The threads that run a kernel together."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from tokenway_worker.native.backends.cpu.work_sharing import new_counters

_Job = tuple[Callable[..., None], tuple[Any, ...]]


class Team:
    """The caller and `size` - 1 helpers, which sleep between kernels and leave their cores free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._inboxes = [queue.SimpleQueue[_Job | None]() for _ in range(size - 1)]
        for number, inbox in enumerate(self._inboxes, 1):
            threading.Thread(target=_help, args=(number, inbox), name="kernel", daemon=True).start()

    def run(self, kernel: Callable[..., None], phases: int, *arguments: Any) -> None:
        """Returns when all work is done. A helper that wakes after that finds nothing to claim."""
        arguments = (new_counters(phases, self.size), *arguments)
        for inbox in self._inboxes:
            inbox.put((kernel, arguments))
        kernel(0, *arguments)

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)


def _help(number: int, inbox: "queue.SimpleQueue[_Job | None]") -> None:
    while (job := inbox.get()) is not None:
        kernel, arguments = job
        kernel(number, *arguments)

"""The threads that run a kernel together."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from tokenway_worker.native.backends.cpu.kernels.work_sharing import new_counters

_Job = tuple[Callable[..., None], tuple[Any, ...]]


class Team:
    """The caller and `size` - 1 helpers, which sleep between kernels and leave their cores free.

    A helper that was overtaken may still be reading when `run` returns. So each holds on to
    `owner`, whose memory the kernels use, until the team is closed.
    """

    def __init__(self, size: int, owner: object) -> None:
        self._inboxes = [queue.SimpleQueue[_Job | None]() for _ in range(size - 1)]
        for number, inbox in enumerate(self._inboxes, 1):
            arguments = (number, inbox, owner)
            threading.Thread(target=_help, args=arguments, name="kernel", daemon=True).start()

    def run(
        self, kernel: Callable[..., None], phases: int, *arguments: Any, most: int | None = None
    ) -> None:
        """Returns when all work is done, on at `most` so many threads."""
        helpers = self._inboxes if most is None else self._inboxes[: most - 1]
        arguments = (new_counters(phases, 1 + len(helpers)), *arguments)
        for inbox in helpers:
            inbox.put((kernel, arguments))
        kernel(0, *arguments)

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)


def _help(number: int, inbox: "queue.SimpleQueue[_Job | None]", _owner: object) -> None:
    while (job := inbox.get()) is not None:
        kernel, arguments = job
        kernel(number, *arguments)

"""The threads that run a kernel together."""

import functools
import queue
import threading
from collections.abc import Callable

from tokenway_worker.native.backends.cpu.kernels.work_sharing import new_counters

_Inbox = queue.SimpleQueue[Callable[[], None] | None]


class Team:
    """The caller and `size` - 1 helpers, which sleep between kernels and leave their cores free.

    A helper that was overtaken may still be reading when `run` returns. So each holds on to
    `owner`, whose memory the kernels use, until the team is closed.
    """

    def __init__(self, size: int, owner: object) -> None:
        self.size = size
        self._inboxes = [_Inbox() for _ in range(size - 1)]
        for inbox in self._inboxes:
            threading.Thread(target=_help, args=(inbox, owner), name="kernel", daemon=True).start()

    def run(
        self, kernel: Callable[..., None], *arguments: object, phases: int, most_threads: int
    ) -> None:
        """Call `kernel(thread, counters, *arguments)` on each thread. Returns when all is done."""
        helpers = self._inboxes[: most_threads - 1]
        counters = new_counters(phases, 1 + len(helpers))
        for thread, inbox in enumerate(helpers, 1):
            inbox.put(functools.partial(kernel, thread, counters, *arguments))
        kernel(0, counters, *arguments)

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)


def _help(inbox: _Inbox, _owner: object) -> None:
    for job in iter(inbox.get, None):
        job()

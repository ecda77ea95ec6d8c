"""A supervised process's ties to its supervisor."""

import contextlib
import os
import pickle
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from tokenway.errors import printable
from tokenway_tools.supervisor.child import FAILURE_FILE_VARIABLE


def follow_supervisor(on_message: Callable[[object], object] = lambda _: None) -> None:
    """Hands on the supervisor's messages, on a thread, and ends this process with the supervisor.

    The supervisor holds our standard input open, and even SIGKILL closes it.
    """
    lifeline = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                on_message(pickle.load(lifeline))
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)  # An engine's own processes go too.
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def tell_supervisor_why(cause: str) -> None:
    """Leaves the error that ends this process where its supervisor looks, if it has one."""
    path = os.environ.get(FAILURE_FILE_VARIABLE)
    if path:
        with contextlib.suppress(OSError):
            Path(path).write_bytes(printable(cause).encode())

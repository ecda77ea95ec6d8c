"""How a supervised process outlives nothing."""

import os
import signal
import threading


def die_with_supervisor() -> None:
    """The supervisor holds our standard input open, and even SIGKILL closes it."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        while os.read(lifeline, 1):
            pass
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)  # An engine's own processes go too.
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()

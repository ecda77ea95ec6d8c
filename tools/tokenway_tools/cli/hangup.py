"""SIGHUP, which asks a service to reload, and is also what a closing terminal sends."""

import asyncio
import os
import signal
from collections.abc import Callable


def on_hangup(action: Callable[[], object]) -> None:
    """Calls `action` at each SIGHUP, but drains and exits if the terminal has closed."""
    had_terminal = os.isatty(2)

    def handle() -> None:
        if had_terminal and not os.isatty(2):
            signal.raise_signal(signal.SIGTERM)
        else:
            action()

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, handle)

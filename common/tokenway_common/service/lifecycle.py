"""Waiting for the end of a service."""

import asyncio
import signal
from collections.abc import Awaitable

_termination_events: dict[asyncio.AbstractEventLoop, asyncio.Event] = {}


def termination_event() -> asyncio.Event:
    """An event that SIGTERM and SIGINT set."""
    event = asyncio.Event()
    _termination_events[asyncio.get_running_loop()] = event
    reclaim_signals()
    return event


def reclaim_signals() -> None:
    """Make the signals set the `termination_event` again, after a library has taken them."""
    loop = asyncio.get_running_loop()
    if event := _termination_events.get(loop):
        loop.add_signal_handler(signal.SIGTERM, event.set)
        loop.add_signal_handler(signal.SIGINT, event.set)


async def first_of(*work: Awaitable[object]) -> None:
    """Wait for one to end, and raise what it raised. The others are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()

"""Running text work off the event loop, so that a small job never waits behind a large one."""

import asyncio
import functools
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class TextExecutor:
    """Threads in three lanes, chosen by the size of a job's input.

    Tokenizing takes about a hundred times its input in memory. So the largest jobs run one at a
    time, and always on the same thread, whose heap they reuse.
    """

    def __init__(self) -> None:
        self._lanes = (
            _Lane(largest=32 * 2**10, threads=2),
            _Lane(largest=512 * 2**10, threads=2),
            _Lane(largest=math.inf, threads=1),
        )

    async def run(
        self,
        size: int,
        work: Callable[[*Arguments], Result],
        *arguments: *Arguments,
        tenant: str = "",
    ) -> Result:
        """Call `work`, whose input has `size` bytes. Cancelling drops it if it has not begun."""
        lane = next(lane for lane in self._lanes if size <= lane.largest)
        return await lane.run(functools.partial(work, *arguments), tenant)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


class _Lane:
    """A few threads, at which tenants take turns."""

    def __init__(self, largest: float, threads: int) -> None:
        self.largest = largest
        self._pool = ThreadPoolExecutor(threads, "text")
        self._idle_threads = threads
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        """By tenant, the one whose turn is next first."""

    async def run(self, work: Callable[[], Result], tenant: str) -> Result:
        await self._take_thread(tenant)
        running = asyncio.get_running_loop().run_in_executor(self._pool, _call, work)
        running.add_done_callback(self._on_done)
        # A thread cannot be interrupted, so it stays taken when its caller gives up.
        return await asyncio.shield(running)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def _take_thread(self, tenant: str) -> None:
        if self._idle_threads:
            self._idle_threads -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._pass_thread_on()
            raise

    def _on_done(self, running: asyncio.Future[Result]) -> None:
        if not running.cancelled():
            running.exception()  # Or asyncio would log the error of a job that nobody awaits.
        self._pass_thread_on()

    def _pass_thread_on(self) -> None:
        while self._waiting:
            tenant = next(iter(self._waiting))
            turns = self._waiting.pop(tenant)
            turn = turns.popleft()
            if turns:
                self._waiting[tenant] = turns
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._idle_threads += 1


def _call(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except StopIteration as error:  # A future cannot hold this one, and would never be done.
        raise RuntimeError("text work raised StopIteration") from error

"""Offering load to a server, and noticing when the client is what holds it back."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from tokenway_common.service.lifecycle import first_of
from tokenway_tools.bench.load.measurement import Failure, Measurement
from tokenway_tools.bench.statistics import percentile

Send = Callable[[int, Measurement], Awaitable[None]]
"""Sends the request of this index, and fills in its measurement."""

_LAG_PROBE_SECONDS = 0.025
_NOTICEABLE_SECONDS = 0.05
_BUSY_SHARE = 0.9


@dataclass(frozen=True)
class Traffic:
    """How requests arrive, and how long each may take."""

    rate: float = math.inf
    burstiness: float = 1.0
    concurrency: int | None = None
    timeout: float = 600.0


@dataclass
class Run:
    """What came of offering a list of requests."""

    measurements: list[Measurement | None]
    """By prompt. None for a request that had not ended when the run was interrupted."""
    duration: float = 0.0
    client_limits: list[str] = field(default_factory=list)


def arrival_times(count: int, traffic: Traffic, seed: int) -> list[float]:
    """Seconds from the start. The gaps follow a gamma distribution, scaled to the exact rate."""
    generator = random.Random(seed)
    if math.isinf(traffic.burstiness):
        gaps = [1.0] * count
    else:
        gaps = [generator.gammavariate(traffic.burstiness, 1) for _ in range(count)]
    scale = count / traffic.rate / (sum(gaps) or 1)
    return list(itertools.accumulate(gap * scale for gap in gaps))


async def offer(
    send: Send,
    arrivals: Sequence[float],
    traffic: Traffic,
    stop: asyncio.Event,
    on_done: Callable[[], None] = lambda: None,
) -> Run:
    """Send a request at each of the `arrivals`, until all have ended or `stop` is set."""
    run = Run([None] * len(arrivals))
    slots = asyncio.Semaphore(traffic.concurrency or len(arrivals))
    slot_waits = [0.0]
    lags = [0.0]

    async def measure(index: int, scheduled: float) -> None:
        run.measurements[index] = await _measure(send, index, scheduled, traffic.timeout)
        slots.release()
        on_done()

    async def schedule() -> None:
        async with asyncio.TaskGroup() as requests:
            for index, offset in enumerate(arrivals):
                due = began + offset
                if (early := due - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                was_full = slots.locked()
                await slots.acquire()
                if was_full:
                    slot_waits.append(time.perf_counter() - due)
                requests.create_task(measure(index, due))

    began = time.perf_counter()
    cpu_before = time.thread_time()
    scheduling = asyncio.ensure_future(schedule())
    await first_of(scheduling, _record_own_lag(lags), stop.wait())
    run.duration = time.perf_counter() - began
    with contextlib.suppress(asyncio.CancelledError):
        await scheduling

    busy = (time.thread_time() - cpu_before) / run.duration
    lag = percentile(sorted(lags), 99)
    is_saturated = busy > _BUSY_SHARE and run.duration > 4 * _NOTICEABLE_SECONDS
    if is_saturated or lag > _NOTICEABLE_SECONDS:
        limit = f"its CPU: {busy:.0%} busy, and up to {1000 * lag:.0f} ms late to read"
        run.client_limits.append(limit)
    if math.isfinite(traffic.rate) and max(slot_waits) > _NOTICEABLE_SECONDS:
        limit = f"--max-concurrency: it held requests back up to {max(slot_waits):.2f} s"
        run.client_limits.append(limit)
    return run


async def _measure(send: Send, index: int, scheduled: float, timeout: float) -> Measurement:
    measurement = Measurement(scheduled, sent=time.perf_counter())
    try:
        async with asyncio.timeout(timeout):
            await send(index, measurement)
    except Failure as failure:
        measurement.failure = failure.cause
        measurement.detail = failure.detail
    except TimeoutError:
        measurement.failure = "timeout"
    return measurement


async def _record_own_lag(lags: list[float]) -> None:
    while True:
        before = time.perf_counter()
        await asyncio.sleep(_LAG_PROBE_SECONDS)
        lags.append(time.perf_counter() - before - _LAG_PROBE_SECONDS)

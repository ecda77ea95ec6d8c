"""Offering load to a server, and noticing when the client is what holds it back."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tokenway_common.service.lifecycle import first_of
from tokenway_tools.bench.load.clients import Failure, Measurement
from tokenway_tools.bench.statistics import percentile

_LAG_PROBE_SECONDS = 0.025
_NOTICEABLE_SECONDS = 0.05
_BUSY_SHARE = 0.9


@dataclass(frozen=True)
class Shape:
    rate: float = math.inf
    burstiness: float = 1.0
    concurrency: int | None = None
    timeout: float = 600.0


@dataclass
class Run:
    measurements: list[Measurement | None]
    """By prompt. None for a request that had not ended when the run was interrupted."""
    duration: float = 0.0
    client_limits: list[str] = field(default_factory=list)


def arrival_times(count: int, shape: Shape, seed: int) -> Iterator[float]:
    """Gaps follow a gamma distribution, and add up to exactly what the rate implies."""
    generator, regular = random.Random(seed), math.isinf(shape.burstiness)
    gaps = [1.0 if regular else generator.gammavariate(shape.burstiness, 1) for _ in range(count)]
    scale, now = count / shape.rate / (sum(gaps) or 1), 0.0
    for gap in gaps:
        yield (now := now + gap * scale)


async def offer(
    send: Callable[[int, Measurement], Awaitable[None]],
    arrivals: Sequence[float],
    shape: Shape,
    stop: asyncio.Event,
    on_done: Callable[[], None] = lambda: None,
) -> Run:
    run, lags = Run([None] * len(arrivals)), [0.0]
    slots = asyncio.Semaphore(shape.concurrency or len(arrivals))
    slot_waits = [0.0]

    async def measure(index: int, scheduled: float) -> None:
        measurement = Measurement(scheduled, sent=time.perf_counter())
        try:
            async with asyncio.timeout(shape.timeout):
                await send(index, measurement)
        except Failure as failure:
            measurement.failure, measurement.detail = failure.cause, failure.detail
        except TimeoutError:
            measurement.failure = "timeout"
        run.measurements[index] = measurement
        slots.release()
        on_done()

    async def schedule() -> None:
        async with asyncio.TaskGroup() as requests:
            for index, offset in enumerate(arrivals):
                if (early := began + offset - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                was_full = slots.locked()
                await slots.acquire()
                if was_full:
                    slot_waits.append(time.perf_counter() - began - offset)
                requests.create_task(measure(index, began + offset))

    async def watch_own_lag() -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(_LAG_PROBE_SECONDS)
            lags.append(time.perf_counter() - before - _LAG_PROBE_SECONDS)

    began, cpu_before = time.perf_counter(), time.thread_time()
    scheduling = asyncio.ensure_future(schedule())
    await first_of(scheduling, watch_own_lag(), stop.wait())
    run.duration = time.perf_counter() - began
    with contextlib.suppress(asyncio.CancelledError):
        await scheduling
    busy, lag = (time.thread_time() - cpu_before) / run.duration, percentile(sorted(lags), 99)
    if (busy > _BUSY_SHARE and run.duration > 4 * _NOTICEABLE_SECONDS) or lag > _NOTICEABLE_SECONDS:
        run.client_limits.append(
            f"its CPU: {busy:.0%} busy, and up to {1000 * lag:.0f} ms late to read"
        )
    if math.isfinite(shape.rate) and max(slot_waits) > _NOTICEABLE_SECONDS:
        run.client_limits.append(
            f"--max-concurrency: it held requests back up to {max(slot_waits):.2f} s"
        )
    return run

"""Routing, overload and the pause of a failover, with real workers of SmolLM2-135M."""

import argparse
import asyncio
import itertools
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.processes import Process, Processes, wait_for
from benchmarks.workloads import SMALL, WORKLOADS, Workload, bench
from tokenway import AsyncClient, Client, TokenwayError
from tokenway.probe import is_serving
from tokenway_tools.tables import print_table

Figures = Iterator[tuple[str, str]]
_POLICIES = ("first-token", "round-robin")
_PREFIX, _PREFIXES = 1024, 18
_BLOCKS = round(_PREFIXES * _PREFIX / 1.8 / 16)
_SHORT = Workload(at_once=32, requests=256, prompt=64, output=32)


def _start(processes: Processes, count: int, *flags: object) -> list[Process]:
    return [
        worker.wait_until_ready()
        for worker in [processes.worker(SMALL, *flags) for _ in range(count)]
    ]


def _router(processes: Processes, workers: list[Process], *flags: object) -> Process:
    router = processes.router([worker.grpc for worker in workers], *flags)
    router.wait_for(lambda: len(router.events("worker joined")) == len(workers))
    return router


def _ids(count: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=count)


def routing(processes: Processes) -> Figures:
    first_token = {}
    for policy in _POLICIES:
        workers = _start(processes, 2, "--num-threads", 1, "--num-gpu-blocks-override", _BLOCKS)
        router = _router(processes, workers, "--routing", policy)
        prefixes, order, times = [_ids(_PREFIX) for _ in range(_PREFIXES)], random.Random(0), []
        with Client(router.grpc) as client:
            for index in [
                *order.sample(range(_PREFIXES), _PREFIXES),
                *order.choices(range(_PREFIXES), k=54),
            ]:
                began = time.perf_counter()
                with client.stream(
                    prefixes[index] + _ids(16), max_tokens=4, ignore_eos=True
                ) as stream:
                    next(stream)
                    times.append(time.perf_counter() - began)
                    list(stream)
        first_token[policy] = 1000 * statistics.mean(times[_PREFIXES:])
        yield f"Mean first token, shared prefixes, {policy}", f"{first_token[policy]:.0f} ms"
    yield "Ratio", f"{first_token['round-robin'] / first_token['first-token']:.1f}"


def unshared(processes: Processes) -> Figures:
    """Both policies get the same workers and take turns to go first, so only the policy differs."""
    workers = _start(processes, 2, "--num-threads", 1)
    routers = {policy: _router(processes, workers, "--routing", policy) for policy in _POLICIES}
    flags, ratios = WORKLOADS["batch"].flags, []
    for round_number in range(8):
        speeds = {
            policy: bench(routers[policy].grpc, SMALL, *flags)["output_throughput"]
            for policy in _POLICIES[:: -1 if round_number % 2 else 1]
        }
        ratios.append(speeds["first-token"] / speeds["round-robin"])
    yield (
        "Throughput without sharing, over round-robin",
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
    )


async def _open_loop(
    target: str, rate: float, seconds: float
) -> tuple[float, list[float], list[bool]]:
    """Answers a second once settled, the time of each refusal, and the probes' results.

    A batch of answers ends together, so their tokens are counted, which come evenly.
    """
    tokens: list[float] = []
    refusals: list[float] = []
    probes: list[asyncio.Task[bool]] = []

    async def ask() -> None:
        prompt, sent = _ids(_SHORT.prompt), time.perf_counter()
        try:
            arrivals = [
                time.perf_counter() - began
                async for delta in client.stream(prompt, max_tokens=_SHORT.output, ignore_eos=True)
                for _ in delta.token_ids
            ]
            tokens.extend(arrivals)
        except TokenwayError as error:
            if error.retry_after is None:
                raise
            refusals.append(time.perf_counter() - sent)

    async with AsyncClient(target) as client, asyncio.TaskGroup() as tasks:
        began = due = time.perf_counter()
        while (due := due + random.expovariate(rate)) < began + seconds:
            await asyncio.sleep(due - time.perf_counter())
            tasks.create_task(ask())
            if due - began > len(probes):
                probes.append(tasks.create_task(asyncio.to_thread(is_serving, target)))
    answers = sum(seconds / 4 < at <= seconds for at in tokens) / _SHORT.output
    return answers / (3 * seconds / 4), sorted(refusals), [probe.result() for probe in probes]


def overload(processes: Processes) -> Figures:
    router = _router(processes, _start(processes, 1, "--max-num-seqs", 16))
    peaks = [bench(router.grpc, SMALL, *_SHORT.flags)["request_throughput"]]
    shares: list[float] = []
    refusals: list[float] = []
    probes: list[bool] = []
    for _ in range(5):
        goodput, refused, answers = asyncio.run(_open_loop(router.grpc, 5 * peaks[-1], 20))
        peaks.append(bench(router.grpc, SMALL, *_SHORT.flags)["request_throughput"])
        # The peak is taken before and after, since a machine's speed drifts.
        shares.append(goodput / statistics.mean(peaks[-2:]))
        refusals, probes = sorted(refusals + refused), probes + answers
    yield "Peak, closed loop", f"{statistics.median(peaks):.1f} requests/s"
    yield (
        "Goodput at 5 times that",
        f"{statistics.median(shares):.0%} of the peak ({min(shares):.0%}-{max(shares):.0%})",
    )
    ranks = ", ".join(
        f"{name} {1000 * refusals[int(q * (len(refusals) - 1))]:.1f}"
        for name, q in (("median", 0.5), ("p99", 0.99), ("most", 1))
    )
    yield f"{len(refusals):,} refusals (ms)", ranks
    yield "Health probes answered", f"{sum(probes)} of {len(probes)}"


def pauses(processes: Processes) -> Figures:
    workers = _start(processes, 2)
    routers = [_router(processes, workers) for _ in range(2)]
    with Client([router.grpc for router in routers]) as client:
        options = {"seed": 1, "max_tokens": 80, "ignore_eos": True}
        expected = client.generate("Once upon a time", **options).text  # type: ignore[arg-type]
        for whom, fault in (
            ("worker", signal.SIGSTOP),
            ("router", signal.SIGKILL),
            ("worker", signal.SIGKILL),
        ):
            wait_for(lambda: [w.load.running for w in client.list_workers() if w.models] == [0, 0])
            stream, arrivals = client.stream("Once upon a time", **options), []  # type: ignore[arg-type]
            for _ in stream:
                arrivals.append(time.perf_counter())
                if len(arrivals) == 20:
                    busy = {each.address for each in client.list_workers() if each.load.running}
                    victim = (
                        routers[0]
                        if whom == "router"
                        else next(w for w in workers if w.grpc in busy)
                    )
                    victim.signal(fault)
            victim.signal(signal.SIGCONT)
            pause = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
            verdict = "same" if stream.answer.text == expected else "DIFFERENT"
            yield f"Pause after {fault.name} of the {whom}", f"{pause:.2f} s, {verdict} answer"


def main() -> None:
    parts = {part.__name__: part for part in (routing, unshared, overload, pauses)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
            print_table(("Figure", "Value"), list(parts[name](processes)), name)


if __name__ == "__main__":
    main()

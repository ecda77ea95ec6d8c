"""What the router costs, with workers that run no model."""

import argparse
import asyncio
import contextlib
import dataclasses
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from benchmarks.earlier_revision import unpack_revision
from benchmarks.paced_fleet import paced_fleet, request
from benchmarks.processes import Process
from benchmarks.spread import median_and_range
from tokenway.transport import open_async_channel
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceServiceStub
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_common.link.worker_pb2_grpc import WorkerServiceStub
from tokenway_tools.tables import print_table

Figures = AsyncIterator[tuple[str, str]]
Send = Callable[[InferenceServiceStub, list[pb.GenerateRequest]], Awaitable[int]]
"""Sends all requests at once, and returns the number of deltas."""


@dataclasses.dataclass(frozen=True)
class _Load:
    streams: int
    prompt: int
    output: int
    workers: int = 1


class _Cost(NamedTuple):
    cpu_seconds: float
    tokens_per_delta: float
    """1 if the router merged none."""


async def _generate(stub: InferenceServiceStub, requests: list[pb.GenerateRequest]) -> int:
    async def count_deltas(each: pb.GenerateRequest) -> int:
        return sum([event.HasField("delta") async for event in stub.Generate(each)])

    return sum(await asyncio.gather(*map(count_deltas, requests)))


async def _generate_many(stub: InferenceServiceStub, requests: list[pb.GenerateRequest]) -> int:
    deltas = 0
    async for batch in stub.GenerateMany(pb.GenerateManyRequest(generate=r) for r in requests):
        deltas += sum(event.HasField("delta") for event in batch.responses)
    return deltas


async def _cost(router: Process, load: _Load, send: Send) -> _Cost:
    process = psutil.Process(router.pid)
    requests = [request(number, load.prompt, load.output) for number in range(load.streams)]
    async with open_async_channel(router.grpc) as channel:
        stub = InferenceServiceStub(channel)
        await send(stub, [request(0, prompt=8, output=2)])
        before = process.cpu_times()
        deltas = await send(stub, requests)
        after = process.cpu_times()
    cpu_seconds = (after.user + after.system) - (before.user + before.system)
    return _Cost(cpu_seconds, load.streams * load.output / deltas)


async def tokens() -> Figures:
    for name, send, step_seconds, output in (
        ("Generate", _generate, 0.05, 200),
        ("GenerateMany", _generate_many, 0.02, 500),
    ):
        load = _Load(streams=256, prompt=128, output=output)
        with paced_fleet(step_seconds) as fleet:
            cost = await _cost(fleet.router, load, send)
        rate = load.streams * load.output / cost.cpu_seconds
        figure = f"{rate:,.0f} tokens per CPU-second, {cost.tokens_per_delta:.3f} a delta"
        yield f"{name}, {load.streams} streams", figure


async def latency() -> Figures:
    with paced_fleet(0.02) as fleet:
        medians = await _first_token_ms(fleet.router, fleet.workers)
    direct = medians.pop("direct")
    for method, routed in medians.items():
        yield f"{method}, added to the first token", f"{routed - direct:.2f} ms, to {direct:.2f}"


async def _first_token_ms(router: Process, worker: Process) -> dict[str, float]:
    """Medians on an idle fleet, in alternation. Only `Generate` has to open a call each time."""
    asked = request(0, prompt=128, output=2)
    job = link.Job(prompt_ids=asked.token_ids.ids, max_tokens=2, sampling=NEUTRAL_SAMPLING)

    # Each of these yields, for every message of one answer, whether it holds a token.
    async def direct() -> AsyncIterator[bool]:
        await run.write(link.RunRequest(starts=[link.Start(id=1, job=job)]))
        message = link.RunResponse()
        while not message.endings:
            message = await run.read()
            yield bool(message.tokens.ids)

    async def generate_many() -> AsyncIterator[bool]:
        await many.write(pb.GenerateManyRequest(generate=asked))
        kinds: list[str] = []
        while "finished" not in kinds:
            kinds = [event.WhichOneof("event") for event in (await many.read()).responses]
            yield "delta" in kinds

    async def generate() -> AsyncIterator[bool]:
        async for event in stub.Generate(asked):
            yield event.HasField("delta")

    ways = {"direct": direct, "GenerateMany": generate_many, "Generate": generate}
    seconds: dict[str, list[float]] = defaultdict(list)
    async with open_async_channel(router.grpc) as near, open_async_channel(worker.grpc) as far:
        stub = InferenceServiceStub(near)
        many = stub.GenerateMany()
        run = WorkerServiceStub(far).Run()
        for _ in range(150):
            for name, ask in ways.items():
                began = time.perf_counter()
                arrivals = [time.perf_counter() async for has_token in ask() if has_token]
                seconds[name].append(arrivals[0] - began)
                await asyncio.sleep(0.002)  # This request's log lines are not the next one's cost.
    return {name: 1000 * statistics.median(each) for name, each in seconds.items()}


async def memory() -> Figures:
    with paced_fleet(0.5) as fleet:
        cost = await _cost(fleet.router, _Load(streams=2000, prompt=128, output=12), _generate)
        megabytes = psutil.Process(fleet.router.pid).memory_info().rss / 1e6
    figure = f"{cost.cpu_seconds:.1f} CPU-seconds, {megabytes:.0f} MB resident"
    yield "2,000 Generate streams at once", figure


async def scaling() -> Figures:
    async def cpu_seconds(load: _Load) -> float:
        step_seconds = 0.1 if load.streams > base.streams else 0.02
        with paced_fleet(step_seconds, load.workers) as fleet:
            return (await _cost(fleet.router, load, _generate_many)).cpu_seconds

    base = _Load(streams=200, prompt=1000, output=50, workers=2)
    base_seconds = await cpu_seconds(base)
    for name, size in dataclasses.asdict(base).items():
        seconds = await cpu_seconds(dataclasses.replace(base, **{name: 10 * size}))
        figure = f"{seconds / base_seconds:.1f} times {base_seconds:.2f} s"
        yield f"Router CPU with 10 times the {name}", figure


async def beside(revision: str, pairs: int) -> Figures:
    """Tokens for each CPU-second, over those of an earlier revision's router."""
    with tempfile.TemporaryDirectory() as tree:
        theirs = unpack_revision(revision, Path(tree))
        # Two fleets share the cores, so `Generate` goes at half the pace at which none merge.
        for name, send, step_seconds, output in (
            ("Generate", _generate, 0.1, 100),
            ("GenerateMany", _generate_many, 0.02, 500),
        ):
            load = _Load(streams=256, prompt=128, output=output)
            ratios = []
            for pair in range(pairs):
                envs = [{}, theirs] if pair % 2 else [theirs, {}]
                costs = await _costs_at_once(envs, step_seconds, load, send)
                ratios.append(costs[envs.index(theirs)] / costs[envs.index({})])
            yield f"{name}, over {revision}", median_and_range(ratios, ".3f")


async def _costs_at_once(
    router_envs: list[dict[str, str]], step_seconds: float, load: _Load, send: Send
) -> list[float]:
    """Each router's CPU-seconds. Their steps alternate, since the machine drifts within seconds."""

    async def in_turn(turn: int, router: Process) -> float:
        await asyncio.sleep(turn * step_seconds / len(router_envs))
        return (await _cost(router, load, send)).cpu_seconds

    with contextlib.ExitStack() as stack:
        fleets = [stack.enter_context(paced_fleet(step_seconds, 1, env)) for env in router_envs]
        return await asyncio.gather(*(in_turn(i, fleet.router) for i, fleet in enumerate(fleets)))


async def _main() -> None:
    parts = {part.__name__: part for part in (tokens, latency, memory, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--beside", metavar="REVISION", help="only compare with this revision")
    parser.add_argument("--pairs", type=int, default=10)
    args = parser.parse_args()
    if args.beside:
        rows = [row async for row in beside(args.beside, args.pairs)]
    else:
        rows = [row for name in args.only async for row in parts[name]()]
    print_table(("Figure", "Value"), rows)


if __name__ == "__main__":
    uvloop.run(_main())

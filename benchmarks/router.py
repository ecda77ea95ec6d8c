"""What the router costs, with workers that run no model."""

import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

import psutil
import uvloop

from benchmarks.paced_fleet import paced_fleet, request
from benchmarks.processes import Process
from tokenway.transport import open_async_channel
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceServiceStub
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_common.link.worker_pb2_grpc import WorkerServiceStub
from tokenway_tools.tables import print_table


async def _deltas(stub: Any, requests: list[pb.GenerateRequest], many: bool) -> int:
    if many:
        call = stub.GenerateMany(pb.GenerateManyRequest(generate=each) for each in requests)
        return sum([sum(e.HasField("delta") for e in batch.responses) async for batch in call])

    async def one(each: pb.GenerateRequest) -> int:
        return sum([event.HasField("delta") async for event in stub.Generate(each)])

    return sum(await asyncio.gather(*map(one, requests)))


async def _cost(
    router: Process, streams: int, prompt: int, output: int, many: bool
) -> tuple[float, float]:
    """The router's CPU seconds, and the tokens in a delta, which is 1 if nothing merged."""
    process = psutil.Process(router.pid)
    async with open_async_channel(router.grpc) as channel:
        stub, requests = (
            InferenceServiceStub(channel),
            [request(n, prompt, output) for n in range(streams)],
        )
        await _deltas(stub, [request(0, 8, 2)], many)
        before = sum(process.cpu_times()[:2])
        deltas = await _deltas(stub, requests, many)
        return sum(process.cpu_times()[:2]) - before, streams * output / deltas


async def _first_token_ms(router: Process, worker: Process) -> dict[str, float]:
    """Medians on an idle fleet, in alternation. Only `Generate` has to open a call each time."""
    times: dict[str, list[float]] = defaultdict(list)
    async with open_async_channel(router.grpc) as near, open_async_channel(worker.grpc) as far:
        stub, run, asked = (
            InferenceServiceStub(near),
            WorkerServiceStub(far).Run(),
            request(0, 128, 2),
        )
        many = stub.GenerateMany()
        job = link.Job(prompt_ids=asked.token_ids.ids, max_tokens=2, sampling=NEUTRAL_SAMPLING)

        async def time_it(
            name: str,
            call: Any,
            has_token: Callable[[Any], object],
            has_ended: Callable[[Any], object],
        ) -> None:
            while not has_token(message := await call.read()):
                pass
            times[name].append(time.perf_counter() - began)
            while not has_ended(message):
                message = await call.read()
            await asyncio.sleep(0.002)  # The last request's log lines are not this one's cost.

        def has(event: str) -> Callable[[Any], bool]:
            return lambda message: any(
                e.HasField(event) for e in getattr(message, "responses", [message])
            )

        for number in range(150):
            began = time.perf_counter()
            await run.write(link.RunRequest(starts=[link.Start(id=number, job=job)]))
            await time_it("direct", run, lambda m: m.tokens.ids, lambda m: m.endings)
            began = time.perf_counter()
            await many.write(pb.GenerateManyRequest(generate=asked))
            await time_it("GenerateMany", many, has("delta"), has("finished"))
            began = time.perf_counter()
            await time_it("Generate", stub.Generate(asked), has("delta"), has("finished"))
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


async def _figures() -> AsyncIterator[tuple[str, str]]:
    for name, many, step, output in (
        ("Generate", False, 0.05, 200),
        ("GenerateMany", True, 0.02, 500),
    ):
        with paced_fleet(step) as (router, worker):
            seconds, merged = await _cost(router, 256, 128, output, many)
            yield (
                f"{name}, 256 streams",
                f"{256 * output / seconds:,.0f} tokens per CPU-second, {merged:.3f} a delta",
            )
            if many:
                medians = await _first_token_ms(router, worker)
                direct = medians.pop("direct")
                for method, routed in medians.items():
                    yield (
                        f"{method}, added to the first token",
                        f"{routed - direct:.2f} ms, to {direct:.2f}",
                    )
    with paced_fleet(0.5) as (router, _):
        seconds, _ = await _cost(router, 2000, 128, 12, many=False)
        resident = psutil.Process(router.pid).memory_info().rss / 1e6
        yield (
            "2,000 Generate streams at once",
            f"{seconds:.1f} CPU-seconds, {resident:.0f} MB resident",
        )
    base = {"streams": 200, "prompt": 1000, "output": 50, "workers": 2}
    costs = {}
    for grown in ("", *base):
        sizes = {name: size * 10 if name == grown else size for name, size in base.items()}
        with paced_fleet(0.1 if grown == "streams" else 0.02, sizes.pop("workers")) as (router, _):
            costs[grown] = (await _cost(router, **sizes, many=True))[0]
        if grown:
            yield (
                f"Router CPU with 10 times the {grown}",
                f"{costs[grown] / costs['']:.1f} times {costs['']:.2f} s",
            )


async def _main() -> None:
    print_table(("Figure", "Value"), [row async for row in _figures()])


if __name__ == "__main__":
    uvloop.run(_main())

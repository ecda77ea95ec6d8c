"""Resident memory over 100,000 cancelled calls."""

import asyncio

import psutil
import uvloop

from benchmarks.paced_fleet import paced_fleet, request
from tokenway.transport import open_async_channel
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceServiceStub
from tokenway_tools.tables import print_table


async def _main() -> None:
    async def cancel_one(number: int) -> None:
        if number % 2:
            call = stub.Generate(request(number, 16, 1000))
        else:
            call = stub.GenerateMany()
            await call.write(pb.GenerateManyRequest(generate=request(number, 16, 1000)))
        await call.read()
        call.cancel()

    rows = []
    with paced_fleet(0.1) as fleet:
        async with open_async_channel(fleet.router.grpc) as channel:
            stub = InferenceServiceStub(channel)
            for calls in range(100, 100_001, 100):
                await asyncio.gather(*map(cancel_one, range(100)))
                if calls % 20_000 == 0:
                    sizes = (psutil.Process(each.pid).memory_info().rss / 1e6 for each in fleet)
                    rows.append((f"{calls:,}", *(f"{size:.1f}" for size in sizes)))
    print_table(("Cancelled calls", "Router (MB)", "Worker (MB)"), rows)


if __name__ == "__main__":
    uvloop.run(_main())

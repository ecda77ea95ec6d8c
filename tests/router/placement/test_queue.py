"""Requests that wait in the router."""

import asyncio
import sys

import pytest

from benchmarks.processes import free_port
from tests.support.engines import Scripted
from tests.support.fleet import errors_of, is_at_baseline, reconfigure, until
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_router.access.tenants import ANONYMOUS

ONE_AT_A_TIME = [ModelConfig(model="tiny", max_ongoing_requests=1)]


async def calls_in_placement_during(work):
    """How many functions of the router's placement run meanwhile. Unlike time, this is exact."""
    count = 0

    def profile(frame, event, _):
        nonlocal count
        count += event == "call" and "tokenway_router/placement" in frame.f_code.co_filename

    sys.setprofile(profile)
    try:
        await work
    finally:
        sys.setprofile(None)
    return count


async def test_the_work_for_waiting_requests_follows_events_and_not_their_number(fleet):
    engines = [Scripted(hold_at=0) for _ in range(4)]
    port = free_port()
    workers = [await fleet.worker(engine) for engine in engines]
    server = await fleet.router(*workers, f"127.0.0.1:{port}", joined=4, models=ONE_AT_A_TIME)
    with server.router.open_call(ANONYMOUS) as call:
        for number in range(1000):
            ids = pb.TokenIds(ids=[5])
            call.submit(pb.GenerateRequest(request_id=str(number), token_ids=ids))
        await until(lambda: all(engine.jobs for engine in engines))

        async def one_ends_and_a_replica_joins():
            call.generations["0"].fail(TokenwayError.from_proto(pb.Failed(code=1)))
            await until(lambda: sum(len(engine.jobs) for engine in engines) == 5)
            late = await fleet.worker(Scripted(hold_at=0), port=port)
            await until(lambda: late.engine.jobs)

        assert await calls_in_placement_during(one_ends_and_a_replica_joins()) < 1000


async def test_waiting_requests_start_in_order_but_none_blocks_a_worker_it_cannot_use(fleet):
    small = Scripted(hold_at=0, max_request_tokens=50)
    large = Scripted(hold_at=0)
    client = await fleet.serving(small, large, models=ONE_AT_A_TIME)
    tasks = []
    for length in (100, 1, 101, 2, 102, 3):
        tasks.append(asyncio.create_task(client.generate([5] * length, max_tokens=1)))
        await until(lambda: client.server.router.catalog.ongoing["tiny"] == len(tasks))
    small.release()
    await asyncio.gather(*tasks[1::2])
    large.release()
    await asyncio.gather(*tasks)
    assert [len(job.prompt_ids) for job in small.jobs] == [1, 2, 3]
    assert [len(job.prompt_ids) for job in large.jobs] == [100, 101, 102]


@pytest.mark.parametrize(("limit", "waiting"), [(2, 2), (0, 1)])
async def test_max_queued_requests_holds_during_a_cold_start(fleet, limit, waiting):
    port = free_port()
    models = [ModelConfig(model="tiny", max_queued_requests=limit)]
    server = await fleet.router(f"127.0.0.1:{port}", joined=0, models=models)
    client = fleet.client(server)
    tasks = [asyncio.create_task(client.generate("a", max_tokens=1)) for _ in range(20)]
    await until(lambda: len(errors_of(tasks)) == 20 - waiting, seconds=5)
    assert {error.reason for error in errors_of(tasks)} == {"busy"}
    worker = await fleet.worker(Scripted(), port=port)
    await asyncio.wait(tasks)
    assert len(worker.engine.jobs) == waiting


async def test_requests_that_waited_for_a_worker_are_not_refused_by_its_full_queue(fleet):
    server = await fleet.router(joined=0, models=[ModelConfig(model="tiny")])
    client = fleet.client(server)
    tasks = [asyncio.create_task(client.generate("a", max_tokens=3)) for _ in range(20)]
    await until(lambda: len(server.router.placer.queue) == 20)
    worker = await fleet.worker(Scripted(max_running=1))
    reconfigure(server, workers=[worker])
    await asyncio.gather(*tasks)
    await until(lambda: is_at_baseline(server, worker))


async def test_a_wait_for_room_ends_as_busy(fleet):
    engine = Scripted(hold_at=0)
    client = await fleet.serving(engine, models=ONE_AT_A_TIME, worker_wait_seconds=0.05)
    running = asyncio.create_task(client.generate("a", max_tokens=1))
    await until(lambda: engine.jobs)
    with pytest.raises(TokenwayError, match="no worker of tiny had room") as refusal:
        await client.generate("a")
    assert refusal.value.retry_after
    engine.release()
    await running


async def test_a_cancelled_request_leaves_the_queue(fleet):
    server = await fleet.router(joined=0, models=[ModelConfig(model="tiny")])
    waiting = asyncio.create_task(fleet.client(server).generate("a"))
    await until(lambda: server.router.placer.queue)
    waiting.cancel()
    await until(lambda: is_at_baseline(server))

import asyncio
import gc

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.engines import Scripted
from tests.support.fleet import is_at_baseline, until
from tokenway import TokenwayError
from tokenway.errors import ServiceError
from tokenway.probe import is_serving
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceServiceStub
from tokenway_common.service.addresses import split_address
from tokenway_router.requests.generation import Generation
from tokenway_worker.service.app import Worker, WorkerSettings


@pytest.mark.parametrize("kind", ["grpc", "http"])
async def test_a_second_server_on_a_port_is_refused(fleet, kind):
    _, port = split_address(getattr(await fleet.router(), f"{kind}_address"))
    with pytest.raises(ServiceError, match=f"cannot listen on 127.0.0.1:{port}"):
        await fleet.router(**{f"{kind}_port": port})


@pytest.mark.slow
async def test_a_silent_stream_survives_frequent_pings(fleet):
    engine = Scripted(hold_at=0)
    client = await fleet.serving(engine)
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    async with grpc.aio.insecure_channel(client.server.grpc_address, pings) as channel:
        request = pb.GenerateRequest(prompt="a", stopping={"max_tokens": 1})
        call = InferenceServiceStub(channel).Generate(request)
        await call.read()
        await asyncio.sleep(5)  # With gRPC's defaults the third ping ends the connection.
        engine.release()
        assert (await call.read()).HasField("delta")
        assert (await call.read()).HasField("finished")


async def test_large_messages_pass_and_too_large_is_not_busy(fleet):
    client = await fleet.serving(Scripted())
    assert len(await client.detokenize([1] * 2**19)) > 4 * 2**20
    with pytest.raises(TokenwayError, match=r"RESOURCE_EXHAUSTED.*larger than max") as refusal:
        await client.generate("a" * 17 * 2**20)
    assert not refusal.value.retryable
    assert refusal.value.retry_after is None


@pytest.mark.slow
async def test_connection_ageing_loses_nothing(fleet):
    client = await fleet.serving(Scripted(pause=0.01), max_connection_age_seconds=0.1)

    async def ask_often(max_tokens, count):
        return [await client.generate("a", max_tokens=max_tokens) for _ in range(count)]

    long, short = await asyncio.gather(ask_often(150, 1), ask_often(5, 30))
    assert [len(answer.token_ids) for answer in long + short] == [150] + [5] * 30
    assert len(client.workers[0].engine.jobs) == 31


@pytest.mark.slow
@pytest.mark.parametrize("method", ["Generate", "GenerateMany"])
async def test_cancelled_calls_leave_nothing_behind(fleet, method):
    """`benchmarks.cancellations` does the same 100,000 times and reads the resident memory."""
    client = await fleet.serving(Scripted(hold_at=0))
    stub = fleet.stub(client.server)
    request = pb.GenerateRequest(request_id="a", token_ids={"ids": [5]})

    async def cancel_one():
        if method == "Generate":
            call = stub.Generate(request)
        else:
            call = stub.GenerateMany()
            await call.write(pb.GenerateManyRequest(generate=request))
        await call.read()
        call.cancel()

    tasks = len(asyncio.all_tasks())
    for _ in range(3):
        await asyncio.gather(*(cancel_one() for _ in range(50)))
    await until(lambda: is_at_baseline(client.server, *client.workers))
    await until(lambda: len(asyncio.all_tasks()) <= tasks)
    gc.collect()
    generations = [each for each in gc.get_objects() if type(each) is Generation]
    assert not any(each.request_id == "a" for each in generations)


async def test_liveness_and_readiness_are_separate(fleet):
    async def load():
        await loaded.wait()
        return Scripted()

    loaded = asyncio.Event()
    stop = asyncio.Event()
    worker = Worker(WorkerSettings(port=0))
    await worker.listen()
    serving = asyncio.create_task(worker.serve(load, stop))
    server = await fleet.router(worker.address, joined=0)
    for address in (worker.address, server.grpc_address):
        assert await asyncio.to_thread(is_serving, address, "liveness")
        assert not await asyncio.to_thread(is_serving, address, "readiness")
        assert not await asyncio.to_thread(is_serving, address, "")
    async with grpc.aio.insecure_channel(server.grpc_address) as channel:
        request = health_pb2.HealthCheckRequest(service="readiness")
        watch = health_pb2_grpc.HealthStub(channel).Watch(request)
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
        loaded.set()
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
        stop.set()
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
    await serving

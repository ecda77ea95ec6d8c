import asyncio
import gc

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.engines import Scripted
from tests.support.fleet import is_at_baseline, until
from tests.support.programs import tokenway
from tokenway import TokenwayError
from tokenway.probe import is_serving
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceServiceStub
from tokenway_router.requests.generation import Generation
from tokenway_worker.service.app import Worker, WorkerSettings


async def test_a_second_server_on_a_port_is_refused(fleet):
    server = await fleet.router()
    grpc_port, http_port = (
        address.rpartition(":")[2] for address in (server.grpc_address, server.http_address)
    )
    for ports in ((grpc_port, 0), (0, http_port)):
        done = await asyncio.to_thread(
            tokenway, "router", "--grpc-port", ports[0], "--http-port", ports[1]
        )
        assert (done.returncode, "cannot listen on 127.0.0.1" in done.stderr) == (1, True)
        assert "Traceback" not in done.stderr


async def test_a_silent_stream_survives_frequent_pings(fleet):
    client = await fleet.serving(engine := Scripted(hold_at=0))
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    async with grpc.aio.insecure_channel(client.server.grpc_address, pings) as channel:
        call = InferenceServiceStub(channel).Generate(
            pb.GenerateRequest(prompt="a", stopping={"max_tokens": 1})
        )
        await call.read()
        await asyncio.sleep(5)  # With gRPC's defaults the third ping ends the connection.
        engine.release()
        assert [(await call.read()).WhichOneof("event") for _ in range(2)] == ["delta", "finished"]


async def test_large_messages_pass_and_too_large_is_not_busy(fleet):
    client = await fleet.serving(Scripted())
    assert len(await client.detokenize([1] * 2**19)) > 4 * 2**20
    with pytest.raises(TokenwayError, match=r"RESOURCE_EXHAUSTED.*larger than max") as refusal:
        await client.generate("a" * 17 * 2**20)
    assert (refusal.value.retryable, refusal.value.retry_after) == (False, None)


async def test_connection_ageing_loses_nothing(fleet):
    client = await fleet.serving(Scripted(pause=0.01), max_connection_age_seconds=0.1)

    async def ask_often(max_tokens, count):
        return [await client.generate("a", max_tokens=max_tokens) for _ in range(count)]

    long, short = await asyncio.gather(ask_often(150, 1), ask_often(5, 30))
    assert [len(answer.token_ids) for answer in long + short] == [150] + [5] * 30
    assert len(client.workers[0].engine.jobs) == 31


@pytest.mark.parametrize("method", ["Generate", "GenerateMany"])
async def test_cancelled_calls_leave_nothing_behind(fleet, method):
    """`benchmarks.cancellations` does the same 100,000 times and reads the resident memory."""
    client = await fleet.serving(Scripted(hold_at=0))
    stub, request = (
        fleet.stub(client.server),
        pb.GenerateRequest(request_id="a", token_ids={"ids": [5]}),
    )

    async def cancel_one():
        call = stub.Generate(request) if method == "Generate" else stub.GenerateMany()
        if method == "GenerateMany":
            await call.write(pb.GenerateManyRequest(generate=request))
        await call.read()
        call.cancel()

    tasks = len(asyncio.all_tasks())
    for _ in range(10):
        await asyncio.gather(*(cancel_one() for _ in range(50)))
    await until(
        lambda: is_at_baseline(client.server, *client.workers) and len(asyncio.all_tasks()) <= tasks
    )
    gc.collect()
    assert (
        sum(type(each) is Generation and each.request_id == "a" for each in gc.get_objects()) == 0
    )


async def test_liveness_and_readiness_are_separate(fleet):
    loaded, stop, worker = asyncio.Event(), asyncio.Event(), Worker(WorkerSettings(port=0))

    async def load():
        await loaded.wait()
        return Scripted()

    await worker.listen()
    serving = asyncio.create_task(worker.serve(load, stop))
    server = await fleet.router(worker.address, joined=0)
    for address in (worker.address, server.grpc_address):
        answers = [
            await asyncio.to_thread(is_serving, address, name)
            for name in ("liveness", "readiness", "")
        ]
        assert answers == [True, False, False]
    async with grpc.aio.insecure_channel(server.grpc_address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(
            health_pb2.HealthCheckRequest(service="readiness")
        )
        seen = [(await watch.read()).status]
        for event in (loaded, stop):
            event.set()
            seen.append((await watch.read()).status)
    assert [health_pb2.HealthCheckResponse.ServingStatus.Name(s) for s in seen] == [
        "NOT_SERVING",
        "SERVING",
        "NOT_SERVING",
    ]
    await serving

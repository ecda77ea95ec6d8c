"""Through a real Envoy, with the shipped configuration pointed at loopback."""

import asyncio
import json
import signal
import types

import grpc
import pytest
from ruamel.yaml import YAML

from benchmarks.processes import free_port
from tests.support import engines
from tests.support.engines import Scripted
from tests.support.programs import ROOT, program
from tokenway.probe import is_serving
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1 import inference_pb2_grpc
from tokenway_common.service.server import GrpcServer

pytestmark = pytest.mark.slow


def socket_address(address):
    host, _, port = address.removeprefix("http://").rpartition(":")
    return {"socket_address": {"address": host, "port_value": int(port)}}


@pytest.fixture
def envoy(processes, tmp_path):
    async def start(grpc_backends, http_backends=(), default_timeout=False, idle=None):
        config = YAML(typ="safe").load(ROOT / "deploy/envoy.yaml")
        fronts = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        resources = config["static_resources"]
        for listener, cluster, front, backends in zip(
            resources["listeners"],
            resources["clusters"],
            fronts,
            (grpc_backends, http_backends),
            strict=True,
        ):
            listener["address"] = socket_address(front)
            endpoints = [{"endpoint": {"address": socket_address(each)}} for each in backends]
            cluster["load_assignment"]["endpoints"] = [{"lb_endpoints": endpoints}]
            manager = listener["filter_chains"][0]["filters"][0]["typed_config"]
            manager["stream_idle_timeout"] = idle or manager["stream_idle_timeout"]
            if default_timeout:
                del manager["route_config"]["virtual_hosts"][0]["routes"][0]["route"]["timeout"]
        path = tmp_path / f"{fronts[0]}.json"
        path.write_text(json.dumps(config))
        process = processes.start(
            program("envoy"), "-c", path, "--disable-hot-restart", "--concurrency", 1
        )
        await asyncio.to_thread(process.wait_for, lambda: is_serving(fronts[0]))
        return types.SimpleNamespace(grpc_address=fronts[0], url=f"http://{fronts[1]}")

    return start


async def test_long_and_quiet_answers_complete_where_the_defaults_cut_them(fleet, envoy):
    slow = Scripted(pause=0.25)
    quiet = Scripted(name="quiet", hold_at=0)
    workers = [await fleet.worker(engine) for engine in (slow, quiet)]
    sidecars = [await envoy([worker.address], idle="3s") for worker in workers]
    server = await fleet.router(
        *(sidecar.grpc_address for sidecar in sidecars), heartbeat_seconds=1
    )
    backends = [server.grpc_address], [server.url]
    ours = await envoy(*backends, idle="3s")
    control = await envoy(*backends, default_timeout=True)

    async def over_grpc(front, model):
        request = pb.GenerateRequest(model=model, prompt="a", stopping={"max_tokens": 85})
        return [event async for event in fleet.stub(front).Generate(request)][-1].finished

    async def half_closed():
        request = pb.GenerateRequest(
            request_id="a", model="tiny", prompt="a", stopping={"max_tokens": 85}
        )
        call = fleet.stub(ours).GenerateMany(iter([pb.GenerateManyRequest(generate=request)]))
        return [batch async for batch in call][-1].responses[-1].finished

    async def over_http(model):
        stream = await fleet.openai(ours).completions.create(
            model=model, prompt="a", max_tokens=85, stream=True
        )
        return [chunk async for chunk in stream][-1].choices[0].finish_reason

    cut = asyncio.create_task(over_grpc(control, "tiny"))
    cut.add_done_callback(lambda _: quiet.release())
    resumed = asyncio.create_task(fleet.client(control).generate("a", model="tiny", max_tokens=85))
    *finishes, streamed, waited = await asyncio.gather(
        over_grpc(ours, "tiny"),
        over_grpc(ours, "quiet"),
        half_closed(),
        over_http("tiny"),
        over_http("quiet"),
    )
    for finished in finishes:
        assert finished.usage.completion_tokens == 85
        assert finished.migration_count == 0
    assert streamed == "length"
    assert waited == "length"
    with pytest.raises(grpc.aio.AioRpcError, match=r"StatusCode\.INTERNAL"):
        await cut
    assert (await resumed).token_ids == (engines.WORDS * 85)[:85]
    assert sum(bool(job.generated_ids) for job in slow.jobs) == 1


async def test_calls_that_a_stopping_router_cancels_go_to_a_busier_one(fleet, envoy):
    class Stopping(inference_pb2_grpc.InferenceServiceServicer):
        calls = 0

        async def Generate(self, request, context):
            self.calls += 1
            await context.abort(grpc.StatusCode.CANCELLED, "CANCELLED")

    server = GrpcServer([])
    stopping = Stopping()
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(stopping, server.grpc)
    port = await server.start("127.0.0.1:0")
    fleet.push_async_callback(server.stop)
    await server.set_ready(True)
    router = await fleet.router(await fleet.worker(Scripted(pause=0.05)))
    client = fleet.client(await envoy([f"127.0.0.1:{port}", router.grpc_address]))

    async def ask_often():
        return [await client.generate("a", max_tokens=2) for _ in range(20)]

    answers = await asyncio.gather(*(ask_often() for _ in range(60)))
    assert {each.usage.completion_tokens for some in answers for each in some} == {2}
    assert stopping.calls > 100


async def test_restarting_the_routers_one_by_one_loses_no_request(fleet, envoy, processes):
    worker = await fleet.worker(Scripted(pause=0.005))
    routers = [processes.router([worker.address], "--max-connection-age", 1) for _ in range(2)]
    for router in routers:
        await asyncio.to_thread(router.wait_until_ready)
    front = await envoy([router.grpc for router in routers], [router.http for router in routers])
    client = fleet.client(front)
    official = fleet.openai(front)
    lengths = []
    is_done = False

    async def keep_asking(over_http):
        while not is_done:
            if over_http:
                reply = await official.completions.create(model="tiny", prompt="a", max_tokens=30)
            else:
                reply = await client.generate("a", max_tokens=30)
            lengths.append(reply.usage.completion_tokens)

    async with asyncio.TaskGroup() as users:
        for number in range(8):
            users.create_task(keep_asking(number % 2))
        for router in routers:
            await asyncio.to_thread(
                router.wait_for, lambda router=router: len(router.events("request ended")) > 8
            )
            router.signal(signal.SIGTERM)
            assert await asyncio.to_thread(router.popen.wait, 30) == 0
            router.start()
            # Envoy must have found the router again, on both ports, before the next one goes.
            for is_http in (True, False):
                await asyncio.to_thread(
                    router.wait_for,
                    lambda r=router, http=is_http: any(
                        ("-" in e["request_id"]) == http for e in r.events("request ended")
                    ),
                )
        is_done = True
    assert set(lengths) == {30}

import asyncio
import json
import re
import sys

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import free_port
from tests.support import engines
from tests.support.engines import Scripted, Tripwire
from tests.support.fleet import until
from tests.support.programs import ROOT, program, run
from tests.support.stepping import random_ids
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


@pytest.fixture
async def scraped(fleet, tiny):
    tripwire, port = Tripwire(), free_port()
    worker = await fleet.worker(
        tripwire.around(engines.native(tiny), lambda: worker.dispatcher.disconnect_all()),
        metrics_port=port,
    )
    server = await fleet.router(worker, max_requests=1)
    client, options = fleet.client(server), {"max_tokens": 200, "ignore_eos": True}
    await client.generate(random_ids(40), **options)
    tripwire.at = 3
    async with client.stream(random_ids(40), **options) as stream:
        await anext(stream)
        with pytest.raises(TokenwayError, match="RESOURCE_EXHAUSTED"):
            await client.generate("a")
        [_ async for _ in stream]
    with pytest.raises(TokenwayError, match="NOT_FOUND"):
        await client.generate("a", model="made up by a client")
    http = await fleet.http(server)
    return [
        await (await http.get(url)).text()
        for url in ("/metrics", f"http://127.0.0.1:{port}/metrics")
    ]


def samples(texts):
    return [
        s
        for text in texts
        for family in text_string_to_metric_families(text)
        for s in family.samples
    ]


async def test_metrics_count_what_happened(scraped):
    def total(name):
        return sum(sample.value for sample in samples(scraped) if sample.name == f"tokenway_{name}")

    counted = (
        "generated_tokens",
        "prompt_tokens",
        "cached_tokens",
        "migrations",
        "refusals",
        "requests",
    )
    assert [total(f"{name}_total") for name in counted] == [400, 80, 32, 1, 1, 4]
    assert (total("time_to_first_token_seconds_count"), total("workers_ready")) == (2, 1)
    assert {sample.labels.get("model", "") for sample in samples(scraped)} == {"", "tiny"}


async def test_promtool_accepts_the_metrics_and_the_dashboards_queries(scraped, tmp_path):
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    ]
    names = {sample.name for sample in samples(scraped)}
    for query in queries:
        assert set() < set(re.findall(r"tokenway_\w+", query)) <= names, query
    rules = [{"record": f"query:{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    checks = [run(program("promtool"), "check", "metrics", input=text) for text in scraped]
    for done in (*checks, run(program("promtool"), "check", "rules", tmp_path / "rules.json")):
        assert done.returncode == 0, done.stdout + done.stderr


async def collector(fleet, protocol, spans):
    def receive(request):
        for each in request.resource_spans:
            service = next(
                a.value.string_value for a in each.resource.attributes if a.key == "service.name"
            )
            spans.extend((service, span) for scope in each.scope_spans for span in scope.spans)
        return trace_service_pb2.ExportTraceServiceResponse()

    port = free_port()
    if protocol == "grpc":

        class Service(trace_service_pb2_grpc.TraceServiceServicer):
            async def Export(self, request, _context):
                return receive(request)

        server = grpc.aio.server()
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        fleet.push_async_callback(server.stop, 0)
    else:

        async def export(request):
            receive(trace_service_pb2.ExportTraceServiceRequest.FromString(await request.read()))
            return web.Response()

        await (runner := web.ServerRunner(web.Server(export))).setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        fleet.push_async_callback(runner.cleanup)
    return f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
async def test_one_trace_spans_router_and_workers_across_a_migration(fleet, monkeypatch, protocol):
    spans, tripwire, workers = [], Tripwire(), []
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", await collector(fleet, protocol, spans))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    for n in range(2):
        workers.append(
            await fleet.worker(
                tripwire.around(Scripted(), lambda n=n: workers[n].dispatcher.disconnect_all())
            )
        )
    tripwire.at = 2
    await fleet.client(await fleet.router(*workers)).generate(
        "zebra", max_tokens=5, traceparent=TRACEPARENT
    )
    await until(lambda: len(spans) == 3)
    (routed,) = [span for service, span in spans if service == "tokenway-router"]
    assert {span.trace_id.hex() for _, span in spans} == {TRACE}
    assert routed.parent_span_id.hex() == PARENT
    assert [span.parent_span_id for service, span in spans if service == "tokenway-worker"] == [
        routed.span_id
    ] * 2
    assert {a.key: a.value.int_value for a in routed.attributes}["tokenway.migrations"] == 1
    assert not any(secret in str(spans) for secret in ("zebra", "quick"))


async def test_ids_and_trace_context_reach_both_logs_per_request(fleet, capsys):
    server = (await fleet.serving(Scripted([]))).server
    headers = {"x-request-id": "by-header", "traceparent": TRACEPARENT}
    await (await fleet.http(server)).post("/v1/completions", json={"prompt": "a"}, headers=headers)
    await (
        fleet.stub(server)
        .Generate(pb.GenerateRequest(prompt="a"), metadata=tuple(headers.items()))
        .read()
    )
    commands = [
        pb.GenerateManyRequest(
            generate={"request_id": f"id-{c}", "prompt": "a"},
            traceparent=f"00-{c * 32}-{PARENT}-01",
        )
        for c in "ab"
    ]
    [_ async for _ in fleet.stub(server).GenerateMany(iter(commands))]
    await asyncio.sleep(0)
    lines = [line for line in "".join(capsys.readouterr()).splitlines() if "request ended" in line]
    pairs = [("by-header", TRACE), ("id-a", "a" * 32), ("id-b", "b" * 32)]
    assert [sum(name in line and trace in line for line in lines) for name, trace in pairs] == [
        4,
        2,
        2,
    ]


def test_tracing_that_is_off_imports_nothing():
    script = (
        "import sys, tokenway_router.app; from tokenway_common.service.tracing import Tracing;"
        "Tracing('a').span('b', '').end();"
        "print([name for name in sys.modules if 'opentelemetry' in name])"
    )
    assert run(sys.executable, "-c", script).stdout == "[]\n"

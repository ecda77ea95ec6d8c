import json
import re
import sys
from collections import Counter

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from structlog.testing import capture_logs

from benchmarks.processes import free_port
from tests.support import engines
from tests.support.engines import Scripted, Tripwire
from tests.support.fleet import choose_next, read_tokens, rest_of, until
from tests.support.programs import ROOT, program, run
from tests.support.stepping import random_ids
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.access.tenants import Tenants

KEY = "k" * 16
TRACE = "0af7651916cd43dd8448eb211c80319c"
PARENT = "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


@pytest.fixture
async def scraped(fleet, tmp_path):
    """Both services' metrics after two answers, one of them moved, and three refusals."""
    tripwire = Tripwire()
    port = free_port()
    engine = tripwire.around(Scripted(hold_at=5), lambda: worker.dispatcher.disconnect_all())
    worker = await fleet.worker(engine, metrics_port=port)
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps({"tenants": {"team": {"keys": [KEY]}}}))
    server = await fleet.router(worker, max_requests=1, tenants=Tenants(keys))
    client = fleet.client(server, api_key=KEY)
    await client.generate([5] * 40, max_tokens=4)
    tripwire.at = 3
    stream = await read_tokens(client.stream([5] * 40, max_tokens=10), 5)
    with pytest.raises(TokenwayError, match="RESOURCE_EXHAUSTED"):
        await client.generate("a")
    engine.release()
    await rest_of(stream)
    with pytest.raises(TokenwayError, match="NOT_FOUND"):
        await client.generate("a", model="made up by a client")
    with pytest.raises(TokenwayError, match="UNAUTHENTICATED"):
        await fleet.client(server).generate("a")
    http = await fleet.http(server, headers={"authorization": f"Bearer {KEY}"})
    urls = ("/metrics", f"http://127.0.0.1:{port}/metrics")
    return [await (await http.get(url)).text() for url in urls]


def samples(texts):
    families = [family for text in texts for family in text_string_to_metric_families(text)]
    return [sample for family in families for sample in family.samples]


async def test_metrics_count_what_happened(scraped):
    def total(name, **labels):
        named = [sample for sample in samples(scraped) if sample.name == f"tokenway_{name}"]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    assert total("generated_tokens_total", tenant="team") == 14
    assert total("prompt_tokens_total", tenant="team") == 80
    assert total("refusals_total", tenant="team", model="tiny") == 1
    assert total("migrations_total") == 1
    assert total("requests_total") == 5
    assert total("requests_total", outcome="unauthenticated") == 1
    assert total("time_to_first_token_seconds_count") == 2
    assert total("workers_ready") == 1
    (version,) = {sample.labels.get("version") for sample in samples(scraped)} - {None, ""}
    assert total("version_workers_ready", version=version) == 1
    assert total("requests_total", version=version) == 2
    assert {sample.labels.get("model", "") for sample in samples(scraped)} == {"", "tiny"}


@pytest.mark.slow
async def test_cached_tokens_are_counted(fleet, tiny):
    client = await fleet.serving(engines.native(tiny))
    for _ in range(2):
        await client.generate(random_ids(40), max_tokens=1)
    labels = {"model": "tiny", "tenant": ""}
    registry = client.server.router.metrics.registry
    assert registry.get_sample_value("tokenway_cached_tokens_total", labels) == 32


async def test_the_last_line_of_a_request_has_enough_to_bill_and_debug_from(fleet):
    client = await fleet.serving(Scripted(hold_at=2), Scripted())
    choose_next(client.server, client.workers[0])
    with capture_logs() as lines:
        stream = await read_tokens(client.stream([5] * 7, max_tokens=4), 2)
        await client.workers[0].kill()
        answer = await rest_of(stream)
        with pytest.raises(TokenwayError):
            await client.tokenize("a", model="unknown")
    answered, refused = [line for line in lines if "migrations" in line]
    assert answered["request_id"] == answer.request_id
    assert answered["version"] == answer.version
    assert answered["workers"] == [worker.address for worker in client.workers]
    assert answered["migrations"] == 1
    assert answered["prompt_tokens"] == 7
    assert answered["generated_tokens"] == 4
    assert 0 <= answered["queue_seconds"] <= answered["first_token_seconds"] <= answered["seconds"]
    assert refused["reason"] == "model_not_found"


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

        runner = web.ServerRunner(web.Server(export))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        fleet.push_async_callback(runner.cleanup)
    return f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
async def test_one_trace_spans_router_and_workers_across_a_migration(fleet, monkeypatch, protocol):
    spans = []
    tripwire = Tripwire()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", await collector(fleet, protocol, spans))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")

    async def worker_that_closes_its_stream():
        engine = tripwire.around(Scripted(), lambda: worker.dispatcher.disconnect_all())
        worker = await fleet.worker(engine)
        return worker

    workers = [await worker_that_closes_its_stream() for _ in range(2)]
    tripwire.at = 2
    await fleet.client(await fleet.router(*workers)).generate(
        "zebra", max_tokens=5, traceparent=TRACEPARENT
    )
    await until(lambda: len(spans) == 3)
    (routed,) = [span for service, span in spans if service == "tokenway-router"]
    assert {span.trace_id.hex() for _, span in spans} == {TRACE}
    assert routed.parent_span_id.hex() == PARENT
    in_workers = [span for service, span in spans if service == "tokenway-worker"]
    assert [span.parent_span_id for span in in_workers] == [routed.span_id] * 2
    assert {a.key: a.value.int_value for a in routed.attributes}["tokenway.migrations"] == 1
    assert not any(secret in str(spans) for secret in ("zebra", "quick"))


async def test_ids_and_trace_context_reach_both_logs_per_request(fleet):
    server = (await fleet.serving(Scripted([]))).server
    http = await fleet.http(server)
    stub = fleet.stub(server)
    headers = {"x-request-id": "by-header", "traceparent": TRACEPARENT}
    commands = [
        pb.GenerateManyRequest(
            generate={"request_id": f"id-{digit}", "prompt": "a"},
            traceparent=f"00-{digit * 32}-{PARENT}-01",
        )
        for digit in "ab"
    ]
    with capture_logs() as lines:
        await http.post("/v1/completions", json={"prompt": "a"}, headers=headers)
        request = pb.GenerateRequest(prompt="a")
        [_ async for _ in stub.Generate(request, metadata=tuple(headers.items()))]
        [_ async for _ in stub.GenerateMany(iter(commands))]
    ended = [line for line in lines if line["event"] == "request ended"]
    counts = Counter((line["request_id"], line["trace_id"]) for line in ended)
    assert counts == {("by-header", TRACE): 4, ("id-a", "a" * 32): 2, ("id-b", "b" * 32): 2}


@pytest.mark.slow
def test_tracing_that_is_off_imports_nothing():
    script = (
        "import sys, tokenway_router.app;"
        "from tokenway_common.service.tracing import TraceContext, Tracing;"
        "Tracing('a').span('b', TraceContext()).end();"
        "print([name for name in sys.modules if 'opentelemetry' in name])"
    )
    assert run(sys.executable, "-c", script).stdout == "[]\n"

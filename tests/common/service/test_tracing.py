import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tokenway.errors import ConfigError
from tokenway_common.service import tracing
from tokenway_common.service.tracing import TraceContext, Tracing

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
HEADERS = {"traceparent": TRACEPARENT, "tracestate": "vendor=a,other=b"}


def context_passed_on(headers):
    service = Tracing("test")
    return service.span("request", service.read_headers(headers)).context


def test_the_context_is_carried_while_export_is_off():
    assert context_passed_on(HEADERS) == TraceContext(**HEADERS)


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"traceparent": "00-nonsense"}, TraceContext()),
        ({"tracestate": "a=" + "b" * 600}, TraceContext(TRACEPARENT)),
        ({"tracestate": "a=\udcff"}, TraceContext(TRACEPARENT)),
    ],
)
def test_a_malformed_context_is_dropped(changes, kept):
    assert context_passed_on(HEADERS | changes) == kept


def test_an_exported_span_and_its_children_keep_the_tracestate(monkeypatch):
    exporter = InMemorySpanExporter()
    monkeypatch.setattr(tracing, "_configured_exporter", lambda: exporter)
    service = Tracing("test")
    span = service.span("request", service.read_headers(HEADERS))
    span.end()
    service.close()
    (exported,) = exporter.get_finished_spans()
    assert exported.context.trace_state.to_header() == HEADERS["tracestate"]
    assert span.context.tracestate == HEADERS["tracestate"]
    assert f"-{exported.context.span_id:016x}-" in span.context.traceparent


@pytest.mark.parametrize(
    ("propagators", "kept"),
    [
        ("tracecontext, baggage", TraceContext(**HEADERS)),
        ("baggage", TraceContext()),
        ("none", TraceContext()),
    ],
)
def test_otel_propagators_decides_which_headers_are_read(monkeypatch, propagators, kept):
    monkeypatch.setenv("OTEL_PROPAGATORS", propagators)
    assert context_passed_on(HEADERS) == kept


def test_a_propagator_that_is_not_installed_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_PROPAGATORS", "tracecontext,unheard")
    with pytest.raises(ConfigError, match="'unheard', which is not installed"):
        Tracing("test")

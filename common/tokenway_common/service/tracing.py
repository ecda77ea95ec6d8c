"""W3C trace context, and OpenTelemetry spans when the `OTEL_*` variables ask for them.

OpenTelemetry is slow to import, so each function imports it only once it is needed.
"""

from __future__ import annotations

import importlib.metadata
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from tokenway.errors import ConfigError

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.propagators.textmap import TextMapPropagator
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span as OtelSpan

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
# W3C asks that 512 characters be passed on.
_TRACESTATE = re.compile(r"[\t -~]{0,512}")


class TraceContext(NamedTuple):
    """A place in a trace, as the two W3C headers give it. Both are empty outside any trace."""

    traceparent: str = ""
    tracestate: str = ""


class Span:
    """One service's part in a request. While export is off, it only carries the context along."""

    __slots__ = ("_span", "context")

    def __init__(self, context: TraceContext, span: OtelSpan | None = None) -> None:
        self.context = context
        self._span = span

    @property
    def log_fields(self) -> dict[str, str]:
        if not self.context.traceparent:
            return {}
        return {"trace_id": self.context.traceparent.split("-")[1]}

    def end(self, error: str = "", **attributes: str | int) -> None:
        if self._span is None:
            return
        from opentelemetry.trace import StatusCode

        for key, value in attributes.items():
            self._span.set_attribute(f"tokenway.{key}", value)
        if error:
            self._span.set_status(StatusCode.ERROR, error)
        self._span.end()


class Tracing:
    """Starts a service's spans, as the `OTEL_*` variables configure."""

    def __init__(self, service: str) -> None:
        self._propagator = _configured_propagator()
        self._provider = _configured_provider(service)
        self._tracer = self._provider.get_tracer("tokenway") if self._provider else None

    def read_headers(self, headers: Mapping[str, str]) -> TraceContext:
        """The caller's context, from HTTP headers or gRPC metadata, by `OTEL_PROPAGATORS`."""
        if self._propagator is None:
            return TraceContext(headers.get("traceparent", ""), headers.get("tracestate", ""))
        return _from_otel(self._propagator.extract(headers))

    def span(self, name: str, parent: TraceContext) -> Span:
        """Start a span. A malformed context is dropped, as the W3C standard asks."""
        if not _TRACEPARENT.fullmatch(parent.traceparent):
            parent = TraceContext()
        elif not _TRACESTATE.fullmatch(parent.tracestate):
            parent = TraceContext(parent.traceparent)
        if self._tracer is None:
            return Span(parent)
        from opentelemetry import trace

        span = self._tracer.start_span(name, _to_otel(parent), trace.SpanKind.SERVER)
        return Span(_from_otel(trace.set_span_in_context(span)), span)

    def close(self) -> None:
        """Export the remaining spans."""
        if self._provider is not None:
            self._provider.shutdown()


def _to_otel(context: TraceContext) -> Context:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract(context._asdict())


def _from_otel(context: Context) -> TraceContext:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, context)
    return TraceContext(**headers)


def _configured_propagator() -> TextMapPropagator | None:
    listed = os.environ.get("OTEL_PROPAGATORS", "").lower().replace(",", " ").split()
    if not listed:
        return None
    from opentelemetry.propagators.composite import CompositePropagator

    installed = importlib.metadata.entry_points(group="opentelemetry_propagator")
    names = [name for name in listed if name != "none"]
    if missing := [name for name in names if name not in installed.names]:
        raise ConfigError(
            f"OTEL_PROPAGATORS names {missing[0]!r}, which is not installed; install its "
            f"opentelemetry-propagator package, or use {', '.join(sorted(installed.names))}"
        )
    return CompositePropagator([installed[name].load()() for name in names])


def _configured_provider(service: str) -> TracerProvider | None:
    exporter = _configured_exporter()
    if exporter is None:
        return None
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": service})
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _configured_exporter() -> SpanExporter | None:
    default = "otlp" if _otlp_setting("ENDPOINT") else "none"
    kind = os.environ.get("OTEL_TRACES_EXPORTER") or default
    if kind == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if kind != "otlp":
        raise ConfigError(f"OTEL_TRACES_EXPORTER is {kind!r}; use otlp or none")
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use grpc or http/protobuf")


def _otlp_setting(name: str) -> str | None:
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

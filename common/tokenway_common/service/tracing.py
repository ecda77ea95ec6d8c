"""W3C trace context, and OpenTelemetry spans when the `OTEL_*` variables ask for them."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from tokenway.errors import ConfigError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span as OtelSpan
    from opentelemetry.trace import Tracer

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class Span:
    """While export is off, it only carries its parent's context along."""

    __slots__ = ("_span", "traceparent")

    def __init__(self, traceparent: str, span: OtelSpan | None = None) -> None:
        self.traceparent = traceparent
        self._span = span

    @property
    def log_fields(self) -> dict[str, str]:
        return {"trace_id": self.traceparent[3:35]} if self.traceparent else {}

    def end(self, error: str = "", **attributes: str | int) -> None:
        if self._span is None:
            return
        from opentelemetry.trace import StatusCode

        self._span.set_attributes({f"tokenway.{key}": v for key, v in attributes.items()})
        if error:
            self._span.set_status(StatusCode.ERROR, error)
        self._span.end()


class Tracing:
    """Imports OpenTelemetry only if an endpoint or exporter is configured."""

    def __init__(self, service: str) -> None:
        self._tracer: Tracer | None = None
        exporter = _exporter()
        if exporter is None:
            return
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = Resource.create({"service.name": service})
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tokenway")

    def span(self, name: str, traceparent: str) -> Span:
        """A malformed `traceparent` is dropped, as the W3C standard asks."""
        if traceparent and not _TRACEPARENT.fullmatch(traceparent):
            traceparent = ""
        if self._tracer is None:
            return Span(traceparent)
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator = TraceContextTextMapPropagator()
        carrier = {"traceparent": traceparent}
        span = self._tracer.start_span(name, propagator.extract(carrier), trace.SpanKind.SERVER)
        propagator.inject(carrier, trace.set_span_in_context(span))
        return Span(carrier["traceparent"], span)

    def close(self) -> None:
        if self._tracer is not None:
            self._provider.shutdown()


def _otlp_setting(name: str) -> str | None:
    env = os.environ
    return env.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or env.get(f"OTEL_EXPORTER_OTLP_{name}")


def _exporter() -> SpanExporter | None:
    kind = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp_setting("ENDPOINT") else "")
    if kind in ("", "none") or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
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

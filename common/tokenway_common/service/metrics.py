"""What the routers' and the workers' metrics have in common."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenway_common.service.logs import dropped_log_lines

_SHORT_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
LATENCY_BUCKETS = (*_SHORT_SECONDS, 1, 2.5, 5, 10, 30, 60, 300)


def service_registry(prefix: str) -> CollectorRegistry:
    """A registry that holds the metrics of the process and of its log."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_DroppedLogLines(prefix))
    return registry


class _DroppedLogLines(Collector):
    def __init__(self, prefix: str) -> None:
        self._name = f"{prefix}_log_lines_dropped"

    def collect(self) -> Iterator[Metric]:
        meaning = "Lines that were lost because the log was closed, full or not read."
        yield CounterMetricFamily(self._name, meaning, dropped_log_lines())

"""A router's Prometheus metrics. Labels hold only served model names and fixed words."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenway.errors import TokenwayError
from tokenway_common.service.metrics import LATENCY_BUCKETS
from tokenway_router.models.catalog import Catalog
from tokenway_router.pool.pool import Pool


class RouterMetrics:
    def __init__(self, pool: Pool, catalog: Catalog) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_FleetGauges(pool, catalog))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tokenway_{name}", meaning, ["model", *labels], registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            name = f"tokenway_{name}_seconds"
            return Histogram(name, meaning, ["model"], buckets=LATENCY_BUCKETS, registry=registry)

        self.migrations = counter("migrations", "Answers moved to another worker.", "cause")
        self._requests = counter("requests", "Requests that ended, by outcome.", "outcome")
        self._refusals = counter("refusals", "Requests refused because the fleet was busy.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of answered requests.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens read from a prefix cache.")
        self._generated_tokens = counter("generated_tokens", "Tokens of ended answers.")
        self._first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self._per_token = seconds("time_per_output_token", "An answer's mean gap between tokens.")
        self._duration = seconds("request_duration", "From arrival to the last token.")

    def record_outcome(self, model: str, outcome: str, error: TokenwayError | None) -> None:
        self._requests.labels(model, outcome).inc()
        if error and error.retry_after:
            self._refusals.labels(model).inc()

    def record_answer(
        self,
        model: str,
        times: tuple[float, float, float],
        prompt_tokens: int,
        cached_tokens: int,
        generated_tokens: int,
    ) -> None:
        began, first_token, ended = times
        self._prompt_tokens.labels(model).inc(prompt_tokens)
        self._cached_tokens.labels(model).inc(cached_tokens)
        self._generated_tokens.labels(model).inc(generated_tokens)
        self._first_token.labels(model).observe(first_token - began)
        self._duration.labels(model).observe(ended - began)
        if generated_tokens > 1:
            self._per_token.labels(model).observe((ended - first_token) / (generated_tokens - 1))


class _FleetGauges(Collector):
    def __init__(self, pool: Pool, catalog: Catalog) -> None:
        self._pool, self._catalog = pool, catalog

    def collect(self) -> Iterator[Metric]:
        totals: dict[str, Tally[str]] = {m.name: Tally() for m in self._catalog.list_models()}
        for worker in self._pool.workers.values():
            load = worker.load
            totals[worker.description.model_names[0]].update(
                ready=int(not worker.draining),
                running=load.running,
                waiting=load.waiting,
                used=load.used_blocks,
                blocks=load.total_blocks,
                placed=len(worker.listeners),
            )
        meanings = {
            "workers_ready": "Workers that take requests.",
            "requests_ongoing": "Requests that this router holds.",
            "requests_running": "Requests that the workers run, from all routers.",
            "requests_waiting": "Requests that wait in the workers or in this router.",
            "kv_cache_usage_ratio": "Share of the workers' KV pools that running requests hold.",
        }
        families = [
            GaugeMetricFamily(f"tokenway_{name}", meaning, labels=["model"])
            for name, meaning in meanings.items()
        ]
        for model, total in totals.items():
            ongoing = self._catalog.ongoing[model]
            waiting = total["waiting"] + max(0, ongoing - total["placed"])
            usage = total["used"] / max(1, total["blocks"])
            values = (total["ready"], ongoing, total["running"], waiting, usage)
            for family, value in zip(families, values, strict=True):
                family.add_metric([model], value)
        yield from families

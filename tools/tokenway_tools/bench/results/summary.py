"""From a run's measurements to the result keys of `vllm bench serve`."""

import argparse
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tokenway_tools.bench.load.clients import Measurement
from tokenway_tools.bench.load.offering import Run, Shape
from tokenway_tools.bench.statistics import describe

Result = dict[str, Any]


def summarize(run: Run, shape: Shape, args: argparse.Namespace) -> Result:
    ended = [each for each in run.measurements if each]
    good = [each for each in ended if not each.failure]
    prompt, output, cached = (
        _total(getattr(each, name) for each in good)
        for name in ("prompt_tokens", "output_tokens", "cached_tokens")
    )
    meeting = sum(_meets(each, args.goodput) for each in good) if args.goodput else None

    def per_second(count: int | None) -> float | None:
        return None if count is None else count / run.duration

    result: Result = {
        "request_rate": shape.rate,
        "burstiness": shape.burstiness,
        "max_concurrency": shape.concurrency,
        "duration": run.duration,
        "completed": len(good),
        "failed": len(ended) - len(good),
        "failures": dict(Counter(each.failure for each in ended if each.failure)),
        "partial": len(ended) < len(run.measurements),
        "total_input_tokens": prompt,
        "total_output_tokens": output,
        "cached_share": cached / prompt if prompt and cached is not None else None,
        "request_throughput": per_second(len(good)),
        "request_goodput": per_second(meeting),
        "goodput_share": None if meeting is None or not ended else meeting / len(ended),
        "output_throughput": per_second(output),
        "total_token_throughput": per_second(_total([prompt, output])),
        "max_concurrent_requests": _peak_concurrency(ended),
        "client_limited": bool(run.client_limits),
        "client_limits": run.client_limits,
    }
    samples = {name: [_latencies(each)[name] for each in good] for name in ("ttft", "tpot", "e2el")}
    samples["itl"] = [gap for each in good for gap in _gaps(each)]
    for name in args.percentile_metrics:
        result |= describe(
            name, (s for s in samples[name] if s is not None), args.metric_percentiles
        )
    if math.isfinite(shape.rate):
        # What a user who arrived on schedule would have seen, any wait in this client included.
        for name, which in (("scheduled_ttft", 0), ("scheduled_e2el", -1)):
            waits = (each.arrivals[which] - each.scheduled for each in good)
            result |= describe(name, waits, args.metric_percentiles)
    return result | (_details(ended) if args.save_detailed else {})


def _latencies(each: Measurement) -> dict[str, float | None]:
    first, last, tokens = each.arrivals[0], each.arrivals[-1], each.output_tokens or 0
    tpot = (last - first) / (tokens - 1) if tokens > 1 else None
    return {"ttft": first - each.sent, "tpot": tpot, "e2el": last - each.sent}


def _gaps(each: Measurement) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(each.arrivals)]


def _meets(each: Measurement, goals: Sequence[tuple[str, float]]) -> bool:
    latencies = _latencies(each)
    return all(1000 * (latencies[name] or 0) <= limit for name, limit in goals)


def _total(counts: Iterable[int | None]) -> int | None:
    """A server that does not count for every request leaves the total unknown."""
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))


def _peak_concurrency(ended: Sequence[Measurement]) -> int:
    spans = [(each.sent, each.arrivals[-1]) for each in ended if each.arrivals]
    changes = sorted([*((sent, 1) for sent, _ in spans), *((last, -1) for _, last in spans)])
    return max(itertools.accumulate(change for _, change in changes), default=0)


def _details(ended: Sequence[Measurement]) -> Result:
    return {
        "input_lens": [each.prompt_tokens for each in ended],
        "output_lens": [each.output_tokens for each in ended],
        "start_times": [each.sent for each in ended],
        "ttfts": [each.arrivals[0] - each.sent if each.arrivals else None for each in ended],
        "itls": [_gaps(each) for each in ended],
        "generated_texts": ["".join(each.texts) for each in ended],
        "errors": [f"{each.failure}: {each.detail}" if each.failure else "" for each in ended],
    }

"""Results on the terminal."""

from typing import Any

from tokenway_tools.bench.results.summary import Result
from tokenway_tools.tables import print_table

_TOTALS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "cached_share": "Share of input from the cache",
    "request_throughput": "Requests/s",
    "request_goodput": "Requests/s within the goal",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "All tokens/s",
    "max_concurrent_requests": "Most requests at once",
}
_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Gap between chunks",
    "e2el": "End to end",
    "scheduled_ttft": "First token, from schedule",
    "scheduled_e2el": "End to end, from schedule",
}
_SWEEP = ("max_concurrency", "request_rate", "output_throughput", "goodput_share", "failed")


def figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}" if abs(value) >= 1 or value == 0 else f"{value:.3g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def print_serving(result: Result) -> None:
    if "sweep" in result:
        rows = [
            (*(figure(point[key]) for key in _SWEEP), "best" if index == result["best"] else "")
            for index, point in enumerate(result["sweep"])
        ]
        print_table(
            ("Concurrency", "Rate", "Output tokens/s", "Within the goal", "Failed", ""), rows
        )
    print_table(
        ("Total", "Value"), [(label, figure(result[key])) for key, label in _TOTALS.items()]
    )
    kinds = dict.fromkeys(key.partition("_")[0] for key in result if key.endswith("_ms"))
    latencies = [
        (label, *(figure(result.get(f"{kind}_{name}_ms")) for kind in kinds))
        for name, label in _LATENCIES.items()
        if f"mean_{name}_ms" in result
    ]
    print_table(("Latency (ms)", *kinds), latencies)
    if result["failures"]:
        print_table(("Failure", "Requests"), result["failures"].items())
        print(f"The first one said: {result['first_failure']!r}")
    if checked := result.get("determinism"):
        print(f"Same answer under load as alone: {checked['equal']} of {checked['checked']}")
    for limit in result["client_limits"]:
        print(f"Warning: this client limited the run, by {limit}.")
    if result["partial"]:
        print("Interrupted: these figures cover only the requests that had ended.")

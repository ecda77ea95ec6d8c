"""Tokenway beside vLLM on this CPU: the reference workloads over HTTP, in alternation."""

import argparse
import contextlib
import os
import signal
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil

from benchmarks.ceilings import Ceilings
from benchmarks.processes import Process, Processes, free_port
from benchmarks.workloads import SMALL, WARM_UP, WORKLOADS, bench
from tokenway_common.service import machine
from tokenway_tools.bench.results import plots
from tokenway_tools.bench.results.result_file import describe_machine
from tokenway_tools.tables import print_table
from tokenway_worker.checkpoint import files as checkpoint
from tokenway_worker.native.models.registry import read_spec

_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
_POOL_BYTES = 10**9  # The default KV pool is the only mapping this large.
_PLOTTED = ("Tokenway", "vLLM", "limit")
_SAMPLED = ("--temperature", 0.8, "--top-p", 0.9)


def start_vllm(processes: Processes, python: Path, model: str) -> Process:
    """With the settings that make it fastest on a CPU, and with nothing leaving loopback."""
    libraries = [
        *python.parent.parent.glob("lib/libiomp5.so"),
        *Path("/usr/lib").glob("*/libtcmalloc_minimal.so.4"),
    ]
    if len(libraries) < 2:
        raise SystemExit(
            "vLLM is slower without libiomp5 and tcmalloc; install libtcmalloc-minimal4"
        )
    env = {
        "LD_PRELOAD": ":".join(map(str, libraries)),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, machine.allowed_cores())),
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    flags = ("--host", "127.0.0.1", "--port", port := free_port(), "--dtype", "bfloat16")
    server = processes.start(python.with_name("vllm"), "serve", model, *flags, env=env)
    server.http = f"http://127.0.0.1:{port}"

    def is_healthy() -> bool:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{server.http}/health"):
            return True
        return False

    server.wait_for(is_healthy, seconds=900)
    return server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", type=Path, help="without it, only Tokenway runs")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--avx2", action="store_true", help="keep Tokenway's kernels to AVX2")
    parser.add_argument("--sampled", action="store_true", help="also with temperature and top-p")
    parser.add_argument("--grpc", action="store_true", help="also through the Python client")
    parser.add_argument("--plot", type=Path, metavar="SVG")
    args = parser.parse_args()
    config = checkpoint.read_model_config(checkpoint.locate(args.model, checkpoint.TEXT_FILES), {})
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        began = time.monotonic()
        ours = processes.serve(args.model, "--dtype", "bfloat16", env=_AVX2 if args.avx2 else None)
        facts = {"Tokenway ready after (s)": round(time.monotonic() - began, 1)}
        contenders: dict[str, tuple[str, tuple[object, ...]]] = {"Tokenway": (ours.http, ())}
        if args.grpc:
            contenders["gRPC"] = (ours.grpc, ())
        if args.sampled:
            contenders["sampled"] = (ours.http, _SAMPLED)
        vllm = None
        if args.vllm_python:
            began, vllm = time.monotonic(), start_vllm(processes, args.vllm_python, args.model)
            contenders["vLLM"] = (vllm.http, ())
            facts["vLLM ready after (s)"] = round(time.monotonic() - began, 1)

        def measure(name: str, *flags: object) -> dict[str, Any]:
            address, own_flags = contenders[name]
            if vllm:  # Its idle threads may spin.
                os.killpg(vllm.pid, signal.SIGCONT if name == "vLLM" else signal.SIGSTOP)
            return bench(address, args.model, *flags, *own_flags)

        for name in contenders:
            result = measure(
                name, *WORKLOADS["batch"].flags, "--random-output-len", 32, "--check-determinism"
            )
            facts[f"{name}: same answer under load as alone"] = result["determinism"]
        for round_number in range(args.rounds):
            measure("Tokenway", *WARM_UP.flags)
            ceilings = Ceilings.measure("cpu")
            for workload in args.workloads:
                at_once, _, prompt, output = shape = WORKLOADS[workload]
                limit = ceilings.tokens_per_second(read_spec(config), at_once, prompt, output)
                speeds[workload, "limit"].append(limit)
                for name in list(contenders)[:: -1 if round_number % 2 else 1]:
                    speeds[workload, name].append(measure(name, *shape.flags)["output_throughput"])
        _note_memory(ours, facts)
    _report(args, [*contenders, "limit"], speeds)
    print_table(
        ("Fact", "Value"), [*facts.items(), *describe_machine().items(), ("ceilings", ceilings)]
    )


def _note_memory(serve: Process, facts: dict[str, float]) -> None:
    for child in psutil.Process(serve.pid).children():
        regions = child.memory_maps(grouped=False)
        pool = max((each.rss for each in regions if each.size > _POOL_BYTES), default=0)
        resident = child.memory_info().rss - pool
        facts[f"{child.cmdline()[3]} resident, KV pool aside (MB)"] = round(resident / 1e6)


def _report(
    args: argparse.Namespace, names: list[str], speeds: dict[tuple[str, str], list[float]]
) -> None:
    rows, charts = [], []
    for index, workload in enumerate(args.workloads):
        runs = {name: speeds[workload, name] for name in names}
        ranges = [f"{statistics.median(r):.1f} ({min(r):.1f}-{max(r):.1f})" for r in runs.values()]
        pairs = [zip(runs["Tokenway"], runs[name], strict=True) for name in names[1:]]
        rows.append(
            [workload, *ranges, *(f"{statistics.median(a / b for a, b in p):.2f}" for p in pairs)]
        )
        bars = [(name, statistics.median(runs[name])) for name in names if name in _PLOTTED]
        chart = plots.bar_chart(f"{workload}: output tokens/s", bars)
        charts.append(f'<g transform="translate({index * plots.WIDTH})">{chart}</g>')
    print_table(
        ("Workload", *names, *(f"Tokenway / {name}" for name in names[1:])), rows, "Median (range)"
    )
    if args.plot:
        size = f'viewBox="0 0 {len(charts) * plots.WIDTH} 106"'
        args.plot.write_text(
            f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(charts)}</svg>\n'
        )


if __name__ == "__main__":
    main()

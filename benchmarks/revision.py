"""This checkout beside an earlier revision, on the reference workloads in alternation.

Where a worker's memory lands changes its speed by a few percent, so both are started several times.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import uvloop

from benchmarks.earlier_revision import unpack_revision
from benchmarks.processes import Process, Processes
from benchmarks.spread import median_and_range
from benchmarks.workloads import NO_SPECULATION, SMALL, WARM_UP, WORKLOADS, Workload
from tokenway_tools.bench.serving import measure_and_save
from tokenway_tools.cli.main import build_parser
from tokenway_tools.tables import print_table

_PAIRS = {"single": 10, "batch": 1, "long": 1}
"""For each start. `single` goes request by request, since the machine drifts within seconds."""


def _speed(server: Process, workload: Workload) -> float:
    if workload.at_once == 1:
        workload = workload._replace(requests=1)
    flags = ["--base-url", server.http, "--model", SMALL, "--temperature", 0, *workload.flags]
    args = build_parser().parse_args(["bench", "serve", "--disable-tqdm", *map(str, flags)])
    result = uvloop.run(measure_and_save(args))
    if result["failed"]:
        raise SystemExit(result["first_failure"])
    return float(result["output_throughput"])


def _serve_revision(processes: Processes, tree: Path, env: dict[str, str]) -> Process:
    speculates = (tree / "worker/tokenway_worker/native/speculation").exists()
    flags = NO_SPECULATION if speculates else ()
    return processes.serve(SMALL, "--dtype", "bfloat16", *flags, env=env)


def _ratios(ours: Process, theirs: Process, workload: str, first_turn: int) -> list[float]:
    ratios = []
    for turn in range(first_turn, first_turn + _PAIRS[workload]):
        order = (ours, theirs) if turn % 2 else (theirs, ours)
        speeds = {server: _speed(server, WORKLOADS[workload]) for server in order}
        ratios.append(speeds[ours] / speeds[theirs])
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--starts", type=int, default=4)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    ratios: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        tree = Path(name)
        env = unpack_revision(args.revision, tree)
        for start in range(args.starts):
            with Processes(tree) as processes:
                ours = processes.serve(SMALL, "--dtype", "bfloat16", *NO_SPECULATION)
                theirs = _serve_revision(processes, tree, env)
                for server in (ours, theirs):
                    _speed(server, WARM_UP)
                for workload in args.workloads:
                    ratios[workload] += _ratios(ours, theirs, workload, start)
    rows = [
        (workload, len(each), median_and_range(each, ".3f")) for workload, each in ratios.items()
    ]
    print_table(("Workload", "Pairs", f"Speed over that of {args.revision}"), rows)


if __name__ == "__main__":
    main()

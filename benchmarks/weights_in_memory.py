"""The memory that a model's weights take on the CPU kernels, in each format and on each rank.

Each figure is the growth of a fresh process's resident memory while it loads them.
"""

import argparse
import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenway_common.config.engine.options import EngineOptions
from tokenway_tools.tables import print_table
from tokenway_worker.checkpoint import files
from tokenway_worker.native.models.decoder import Decoder
from tokenway_worker.native.models.shard import Shard
from tokenway_worker.native.models.sizes import parameter_count
from tokenway_worker.native.parallel.shard_runner import own_layout
from tokenway_worker.native.startup.devices import choose_backend
from tokenway_worker.native.startup.memory import return_freed_memory
from tokenway_worker.native.startup.plan import plan_serving
from tokenway_worker.native.startup.runners import layout_of, open_weights
from tokenway_worker.native.startup.self_check import check_kernels


class Loading(NamedTuple):
    held_bytes: int
    peak_bytes: int
    seconds: float
    parameters: int


def load(model: str, options: EngineOptions) -> Loading:
    """Of rank 0, which no other rank exceeds."""
    folder = files.locate(model, files.CONFIG_FILES)
    files.download_weights(model)
    plan = plan_serving(files.read_model_config(folder, {}), options, "cpu")
    backend = choose_backend(options, "cpu")
    check_kernels(backend.make_runner, layout_of(plan), "cpu")  # Their code is no part of a model.
    layout = replace(layout_of(plan), shard=Shard(0, plan.ranks))
    runner = backend.make_runner(own_layout(layout))
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = _status_bytes("VmRSS")
    began = time.monotonic()
    with open_weights(folder, plan, "cpu") as weights:
        runner.load(functools.partial(Decoder, layout, weights))
    seconds = time.monotonic() - began
    return_freed_memory()
    held = _status_bytes("VmRSS") - before
    return Loading(held, _status_bytes("VmHWM") - before, seconds, parameter_count(plan.spec))


def _status_bytes(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", nargs="*", default=[])
    parser.add_argument("--tensor-parallel-size", nargs="*", type=int, default=[])
    arguments = parser.parse_args()
    cases = {"as stored": EngineOptions()}
    for name in arguments.quantization:
        cases[name] = EngineOptions(quantization=name)
    for size in arguments.tensor_parallel_size:
        cases[f"one of {size} ranks"] = EngineOptions(tensor_parallel_size=size)

    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        loadings = list(pool.map(functools.partial(load, arguments.model), cases.values()))
    rows = [
        (
            name,
            f"{loading.held_bytes / 1e6:.0f}",
            f"{loading.held_bytes / (2 * loading.parameters):.1%}",
            f"{loading.held_bytes / loadings[0].held_bytes:.1%}",
            f"{loading.peak_bytes / 1e6:.0f}",
            f"{loading.seconds:.1f}",
        )
        for name, loading in zip(cases, loadings, strict=True)
    ]
    print_table(("Weights", "MB", "Of 16 bits", "Of the first", "Peak MB", "Seconds"), rows)


if __name__ == "__main__":
    main()

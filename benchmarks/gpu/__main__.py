"""Measures a GPU within ten minutes and with no network, and then runs the kernels' tests on it.

Random weights in a Llama's shape run with batch invariance on and off, beside the card's measured
ceilings and beside cuBLAS with FlashAttention. Each figure is saved as soon as it is measured.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.gpu import results
from benchmarks.gpu.engine import measure_engine
from benchmarks.gpu.libraries import measure_ceilings, measure_libraries
from benchmarks.gpu.plan import SHAPES, TOY_PLAN, Plan, shape_for
from benchmarks.gpu.testing import run_tests

_DONE = "done"


def _run_part(name: str, part: Callable[[], None], seconds: float) -> str:
    """In a process of its own, which gives the card's memory back and can crash alone."""
    if seconds <= 0:
        return "not started, since the time was up"
    process = multiprocessing.get_context("spawn").Process(target=part)
    process.start()
    try:
        print(f"{name} ...", flush=True)
        process.join(seconds)
        if process.is_alive():
            return "cut short, since the time was up"
    finally:
        process.kill()
        process.join()
    if process.exitcode:
        return f"FAILED with status {process.exitcode}"
    return _DONE


def _run(plan: Plan, path: Path, deadline: float) -> None:
    parts: dict[str, Callable[[], None]] = {
        "Ceilings": functools.partial(measure_ceilings, plan, path),
        results.LIBRARIES: functools.partial(measure_libraries, plan, path),
        results.INVARIANT: functools.partial(measure_engine, plan, path, invariant=True),
        results.NOT_INVARIANT: functools.partial(measure_engine, plan, path, invariant=False),
        "Tests": functools.partial(run_tests, plan),
    }
    for name, part in parts.items():
        with results.editing(path) as saved:
            saved.outcomes[name] = "interrupted"
        outcome = _run_part(name, part, deadline - time.monotonic())
        with results.editing(path) as saved:
            saved.outcomes[name] = outcome


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    shapes = [name for name in SHAPES if name != "toy"]
    parser.add_argument("--shape", choices=shapes, help="default: the largest that fits the card")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    parser.add_argument("--toy", action="store_true", help="rehearse on the CPU, with a tiny model")
    arguments = parser.parse_args()
    if arguments.toy and arguments.shape:
        parser.error("--toy has a shape of its own")
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --toy rehearses this command on the CPU")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    os.environ["TRITON_INTERPRET"] = str(int(arguments.toy))
    plan = TOY_PLAN
    card = "a CPU, as a rehearsal"
    if not arguments.toy:
        properties = torch.cuda.get_device_properties(0)
        plan = Plan(arguments.shape or shape_for(properties.total_memory))
        card = properties.name
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
    path: Path = arguments.output
    try:
        results.save(path, results.Results(card=card, shape=plan.shape, versions=versions))
    except OSError as error:
        sys.exit(f"cannot write {path}: {error.strerror}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        _run(plan, path, deadline)
    saved = results.load(path)
    results.show(saved, plan)
    print(f"Saved in {path}.")
    sys.exit(set(saved.outcomes.values()) != {_DONE})


if __name__ == "__main__":
    main()

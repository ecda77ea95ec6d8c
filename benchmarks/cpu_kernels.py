"""The CPU kernels in process: how near they come to the machine's limits, and where a step goes.

The weights are random, in the shapes of SmolLM2-135M and Granite 3.1 1B-A400M.
"""

import argparse
import dataclasses
import functools
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable

import torch

from benchmarks.ceilings import Ceilings
from benchmarks.multiply_adds import multiply_add_flops
from benchmarks.spread import median_and_range
from benchmarks.workloads import AVX2_ONLY
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_tools.tables import print_table
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.backends.cpu.runtime.runner import CpuRunner
from tokenway_worker.native.backends.cpu.simd import target
from tokenway_worker.native.models.decoder import Decoder
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.rope import Rope
from tokenway_worker.native.models.sizes import layer_parameters_read
from tokenway_worker.native.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, Routing
from tokenway_worker.native.runner.stepper import Stepper
from tokenway_worker.native.sampling.request import Request
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.scheduling.scheduler import Scheduler
from tokenway_worker.native.scheduling.sequence import Span, placed_sequence
from tokenway_worker.native.weights.sources import RandomWeights

_THREADS = 2
_BLOCKS = 1024
_STEP_TOKENS = 512
_ATTENTION = AttentionSpec(scale=1 / 8, rope=Rope(100_000))
_SMOL = ModelSpec(
    vocab_size=49152,
    hidden_size=576,
    heads=9,
    kv_heads=3,
    head_dim=64,
    max_positions=12_288,
    layers=(LayerSpec(_ATTENTION, MlpSpec(1536)),) * 30,
    ties_embeddings=True,
)
_GRANITE = dataclasses.replace(
    _SMOL,
    hidden_size=1024,
    heads=16,
    kv_heads=8,
    layers=(LayerSpec(_ATTENTION, MlpSpec(512, routing=Routing(32, 8))),) * 24,
    residual_scale=0.22,
)


def one_kv_head(rounds: int) -> None:
    """Decoding at a context of 12,000 tokens, on two threads and on one."""
    spec = dataclasses.replace(_SMOL, kv_heads=1)
    sequence = placed_sequence([0] * 12_001, [range(_BLOCKS)])
    spans = [Span(sequence, 12_000, 12_001)]
    one = _load(spec, threads=1)
    two = _load(spec, threads=2)
    ratios = []
    for _ in range(rounds):
        ratios.append(_step_seconds(one, spans, 15) / _step_seconds(two, spans, 15))
    _print_profile({"1 thread": (one, spans), "2 threads": (two, spans)})
    print(
        f"One KV head at 12,000 tokens, two threads over one: {median_and_range(ratios, '.2f')}\n"
    )


def avx2_prefill(rounds: int) -> None:
    """Prefill with AVX2 alone, beside a loop of nothing but multiply-adds."""
    if target.instruction_set() != "AVX2":
        command = [sys.executable, "-m", __spec__.name, "avx2", "--rounds", str(rounds)]
        subprocess.run(command, env=os.environ | AVX2_ONLY, check=True)
        return
    runner = _load(_SMOL)
    steps = {"4 prompts of 128": _spans(4, 0, 128), "tokens 1,024-1,535": _spans(1, 1024, 1536)}
    _print_profile({name: (runner, spans) for name, spans in steps.items()})
    for name, spans in steps.items():
        limits = []
        rates = []
        for _ in range(rounds):
            limits.append(multiply_add_flops(_THREADS))
            rates.append(_operations(_SMOL, spans) / _step_seconds(runner, spans, 1))
        shares = [rate / max(limits) for rate in rates]
        limit = f"{max(limits) / 1e9:.0f} GFLOP/s"
        print(f"Prefill on AVX2, {name}: {median_and_range(shares, '.0%')} of {limit}\n")


def workloads(spec: ModelSpec, rounds: int) -> None:
    """The workloads `single` and `batch` through the scheduler and the sampler, with no service."""
    runner = _load(spec)
    steps = {
        "decode 1": _spans(1, 192, 193),
        "decode 16": _spans(16, 192, 193),
        "4 prompts of 128": _spans(4, 0, 128),
    }
    _print_profile({name: (runner, spans) for name, spans in steps.items()})
    ceilings = Ceilings.measure("cpu")
    print(f"torch: {ceilings.bytes_per_second / 1e9:.0f} GB/s, {ceilings.flops / 1e9:.0f} GFLOP/s")
    for name, sequences in {"single": 1, "batch": 16}.items():
        rates = [_tokens_per_second(runner, sequences) for _ in range(rounds)]
        limit = ceilings.tokens_per_second(spec, sequences, 128, 128)
        shares = median_and_range([rate / limit for rate in rates], ".0%")
        print(f"{name}: {median_and_range(rates, '.1f')} tokens/s, {shares} of the limit")
    print()


def _load(spec: ModelSpec, threads: int = _THREADS) -> CpuRunner:
    layout = Layout(spec, torch.bfloat16, 16, spec.max_positions, _STEP_TOKENS, 16)
    runner = CpuRunner(layout, threads)
    runner.load(functools.partial(Decoder, layout, RandomWeights()))
    runner.allocate(_BLOCKS)
    runner.cache.zero_()  # Pages that were never written would all be read from one.
    return runner


def _spans(sequences: int, start: int, end: int) -> list[Span]:
    blocks = _BLOCKS // sequences
    tables = [range(first, first + blocks) for first in range(0, _BLOCKS, blocks)]
    return [Span(placed_sequence(_random_ids(end), [table]), start, end) for table in tables]


def _random_ids(count: int) -> list[int]:
    return random.choices(range(_SMOL.vocab_size), k=count)


def _step_seconds(runner: CpuRunner, spans: list[Span], repeats: int) -> float:
    batch = Batch.of(spans)
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        runner.forward(batch)
        runner.logits(batch.row_starts[1:] - 1)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def _tokens_per_second(runner: CpuRunner, sequences: int) -> float:
    limits = SchedulerLimits(sequences, _STEP_TOKENS, runner.layout.block_size)
    stepper = Stepper(Scheduler(BlockPool(_BLOCKS), limits), runner, overlap=False)
    for number in range(sequences):
        job = link.Job(prompt_ids=_random_ids(128), max_tokens=128, sampling=NEUTRAL_SAMPLING)
        job.sampling.temperature = 0
        stepper.add(Request(number, job))
    began = time.perf_counter()
    while stepper.has_work:
        stepper.step()
    return sequences * 128 / (time.perf_counter() - began)


def _operations(spec: ModelSpec, spans: list[Span]) -> float:
    """The floating-point operations of a step's products, attention included."""
    rows = sum(span.end - span.start for span in spans)
    pairs = sum(position + 1 for span in spans for position in range(span.start, span.end))
    weights = (
        rows * layer_parameters_read(spec, 1) + len(spans) * spec.vocab_size * spec.hidden_size
    )
    return 2 * weights + 4 * pairs * spec.query_width * len(spec.layers)


def _print_profile(steps: dict[str, tuple[CpuRunner, list[Span]]]) -> None:
    profiles = [_median_profile(runner, spans) for runner, spans in steps.values()]
    names = dict.fromkeys(name for profile in profiles for name in profile)
    rows = [[name, *(f"{profile[name] / 1e6:.2f}" for profile in profiles)] for name in names]
    rows.append(["all", *(f"{profile.total() / 1e6:.2f}" for profile in profiles)])
    print_table(["Milliseconds of a step", *steps], rows)


def _median_profile(runner: CpuRunner, spans: list[Span]) -> Counter[str]:
    profiles: list[Counter[str]] = []
    deadline = time.perf_counter() + 1
    while len(profiles) < 3 or time.perf_counter() < deadline:
        runner.take_profile()
        _step_seconds(runner, spans, 1)
        profiles.append(runner.take_profile())
    return sorted(profiles, key=Counter.total)[len(profiles) // 2]


_PARTS: dict[str, Callable[[int], None]] = {
    "attention": one_kv_head,
    "avx2": avx2_prefill,
    "dense": functools.partial(workloads, _SMOL),
    "experts": functools.partial(workloads, _GRANITE),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=_PARTS, help="default: all but experts")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    random.seed(0)
    torch.set_num_threads(_THREADS)
    for part in [args.part] if args.part else ["attention", "avx2", "dense"]:
        _PARTS[part](args.rounds)
        sys.stdout.flush()


if __name__ == "__main__":
    main()

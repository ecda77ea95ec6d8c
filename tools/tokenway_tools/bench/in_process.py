"""`tokenway bench latency` and `tokenway bench throughput`"""

import argparse
import asyncio
import random
import time
from collections.abc import Awaitable, Callable

import uvloop
from tokenizers import Tokenizer

from tokenway.errors import ServiceError
from tokenway_common.config.engine.sidecar import Layer, Setting, merge_layers
from tokenway_common.service.lifecycle import first_of, termination_event
from tokenway_common.service.logs import configure_logging
from tokenway_tools.bench.load.datasets import Dataset
from tokenway_tools.bench.load.progress import progress_bar
from tokenway_tools.bench.load.runner import Runner
from tokenway_tools.bench.results import result_file
from tokenway_tools.bench.results.display import figure
from tokenway_tools.bench.results.summary import Result
from tokenway_tools.bench.statistics import percentile
from tokenway_tools.cli.engine_flags import command_line_layers
from tokenway_tools.redaction import redacted
from tokenway_tools.tables import print_table
from tokenway_worker.engines.registry import check_native_options, engine_loader

_PERCENTILES = (10, 25, 50, 75, 90, 99)


def run_latency(args: argparse.Namespace) -> None:
    latencies: list[float] = []

    async def measure(runner: Runner) -> None:
        generator, rounds = random.Random(args.seed), args.num_iters_warmup + args.num_iters
        vocabulary = range(runner.description.vocab_size)
        with progress_bar(rounds, args.disable_tqdm) as advance:
            for index in range(rounds):
                prompts = (
                    generator.choices(vocabulary, k=args.input_len) for _ in range(args.batch_size)
                )
                jobs = [
                    runner.job(ids, args.output_len, args.seed + n) for n, ids in enumerate(prompts)
                ]
                began = time.perf_counter()
                await runner.run(jobs)
                if index >= args.num_iters_warmup:
                    latencies.append(time.perf_counter() - began)
                advance()

    _, about = _with_engine(
        args, [[Setting("enable_prefix_caching", False, "bench latency")]], measure
    )
    ranks = {
        rank: percentile(sorted(latencies), rank) if latencies else None for rank in _PERCENTILES
    }
    mean = sum(latencies) / len(latencies) if latencies else None
    result = {"avg_latency": mean, "latencies": latencies, "percentiles": ranks}
    shown = {"Mean latency (s)": mean} | {f"p{rank} (s)": value for rank, value in ranks.items()}
    _finish(args, result | about, {"latency": latencies}, shown)


def run_throughput(args: argparse.Namespace) -> None:
    times: list[float] = []

    async def measure(runner: Runner) -> None:
        tokenizer = Tokenizer.from_str(runner.assets.tokenizer_json)
        jobs = []
        for index, prompt in enumerate(
            Dataset(args, tokenizer, as_text=False).draw(args.num_prompts)
        ):
            ids = (
                tokenizer.encode(prompt.content).ids
                if isinstance(prompt.content, str)
                else prompt.content
            )
            jobs.append(runner.job(ids, prompt.output_tokens, args.seed + index))
        with progress_bar(len(jobs), args.disable_tqdm) as advance:
            began = time.perf_counter()
            try:
                await runner.run(jobs, advance)
            finally:
                times.append(time.perf_counter() - began)

    runner, about = _with_engine(args, [], measure)
    elapsed, tokens = times[0] if times else None, runner.prompt_tokens + runner.output_tokens
    counts = {"requests": runner.completed, "tokens": tokens, "output_tokens": runner.output_tokens}
    rates = {
        f"{name}_per_second": count / elapsed if elapsed else None for name, count in counts.items()
    }
    result = {
        "elapsed_time": elapsed,
        "num_requests": runner.completed,
        "total_num_tokens": tokens,
    } | rates
    shown = {key.replace("_", " ").capitalize(): value for key, value in result.items()}
    _finish(args, result | about, {name: [rate] for name, rate in rates.items()}, shown)


def _with_engine(
    args: argparse.Namespace, defaults: list[Layer], measure: Callable[[Runner], Awaitable[None]]
) -> tuple[Runner, Result]:
    layers, engine_name = [*defaults, *command_line_layers(args)], args.engine or "native"
    if args.output_json:
        result_file.check_output(args.output_json)
    load = engine_loader(engine_name, args.model, layers)
    options = (
        check_native_options(layers).options.model_dump()
        if engine_name == "native"
        else merge_layers(layers, [])[0]
    )
    configure_logging("bench", "warning")

    async def load_and_measure() -> tuple[Runner, bool]:
        engine = await load()
        try:
            runner, stop = Runner(engine), termination_event()
            measuring = asyncio.ensure_future(measure(runner))
            await first_of(measuring, stop.wait())
            await asyncio.wait([measuring])
            return runner, measuring.cancelled()
        finally:
            await engine.close()

    runner, is_partial = uvloop.run(load_and_measure())
    return runner, {
        "date": result_file.timestamp(),
        "model_id": args.model,
        "partial": is_partial,
        "failed": runner.failures.total(),
        "failures": dict(runner.failures),
        "engine": runner.description.engine,
        "fingerprint": runner.description.fingerprint,
        "engine_options": redacted(options),
    }


def _finish(args: argparse.Namespace, result: Result, metrics: Result, shown: Result) -> None:
    if args.output_json:
        result_file.save(args.output_json, result, args, metrics)
    print_table(
        ("Figure", "Value"),
        [(name, figure(value)) for name, value in shown.items()],
        result["engine"],
    )
    if result["partial"]:
        raise KeyboardInterrupt
    if result["failed"]:
        raise ServiceError(f"requests failed: {result['failures']}")

"""`tokenway bench serve`"""

import argparse
import asyncio
import contextlib
import dataclasses
import re
import sys
from pathlib import Path
from typing import Any

import uvloop
from tokenizers import Tokenizer

from tokenway.errors import ConfigError, ServiceError
from tokenway_common.service.lifecycle import termination_event
from tokenway_tools.bench.load.clients import BenchClient, Measurement, new_client
from tokenway_tools.bench.load.datasets import Dataset, Prompt
from tokenway_tools.bench.load.offering import Run, Shape, arrival_times, offer
from tokenway_tools.bench.load.progress import progress_bar
from tokenway_tools.bench.results import result_file
from tokenway_tools.bench.results.display import print_serving
from tokenway_tools.bench.results.summary import Result, summarize
from tokenway_tools.cli.open_files import raise_open_file_limit
from tokenway_tools.redaction import redacted
from tokenway_worker.checkpoint import files as checkpoint
from tokenway_worker.checkpoint.text_assets import read_tokenizer

_DATABASE_METRICS = [
    f"{kind}_{name}_ms"
    for name in ("ttft", "tpot", "itl")
    for kind in ("median", "mean", "std", "p99")
]


def run(args: argparse.Namespace) -> None:
    raise_open_file_limit()
    args.metadata = dict(args.metadata)
    result, path = uvloop.run(_measure(args))
    if path:
        metrics = {name: [result[name]] for name in _DATABASE_METRICS if name in result}
        result_file.save(path, result, args, metrics)
    print_serving(result)
    if result["partial"]:
        raise KeyboardInterrupt
    if "sweep" in result and result["best"] is None:
        raise ServiceError("no point of the sweep met the goal")
    if result["failed"]:
        raise ServiceError(f"{result['failed']} of {args.num_prompts} requests failed")


async def _measure(args: argparse.Namespace) -> tuple[Result, Path | None]:
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((client := new_client(args)).close)
        args.model = args.model or await client.first_model()
        if path := _result_path(args):
            result_file.check_output(path)
        dataset = Dataset(args, _find_tokenizer(args), as_text=args.backend == "openai-chat")
        session = _Session(args, client, dataset, termination_event())
        head = {
            "date": result_file.timestamp(),
            "backend": args.backend,
            "label": args.label,
            "model_id": args.model,
            "tokenizer_id": args.tokenizer or args.model,
            "num_prompts": args.num_prompts,
        }
        return redacted(args.metadata) | head | await session.measure_all(), path


class _Session:
    def __init__(
        self, args: argparse.Namespace, client: BenchClient, dataset: Dataset, stop: asyncio.Event
    ) -> None:
        self._args, self._client, self._dataset, self._stop = args, client, dataset, stop
        self._shape = Shape(args.request_rate, args.burstiness, args.max_concurrency, args.timeout)
        sampling = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k")}
        self._options: dict[str, Any] = {name: v for name, v in sampling.items() if v is not None}
        self._options["model"] = args.served_model_name or args.model
        if args.ignore_eos or dataset.is_made_up:
            self._options["ignore_eos"] = True
        if args.check_determinism:
            self._options.setdefault("temperature", 0)

    async def measure_all(self) -> Result:
        args, shape = self._args, self._shape
        if args.num_warmups:
            await self._offer(
                self._dataset.draw(args.num_warmups), dataclasses.replace(shape, rate=float("inf"))
            )
        shapes = [
            dataclasses.replace(shape, concurrency=each) for each in args.sweep_concurrency or ()
        ]
        shapes += [dataclasses.replace(shape, rate=each) for each in args.sweep_rate or ()]
        if not shapes:
            return await self._measure_point(shape)
        points: list[Result] = []
        while len(points) < len(shapes) and not (points and self._stop.is_set()):
            points.append(await self._measure_point(shapes[len(points)]))
        within = [
            index
            for index, point in enumerate(points)
            if not (point["failed"] or point["partial"])
            and (not args.goodput or point["goodput_share"] >= args.sweep_attainment)
        ]
        best = max(
            within,
            key=lambda n: points[n]["output_throughput"] or points[n]["request_throughput"],
            default=None,
        )
        return points[best or 0] | {"sweep": points, "best": best, "partial": self._stop.is_set()}

    async def _measure_point(self, shape: Shape) -> Result:
        prompts = self._dataset.draw(self._args.num_prompts)
        loaded = await self._offer(prompts, shape)
        result = summarize(loaded, shape, self._args)
        result["first_failure"] = next(
            (m.detail for m in loaded.measurements if m and m.failure), None
        )
        if (count := self._args.check_determinism) and not self._stop.is_set():
            alone = await self._offer(prompts[:count], Shape(concurrency=1, timeout=shape.timeout))
            pairs = zip(loaded.measurements, alone.measurements, strict=False)
            equal = [
                _answer(a) == _answer(b)
                for a, b in pairs
                if a and b and not (a.failure or b.failure)
            ]
            result["determinism"] = {"checked": len(equal), "equal": sum(equal)}
        return result

    async def _offer(self, prompts: list[Prompt], shape: Shape) -> Run:
        async def send(index: int, into: Measurement) -> None:
            seed = {"seed": self._args.seed + index} if self._args.check_determinism else {}
            await self._client.send(prompts[index], self._options | seed, into)

        arrivals = list(arrival_times(len(prompts), shape, self._args.seed))
        with progress_bar(len(prompts), self._args.disable_tqdm) as advance:
            return await offer(send, arrivals, shape, self._stop, advance)


def _answer(measurement: Measurement) -> tuple[str, int | None]:
    return "".join(measurement.texts), measurement.output_tokens


def _result_path(args: argparse.Namespace) -> Path | None:
    if not (args.save_result or args.save_detailed or args.result_dir or args.result_filename):
        return None
    cap = f"-concurrency{args.max_concurrency}" if args.max_concurrency else ""
    model = args.model.rstrip("/").rpartition("/")[2]
    kind = f"{args.label or args.backend}-{args.request_rate}qps{cap}"
    usual = f"{kind}-{model}-{result_file.timestamp()}.json"
    return Path(args.result_dir or "", args.result_filename or re.sub(r"[^\w.+-]", "_", usual))


def _find_tokenizer(args: argparse.Namespace) -> Tokenizer | None:
    source = args.tokenizer or args.model
    # A bare name is a server's own, and no use to ask the Hub about.
    if args.dataset_name == "custom" or not (
        args.tokenizer or "/" in source or Path(source).is_dir()
    ):
        return None
    try:
        return read_tokenizer(checkpoint.locate(source, ["tokenizer.json"]) / "tokenizer.json")[1]
    except (ConfigError, ServiceError) as error:
        if args.tokenizer:
            raise
        print(f"note: going on without a tokenizer: {error}", file=sys.stderr)
        return None

"""Kills workers and routers under load, and checks every answer against the same request alone.

The model has SmolLM2's tokenizer and two layers of random weights, so that the run is short.
"""

import argparse
import asyncio
import itertools
import json
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.processes import Process, Processes, wait_for
from benchmarks.workloads import SMALL
from tokenway import Answer, AsyncClient, Client, TokenwayError
from tokenway_tools.tables import print_table

_SHAPE = {"num_hidden_layers": 2, "hidden_size": 72, "intermediate_size": 128}
_WORKER = ("--load-format", "dummy", "--hf-overrides", json.dumps(_SHAPE), "--num-threads", 1)
_FAULTS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL)
_USERS, _KINDS = 16, 100
_MEMORY_SLACK = 1.1


def _options(number: int) -> dict[str, Any]:
    words = random.Random(number).choices(
        ["red", "fox", "산", "runs", "🙂", "over"], k=5 + number % 50
    )
    schema = {
        "type": "array",
        "items": {"type": "string", "maxLength": 40},
        "minItems": 6,
        "maxItems": 6,
    }
    extras: list[dict[str, Any]] = [
        {"top_p": 0.9, "repetition_penalty": 1.2, "presence_penalty": 0.5},
        {"stop": ["ing the", "tions"], "min_tokens": 30, "top_k": 500},
        {"json_schema": schema},
        {"temperature": 0, "frequency_penalty": 1, "logprobs": 2},
    ]
    chat = [{"role": "user", "content": " ".join(words)}]
    return {
        "input": chat,
        "seed": number,
        "max_tokens": 60 + number,
        **extras[number % len(extras)],
    }


def _essence(answer: Answer) -> object:
    return (
        answer.text,
        answer.token_ids,
        answer.logprobs,
        answer.finish_reason,
        answer.usage.completion_tokens,
    )


def _wait_for_all(routers: list[Process], workers: int) -> None:
    for router in routers:
        with Client(router.wait_until_ready().grpc) as client:
            wait_for(lambda client=client: client.list_models()[0].ready_workers == workers)  # type: ignore[misc]


async def _until_busy(victim: Process, routers: list[Process]) -> None:
    """So that the fault lands on answers that are under way."""
    async with AsyncClient((victim if victim in routers else routers[0]).grpc) as client:
        while True:
            if victim in routers:
                held = (await client.list_models())[0].ongoing_requests
            else:
                held = sum(
                    w.load.running for w in await client.list_workers() if w.address == victim.grpc
                )
            if held >= 3:
                return
            await asyncio.sleep(0.01)


async def _run(
    routers: list[Process], workers: list[Process], requests: int, faults: int
) -> Counter[str]:
    """The first router and the first worker are spared, so that a leak would show in them."""
    counts, numbers = Counter[str](), itertools.count()
    async with AsyncClient(routers[0].grpc) as client:
        alone = [_essence(await client.generate(**_options(n))) for n in range(_KINDS)]

    async def ask(until_requests: int, until_faults: int) -> None:
        while counts["requests"] < until_requests or counts["faults"] < until_faults:
            counts["requests"] += 1
            kind = next(numbers) % _KINDS
            async with AsyncClient(
                [router.grpc for router in random.sample(routers, len(routers))]
            ) as client:
                try:
                    answer = await client.generate(**_options(kind), timeout=120)
                except TokenwayError as error:
                    counts["lost"] += 1
                    print(error, file=sys.stderr)
                    continue
            counts["different"] += _essence(answer) != alone[kind] or not answer.reproducible
            counts["moved to another worker"] += answer.migration_count > 0

    async def disturb() -> None:
        victims = itertools.cycle([workers[1], routers[1], workers[2], routers[1]])
        for victim, fault in zip(
            victims, itertools.islice(itertools.cycle(_FAULTS), faults), strict=False
        ):
            await _until_busy(victim, routers)
            victim.signal(fault)
            await asyncio.to_thread(victim.popen.wait)
            victim.start()
            await asyncio.to_thread(_wait_for_all, routers, len(workers))
            counts["faults"] += 1
            counts[f"{'routers' if victim in routers else 'workers'} ended by {fault.name}"] += 1

    await asyncio.gather(*(ask(3 * _KINDS, 0) for _ in range(_USERS)))
    counts["requests"] = 0
    steady = {"router": psutil.Process(routers[0].pid), "worker": psutil.Process(workers[0].pid)}
    before = {name: process.memory_info().rss for name, process in steady.items()}
    await asyncio.gather(disturb(), *(ask(requests, faults) for _ in range(_USERS)))
    await asyncio.sleep(1)
    for name, process in steady.items():
        counts[f"{name} MB before"], after = before[name] // 10**6, process.memory_info().rss
        counts[f"{name} MB after"] = after // 10**6
        counts["leaks"] += after > _MEMORY_SLACK * before[name]
    for router in routers:
        async with AsyncClient(router.grpc) as client:
            loads = [worker.load for worker in await client.list_workers()]
            counts["leaks"] += sum(load.used_blocks + load.running + load.waiting for load in loads)
            counts["leaks"] += (await client.list_models())[0].ongoing_requests
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="at least (1000)")
    parser.add_argument("--faults", type=int, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        workers = [
            processes.worker(SMALL, *_WORKER, "--num-gpu-blocks-override", 256) for _ in range(3)
        ]
        routers = [
            processes.router([w.grpc for w in workers], "--drain-timeout", 0) for _ in range(2)
        ]
        _wait_for_all(routers, len(workers))
        counts = uvloop.run(
            asyncio.wait_for(_run(routers, workers, args.requests, args.faults), 1800)
        )
    counts.update(dict.fromkeys(("lost", "different", "leaks"), 0))
    print_table(("Count", "Value"), counts.items())
    if not counts["moved to another worker"]:
        sys.exit("no fault landed on a running answer")
    sys.exit(bool(counts["lost"] or counts["different"] or counts["leaks"]))


if __name__ == "__main__":
    main()

"""Kills, freezes and rolls a fleet under load, and checks every answer.

Each must equal the answer that the same request got alone, on the version that it names.
"""

import argparse
import asyncio
import itertools
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from benchmarks.chaos_fleet import MODEL, WORDS, ChaosFleet
from benchmarks.processes import Processes
from tokenway import AsyncClient, TokenwayError
from tokenway.client.request import GenerateOptions
from tokenway_tools.tables import print_table

_USERS = 32
_KINDS = 100
_REQUESTS_PER_CLIENT = 10
_REQUEST_SECONDS = 300
_RUN_SECONDS = 3600
_MEMORY_SLACK = 1.1
_SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 8}, "minItems": 4}
_SETTINGS: list[GenerateOptions] = [
    {"top_p": 0.9, "repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"stop": ["x the", "og"], "min_tokens": 10, "top_k": 50},
    {"json_schema": _SCHEMA},
    {"temperature": 0, "frequency_penalty": 1, "logprobs": 2},
]

Fault = Callable[[], Awaitable[None]]


class Result(NamedTuple):
    fingerprint: str
    content: object
    """All of the answer that no fault may change."""
    has_moved: bool = False


async def _ask(client: AsyncClient, http: aiohttp.ClientSession, kind: int, model: str) -> Result:
    """One kind in ten is an HTTP call with four choices, and the others use gRPC."""
    words = random.Random(kind).choices(WORDS, k=5 + kind % 50)
    chat = [{"role": "user", "content": " ".join(words)}]
    max_tokens = 12 + kind // 3
    if kind % 10 == 9:
        body = {"model": model, "messages": chat, "seed": kind, "max_tokens": max_tokens, "n": 4}
        async with http.post("/v1/chat/completions", json=body) as reply:
            reply.raise_for_status()
            completion = await reply.json()
        return Result(completion["system_fingerprint"], completion["choices"])
    options = _SETTINGS[kind % len(_SETTINGS)].copy()
    options.update({"model": model, "seed": kind, "max_tokens": max_tokens})
    answer = await client.generate(chat, timeout=_REQUEST_SECONDS, **options)
    content = {
        "version": answer.version,
        "text": answer.text,
        "token_ids": answer.token_ids,
        "logprobs": answer.logprobs,
        "finish_reason": answer.finish_reason,
        "completion_tokens": answer.usage.completion_tokens,
        "reproducible": answer.reproducible,
    }
    return Result(answer.fingerprint, content, has_moved=answer.migration_count > 0)


class Load:
    """Users who each send one request after another, and count what becomes of them."""

    def __init__(self, fleet: ChaosFleet, http: aiohttp.ClientSession) -> None:
        self.counts = Counter(dict.fromkeys(("requests", "lost", "different", "moved"), 0))
        self.by_fingerprint: Counter[str] = Counter()
        self.is_stopping = False
        self._fleet = fleet
        self._http = http
        self._alone: dict[tuple[str, int], object] = {}
        self._numbers = itertools.count()
        self._open: set[int] = set()

    async def record_answers_alone(self) -> None:
        other = self._fleet.start_other_version()
        await self._fleet.until_ready(other)
        async with AsyncClient(self._fleet.routers[0].grpc) as client:
            (model,) = await client.list_models()
            for version, kind in itertools.product(model.versions, range(_KINDS)):
                result = await _ask(client, self._http, kind, f"{MODEL}@{version.id}")
                self._alone[result.fingerprint, kind] = result.content
        await self._fleet.end(other, signal.SIGTERM)

    async def run_user(self) -> None:
        targets = [router.grpc for router in self._fleet.routers]
        while not self.is_stopping:
            async with AsyncClient(random.sample(targets, len(targets))) as client:
                for _ in range(_REQUESTS_PER_CLIENT):
                    await self._ask_and_check(client)

    async def until_count(self, requests: int) -> None:
        while self.counts["requests"] < requests:
            await asyncio.sleep(0.05)

    async def until_open_requests_end(self) -> None:
        were_open = set(self._open)
        while were_open & self._open:
            await asyncio.sleep(0.05)

    async def _ask_and_check(self, client: AsyncClient) -> None:
        number = next(self._numbers)
        kind = number % _KINDS
        self._open.add(number)
        try:
            result = await _ask(client, self._http, kind, MODEL)
        except (TokenwayError, aiohttp.ClientError, TimeoutError) as error:
            self.counts["lost"] += 1
            print(f"request {number} was lost: {error}", file=sys.stderr)
            return
        finally:
            self._open.remove(number)
            self.counts["requests"] += 1
        self.by_fingerprint[result.fingerprint] += 1
        self.counts["moved"] += result.has_moved
        if result.content != self._alone.get((result.fingerprint, kind)):
            self.counts["different"] += 1
            print(f"request {number} differs from its answer alone", file=sys.stderr)


def _faults(fleet: ChaosFleet, load: Load) -> dict[str, Fault]:
    return {
        "kill a worker": lambda: fleet.restart_worker(signal.SIGKILL),
        "kill a router": lambda: fleet.restart_router(signal.SIGKILL),
        "roll to the other version": fleet.roll,
        "freeze a worker": lambda: fleet.freeze_worker(load.until_open_requests_end),
        "lose all workers": fleet.restart_all_workers,
        "drain a router": lambda: fleet.restart_router(signal.SIGTERM),
        "drain a worker": lambda: fleet.restart_worker(signal.SIGTERM),
        "freeze a router": lambda: fleet.freeze_router(load.until_open_requests_end),
        "roll back": fleet.roll,
    }


async def _disturb(fleet: ChaosFleet, load: Load, requests: int, count: int | None) -> int:
    """Spread the faults over the requests, and return how many there were."""
    faults = _faults(fleet, load)
    names = list(itertools.islice(itertools.cycle(faults), count or len(faults)))
    began = time.monotonic()
    for index, name in enumerate(names):
        await load.until_count(index * requests // len(names))
        done = load.counts["requests"]
        print(f"{time.monotonic() - began:4.0f} s, {done:,} requests: {name}", file=sys.stderr)
        await faults[name]()
        await fleet.until_ready()
    await load.until_count(requests)
    return len(names)


async def _count_leftovers(fleet: ChaosFleet) -> int:
    """The requests and KV blocks that are still held when the load has ended."""
    await asyncio.sleep(1)  # An idle worker reports twice a second.
    count = 0
    for router in fleet.routers:
        async with AsyncClient(router.grpc) as client:
            for worker in await client.list_workers():
                count += worker.load.used_blocks + worker.load.running + worker.load.waiting
            count += (await client.list_models())[0].ongoing_requests
    return count


async def _run(fleet: ChaosFleet, requests: int, faults: int | None) -> Counter[str]:
    spared = psutil.Process(fleet.routers[0].pid)
    async with aiohttp.ClientSession(fleet.routers[0].http) as http:
        load = Load(fleet, http)
        counts = load.counts
        await load.record_answers_alone()
        async with asyncio.TaskGroup() as users:
            for _ in range(_USERS):
                users.create_task(load.run_user())
            await load.until_count(5 * _KINDS)
            counts["router MB before"] = spared.memory_info().rss // 10**6
            counts["faults"] = await _disturb(fleet, load, requests, faults)
            load.is_stopping = True
    counts["router MB after"] = spared.memory_info().rss // 10**6
    counts["leaks"] = await _count_leftovers(fleet)
    counts["leaks"] += counts["router MB after"] > _MEMORY_SLACK * counts["router MB before"]
    for fingerprint, count in load.by_fingerprint.items():
        counts[f"answers with fingerprint {fingerprint}"] = count
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000, help="at least (default: 20000)")
    parser.add_argument("--faults", type=int, help="default: one of each kind")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        fleet = ChaosFleet(processes, Path(folder))
        counts = uvloop.run(asyncio.wait_for(_run(fleet, args.requests, args.faults), _RUN_SECONDS))
    print_table(("Count", "Value"), counts.items())
    if not counts["moved"]:
        sys.exit("no fault landed on a running answer")
    sys.exit(bool(counts["lost"] or counts["different"] or counts["leaks"]))


if __name__ == "__main__":
    main()

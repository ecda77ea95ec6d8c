"""Workers with no model, which make one token a request a step. Arguments: SECONDS PORT..."""

import asyncio
import itertools
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import uvloop

from benchmarks.workloads import SMALL
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.link import worker_pb2 as link
from tokenway_common.service.lifecycle import termination_event
from tokenway_common.service.logs import configure_logging
from tokenway_worker.checkpoint import files as checkpoint
from tokenway_worker.checkpoint.text_assets import load_text_assets
from tokenway_worker.engines.interface import Ending, Engine, Scheduled, Updates
from tokenway_worker.service.admission import QueueLimits
from tokenway_worker.service.app import Worker, WorkerSettings


@dataclass(slots=True)
class _Progress:
    length: int
    position: int = 0


class PacedEngine:
    def __init__(self, assets: link.TextAssets, step_seconds: float) -> None:
        self._assets = assets
        self._step_seconds = step_seconds
        self._active: dict[int, _Progress] = {}
        self._has_work = asyncio.Event()

    def describe(self) -> tuple[link.Description, link.TextAssets]:
        description = link.Description(
            model_names=[SMALL],
            weights_digest="none",
            vocab_size=49152,
            block_size=16,
            max_running=4096,
            max_model_len=2**17,
            max_request_tokens=2**17,
        )
        return description, self._assets

    async def start(self, request_id: int, job: link.Job) -> None:
        self._active[request_id] = _Progress(job.max_tokens)
        self._has_work.set()

    def cancel(self, request_id: int) -> None:
        self._active.pop(request_id, None)

    async def updates(self) -> AsyncIterator[Updates]:
        for step in itertools.count(1):
            await self._has_work.wait()
            began = time.monotonic()
            yield self._step(step)
            if self._active:
                await asyncio.sleep(began + self._step_seconds - time.monotonic())
            else:
                self._has_work.clear()

    async def close(self) -> None:
        self._active.clear()

    def _step(self, step: int) -> Updates:
        updates = Updates(step)
        for request_id, progress in list(self._active.items()):
            if progress.position == 0:
                updates.scheduled.append(Scheduled(request_id, cached_tokens=0))
            token_id = 1000 + (request_id + 37 * progress.position) % 30_000
            updates.tokens.add(request_id, token_id, progress.position)
            progress.position += 1
            if progress.position == progress.length:
                updates.endings.append(Ending(request_id, pb.FINISH_REASON_LENGTH))
                del self._active[request_id]
        return updates


async def _serve(step_seconds: float, ports: list[int]) -> None:
    assets = load_text_assets(checkpoint.locate(SMALL, checkpoint.TEXT_FILES), {}, EngineOptions())

    async def load() -> Engine:
        return PacedEngine(assets, step_seconds)

    stop = termination_event()
    async with asyncio.TaskGroup() as workers:
        for port in ports:
            worker = Worker(WorkerSettings(port=port, queue=QueueLimits(tokens=2**30)))
            await worker.listen()
            workers.create_task(worker.serve(load, stop))


if __name__ == "__main__":
    configure_logging("worker")
    uvloop.run(_serve(float(sys.argv[1]), [int(port) for port in sys.argv[2:]]))

"""Model names: which exist, and what stands behind each."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from grpc import StatusCode

from tokenway.errors import (
    TokenwayError,
    invalid,
    quoted,
    unavailable,
)
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_router.models.version import ModelVersion
from tokenway_router.pool.pool import Pool
from tokenway_router.settings import RouterSettings

Found = TypeVar("Found")


def no_worker(name: str, seconds: float) -> TokenwayError:
    return unavailable(f"no worker has served {name} for {seconds:g} seconds")


def other_weights(name: str) -> TokenwayError:
    message = f"the workers of {name} now have other weights, so this answer cannot continue"
    return TokenwayError(StatusCode.FAILED_PRECONDITION, message)


class Catalog:
    def __init__(self, settings: RouterSettings, pool: Pool) -> None:
        self.ongoing: Counter[str] = Counter()
        self._settings, self._pool = settings, pool
        self._declared = {model.served_name: model for model in settings.models}
        self._undeclared = ModelConfig(model="undeclared")
        self._changed = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """With declared models a router is ready at once: its requests are what start workers."""
        return bool(self._declared) or any(not w.draining for w in self._pool.workers.values())

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def wait_seconds(self, name: str) -> float:
        is_cold = name in self._declared and not self._pool.serving(name)
        return self._settings.cold_start_seconds if is_cold else self._settings.worker_wait_seconds

    async def name_for(self, asked: str, is_resume: bool = False) -> str:
        """The first name of the model that a client means."""
        seconds = self._settings.worker_wait_seconds
        if name := await self._wait_for(lambda: self._match(asked, is_resume), seconds):
            return name
        raise unavailable("no worker has connected; `tokenway status` shows why")

    async def served(self, name: str, weights: str = "") -> ModelVersion:
        """Waits a bounded time for a worker."""
        seconds = self.wait_seconds(name)
        if not (workers := await self._wait_for(lambda: self._pool.serving(name), seconds)):
            raise no_worker(name, seconds)
        if weights:
            workers = [each for each in workers if each.description.weights_digest == weights]
            if not workers:
                raise other_weights(name)
        # While two versions share a name, this choice spreads requests over both.
        worker = min(workers, key=lambda each: (each.requests, each.last_chosen))
        config = self._declared.get(name, self._undeclared)
        return ModelVersion(name, worker.description, worker.text, config)

    def list_models(self) -> list[pb.Model]:
        live = {name for w in self._pool.workers.values() for name in w.description.model_names}
        return [self._describe(name) for name in sorted(live | self._declared.keys())]

    async def _wait_for(self, look: Callable[[], Found], seconds: float) -> Found:
        if not (found := look()):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not (found := look()):
                        await self._changed.wait()
        return found

    def _match(self, asked: str, is_resume: bool) -> str | None:
        """None while the router may yet hear of it."""
        seen = self._pool.seen_names
        if asked in self._declared:
            return asked
        if asked in seen:
            return seen[asked]
        live = {worker.description.model_names[0] for worker in self._pool.workers.values()}
        names = sorted((live | self._declared.keys()) or set(seen.values()))
        if not names or is_resume:
            return None
        if asked:
            message = f"the model {quoted(asked)} is not served; there is: {', '.join(names)}"
            raise TokenwayError(StatusCode.NOT_FOUND, message)
        if len(names) > 1:
            raise invalid(f"model must be one of: {', '.join(names)}", field="model")
        return names[0]

    def _describe(self, name: str) -> pb.Model:
        workers, first_name = self._pool.serving(name), self._pool.seen_names.get(name, name)
        model = pb.Model(
            name=name, ready_workers=len(workers), ongoing_requests=self.ongoing[first_name]
        )
        if workers:
            config, worker = (
                self._declared.get(first_name, self._undeclared),
                workers[0].description,
            )
            served = ModelVersion(name, worker, workers[0].text, config)
            model.default_sampling.CopyFrom(served.default_sampling())
            model.max_model_len, model.vocab_size = worker.max_model_len, worker.vocab_size
            model.max_logprobs = worker.max_logprobs
        return model

"""A client's open call: its generations, and the events that wait to be written to it."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Self

from grpc import StatusCode

from tokenway.errors import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.access.tenants import Tenant
from tokenway_router.requests.generation import Generation, Services
from tokenway_router.settings import TICK_SECONDS, RouterSettings

CANCELLED = TokenwayError(StatusCode.CANCELLED, "cancelled by the client")


def new_request_id() -> str:
    return secrets.token_hex(12)


class Call:
    """Leaving its `with` block cancels what still runs."""

    def __init__(
        self, services: Services, tenant: Tenant, on_close: Callable[["Call"], None]
    ) -> None:
        self.generations: dict[str, Generation] = {}
        """By request id, until their last event has been collected."""
        self._services, self._tenant, self._on_close = services, tenant, on_close
        self._ready: dict[Generation, None] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._is_woken = False
        self._quiet_ticks = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.fail_all(CANCELLED)
        self.generations.clear()
        self._ready.clear()
        self._on_close(self)

    def submit(
        self, request: pb.GenerateRequest, timeout: float | None = None, traceparent: str = ""
    ) -> Generation:
        generation = Generation(self._services, request, self._tenant, traceparent, self._notify)
        self.generations[request.request_id] = generation
        generation.begin(request, timeout)
        return generation

    async def collect(self) -> pb.GenerateManyResponse:
        """The events that are waiting. None at all means that it is time for a heartbeat."""
        if not (self._ready or self._is_woken):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        ready, self._ready, self._is_woken, self._quiet_ticks = self._ready, {}, False, 0
        batch = pb.GenerateManyResponse()
        events = batch.responses
        for generation in ready:
            generation.take(events)
            if generation.has_ended:
                del self.generations[generation.request_id]
        return batch

    def wake(self) -> None:
        self._is_woken = True
        if self._waiter:
            if not self._waiter.done():
                self._waiter.set_result(None)
            self._waiter = None

    def fail_all(self, error: TokenwayError) -> None:
        for generation in list(self.generations.values()):
            generation.fail(error)

    def tick(self, settings: RouterSettings) -> None:
        self._quiet_ticks += 1
        quiet = self._quiet_ticks * TICK_SECONDS
        if self._waiter:
            if quiet >= settings.heartbeat_seconds:
                self.wake()
        elif self._ready and quiet > settings.slow_reader_seconds:
            self._quiet_ticks = 0
            cause = f"the client has not read for {settings.slow_reader_seconds:g} seconds"
            for generation in list(self.generations.values()):
                generation.discard(TokenwayError(StatusCode.DEADLINE_EXCEEDED, cause))

    def _notify(self, generation: Generation) -> None:
        self._ready[generation] = None
        if self._waiter:
            self.wake()

"""`WorkerService`: the streams that routers open."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from tokenway_common.link import worker_pb2 as link
from tokenway_common.link import worker_pb2_grpc
from tokenway_worker.service.dispatcher import Dispatcher, RouterLink

SERVICE_NAME = link.DESCRIPTOR.services_by_name["WorkerService"].full_name
_CHUNK_BYTES = 2**20

Context = grpc.aio.ServicerContext[Any, Any]


class WorkerService(worker_pb2_grpc.WorkerServiceServicer):
    """Listens while the engine loads, for the sake of probes, and refuses routers until then."""

    def __init__(self) -> None:
        self.dispatcher: Dispatcher | None = None
        self._readers: set[asyncio.Task[None]] = set()

    async def Run(self, _commands: object, context: Context) -> None:
        dispatcher = await self._loaded(context)
        router = dispatcher.connect()
        # Never cancelled: its pending read ends with the call, and grpc.aio would leak it.
        self._readers.add(
            reader := asyncio.create_task(_read_commands(dispatcher, router, context))
        )
        reader.add_done_callback(self._readers.discard)
        try:
            is_last = False
            while not is_last:
                messages = await router.outbox.take()
                is_last = router.outbox.closed
                for message in messages:
                    message.load.CopyFrom(dispatcher.load())
                    message.draining, message.step = dispatcher.draining, dispatcher.step
                    await context.write(message)
        except grpc.aio.BaseError:
            pass  # The router has gone.
        finally:
            dispatcher.disconnect(router)

    async def DownloadAssets(
        self, request: link.DownloadAssetsRequest, context: Context
    ) -> AsyncIterator[link.DownloadAssetsResponse]:
        dispatcher = await self._loaded(context)
        if request.digest != dispatcher.description.assets_digest:
            await context.abort(grpc.StatusCode.NOT_FOUND, "this worker has other assets")
        for start in range(0, len(dispatcher.assets), _CHUNK_BYTES):
            yield link.DownloadAssetsResponse(chunk=dispatcher.assets[start : start + _CHUNK_BYTES])

    async def _loaded(self, context: Context) -> Dispatcher:
        if self.dispatcher is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is loading its model")
        assert self.dispatcher
        return self.dispatcher


async def _read_commands(dispatcher: Dispatcher, router: RouterLink, context: Context) -> None:
    try:
        with contextlib.suppress(grpc.aio.BaseError):
            while isinstance(commands := await context.read(), link.RunRequest):
                for start in commands.starts:
                    dispatcher.start(router, start)
                for link_id in commands.cancels:
                    dispatcher.cancel(router, link_id)
    finally:
        dispatcher.disconnect(router)

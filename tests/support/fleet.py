"""Routers and workers in the test's own event loop, on real loopback sockets."""

import asyncio
import contextlib

from tokenway import AsyncClient
from tokenway.transport import open_async_channel
from tokenway.v1 import inference_pb2_grpc
from tokenway_router.app import RouterServer
from tokenway_router.pool.discovery import resolve_with_system
from tokenway_router.settings import RouterSettings
from tokenway_worker.service.app import Worker, WorkerSettings


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


class RunningWorker:
    def __init__(self, engine, settings):
        self.engine, self.stop = engine, asyncio.Event()
        self._worker = Worker(settings)

    async def start(self):
        async def load():
            return self.engine

        await self._worker.listen()
        self.address = self._worker.address
        self.task = asyncio.create_task(self._worker.serve(load, self.stop))
        await until(lambda: self.dispatcher)

    @property
    def dispatcher(self):
        return self._worker.service.dispatcher

    async def kill(self):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)


class Fleet(contextlib.AsyncExitStack):
    async def worker(self, engine, **settings):
        worker = RunningWorker(engine, WorkerSettings(**{"port": 0} | settings))
        await worker.start()
        self.push_async_callback(worker.kill)
        return worker

    async def router(self, *workers, joined=None, resolve=resolve_with_system, **settings):
        addresses = [getattr(worker, "address", worker) for worker in workers]
        settings = RouterSettings(addresses, **{"grpc_port": 0, "http_port": 0} | settings)
        server = await self.enter_async_context(RouterServer(settings, resolve))
        wanted = len(workers) if joined is None else joined
        await until(lambda: len(server.router.pool.workers) >= wanted)
        server.url = f"http://{server.http_address}"
        return server

    def client(self, *routers, **options):
        client = AsyncClient([getattr(r, "grpc_address", r) for r in routers], **options)
        self.push_async_callback(client.close)
        return client

    def stub(self, router):
        channel = open_async_channel(getattr(router, "grpc_address", router))
        self.push_async_callback(channel.close)
        return inference_pb2_grpc.InferenceServiceStub(channel)

    def openai(self, router, **options):
        import openai

        settings = {"base_url": f"{router.url}/v1", "api_key": "none", "max_retries": 0} | options
        self.push_async_callback((client := openai.AsyncOpenAI(**settings)).close)
        return client

    async def http(self, router, **options):
        import aiohttp

        return await self.enter_async_context(aiohttp.ClientSession(router.url, **options))

    async def serving(self, *engines, **settings):
        """A client of one router with these engines. It has `server` and `workers` attached."""
        workers = [await self.worker(engine) for engine in engines]
        server = await self.router(*workers, **settings)
        client = self.client(server)
        client.server, client.workers = server, workers
        return client


def is_at_baseline(server, *workers):
    router = server.router
    views = router.pool.workers.values()
    in_router = (
        router.services.quotas.total,
        sum(router.catalog.ongoing.values()),
        len(router.placer.queue),
        len(router.calls),
        *(len(view.listeners) + len(view.coming) + view.pending_tokens for view in views),
    )
    loads = [worker.dispatcher.load() for worker in workers]
    return not any(in_router) and not any(n.running or n.waiting or n.used_blocks for n in loads)

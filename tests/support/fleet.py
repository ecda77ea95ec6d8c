"""Routers and workers in the test's own event loop, on real loopback sockets."""

import asyncio
import contextlib
import dataclasses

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


async def events(stub, request):
    """All events of one `Generate` call."""
    return [event async for event in stub.Generate(request)]


async def read_tokens(stream, count):
    while len(stream.answer.token_ids) < count:
        await anext(stream)
    return stream


async def rest_of(stream):
    async for _ in stream:
        pass
    return stream.answer


def errors_of(tasks):
    """The exceptions of those tasks that have failed so far."""
    return [task.exception() for task in tasks if task.done() and task.exception()]


class RunningWorker:
    """Setting `stop` is a SIGTERM, and `kill` a SIGKILL."""

    def __init__(self, engine, settings):
        self.engine = engine
        self.stop = asyncio.Event()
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

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    async def kill(self):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)


class Fleet(contextlib.AsyncExitStack):
    """Starts services and clients, and ends them all. A later worker is of a newer version."""

    async def worker(self, engine, **settings):
        worker = RunningWorker(engine, WorkerSettings(**{"port": 0} | settings))
        await worker.start()
        self.push_async_callback(worker.kill)
        return worker

    async def router(self, *workers, joined=None, resolve=resolve_with_system, **settings):
        """A router, once `joined` workers have connected. By default that is all of them."""
        settings = {"grpc_port": 0, "http_port": 0} | settings
        server = RouterServer(RouterSettings(_addresses(workers), **settings), resolve)
        await self.enter_async_context(server)
        wanted = len(workers) if joined is None else joined
        await until(lambda: len(server.router.pool.workers) >= wanted)
        server.url = f"http://{server.http_address}"
        return server

    def client(self, *routers, **options):
        targets = [getattr(router, "grpc_address", router) for router in routers]
        client = AsyncClient(targets, **options)
        self.push_async_callback(client.close)
        return client

    def stub(self, router):
        channel = open_async_channel(getattr(router, "grpc_address", router))
        self.push_async_callback(channel.close)
        return inference_pb2_grpc.InferenceServiceStub(channel)

    def openai(self, router, **options):
        import openai

        settings = {"base_url": f"{router.url}/v1", "api_key": "none", "max_retries": 0} | options
        client = openai.AsyncOpenAI(**settings)
        self.push_async_callback(client.close)
        return client

    async def http(self, router, **options):
        import aiohttp

        return await self.enter_async_context(aiohttp.ClientSession(router.url, **options))

    async def serving(self, *engines, **settings):
        """A client of one router with these engines. It has `server` and `workers` attached."""
        workers = [await self.worker(engine) for engine in engines]
        server = await self.router(*workers, **settings)
        client = self.client(server)
        client.server = server
        client.workers = workers
        return client


def _addresses(workers):
    return [getattr(worker, "address", worker) for worker in workers]


def reconfigure(server, **changes):
    """Swap these settings into a running router."""
    for name in changes.keys() & {"workers", "standby_workers"}:
        changes[name] = _addresses(changes[name])
    server.router.reconfigure(dataclasses.replace(server.router.settings, **changes))


def view_of(server, worker):
    """What the router knows of this worker, or None while it is not connected."""
    return server.router.pool.workers.get(worker.dispatcher.description.boot_id)


def choose_next(server, worker):
    """Among idle workers, the next request goes to this one."""
    for view in server.router.pool.workers.values():
        view.last_chosen = int(view is not view_of(server, worker))


def is_at_baseline(server, *workers):
    """Whether no trace of any request is left."""
    router = server.router
    if router.services.quotas.total or router.catalog.ongoing.total():
        return False
    if router.calls or router.placer.queue:
        return False
    views = router.pool.workers.values()
    if any(view.listeners or view.coming or view.pending_tokens for view in views):
        return False
    loads = [worker.dispatcher.load() for worker in workers]
    return not any(load.running or load.waiting or load.used_blocks for load in loads)

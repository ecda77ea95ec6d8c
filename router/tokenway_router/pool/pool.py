"""The workers that a router knows, and the models that they serve."""

import asyncio
import dataclasses
import functools
import weakref
from collections.abc import Callable

from tokenway.v1 import fleet_pb2
from tokenway_common.link import worker_pb2 as link
from tokenway_router.pool import discovery
from tokenway_router.pool.connection import Connection, Download
from tokenway_router.pool.worker_view import WorkerView
from tokenway_router.settings import RouterSettings
from tokenway_router.text.model_text import ModelText


class Pool:
    def __init__(
        self, settings: RouterSettings, on_change: Callable[[], None], resolve: discovery.Resolver
    ) -> None:
        self.workers: dict[str, WorkerView] = {}
        """By boot id."""
        self.seen_names: dict[str, str] = {}
        """Every name that a worker has served, with that model's first name."""
        self._settings, self._on_change = settings, on_change
        self._connections: dict[str, Connection] = {}
        self._addresses: dict[str, set[str]] = {}
        self._texts: weakref.WeakValueDictionary[str, ModelText] = weakref.WeakValueDictionary()
        self._latest_texts: dict[str, ModelText] = {}  # Spares a restarted worker the download.
        self._text_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )
        self._watchers: list[asyncio.Task[None]] = []
        for entry in settings.workers:
            if discovery.dns_name(entry):
                report = functools.partial(self._set_addresses, entry)
                watcher = discovery.watch(entry, resolve, settings.dns_seconds, report)
                self._watchers.append(asyncio.create_task(watcher))
            else:
                self._set_addresses(entry, {entry})

    def serving(self, name: str) -> list[WorkerView]:
        workers = self.workers.values()
        return [w for w in workers if not w.draining and name in w.description.model_names]

    def tick(self) -> None:
        wanted = set().union(*self._addresses.values())
        for address, connection in list(self._connections.items()):
            connection.tick()
            worker = connection.worker
            if address in wanted:
                continue
            if worker and worker.listeners:
                # Its name no longer leads to it, which is how a platform announces its end.
                worker.draining = True
            else:
                self._connections.pop(address).task.cancel()

    def describe(self) -> list[fleet_pb2.Worker]:
        connections = [c for _, c in sorted(self._connections.items()) if not c.is_duplicate]
        return [_describe(connection) for connection in connections]

    async def close(self) -> None:
        tasks = [*self._watchers, *(each.task for each in self._connections.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def join(self, description: link.Description, download: Download) -> WorkerView | None:
        digest = description.assets_digest
        async with self._text_locks.setdefault(digest, asyncio.Lock()):
            text = self._texts.get(digest) or await asyncio.to_thread(ModelText, await download())
            self._texts[digest] = self._latest_texts[description.model_names[0]] = text
        if description.boot_id in self.workers:
            return None
        worker = self.workers[description.boot_id] = WorkerView(description, text, self._on_change)
        self.seen_names |= dict.fromkeys(description.model_names, description.model_names[0])
        asyncio.get_running_loop().call_soon(self._on_change)
        return worker

    def leave(self, worker: WorkerView) -> None:
        del self.workers[worker.boot_id]
        worker.lose()
        self._on_change()

    def _set_addresses(self, entry: str, addresses: set[str]) -> None:
        self._addresses[entry] = addresses
        tls, silence = self._settings.worker_tls, self._settings.worker_silence_seconds
        if tls and not tls.server_name:
            tls = dataclasses.replace(tls, server_name=discovery.dns_name(entry))
        for address in addresses - self._connections.keys():
            self._connections[address] = Connection(address, self, tls, silence)


def _describe(connection: Connection) -> fleet_pb2.Worker:
    worker, address = connection.worker, connection.address
    if worker is None:
        state = fleet_pb2.WORKER_STATE_CONNECTING
        return fleet_pb2.Worker(address=address, state=state, last_error=connection.last_error)
    return fleet_pb2.Worker(
        address=address,
        state=fleet_pb2.WORKER_STATE_DRAINING if worker.draining else fleet_pb2.WORKER_STATE_READY,
        models=worker.description.model_names,
        boot_id=worker.boot_id,
        fingerprint=worker.fingerprint,
        engine=worker.description.engine,
        load=worker.load,
        cached_blocks=len(worker.cached),
    )

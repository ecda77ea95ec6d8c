"""Keeping a stream open to one worker address."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import grpc
import structlog

from tokenway.errors import ConfigError, printable
from tokenway.transport import ClientTls, open_async_channel
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link import worker_pb2_grpc
from tokenway_router.pool.worker_view import WorkerView
from tokenway_router.settings import TICK_SECONDS

log = structlog.get_logger()

MAX_BACKOFF_SECONDS = 1.0
_ASSET_BYTES = 256 * 2**20
_DOWNLOAD_SECONDS = 60

Download = Callable[[], Awaitable[link.TextAssets]]


class Members(Protocol):
    async def join(self, description: link.Description, download: Download) -> WorkerView | None:
        """None if this worker is already connected under another address."""

    def leave(self, worker: WorkerView) -> None: ...


class _LinkError(Exception):
    pass


class Connection:
    def __init__(
        self, address: str, members: Members, tls: ClientTls | None, silence_seconds: float
    ) -> None:
        self.address = address
        self.worker: WorkerView | None = None
        self.is_duplicate = False
        self.last_error = ""
        self._members, self._tls, self._silence_seconds = members, tls, silence_seconds
        self._call: Any = None
        self._silent_ticks = 0
        self.task = asyncio.create_task(self._run())

    def tick(self) -> None:
        """A watchdog, because grpc.aio leaks memory when a timeout cancels a pending read."""
        self._silent_ticks += 1
        if self._call is not None and self._is_silent:
            self._call.cancel()

    @property
    def _is_silent(self) -> bool:
        return self._silent_ticks * TICK_SECONDS > self._silence_seconds

    async def _run(self) -> None:
        backoff = 0.025
        while True:
            self.is_duplicate, cause = await self._try_session()
            if self.worker:
                self._drop(self.worker, cause)
                backoff = 0.025
            elif cause != self.last_error and not self.is_duplicate:
                log.debug("worker not reached", address=self.address, cause=cause)
            self.last_error = cause
            await asyncio.sleep(2 * MAX_BACKOFF_SECONDS if self.is_duplicate else backoff)
            backoff = min(MAX_BACKOFF_SECONDS / 2, 2 * backoff)

    async def _try_session(self) -> tuple[bool, str]:
        """Whether the worker is a duplicate, and why the session ended."""
        try:
            # A new channel each time reads the certificates again.
            async with open_async_channel(self.address, self._tls, internal=True) as channel:
                await self._session(worker_pb2_grpc.WorkerServiceStub(channel))
            return True, "connected under another address"
        except asyncio.CancelledError:
            if self.task.cancelling():
                if self.worker:
                    self._drop(self.worker, "the router has closed the link")
                raise
            return False, f"silent for {self._silence_seconds:g} seconds"
        except grpc.aio.AioRpcError as error:
            return False, printable(f"{error.code().name}: {error.details()}")
        except (_LinkError, ConfigError) as error:
            return False, str(error)
        except Exception as error:  # One worker's nonsense must not end the link for good.
            log.exception("link failed", address=self.address)
            return False, printable(repr(error))
        finally:
            self._call = None

    async def _session(self, stub: Any) -> None:
        self._call = call = stub.Run()
        self._silent_ticks = 0
        first = await call.read()
        if first is grpc.aio.EOF or not first.HasField("description"):
            raise _LinkError("the worker did not describe itself")
        self._call = None  # Nothing is read during a download, which has a timeout of its own.
        digest = first.description.assets_digest
        worker = await self._members.join(first.description, lambda: _download(stub, digest))
        if worker is None:
            return
        self.worker, self._call, self._silent_ticks, self.last_error = worker, call, 0, ""
        log.info("worker joined", address=self.address, model=worker.description.model_names[0])
        writer = asyncio.create_task(_write_commands(worker, call))
        try:
            message = first
            while message is not grpc.aio.EOF:
                self._silent_ticks = 0
                worker.receive(message)
                message = await call.read()
        finally:
            writer.cancel()
        raise _LinkError("the worker closed the stream")

    def _drop(self, worker: WorkerView, cause: str) -> None:
        report = log.info if worker.draining or self.task.cancelling() else log.warning
        report("worker left", address=self.address, cause=cause, requests=len(worker.listeners))
        self.worker = None
        self._members.leave(worker)


async def _write_commands(worker: WorkerView, call: Any) -> None:
    # The reader sees the same failure, and reports it.
    with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
        while True:
            await call.write(await worker.take_commands())


async def _download(stub: Any, digest: str) -> link.TextAssets:
    content = bytearray()
    request = link.DownloadAssetsRequest(digest=digest)
    async for reply in stub.DownloadAssets(request, timeout=_DOWNLOAD_SECONDS):
        content += reply.chunk
        if len(content) > _ASSET_BYTES:
            raise _LinkError(f"the tokenizer files are larger than {_ASSET_BYTES} bytes")
    if hashlib.sha256(content).hexdigest() != digest:
        raise _LinkError("the tokenizer files do not match their digest")
    return link.TextAssets.FromString(bytes(content))

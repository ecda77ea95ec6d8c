"""Keeping a stream open to one worker address."""

import asyncio
import contextlib
import enum
from collections.abc import Iterator
from typing import NoReturn, Protocol

import grpc
import structlog

from tokenway.errors import ConfigError, ServiceError, printable
from tokenway.transport import ClientTls, open_async_channel
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.worker_pb2_grpc import WorkerServiceStub
from tokenway_router.pool.text_cache import TextCache
from tokenway_router.pool.worker_view import WorkerView
from tokenway_router.text.model_text import ModelText

log = structlog.get_logger()

Stream = grpc.aio.StreamStreamCall[link.RunRequest, link.RunResponse]

MAX_BACKOFF_SECONDS = 0.5
_FIRST_BACKOFF_SECONDS = 0.025
_DUPLICATE_BACKOFF_SECONDS = 2.0
_TICK_SECONDS = 0.25
_GATHER_SECONDS = 0.002
"""Commands gather this long after a write. In a burst, a message costs more than a request does."""


class Members(Protocol):
    """What a connection needs from the pool."""

    texts: TextCache

    @property
    def silence_seconds(self) -> float: ...

    def tls_for(self, address: str) -> ClientTls | None: ...

    def join(self, address: str, first: link.RunResponse, text: ModelText) -> WorkerView | None:
        """Add a worker, unless it is already connected under another address."""

    def leave(self, worker: WorkerView) -> None: ...

    def on_tried(self) -> None:
        """The first attempt to connect has ended without a worker."""


class LinkState(enum.Enum):
    UNTRIED = enum.auto()
    """The first attempt to connect has not ended."""
    CONNECTED = enum.auto()
    DUPLICATE = enum.auto()
    """Its worker is connected under another address."""
    DOWN = enum.auto()


class Connection:
    """Connects again and again until its `task` is cancelled."""

    def __init__(self, address: str, members: Members) -> None:
        self.address = address
        self.state = LinkState.UNTRIED
        self.worker: WorkerView | None = None
        self.stub: WorkerServiceStub | None = None
        """That of the latest session."""
        self.last_error = ""
        self._members = members
        self._silent_ticks = 0
        self._watchdog: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        backoff = _FIRST_BACKOFF_SECONDS
        while True:
            cause = await self._try_session()
            was_untried = self.state is LinkState.UNTRIED
            self.state = LinkState.DOWN if cause else LinkState.DUPLICATE
            if self.worker:
                self._drop(self.worker, cause)
                backoff = _FIRST_BACKOFF_SECONDS
            elif cause and cause != self.last_error:
                log.debug("worker not reached", address=self.address, cause=cause)
            if self.task.cancelling():
                return  # grpc.aio swallows a cancellation that comes just as a connection fails.
            self.last_error = cause
            if was_untried:
                self._members.on_tried()
            await asyncio.sleep(backoff if cause else _DUPLICATE_BACKOFF_SECONDS)
            backoff = min(MAX_BACKOFF_SECONDS, 2 * backoff)

    async def _try_session(self) -> str:
        """Return why the session ended, or nothing if the worker is a duplicate."""
        try:
            # A new channel each time reads the certificates again.
            tls = self._members.tls_for(self.address)
            async with open_async_channel(self.address, tls, internal=True) as channel:
                await self._session(WorkerServiceStub(channel))
            return ""
        except asyncio.CancelledError:
            if self.task.cancelling():
                if self.worker:
                    self._drop(self.worker, "the router has closed the link")
                raise
            # It was the watchdog that cancelled the stream.
            if self.worker:
                self.worker.fell_silent = True
            return f"silent for {self._members.silence_seconds:g} seconds"
        except grpc.aio.AioRpcError as error:
            return printable(f"{error.code().name}: {error.details()}")
        except (ServiceError, ConfigError) as error:
            return str(error)
        except Exception as error:  # One worker's nonsense must not end the link for good.
            log.exception("link failed", address=self.address)
            return printable(repr(error))

    async def _session(self, stub: WorkerServiceStub) -> None:
        self.stub = stub
        stream: Stream = stub.Run()
        with self._watching(stream):
            first = await stream.read()
        if not isinstance(first, link.RunResponse) or not first.HasField("description"):
            raise ServiceError("the worker did not describe itself")
        text = await self._members.texts.get(first.description, stub)
        earlier_state = self.state
        self.state = LinkState.CONNECTED
        self.worker = self._members.join(self.address, first, text)
        if self.worker is None:
            self.state = earlier_state
            return
        self.last_error = ""
        model = self.worker.description.model_names[0]
        log.info(
            "worker joined",
            address=self.address,
            model=model,
            version=self.worker.version,
            fingerprint=self.worker.fingerprint,
        )
        await self._exchange(self.worker, stream)

    async def _exchange(self, worker: WorkerView, stream: Stream) -> NoReturn:
        writer = asyncio.create_task(_write_commands(worker, stream))
        try:
            with self._watching(stream):
                while isinstance(message := await stream.read(), link.RunResponse):
                    self._silent_ticks = 0
                    worker.receive(message)
        finally:
            writer.cancel()
        raise ServiceError("the worker closed the stream")

    @contextlib.contextmanager
    def _watching(self, stream: Stream) -> Iterator[None]:
        """Cancel the stream if it falls silent. A timeout on a read would make grpc.aio leak."""
        self._silent_ticks = 0
        self._tick(stream)
        try:
            yield
        finally:
            if self._watchdog:
                self._watchdog.cancel()

    def _tick(self, stream: Stream) -> None:
        """Cancel the stream once it has been silent for too long.

        Silence is counted in ticks, so a router that was itself frozen blames nobody.
        """
        if self._silent_ticks * _TICK_SECONDS > self._members.silence_seconds:
            stream.cancel()
            return
        self._silent_ticks += 1
        self._watchdog = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick, stream)

    def _drop(self, worker: WorkerView, cause: str) -> None:
        was_expected = worker.is_shutting_down or self.task.cancelling()
        report = log.info if was_expected else log.warning
        report("worker left", address=self.address, cause=cause, requests=len(worker.listeners))
        self.worker = None
        self._members.leave(worker)


async def _write_commands(worker: WorkerView, stream: Stream) -> None:
    # The reader sees the same failure, and reports it.
    with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
        while True:
            await stream.write(await worker.commands.take())
            await asyncio.sleep(_GATHER_SECONDS)

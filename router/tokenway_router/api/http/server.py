"""Listening for HTTP, and letting replies reach their clients before the router exits."""

import array
import asyncio
import contextlib
import fcntl
import ssl
import termios

from aiohttp import web

from tokenway.errors import ServiceError
from tokenway_common.service.addresses import join_address
from tokenway_router.api.http.application import Application

_POLL_SECONDS = 0.02


class Server:
    def __init__(self, application: Application) -> None:
        self._application = application
        self._runner = web.AppRunner(
            application.web,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=1,
        )

    async def start(self, host: str, port: int, tls: ssl.SSLContext | None) -> str:
        """Listens, and returns the address."""
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port, ssl_context=tls, backlog=4096).start()
        except OSError as error:
            await self.stop()
            raise ServiceError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        return join_address(host, self._runner.addresses[0][1])

    async def finish_replies(self, seconds: float) -> None:
        """Waits, for this long at most, until every client has received its whole reply."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._application.running_handlers or self._has_unsent_bytes():
                    await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        await self._runner.cleanup()

    def _has_unsent_bytes(self) -> bool:
        assert self._runner.server
        transports = (connection.transport for connection in self._runner.server.connections)
        return any(_unsent_bytes(transport) for transport in transports if transport)


def _unsent_bytes(transport: asyncio.Transport) -> int:
    """Those in the kernel count too: they are lost when a container's network goes with it."""
    in_kernel = array.array("i", [0])
    socket = transport.get_extra_info("socket")
    if socket and not transport.is_closing():
        with contextlib.suppress(OSError):  # Only Linux answers this for a socket.
            fcntl.ioctl(socket.fileno(), termios.TIOCOUTQ, in_kernel)
    return transport.get_write_buffer_size() + in_kernel[0]

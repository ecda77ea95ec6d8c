"""A TCP proxy on loopback that a test can cut or silence."""

import asyncio
import contextlib


class Proxy:
    def __init__(self, target):
        self._target = target.rsplit(":", 1)
        self._writers, self._pumps = [], []
        self.is_silent = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.close()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()
        self._writers = []

    def close(self):
        self._server.close()
        self.cut()

    async def _connect(self, reader, writer):
        self._writers.append(writer)
        with contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*self._target)
            self._writers.append(far_writer)
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        writer.close()

    async def _pump(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if not self.is_silent:
                    writer.write(data)
                    await writer.drain()
        if not self.is_silent:
            writer.close()

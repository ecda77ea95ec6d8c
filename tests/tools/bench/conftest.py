import asyncio
from typing import NamedTuple

import pytest
from aiohttp import web

from benchmarks.processes import free_port


class MockServer(NamedTuple):
    flags: list
    """What points `tokenway bench serve` at it."""
    bodies: list


@pytest.fixture
async def mock(fleet):
    """Serves what `script(number, body)` yields: bytes, seconds to wait, or a status."""

    async def start(script):
        async def handle(request):
            body = await request.json()
            bodies.append(body)
            response = web.StreamResponse()
            async for step in script(len(bodies) - 1, body):
                if isinstance(step, int):
                    return web.Response(status=step)
                await response.prepare(request)
                if isinstance(step, float):
                    await asyncio.sleep(step)
                else:
                    await response.write(step)
            return response

        bodies = []
        port = free_port()
        runner = web.ServerRunner(web.Server(handle, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()
        fleet.push_async_callback(runner.cleanup)
        return MockServer(["--port", port, "--model", "mock", "--random-input-len", 10], bodies)

    return start

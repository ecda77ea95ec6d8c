"""The loop that feeds a call's events to a reply, and sends a streamed one as it grows."""

import time
from collections.abc import Sequence

from aiohttp import web

from tokenway.errors import TokenwayError
from tokenway_common.service.garbage_collector import release_frames
from tokenway_router.api.http.reply import Reply
from tokenway_router.api.http.writing import EVENT_STREAM_HEADERS
from tokenway_router.requests.call import Call
from tokenway_router.requests.generation import Generation
from tokenway_router.requests.report import unexpected_error


class Relay:
    """Passes the events of a call's generations to a reply."""

    def __init__(
        self, call: Call, generations: Sequence[Generation], reply: Reply, request_id: str
    ) -> None:
        self._call = call
        self._generations = generations
        self._reply = reply
        self._request_id = request_id
        self._indexes = {each.request_id: index for index, each in enumerate(generations)}
        self._has_started = False

    async def gather(self) -> None:
        """Waits until the reply is whole."""
        while self._call.generations:
            await self._pass_on()

    async def stream(self, request: web.Request, heartbeat_seconds: float) -> web.StreamResponse:
        """Sends the reply as server-sent events."""
        error = None
        try:
            # A refusal should be a status, so the header waits for acceptance or a heartbeat.
            while not self._has_started and await self._pass_on():
                pass
        except TokenwayError as refusal:
            if not self._reply.refuses_in_stream(refusal):
                raise
            error = refusal
        response = web.StreamResponse(headers=EVENT_STREAM_HEADERS)
        await response.prepare(request)
        if error is None:
            error = await self._write_events(response, heartbeat_seconds)
        if error is not None:
            release_frames(error)
        await response.write_eof(self._reply.take_events() + self._reply.last_events(error))
        return response

    async def _write_events(
        self, response: web.StreamResponse, heartbeat_seconds: float
    ) -> TokenwayError | None:
        """Writes events and heartbeats until the call ends. Returns its failure, if it has one."""
        had_events = self._has_started
        written_at = time.monotonic()
        try:
            while self._call.generations:
                news = self._reply.take_events()
                # Tokens may flow for minutes and show nothing, as when thinking is omitted.
                if news or not had_events or time.monotonic() - written_at > heartbeat_seconds:
                    await response.write(news or self._reply.heartbeat)
                    written_at = time.monotonic()
                had_events = await self._pass_on()
        except TokenwayError as error:
            return error
        except ConnectionError:
            raise
        except Exception:
            return unexpected_error(self._request_id)
        return None

    async def _pass_on(self) -> bool:
        """Gives the next events to the reply. False means that it is time for a heartbeat."""
        events = (await self._call.collect()).responses
        for event in events:
            index = self._indexes[event.request_id]
            match event.WhichOneof("event"):
                case "delta":
                    await self._reply.add(index, event.delta)
                case "started":
                    self._has_started = True
                    await self._reply.start(index, event.started, self._generations[index])
                case "finished":
                    self._reply.finish(index, event.finished)
                case "failed":
                    raise TokenwayError.from_proto(event.failed)
        return len(events) > 0

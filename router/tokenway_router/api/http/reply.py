"""How a dialect writes answers, and the loop that feeds it the events of a call."""

import abc
from collections.abc import Iterable, Sequence

from aiohttp import web

from tokenway.errors import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.http.errors import log_unexpected
from tokenway_router.api.http.writing import EVENT_STREAM_HEADERS
from tokenway_router.requests.call import Call
from tokenway_router.requests.generation import Generation


class Reply(abc.ABC):
    """The answers to one HTTP request, in a dialect's shape. `index` says which answer."""

    heartbeat = b": waiting\n\n"

    @abc.abstractmethod
    async def start(self, index: int, started: pb.Started, generation: Generation) -> None: ...

    @abc.abstractmethod
    async def add(self, index: int, delta: pb.Delta) -> None: ...

    @abc.abstractmethod
    def finish(self, index: int, finished: pb.Finished) -> None: ...

    @abc.abstractmethod
    def take_events(self) -> bytes:
        """The events of a stream that follow from all that came since the last call."""

    @abc.abstractmethod
    def last_events(self, error: TokenwayError | None) -> bytes:
        """The events that end a stream, after its last answer or a failure."""

    @abc.abstractmethod
    def whole(self) -> Iterable[bytes]:
        """The pieces of the JSON body of a reply that is not streamed."""

    def refuses_in_stream(self, error: TokenwayError) -> bool:
        """Whether a stream's clients expect this refusal as an event, and not as a status."""
        return False


def parts_of(delta: pb.Delta) -> Sequence[pb.Part]:
    """A delta's parts, also when it holds only text."""
    if delta.parts:
        return delta.parts
    parts = [pb.Part(reasoning=delta.reasoning)] if delta.reasoning else []
    if delta.text:
        parts.append(pb.Part(text=delta.text))
    for call in delta.tool_calls:
        parts.append(pb.Part(tool_call=pb.ToolCall(id=call.id, name=call.name)))
        parts.append(pb.Part(arguments=call.arguments_json))
    return parts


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
        self._unstarted = len(generations)

    async def gather(self) -> None:
        """Waits until the reply is whole."""
        while self._call.generations:
            await self._pass_on()

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """Sends the reply as server-sent events."""
        error = None
        is_quiet = False
        try:
            # A refusal should be a status, so the header waits for acceptance or a heartbeat.
            while self._unstarted and not is_quiet:
                is_quiet = not await self._pass_on()
        except TokenwayError as refusal:
            if not self._reply.refuses_in_stream(refusal):
                raise
            error = refusal
        response = web.StreamResponse(headers=EVENT_STREAM_HEADERS)
        await response.prepare(request)
        try:
            while self._call.generations and not error:
                if events := self._reply.take_events():
                    await response.write(events)
                elif is_quiet:
                    await response.write(self._reply.heartbeat)
                is_quiet = not await self._pass_on()
        except TokenwayError as failure:
            error = failure
        except ConnectionError:
            raise
        except Exception:
            error = log_unexpected(self._request_id)
        await response.write_eof(self._reply.take_events() + self._reply.last_events(error))
        return response

    async def _pass_on(self) -> bool:
        """Returns whether there were events. If not, it is time for a heartbeat."""
        events = (await self._call.collect()).responses
        for event in events:
            index = self._indexes[event.request_id]
            match event.WhichOneof("event"):
                case "delta":
                    await self._reply.add(index, event.delta)
                case "started":
                    self._unstarted -= 1
                    await self._reply.start(index, event.started, self._generations[index])
                case "finished":
                    self._reply.finish(index, event.finished)
                case "failed":
                    raise TokenwayError.from_proto(event.failed)
        return len(events) > 0

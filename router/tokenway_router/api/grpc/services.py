"""`InferenceService` and `FleetService`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc

from tokenway.errors import (
    TokenwayError,
    invalid,
    printable,
    quoted,
    unavailable,
)
from tokenway.v1 import fleet_pb2, fleet_pb2_grpc, inference_pb2_grpc
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.grpc.context import Context, abort, metadata
from tokenway_router.requests.call import CANCELLED, Call, new_request_id
from tokenway_router.router import Router

SERVICE_NAMES = (
    pb.DESCRIPTOR.services_by_name["InferenceService"].full_name,
    fleet_pb2.DESCRIPTOR.services_by_name["FleetService"].full_name,
)
_BATCH_BYTES = 2**20
_MAX_OPEN_PER_CALL = 10_000


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        headers = metadata(context)
        request_id = request.request_id or headers.get("x-request-id") or new_request_id()
        request.request_id = printable(request_id)
        tenant = self._router.authenticate(headers.get("authorization", ""))
        with self._router.open_call(tenant) as call, contextlib.suppress(grpc.aio.InternalError):
            call.submit(request, _time_left(context), headers.get("traceparent", ""))
            while call.generations:
                for event in (await call.collect()).responses or [_heartbeat(request.request_id)]:
                    if event.HasField("failed"):
                        await abort(context, TokenwayError.from_proto(event.failed), request_id)
                    await context.write(event)

    async def GenerateMany(self, _commands: object, context: Context) -> None:
        headers = metadata(context)
        tenant = self._router.authenticate(headers.get("authorization", ""))
        with self._router.open_call(tenant) as call, contextlib.suppress(grpc.aio.InternalError):
            reader = _CommandReader(call, context, headers.get("traceparent", ""))
            try:
                while call.generations or not reader.has_ended:
                    collected = await call.collect()
                    if reader.error:
                        await abort(context, reader.error)
                    if not (collected.responses or reader.has_ended):
                        collected.responses.append(_heartbeat(""))
                    for batch in _within_limit(collected):
                        await context.write(batch)
                    reader.has_room.set()
                    if self._router.draining and not (call.generations or reader.has_ended):
                        await abort(context, unavailable("the router is shutting down"))
            finally:
                reader.stop()

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        tenant = self._router.authenticate(metadata(context).get("authorization", ""))
        try:
            return await self._router.tokenize(request, tenant)
        except TokenwayError as error:
            await abort(context, error)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        tenant = self._router.authenticate(metadata(context).get("authorization", ""))
        try:
            return await self._router.detokenize(request, tenant)
        except TokenwayError as error:
            await abort(context, error)

    async def ListModels(self, _request: object, _context: Context) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=self._router.catalog.list_models())


class FleetService(fleet_pb2_grpc.FleetServiceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def ListWorkers(
        self, _request: object, _context: Context
    ) -> fleet_pb2.ListWorkersResponse:
        return fleet_pb2.ListWorkersResponse(workers=self._router.pool.describe())


class KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses every call but a health check before its message is read, reflection included."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        if not details.method.startswith("/grpc.health.v1.Health/"):
            try:
                self._router.authenticate(
                    dict(details.invocation_metadata).get("authorization", "")
                )
            except TokenwayError as error:
                refusal = error

                async def refuse(_requests: object, context: Context) -> None:
                    await abort(context, refusal)

                return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)


class _CommandReader:
    """Its pending read is left to end with the call: grpc.aio leaks one that is cancelled."""

    def __init__(self, call: Call, context: Context, traceparent: str) -> None:
        self.has_ended = False
        self.error: TokenwayError | None = None
        self.has_room = asyncio.Event()
        self._call, self._context, self._traceparent = call, context, traceparent
        self._task = asyncio.create_task(self._read())

    def stop(self) -> None:
        self.has_ended = True
        self.has_room.set()

    async def _read(self) -> None:
        try:
            while isinstance(command := await self._context.read(), pb.GenerateManyRequest):
                # A client that sends and never reads is slowed down, not buffered for.
                while len(self._call.generations) >= _MAX_OPEN_PER_CALL and not self.has_ended:
                    self.has_room.clear()
                    await self.has_room.wait()
                if self.has_ended:
                    return
                self._obey(command)
        except TokenwayError as error:
            self.error = error
        except Exception:
            self.error = invalid("a message could not be read")
        self.has_ended = True
        self._call.wake()

    def _obey(self, command: pb.GenerateManyRequest) -> None:
        running, request = self._call.generations, command.generate
        if command.HasField("cancel"):
            if generation := running.get(command.cancel.request_id):
                generation.fail(CANCELLED)
            return
        if not request.request_id:
            raise invalid("each command must be a cancel, or a generate with a request_id")
        if request.request_id in running:
            raise invalid(
                f"request_id {quoted(request.request_id)} is already running", field="request_id"
            )
        timeout = _time_left(self._context)
        if command.HasField("timeout"):
            timeout = command.timeout.seconds + command.timeout.nanos / 1e9
        self._call.submit(request, timeout, command.traceparent or self._traceparent)


def _time_left(context: Context) -> float | None:
    left: float | None = context.time_remaining()
    return None if left is None else max(left, 1e-6)


def _heartbeat(request_id: str) -> pb.GenerateResponse:
    return pb.GenerateResponse(request_id=request_id, heartbeat=pb.Heartbeat())


def _within_limit(batch: pb.GenerateManyResponse) -> Iterator[pb.GenerateManyResponse]:
    count = len(batch.responses)
    if count > 1 and batch.ByteSize() > _BATCH_BYTES:
        for half in (batch.responses[: count // 2], batch.responses[count // 2 :]):
            yield from _within_limit(pb.GenerateManyResponse(responses=half))
    elif count:
        yield batch

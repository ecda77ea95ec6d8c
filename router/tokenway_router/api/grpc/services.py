"""`InferenceService` and `FleetService`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NoReturn, TypeVar

import grpc

from tokenway.errors import TokenwayError, invalid, printable, quoted, unavailable
from tokenway.v1 import fleet_pb2, fleet_pb2_grpc, inference_pb2_grpc
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.service.tracing import TraceContext
from tokenway_router.access.tenants import Tenant
from tokenway_router.api.grpc import pooling
from tokenway_router.api.grpc.context import Context, abort, metadata
from tokenway_router.requests.call import Call, new_request_id
from tokenway_router.requests.pooling.request import PoolingRequest, PoolingResult
from tokenway_router.requests.preparation import check_request_id
from tokenway_router.requests.report import CANCELLED
from tokenway_router.router import Router

Pooling = TypeVar("Pooling", pb.EmbedRequest, pb.RerankRequest)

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
        router = self._router
        headers = metadata(context)
        request_id = _request_id(request.request_id, headers)
        request.request_id = request_id
        tenant = await self._authenticate(context, headers)
        if not request.HasField("resume"):
            try:
                router.check_room(tenant)
            except TokenwayError as error:
                await _refuse(router, context, tenant, error, request.request_id)
        # grpc.aio raises InternalError for a write to a client that has left.
        with router.open_call(tenant) as call, contextlib.suppress(grpc.aio.InternalError):
            call.submit(request, _time_left(context), router.tracing.read_headers(headers))
            while call.generations:
                events = (await call.collect()).responses[:]  # A list is faster to iterate over.
                for event in events or [_heartbeat(request.request_id)]:
                    if event.HasField("failed"):
                        await abort(context, TokenwayError.from_proto(event.failed), request_id)
                    await context.write(event)

    async def GenerateMany(self, _commands: object, context: Context) -> None:
        router = self._router
        headers = metadata(context)
        tenant = await self._authenticate(context, headers)
        with router.open_call(tenant) as call, contextlib.suppress(grpc.aio.InternalError):
            reader = _CommandReader(router, call, context, headers)
            try:
                await self._write_events(call, reader, context)
            finally:
                reader.stop()

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        result = await self._pool(request, pooling.embed_request, context)
        return await pooling.embed_response(result)

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        result = await self._pool(request, pooling.rerank_request, context)
        return pooling.rerank_response(result, request.top_n)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        tenant = await self._authenticate(context, metadata(context))
        try:
            return await self._router.tokenize(request, tenant)
        except TokenwayError as error:
            await _refuse(self._router, context, tenant, error)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        tenant = await self._authenticate(context, metadata(context))
        try:
            return await self._router.detokenize(request, tenant)
        except TokenwayError as error:
            await _refuse(self._router, context, tenant, error)

    async def ListModels(self, _request: object, _context: Context) -> pb.ListModelsResponse:
        models = self._router.catalog.list_models()
        return pb.ListModelsResponse(models=models, http_port=self._router.http_port)

    async def _pool(
        self, request: Pooling, translate: Callable[[Pooling], PoolingRequest], context: Context
    ) -> PoolingResult:
        router = self._router
        headers = metadata(context)
        request_id = _request_id(request.request_id, headers)
        tenant = await self._authenticate(context, headers)
        try:
            router.check_room(tenant)
            check_request_id(request_id)
            translated = translate(request)
        except TokenwayError as error:
            await _refuse(router, context, tenant, error, request_id)
        trace = router.tracing.read_headers(headers)
        with router.open_call(tenant) as call:
            try:
                return await call.pool(translated, request_id, trace, _time_left(context))
            except TokenwayError as error:
                await abort(context, error, request_id)

    async def _authenticate(self, context: Context, headers: dict[str, str]) -> Tenant:
        """The caller's tenant.

        `KeyCheck` has passed this key, but a reload may have revoked it since.
        """
        try:
            return self._router.authenticate(headers.get("authorization", ""))
        except TokenwayError as error:
            await _refuse(self._router, context, None, error)

    async def _write_events(self, call: Call, reader: "_CommandReader", context: Context) -> None:
        while call.generations or not reader.has_ended:
            if self._router.draining and not call.generations:
                await abort(context, unavailable("the router is shutting down"))
            collected = await call.collect()
            if reader.error:
                await _refuse(self._router, context, call.tenant, reader.error)
            if not (collected.responses or reader.has_ended):
                collected.responses.append(_heartbeat(""))
            for batch in _within_limit(collected):
                await context.write(batch)
            reader.has_room.set()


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
        if details.method.startswith("/grpc.health.v1.Health/"):
            return await continuation(details)
        headers = dict(details.invocation_metadata)
        try:
            self._router.authenticate(headers.get("authorization", ""))
        except TokenwayError as error:
            return self._refusing_handler(error, headers.get("x-request-id", "-"))
        return await continuation(details)

    def _refusing_handler(self, error: TokenwayError, request_id: str) -> object:
        async def refuse(_requests: object, context: Context) -> None:
            await _refuse(self._router, context, None, error, request_id)

        return grpc.stream_stream_rpc_method_handler(refuse)


class _CommandReader:
    """Obeys the commands of a `GenerateMany` call.

    Its pending read is left to end with the call, since grpc.aio leaks one that is cancelled.
    """

    def __init__(
        self, router: Router, call: Call, context: Context, headers: dict[str, str]
    ) -> None:
        self.has_ended = False
        self.error: TokenwayError | None = None
        self.has_room = asyncio.Event()
        self._router = router
        self._call = call
        self._context = context
        self._authorization = headers.get("authorization", "")
        self._authenticated_by = router.settings.tenants
        self._trace = router.tracing.read_headers(headers)
        self._task = asyncio.create_task(self._read())

    def stop(self) -> None:
        self.has_ended = True
        self.has_room.set()

    async def _read(self) -> None:
        try:
            while isinstance(command := await self._context.read(), pb.GenerateManyRequest):
                # A client that sends and never reads is slowed down, not buffered for.
                while self._is_full() and not (self.has_ended or command.HasField("cancel")):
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

    def _is_full(self) -> bool:
        return len(self._call.generations) >= _MAX_OPEN_PER_CALL

    def _obey(self, command: pb.GenerateManyRequest) -> None:
        running = self._call.generations
        if command.HasField("cancel"):
            if generation := running.get(command.cancel.request_id):
                generation.fail(CANCELLED)
            return
        request = command.generate
        if not request.request_id:
            raise invalid("each command must be a cancel, or a generate with a request_id")
        if request.request_id in running:
            raise invalid(
                f"request_id {quoted(request.request_id)} is already running", field="request_id"
            )
        self._authenticate_again()
        timeout = _time_left(self._context)
        if command.HasField("timeout"):
            timeout = command.timeout.seconds + command.timeout.nanos / 1e9
        trace = TraceContext(command.traceparent) if command.traceparent else self._trace
        self._call.submit(request, timeout, trace)

    def _authenticate_again(self) -> None:
        """A call can outlast its key."""
        if self._router.settings.tenants is not self._authenticated_by:
            self._call.tenant = self._router.authenticate(self._authorization)
            self._authenticated_by = self._router.settings.tenants


async def _refuse(
    router: Router,
    context: Context,
    tenant: Tenant | None,
    error: TokenwayError,
    request_id: str = "-",
) -> NoReturn:
    """End a call with an error that no generation has reported."""
    router.record_refusal(tenant, error, request_id)
    await abort(context, error, request_id)


def _request_id(given: str, headers: dict[str, str]) -> str:
    return printable(given or headers.get("x-request-id") or new_request_id())


def _time_left(context: Context) -> float | None:
    left: float | None = context.time_remaining()
    if left is None:
        return None
    return max(left, 1e-6)


def _heartbeat(request_id: str) -> pb.GenerateResponse:
    return pb.GenerateResponse(request_id=request_id, heartbeat=pb.Heartbeat())


def _within_limit(batch: pb.GenerateManyResponse) -> Iterator[pb.GenerateManyResponse]:
    count = len(batch.responses)
    if count > 1 and batch.ByteSize() > _BATCH_BYTES:
        for half in (batch.responses[: count // 2], batch.responses[count // 2 :]):
            yield from _within_limit(pb.GenerateManyResponse(responses=half))
    elif count:
        yield batch

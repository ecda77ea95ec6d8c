"""A router's life: listen, serve, drain."""

import asyncio
import contextlib
from typing import Self

import structlog
from aiohttp import web

from tokenway.errors import ServiceError
from tokenway.transport import Options, is_local, join_address
from tokenway.v1 import fleet_pb2_grpc, inference_pb2_grpc
from tokenway_common.service.server import GrpcServer
from tokenway_router.api.grpc import services as grpc_api
from tokenway_router.api.http.routes import build_application
from tokenway_router.pool.discovery import Resolver, resolve_with_system
from tokenway_router.router import Router
from tokenway_router.settings import RouterSettings

log = structlog.get_logger()


class RouterServer:
    """Listens while its `async with` block runs."""

    router: Router
    grpc_address: str
    http_address: str

    def __init__(self, settings: RouterSettings, resolve: Resolver = resolve_with_system) -> None:
        self._settings, self._resolve = settings, resolve
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            self.router = Router(settings, self._resolve)
            stack.push_async_callback(self.router.close)
            await self._listen_for_grpc(stack)
            await self._listen_for_http(stack)
            self._stack = stack.pop_all()
        has_authentication = settings.tenants or (settings.tls and settings.tls.client_ca)
        if not (is_local(settings.host) or has_authentication):
            log.warning("listening beyond loopback without authentication", host=settings.host)
        log.info("router listening", grpc=self.grpc_address, http=self.http_address)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def drain(self) -> None:
        log.info("router draining")
        await self.router.drain()

    async def _listen_for_grpc(self, stack: contextlib.AsyncExitStack) -> None:
        settings, router = self._settings, self.router
        options: Options = []
        if age := settings.max_connection_age_seconds:
            # With no grace period given, running calls keep the old connection for good.
            options.append(("grpc.max_connection_age_ms", round(1000 * age)))
        interceptors = [grpc_api.KeyCheck(router)] if settings.tenants else []
        server = GrpcServer(grpc_api.SERVICE_NAMES, interceptors, options)
        inference, fleet = grpc_api.InferenceService(router), grpc_api.FleetService(router)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(inference, server.grpc)
        fleet_pb2_grpc.add_FleetServiceServicer_to_server(fleet, server.grpc)
        port = await server.start(join_address(settings.host, settings.grpc_port), settings.tls)
        stack.push_async_callback(server.stop)
        self.grpc_address = join_address(settings.host, port)

        async def publish_readiness() -> None:
            while True:
                router.changed.clear()
                await server.set_ready(router.is_ready)
                await router.changed.wait()

        stack.callback(asyncio.create_task(publish_readiness()).cancel)

    async def _listen_for_http(self, stack: contextlib.AsyncExitStack) -> None:
        host, port, tls = self._settings.host, self._settings.http_port, self._settings.tls
        runner = web.AppRunner(
            build_application(self.router),
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=1,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        context = tls.http_context() if tls else None
        try:
            await web.TCPSite(runner, host, port, ssl_context=context, backlog=4096).start()
        except OSError as error:
            raise ServiceError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        self.http_address = join_address(host, runner.addresses[0][1])

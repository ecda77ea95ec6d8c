"""`AdminService`: the calls that change a fleet while it serves."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import structlog

from tokenway.errors import ConfigError, TokenwayError, invalid, printable, unsupported
from tokenway.v1 import fleet_pb2, fleet_pb2_grpc
from tokenway_router.access.admin import require_admin
from tokenway_router.api.grpc.context import Context, abort, metadata
from tokenway_router.router import Router

log = structlog.get_logger()

SERVICE_NAME = fleet_pb2.DESCRIPTOR.services_by_name["AdminService"].full_name

Reload = Callable[[], Awaitable[Sequence[str]]]
"""Reads the configuration again and says what changed, or raises `ConfigError`."""


class AdminService(fleet_pb2_grpc.AdminServiceServicer):
    def __init__(self, router: Router, reload: Reload | None) -> None:
        self._router = router
        self._reload = reload

    async def Reload(self, _request: object, context: Context) -> fleet_pb2.ReloadResponse:
        await self._authorize(context, "reload")
        if self._reload is None:
            await abort(context, unsupported("this router was not started from files"))
        try:
            changes = await asyncio.shield(self._reload())
        except ConfigError as error:
            await abort(context, invalid(str(error)))
        return fleet_pb2.ReloadResponse(changes=map(printable, changes))

    async def DrainWorker(
        self, request: fleet_pb2.DrainWorkerRequest, context: Context
    ) -> fleet_pb2.DrainWorkerResponse:
        await self._authorize(context, "drain")
        try:
            await self._router.drain_worker(request.worker)
        except TokenwayError as error:
            await abort(context, error)
        return fleet_pb2.DrainWorkerResponse()

    async def _authorize(self, context: Context, call: str) -> None:
        try:
            tenant = self._router.authenticate(metadata(context).get("authorization", ""))
            require_admin(tenant, self._router.settings.host)
        except TokenwayError as error:
            log.warning("admin call refused", call=call, reason=error.reason)
            await abort(context, error)
        log.info("admin call", call=call, tenant=tenant.name)

"""The gRPC server that routers and workers share: limits, health and reflection."""

from collections.abc import Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenway.errors import ServiceError
from tokenway.transport import KEEPALIVE_OPTIONS, MESSAGE_OPTIONS, Options
from tokenway_common.service.tls import ServerTls

_SERVER_OPTIONS: Options = [
    *MESSAGE_OPTIONS,
    *KEEPALIVE_OPTIONS,
    # Otherwise a second server on the port silently takes half of the connections.
    ("grpc.so_reuseport", 0),
    # Proxies ping quiet streams far more often than gRPC's default of five minutes allows.
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Past 1,000 calls that no handler has picked up, gRPC would cancel new ones at random.
    ("grpc.server.max_pending_requests", 10_000),
    ("grpc.server.max_pending_requests_hard_limit", 20_000),
]


class GrpcServer:
    """A listener that is live from `start`, and ready once `set_ready` says so."""

    def __init__(
        self,
        services: Sequence[str],
        interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
        options: Options | None = None,
    ) -> None:
        self.grpc = grpc.aio.server(
            interceptors=interceptors, options=_SERVER_OPTIONS + (options or [])
        )
        self._readiness_names = ("", "readiness", *services)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)

    async def start(self, address: str, tls: ServerTls | None = None) -> int:
        """Listen, and return the port."""
        try:
            if tls:
                port = self.grpc.add_secure_port(address, tls.grpc_credentials())
            else:
                port = self.grpc.add_insecure_port(address)
        except RuntimeError:
            raise ServiceError(
                f"cannot listen on {address}: the port is in use, or the host is not this machine"
            ) from None
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        await self.grpc.start()
        return port

    async def set_ready(self, ready: bool) -> None:
        response = health_pb2.HealthCheckResponse
        status = response.SERVING if ready else response.NOT_SERVING
        for name in self._readiness_names:
            await self._health.set(name, status)

    async def stop(self, grace: float = 1.0) -> None:
        await self.grpc.stop(grace)
        del self.grpc  # Its finalizer needs the event loop, which may not outlive this object.

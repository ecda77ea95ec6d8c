"""The routers that a client may use."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import grpc

from tokenway.errors import ConfigError
from tokenway.transport import ClientTls
from tokenway.v1.fleet_pb2_grpc import AdminServiceStub, FleetServiceStub
from tokenway.v1.inference_pb2_grpc import InferenceServiceStub

Channel = TypeVar("Channel", bound=grpc.Channel | grpc.aio.Channel, covariant=True)


class Stubs:
    """The services of one router."""

    def __init__(self, channel: grpc.Channel | grpc.aio.Channel) -> None:
        self.inference = InferenceServiceStub(channel)
        self.fleet = FleetServiceStub(channel)
        self.admin = AdminServiceStub(channel)


class Routers(Generic[Channel]):
    """A channel to each router. Calls go to the `current` one until it fails."""

    def __init__(
        self,
        target: str | Sequence[str],
        open_channel: Callable[[str, ClientTls | None], Channel],
        api_key: str | None,
        tls: ClientTls | None,
    ) -> None:
        targets = [target] if isinstance(target, str) else list(target)
        if not targets:
            raise ConfigError("a client needs at least one target")
        self.channels: Sequence[Channel] = [open_channel(each, tls) for each in targets]
        self.stubs = [Stubs(channel) for channel in self.channels]
        self.current = 0
        self._api_key = api_key

    def __len__(self) -> int:
        return len(self.channels)

    def leave(self, failed: int) -> int:
        """Make the router after the one that `failed` the current one, and return its index."""
        self.current = (failed + 1) % len(self)
        return self.current

    def metadata(self, traceparent: str | None = None) -> list[tuple[str, str]]:
        metadata = []
        if self._api_key:
            metadata.append(("authorization", f"Bearer {self._api_key}"))
        if traceparent:
            metadata.append(("traceparent", traceparent))
        return metadata

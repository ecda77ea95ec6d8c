"""gRPC channels, with the same limits on every connection."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

import grpc

from tokenway.errors import ConfigError, printable

Options = list[tuple[str, int | str]]

MESSAGE_BYTES = 16 * 2**20
PUSHBACK_KEY = "grpc-retry-pushback-ms"
REASON_KEY = "tokenway-reason"
FIELD_KEY = "tokenway-field"
MESSAGE_OPTIONS: Options = [
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
    ("grpc.max_send_message_length", MESSAGE_BYTES),
]
_CHANNEL_OPTIONS: Options = [
    *MESSAGE_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # A shared subchannel would hand a new channel an old one's backoff and certificates.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC's retry layer keeps a copy of what a stream has sent, and resuming replaces it.
    ("grpc.enable_retries", 0),
]


@dataclass(frozen=True)
class ClientTls:
    """PEM files for a TLS connection. Without `ca`, the usual public roots are trusted.

    `cert` and `key` identify the client to a server that asks. `server_name` is the name that the
    server's certificate must carry, if that is not the host that is dialled.
    """

    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ConfigError("a TLS certificate and its key must be given together")

    def credentials(self) -> grpc.ChannelCredentials:
        ca, key, cert = (read_pem(f) if f else None for f in (self.ca, self.key, self.cert))
        return grpc.ssl_channel_credentials(ca, key, cert)


def read_pem(path: str | Path) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"{printable(path)}: {error.strerror}") from None
    if b"-----BEGIN " not in content:
        raise ConfigError(f"{printable(path)}: not a PEM file")
    return content


def open_channel(target: str, tls: ClientTls | None = None) -> grpc.Channel:
    options = _channel_options(target, tls, internal=False)
    if tls is None:
        return grpc.insecure_channel(target, options)
    return grpc.secure_channel(target, tls.credentials(), options)


def open_async_channel(
    target: str, tls: ClientTls | None = None, *, internal: bool = False
) -> grpc.aio.Channel:
    options = _channel_options(target, tls, internal)
    if tls is None:
        return grpc.aio.insecure_channel(target, options)
    return grpc.aio.secure_channel(target, tls.credentials(), options)


def _channel_options(target: str, tls: ClientTls | None, internal: bool) -> Options:
    options = list(_CHANNEL_OPTIONS)
    if internal or is_local(target.rpartition(":")[0]):
        # `https_proxy` is meant for the internet, and gRPC would send even loopback through it.
        options.append(("grpc.enable_http_proxy", 0))
    if not internal:
        # Finds a router that vanished without closing the connection.
        options += [("grpc.keepalive_time_ms", 20_000), ("grpc.keepalive_timeout_ms", 10_000)]
    if tls and tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return options


def is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host in ("localhost", "unix")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ConfigError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)

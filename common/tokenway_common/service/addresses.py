"""Addresses of the form HOST:PORT, in which an IPv6 host stands in brackets."""

from tokenway.errors import ConfigError


def join_address(host: str, port: int) -> str:
    if ":" in host and not host.startswith("["):
        return f"[{host}]:{port}"
    return f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ConfigError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)

"""From the configured `HOST:PORT` entries to the addresses that they stand for now."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable

import structlog

from tokenway.transport import join_address, split_address

log = structlog.get_logger()

Resolver = Callable[[str], Awaitable[set[str]]]


async def resolve_with_system(host: str) -> set[str]:
    records = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    return {str(record[4][0]) for record in records}


def dns_name(entry: str) -> str | None:
    """The name to poll, or None if the entry is an address already."""
    if entry.startswith("unix:"):
        return None
    host, _ = split_address(entry)
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return None if host == "localhost" else host
    return None


async def watch(
    entry: str, resolve: Resolver, interval: float, on_addresses: Callable[[set[str]], None]
) -> None:
    """While a name fails to resolve, its last good addresses stay."""
    (host, port), failing = split_address(entry), False
    while True:
        try:
            on_addresses({join_address(address, port) for address in await resolve(host)})
            failing = False
        except (OSError, UnicodeError) as error:
            if not failing:
                log.warning("cannot resolve workers", name=host, cause=str(error))
            failing = True
        await asyncio.sleep(interval)

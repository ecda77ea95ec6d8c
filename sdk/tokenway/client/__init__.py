"""The blocking and the asyncio client. They differ only in how they wait."""

from tokenway.client.asynchronous import AsyncClient
from tokenway.client.synchronous import Client

__all__ = ["AsyncClient", "Client"]

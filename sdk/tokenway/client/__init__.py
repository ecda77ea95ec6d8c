from tokenway.client.asynchronous import AsyncClient
from tokenway.client.synchronous import Client

__all__ = ["AsyncClient", "Client"]

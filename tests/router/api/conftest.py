from dataclasses import dataclass

import pytest

from tests.support.engines import Scripted, ids_of


@dataclass
class Service:
    """A router with one worker, which recites a script."""

    engine: Scripted
    grpc: object
    http: object

    @property
    def server(self):
        return self.grpc.server

    async def prompt(self):
        """The text that the engine was given last."""
        return await self.grpc.detokenize(self.engine.jobs[-1].prompt_ids)


@pytest.fixture
def reciting(fleet):
    """Starts a service whose model answers with this text."""

    async def start(text="Yes", **options):
        engine = Scripted(ids_of(text), **options)
        grpc = await fleet.serving(engine)
        return Service(engine, grpc, await fleet.http(grpc.server))

    return start

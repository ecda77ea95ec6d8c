"""An exception ends one request, and never a link."""

import asyncio

import pytest

from tests.support.engines import WORDS, Scripted
from tests.support.fleet import is_at_baseline, read_tokens, rest_of, until, view_of
from tokenway import TokenwayError
from tokenway_router.placement.routing import Routing
from tokenway_router.requests.transcript import Transcript


def fail_once(monkeypatch, owner, method):
    def broken(*_):
        monkeypatch.undo()
        raise RuntimeError("broken")

    monkeypatch.setattr(owner, method, broken)


@pytest.mark.parametrize(
    ("owner", "method"), [(Transcript, "add"), (Transcript, "take"), (Routing, "choose")]
)
async def test_a_request_whose_handling_raises_fails_alone(fleet, monkeypatch, owner, method):
    engine = Scripted(hold_at=2)
    client = await fleet.serving(engine)
    link = view_of(client.server, client.workers[0])
    neighbour = await read_tokens(client.stream("a", max_tokens=6), 2)
    fail_once(monkeypatch, owner, method)
    with pytest.raises(TokenwayError, match="INTERNAL: the router failed"):
        await asyncio.wait_for(client.generate("a", max_tokens=2), 5)
    engine.release()
    answer = await rest_of(neighbour)
    assert answer.token_ids == WORDS[:6]
    assert answer.migration_count == 0
    assert view_of(client.server, client.workers[0]) is link
    await until(lambda: is_at_baseline(client.server, *client.workers))

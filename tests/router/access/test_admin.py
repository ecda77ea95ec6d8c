import json

import pytest

from tests.support.engines import Scripted
from tokenway import TokenwayError
from tokenway.errors import Reason
from tokenway.v1 import fleet_pb2
from tokenway_router.access import admin
from tokenway_router.access.tenants import Tenants

ADMIN_KEY = "key-of-the-operator"
PLAIN_KEY = "key-of-an-application"


async def assert_denied(client, worker):
    for call in (client.reload, lambda: client.drain(worker.address)):
        with pytest.raises(TokenwayError) as refusal:
            await call()
        assert refusal.value.reason is Reason.PERMISSION_DENIED
    assert (await client.list_workers())[0].state == fleet_pb2.WORKER_STATE_READY


async def assert_may_drain(client, worker):
    await client.drain(worker.address)
    assert (await client.list_workers())[0].state == fleet_pb2.WORKER_STATE_DRAINING


async def test_with_keys_only_an_admin_may_even_on_loopback(fleet, tmp_path):
    tenants = {"ops": {"keys": [ADMIN_KEY], "admin": True}, "app": {"keys": [PLAIN_KEY]}}
    path = tmp_path / "keys.json"
    path.write_text(json.dumps({"tenants": tenants}))
    worker = await fleet.worker(Scripted())
    server = await fleet.router(worker, tenants=Tenants(path))
    await assert_denied(fleet.client(server, api_key=PLAIN_KEY), worker)
    await assert_may_drain(fleet.client(server, api_key=ADMIN_KEY), worker)


async def test_without_keys_only_a_router_on_loopback_allows_it(fleet, monkeypatch):
    worker = await fleet.worker(Scripted())
    client = fleet.client(await fleet.router(worker))
    with monkeypatch.context() as patch:
        patch.setattr(admin, "is_local", lambda host: False)  # The test itself stays on loopback.
        await assert_denied(client, worker)
    await assert_may_drain(client, worker)

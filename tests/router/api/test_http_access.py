"""Keys in each dialect's header, and which web pages may call the router."""

import json

import anthropic
import pytest
from structlog.testing import capture_logs

from tests.router.api.dialects import anthropic_client
from tests.support.engines import Scripted
from tokenway_router.access.tenants import Tenants

KEY = "key-of-tenant-a-0123"
PAGE = "https://app.example"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization, x-stainless-os",
}
HI = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}


@pytest.fixture
def tenants(tmp_path):
    path = tmp_path / "keys.json"
    path.write_text(json.dumps({"tenants": {"a": {"keys": [KEY]}}}))
    return Tenants(path)


async def test_anthropics_clients_may_send_the_key_in_either_header(fleet, tenants):
    server = (await fleet.serving(Scripted(), tenants=tenants)).server
    for key in (
        {"api_key": KEY},
        {"api_key": None, "auth_token": KEY},
        {"api_key": "of another service", "default_headers": {"Authorization": f"Bearer {KEY}"}},
    ):
        assert (await anthropic_client(fleet, server, **key).messages.create(**HI)).content
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        await anthropic_client(fleet, server, api_key="wrong").messages.create(**HI)
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("allowed", [PAGE, "*"])
async def test_an_allowed_page_may_call_and_read_every_kind_of_reply(fleet, tenants, allowed):
    client = await fleet.serving(Scripted(), tenants=tenants, allowed_origins=(allowed,))
    http = await fleet.http(client.server, headers={"Origin": PAGE})
    path = "/v1/chat/completions"
    key = {"Authorization": f"Bearer {KEY}"}
    responses = [
        await http.options(path, headers=PREFLIGHT),
        await http.post(path, json=HI, headers=key),
        await http.post(path, json=HI | {"stream": True}, headers=key),
        await http.post(path, json=HI),
    ]
    assert [response.status for response in responses] == [204, 200, 200, 401]
    assert responses[0].headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
    for response in responses:
        assert response.headers["Access-Control-Allow-Origin"] == allowed
        assert response.headers["Vary"] == "Origin"


@pytest.mark.parametrize("allowed_origins", [(), (PAGE,)])
async def test_no_other_page_may(fleet, allowed_origins):
    client = await fleet.serving(Scripted(), allowed_origins=allowed_origins)
    http = await fleet.http(client.server, headers={"Origin": f"{PAGE}.org"})
    preflight = await http.options("/v1/messages", headers=PREFLIGHT)
    assert preflight.status == 403
    assert "--allowed-origins" in await preflight.text()
    for response in (preflight, await http.get("/v1/models")):
        assert "Access-Control-Allow-Origin" not in response.headers


async def test_each_refusal_is_logged_once_and_without_its_message(fleet, tenants):
    http = await fleet.http((await fleet.serving(Scripted(), tenants=tenants)).server)
    key = {"x-api-key": KEY}
    with capture_logs() as lines:
        await http.post("/v1/messages", json=HI)
        await http.post("/v1/messages", json=HI | {"secret": 1}, headers=key)
        await http.post("/v1/messages", json=HI | {"model": "secret"}, headers=key)
    assert [line.get("tenant") for line in lines] == [None, "a", "a"]
    assert [line["reason"] for line in lines] == [
        "invalid_api_key",
        "invalid_request",
        "model_not_found",
    ]
    assert "secret" not in str(lines)

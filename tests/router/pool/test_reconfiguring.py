"""Swapping a running router's settings, and draining one of its workers."""

import asyncio
import json

import grpc
import pytest

from tests.support.engines import WORDS, Scripted, ids_of
from tests.support.fleet import choose_next, read_tokens, reconfigure, rest_of, until, view_of
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_router.access.tenants import Tenants

DECLARED = [ModelConfig(model="tiny")]


def tenants(path, key, **limits):
    path.write_text(json.dumps({"tenants": {"team": {"keys": [key], **limits}}}))
    return Tenants(path)


async def test_one_swap_moves_new_calls_to_the_standby_and_lets_old_ones_finish(fleet):
    old = await fleet.worker(Scripted(ids_of(*"aaaa"), weights_digest="a", hold_at=2))
    new = await fleet.worker(Scripted(ids_of(*"bbxb"), weights_digest="b"))
    server = await fleet.router(old, standby_workers=[new.address], joined=2, models=DECLARED)
    client = fleet.client(server)
    stream = await read_tokens(client.stream("x"), 2)
    assert len((await client.list_models())[0].versions) == 1
    changed = [ModelConfig(model="tiny", stop=["x", "aaa"])]
    reconfigure(server, workers=[new], standby_workers=[], models=changed)
    assert (await client.generate("x")).text == "bb"
    assert view_of(server, old).version == stream.answer.version
    old.engine.release()
    assert (await rest_of(stream)).text == "aaaa"
    await until(
        lambda: [worker.address for worker in server.router.pool.describe()] == [new.address]
    )


async def test_a_removed_model_is_not_found_even_by_requests_that_wait(fleet):
    server = await fleet.router(joined=0, models=[*DECLARED, ModelConfig(model="kept")])
    client = fleet.client(server)
    waiting = asyncio.create_task(client.generate("a", model="tiny"))
    await until(lambda: server.router.placer.queue)
    reconfigure(server, models=[ModelConfig(model="kept")])
    for asking in (waiting, client.generate("a", model="tiny")):
        with pytest.raises(TokenwayError, match=r"NOT_FOUND: .* there is: kept"):
            await asking


async def test_a_load_error_reaches_waiting_and_new_requests_and_the_list(fleet):
    server = await fleet.router(joined=0, models=DECLARED)
    client = fleet.client(server)
    waiting = asyncio.create_task(client.generate("a"))
    await until(lambda: server.router.placer.queue)
    reconfigure(server, load_errors={"tiny": "no such file"})
    for asking in (waiting, client.generate("a"), client.tokenize("a")):
        with pytest.raises(TokenwayError, match="could not start: no such file") as failure:
            await asking
        assert not failure.value.retryable
    assert (await client.list_models())[0].load_error == "no such file"


async def test_a_new_limit_counts_the_requests_that_are_already_held(fleet, tmp_path):
    path = tmp_path / "keys.json"
    engine = Scripted(hold_at=2)
    server = (await fleet.serving(engine, tenants=tenants(path, "k" * 16))).server
    client = fleet.client(server, api_key="k" * 16)
    stream = await read_tokens(client.stream("a", max_tokens=3), 2)
    reconfigure(server, tenants=tenants(path, "k" * 16, max_concurrent_requests=1))
    with pytest.raises(TokenwayError, match="limit of 1"):
        await client.generate("a")
    engine.release()
    await rest_of(stream)
    await client.generate("a", max_tokens=1)


async def test_an_open_call_takes_no_more_requests_once_its_key_is_revoked(fleet, tmp_path):
    path = tmp_path / "keys.json"
    server = (await fleet.serving(Scripted([]), tenants=tenants(path, "k" * 16))).server
    call = fleet.stub(server).GenerateMany(metadata=[("authorization", f"Bearer {'k' * 16}")])
    await call.write(pb.GenerateManyRequest(generate={"request_id": "1", "prompt": "a"}))
    await call.read()
    reconfigure(server, tenants=tenants(path, "j" * 16))
    await call.write(pb.GenerateManyRequest(generate={"request_id": "2", "prompt": "a"}))
    assert await call.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_a_drained_worker_hands_over_and_stays_out_of_use_across_a_new_link(fleet):
    client = await fleet.serving(Scripted(hold_at=2), Scripted())
    server = client.server
    drained = client.workers[0]
    choose_next(server, drained)
    stream = await read_tokens(client.stream("a", max_tokens=6), 2)
    await server.router.drain_worker(drained.address)
    assert (await rest_of(stream)).token_ids == WORDS[:6]
    first_link = view_of(server, drained)
    drained.dispatcher.disconnect_all()
    await until(lambda: view_of(server, drained) not in (None, first_link))
    for _ in range(2):
        await client.generate("a", max_tokens=1)
    assert len(drained.engine.jobs) == 1
    with pytest.raises(TokenwayError, match="NOT_FOUND"):
        await server.router.drain_worker("unknown")


async def test_another_name_of_a_model_leaves_with_the_last_worker_that_has_it(fleet):
    client = await fleet.serving(Scripted(model_names=["tiny", "alias"]))
    await client.generate("a", model="alias", max_tokens=1)
    reconfigure(client.server, workers=[await fleet.worker(Scripted())])
    await until(lambda: client.server.router.pool.serving("tiny"))
    with pytest.raises(TokenwayError, match="NOT_FOUND"):
        await client.generate("a", model="alias", max_tokens=1)


async def test_an_answer_stays_on_its_old_worker_if_the_new_one_would_cut_it_short(fleet):
    old = await fleet.worker(Scripted(hold_at=5, max_model_len=100, max_request_tokens=100))
    new = await fleet.worker(Scripted(max_model_len=20, max_request_tokens=20))
    server = await fleet.router(old, standby_workers=[new.address], joined=2)
    stream = await read_tokens(fleet.client(server).stream([10, 11]), 5)
    reconfigure(server, workers=[new], standby_workers=[])
    old.engine.release()
    answer = await rest_of(stream)
    assert (len(answer.token_ids), answer.reproducible) == (98, True)

"""The choices of one call take turns."""

import asyncio
import json
import time

import pytest

from tests.support.engines import Scripted, ids_of
from tests.support.fleet import (
    choose_next,
    is_at_baseline,
    read_tokens,
    reconfigure,
    rest_of,
    until,
    view_of,
)
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_router.access.tenants import Tenants
from tokenway_worker.service.admission import QueueLimits

KEY = "k" * 16


@pytest.fixture
def limited_to(tmp_path):
    def tenants(limit):
        path = tmp_path / "keys.json"
        tenant = {"keys": [KEY], "max_concurrent_requests": limit}
        path.write_text(json.dumps({"tenants": {"team": tenant}}))
        return Tenants(path)

    return tenants


async def complete(fleet, server, **body):
    http = await fleet.http(server, headers={"authorization": f"Bearer {KEY}"})
    reply = await http.post("/v1/completions", json={"prompt": "a", "max_tokens": 3} | body)
    assert reply.status == 200, await reply.text()
    return (await reply.json())["choices"]


@pytest.mark.parametrize(
    ("queue", "router"),
    [({}, {}), ({"requests": 2}, {}), ({}, {"max_requests": 5})],
    ids=["queued tokens", "queued requests", "the router's requests"],
)
async def test_more_choices_than_a_limit_holds_all_finish(fleet, queue, router):
    worker = await fleet.worker(Scripted(max_running=8), queue=QueueLimits(**queue))
    server = await fleet.router(worker, **router)
    assert len(await complete(fleet, server, prompt=[5] * 5000, n=128)) == 128
    assert len({job.sampling.seed for job in worker.engine.jobs}) == 128
    await until(lambda: is_at_baseline(server, worker))


async def test_choices_keep_to_their_tenants_limit(fleet, limited_to):
    engine = Scripted(hold_at=0)
    client = await fleet.serving(engine, tenants=limited_to(4))
    answering = asyncio.create_task(complete(fleet, client.server, n=8))
    await until(lambda: len(engine.jobs) >= 4 or answering.done())
    assert client.server.router.services.quotas.total == 4
    assert len(engine.jobs) == 4
    engine.release()
    assert len(await answering) == 8
    await until(lambda: is_at_baseline(client.server, *client.workers))


async def test_choices_that_wait_behind_their_own_call_do_not_time_out(fleet):
    engine = Scripted(max_running=1, pause=0.02)
    worker = await fleet.worker(engine, queue=QueueLimits(requests=0))
    server = await fleet.router(worker, worker_wait_seconds=0.1)
    assert len(await complete(fleet, server, n=3, max_tokens=10)) == 3


@pytest.mark.parametrize("ended_by", ["a signal", "a reload"])
async def test_later_choices_stay_with_their_version_while_it_drains(fleet, limited_to, ended_by):
    old = await fleet.worker(Scripted(ids_of(*"aaa"), weights_digest="a", hold_at=2))
    server = await fleet.router(old, tenants=limited_to(1), worker_wait_seconds=5)
    answering = asyncio.create_task(complete(fleet, server, n=4))
    await until(lambda: old.engine.jobs and not server.router.pool.describe()[0].load.waiting)
    new = await fleet.worker(Scripted(ids_of(*"bbb"), weights_digest="b"))
    if ended_by == "a signal":
        old.stop.set()
        reconfigure(server, workers=[old, new])
    else:
        reconfigure(server, workers=[new])
    await until(lambda: server.router.pool.draining("tiny") and server.router.pool.serving("tiny"))
    old.engine.release()
    assert [choice["text"] for choice in await answering] == ["aaa"] * 4


async def test_the_choices_of_a_call_share_one_fingerprint(fleet):
    engines = [Scripted(), Scripted(fingerprint="other")]
    client = await fleet.serving(*engines)
    await complete(fleet, client.server, n=6)
    assert sorted(len(engine.jobs) for engine in engines) == [0, 6]


async def test_a_bad_prompt_refuses_the_call_before_any_other_starts(fleet):
    engine = Scripted(max_model_len=100, max_request_tokens=100)
    http = await fleet.http((await fleet.serving(engine)).server)
    reply = await http.post("/v1/completions", json={"prompt": [[5], [5] * 100]})
    assert reply.status == 400
    assert not engine.jobs


@pytest.mark.parametrize("tokens_before_the_roll", [0, 2])
async def test_a_roll_to_other_arithmetic_mixes_no_call(fleet, tokens_before_the_roll):
    old = await fleet.worker(Scripted(ids_of(*"aaa"), hold_at=tokens_before_the_roll))
    server = await fleet.router(old, models=[ModelConfig(model="tiny", max_ongoing_requests=1)])
    answering = asyncio.create_task(complete(fleet, server, n=4))
    await until(lambda: old.engine.jobs and not server.router.pool.describe()[0].load.waiting)
    new = await fleet.worker(Scripted(ids_of(*"bbb"), fingerprint="other"))
    reconfigure(server, standby_workers=[new])
    await until(lambda: len(server.router.pool.workers) == 2)
    reconfigure(server, workers=[new], standby_workers=[])
    old.engine.release()
    text = "aaa" if tokens_before_the_roll else "bbb"
    assert [choice["text"] for choice in await answering] == [text] * 4


async def test_choices_that_all_waited_at_first_share_one_fingerprint(fleet):
    engines = [Scripted(hold_at=0), Scripted(fingerprint="other", hold_at=0)]
    models = [ModelConfig(model="tiny", max_ongoing_requests=1)]
    server = (await fleet.serving(*engines, models=models)).server
    earlier = [asyncio.create_task(complete(fleet, server)) for _ in engines]
    await until(lambda: all(engine.jobs for engine in engines))
    answering = asyncio.create_task(complete(fleet, server, n=6))
    await until(lambda: len(server.router.placer.queue) == 6)
    for engine in engines:
        engine.release()
    await asyncio.gather(answering, *earlier)
    assert sorted(len(engine.jobs) for engine in engines) == [1, 7]


async def test_a_draining_worker_is_kept_for_choices_that_wait_for_its_room(fleet):
    engine = Scripted(ids_of(*"aaa"), weights_digest="a", hold_at=2, max_running=1)
    old = await fleet.worker(engine, queue=QueueLimits(requests=0))
    server = await fleet.router(old, worker_wait_seconds=3)
    answering = asyncio.create_task(complete(fleet, server, n=2))
    await until(lambda: engine.jobs and not server.router.pool.describe()[0].load.waiting)
    reconfigure(server, workers=[await fleet.worker(Scripted(weights_digest="b"))])
    await until(lambda: server.router.pool.serving("tiny"))
    view_of(server, old).paused_until = time.monotonic() + 0.25  # As after a refusal.
    engine.release()
    assert [choice["text"] for choice in await answering] == ["aaa"] * 2


@pytest.mark.parametrize("queued_choice", [0, 1])
async def test_once_a_call_streams_no_workers_queue_ends_it(fleet, queued_choice):
    queue = QueueLimits(seconds=0.2)
    busy = await fleet.worker(Scripted(hold_at=1, max_running=1), queue=queue)
    free = await fleet.worker(Scripted(max_running=1), queue=queue)
    server = await fleet.router(busy, free, routing="round-robin")
    choose_next(server, busy)
    occupant = await read_tokens(fleet.client(server).stream("a", max_tokens=2), 1)
    choose_next(server, (busy, free)[queued_choice])
    assert len(await complete(fleet, server, n=2)) == 2
    busy.engine.release()
    await rest_of(occupant)

"""Calls that embed share the fleet's quotas, queue, failover and accounts."""

import asyncio

import pytest
from structlog.testing import capture_logs

from tests.support.fleet import choose_next, is_at_baseline, reconfigure, until
from tests.support.scripted_pooling import ScriptedPooling
from tokenway import Reason, TokenwayError
from tokenway_common.config.deployment.model_config import ModelConfig

INPUTS = [[3] * (1 + index % 7) for index in range(2048)]
JOBS = 8


def vectors(mark=0.5):
    return [[len(ids), sum(ids), mark] for ids in INPUTS]


async def held_call(client, engine, **options):
    """A call whose engine has stopped, with its next four jobs at hand."""
    call = asyncio.create_task(client.embed(INPUTS, **options))
    await until(lambda: engine.done == engine.hold_at and len(engine.active) == 4)
    return call


async def test_a_large_call_spreads_over_the_workers_and_counts_once(fleet):
    engines = [ScriptedPooling(), ScriptedPooling()]
    client = await fleet.serving(*engines)
    with capture_logs() as lines:
        embeddings = await client.embed(INPUTS, request_id="mine")
    assert embeddings.vectors == vectors()
    assert [engine.done for engine in engines] == [JOBS // 2] * 2
    (line,) = [line for line in lines if "migrations" in line]
    assert line["request_id"] == "mine"
    assert line["prompt_tokens"] == sum(map(len, INPUTS))
    assert len(line["workers"]) == 2
    registry = client.server.router.metrics.registry
    labels = {"model": "tiny", "tenant": ""}
    counted = registry.get_sample_value("tokenway_prompt_tokens_total", labels)
    assert counted == line["prompt_tokens"]


async def test_a_call_holds_one_place_and_shows_its_backlog_to_the_autoscaler(fleet):
    engine = ScriptedPooling(hold_at=1)
    client = await fleet.serving(engine, max_requests=1)
    call = await held_call(client, engine)
    assert client.server.router.catalog.ongoing["tiny"] == JOBS - 1
    with pytest.raises(TokenwayError) as refused:
        await client.embed("a")
    assert refused.value.reason is Reason.BUSY
    engine.release()
    assert (await call).vectors == vectors()
    assert is_at_baseline(client.server)


async def test_a_call_waits_for_a_first_worker_and_its_jobs_wait_for_room(fleet):
    model = ModelConfig(model="tiny", max_ongoing_requests=1)
    worker = await fleet.worker(ScriptedPooling())
    server = await fleet.router(models=[model])
    call = asyncio.create_task(fleet.client(server).embed(INPUTS))
    await until(lambda: server.router.catalog.ongoing["tiny"])
    reconfigure(server, workers=[worker])
    assert (await call).vectors == vectors()


@pytest.mark.parametrize(
    ("other", "jobs_there"),
    [
        ({}, JOBS - 2),
        ({"weights_digest": "newer", "mark": 0.25}, JOBS),
        ({"fingerprint": "other", "mark": 0.25}, JOBS),
    ],
)
async def test_a_call_outlives_its_worker_and_never_mixes_two_fingerprints(
    fleet, other, jobs_there
):
    first = ScriptedPooling(hold_at=2)
    client = await fleet.serving(first)
    call = await held_call(client, first)
    second = ScriptedPooling(**other)
    reconfigure(client.server, workers=[*client.workers, await fleet.worker(second)])
    await until(lambda: len(client.server.router.pool.workers) == 2)
    await client.workers[0].kill()
    embeddings = await call
    assert embeddings.vectors == vectors(other.get("mark", 0.5))
    assert second.done == jobs_there
    assert embeddings.fingerprint == (await client.embed("a")).fingerprint
    assert is_at_baseline(client.server)


async def test_a_call_goes_whole_to_the_arithmetic_that_can_run_its_longest_input(fleet):
    short = ScriptedPooling(fingerprint="other", mark=0.25, max_model_len=8, max_request_tokens=8)
    client = await fleet.serving(short, ScriptedPooling())
    choose_next(client.server, client.workers[0])
    embeddings = await client.embed([*INPUTS[1:], [3] * 16])
    assert embeddings.vectors == [*vectors()[1:], [16, 48, 0.5]]
    assert not short.jobs
    assert 16 in client.workers[1].engine.jobs[0].pooling.lengths


async def test_a_draining_worker_finishes_the_call_that_began_on_its_version(fleet):
    old = ScriptedPooling(hold_at=2)
    client = await fleet.serving(old)
    call = await held_call(client, old)
    new = await fleet.worker(ScriptedPooling(weights_digest="newer", mark=0.25))
    reconfigure(client.server, workers=[*client.workers, new])
    client.workers[0].stop.set()
    pool = client.server.router.pool
    await until(lambda: pool.draining("tiny") and pool.serving("tiny"))
    old.release()
    assert (await call).vectors == vectors()


@pytest.mark.parametrize("ending", ["cancel", "deadline", "drain"])
async def test_a_call_that_ends_early_frees_its_jobs(fleet, ending):
    engine = ScriptedPooling(hold_at=0)
    client = await fleet.serving(engine, drain_seconds=0)
    if ending == "deadline":
        with pytest.raises(TokenwayError, match="DEADLINE_EXCEEDED"):
            await client.embed(INPUTS, timeout=0.1)
    elif ending == "cancel":
        (await held_call(client, engine)).cancel()
    else:
        call = await held_call(client, engine)
        await client.server.router.drain()
        with pytest.raises(TokenwayError, match="shutting down"):
            await call
    await until(lambda: not engine.active and is_at_baseline(client.server))
    assert engine.done == 0


async def test_a_result_of_the_wrong_size_fails_the_call(fleet):
    client = await fleet.serving(ScriptedPooling(dimensions=4))
    with pytest.raises(TokenwayError, match="one result for each input"):
        await client.embed("a")


async def test_a_job_that_waits_behind_another_of_its_call_does_not_time_out(fleet):
    engine = ScriptedPooling(hold_at=0)
    one_at_a_time = [ModelConfig(model="tiny", max_ongoing_requests=1)]
    client = await fleet.serving(engine, models=one_at_a_time, worker_wait_seconds=0.1)
    asyncio.get_running_loop().call_later(0.4, engine.release)
    assert (await client.embed(INPUTS)).vectors == vectors()

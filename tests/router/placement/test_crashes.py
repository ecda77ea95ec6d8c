"""Which lost workers count against a request."""

import asyncio

import pytest

from tests.support.engines import WORDS, Scripted, Tripwire
from tests.support.fleet import is_at_baseline, read_tokens, rest_of, until
from tests.support.proxy import Proxy
from tokenway import TokenwayError


def crash():
    raise RuntimeError("poisoned")


def fragile(positions):
    """An engine that dies at the next of `positions`, which all such engines share."""
    engine = Scripted()
    tripwire = Tripwire()
    start = engine.start

    async def arm_and_start(request_id, job):
        tripwire.at = positions.pop(0)
        await start(request_id, job)

    engine.start = arm_and_start
    return tripwire.around(engine, crash)


async def test_losing_all_workers_at_once_fails_no_request(fleet):
    workers = [await fleet.worker(Scripted(hold_at=2)) for _ in range(2)]
    proxies = [await fleet.enter_async_context(Proxy(worker.address)) for worker in workers]
    server = await fleet.router(*proxies)
    client = fleet.client(server, resume_timeout=0)
    streams = [await read_tokens(client.stream("a", max_tokens=6), 2) for _ in range(16)]
    # Both are dead, but the router learns of one first and sends its answers to the other.
    proxies[1].is_silent = True
    await asyncio.gather(*(worker.kill() for worker in workers))
    await until(lambda: len(server.router.pool.workers) == 1)
    proxies[1].is_silent = False
    proxies[1].cut()
    await until(lambda: not server.router.pool.workers)
    successors = [await fleet.worker(Scripted(), port=worker.port) for worker in workers]
    for stream in streams:
        assert (await rest_of(stream)).token_ids == WORDS[:6]
    await until(lambda: is_at_baseline(server, *successors))


@pytest.mark.slow
async def test_a_request_is_given_up_once_two_workers_have_died_running_it(fleet):
    positions = [0] * 4
    client = await fleet.serving(*(fragile(positions) for _ in range(4)))
    with pytest.raises(TokenwayError, match="ABORTED: 2 workers died"):
        await client.generate("a", max_tokens=6)
    assert len(client.server.router.pool.workers) == 2


@pytest.mark.slow
async def test_a_request_that_kills_workers_before_they_answer_is_stopped_too(fleet):
    async def dying_worker():
        async def start(*_):
            worker.task.cancel()
            await asyncio.Event().wait()

        worker = await fleet.worker(Scripted())
        worker.engine.start = start
        return worker

    server = await fleet.router(*[await dying_worker() for _ in range(5)])
    with pytest.raises(TokenwayError, match="ABORTED: 2 workers died"):
        await fleet.client(server).generate("a", max_tokens=6)
    assert len(server.router.pool.workers) == 2


async def test_an_answer_that_advances_between_deaths_goes_on(fleet):
    positions = [1, 2, 3, None]
    client = await fleet.serving(*(fragile(positions) for _ in range(4)))
    assert (await client.generate("a", max_tokens=6)).migration_count == 3


@pytest.mark.slow
async def test_cut_links_do_not_count(fleet):
    workers = [await fleet.worker(Scripted(hold_at=0)) for _ in range(2)]
    proxies = [await fleet.enter_async_context(Proxy(worker.address)) for worker in workers]
    client = fleet.client(await fleet.router(*proxies))
    answering = asyncio.create_task(client.generate("a", max_tokens=3))
    for cuts in range(1, 5):
        await until(lambda cuts=cuts: sum(len(worker.engine.jobs) for worker in workers) >= cuts)
        for proxy in proxies:
            proxy.cut()
    for worker in workers:
        worker.engine.release()
    assert (await answering).token_ids == WORDS[:3]


@pytest.mark.slow
async def test_deaths_still_count_after_a_change_of_version(fleet):
    positions = [0] * 4
    engines = [fragile(positions) for _ in range(4)]
    for number, engine in enumerate(engines):
        description, _ = engine.describe()
        description.weights_digest = f"weights {number}"
    client = await fleet.serving(*engines, worker_wait_seconds=3)
    with pytest.raises(TokenwayError, match="ABORTED: 2 workers died"):
        await client.generate("a", max_tokens=6)
    assert len(client.server.router.pool.workers) == 2

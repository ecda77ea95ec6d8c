"""Which of several able workers gets a request."""

import asyncio

import pytest

from tests.support import engines
from tests.support.engines import Scripted
from tests.support.fleet import until
from tests.support.stepping import random_ids


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "cached_tokens"), [("first-token", 160), ("round-robin", 0)])
async def test_prefixes_spread_over_the_caches_and_are_found_again(
    fleet, tiny, policy, cached_tokens
):
    prompts = [[*random_ids(160, seed), 9] for seed in range(8)]
    pair = [engines.native(tiny, num_gpu_blocks_override=48) for _ in range(2)]
    client = await fleet.serving(*pair, routing=policy)
    for prompt in prompts:
        await client.generate(prompt, max_tokens=1)
    for index in (1, 0, 3, 2, 5, 4, 7, 6):
        answer = await client.generate(prompts[index], max_tokens=1)
        assert answer.usage.cached_tokens == cached_tokens


async def test_a_burst_stays_together_until_load_outweighs_it(fleet):
    pair = [Scripted(hold_at=0, block_size=16) for _ in range(2)]
    client = await fleet.serving(*pair)
    prefix = random_ids(800)
    tasks = []
    for total, workers_used in ((10, 1), (60, 2)):
        for number in range(len(tasks), total):
            tasks.append(asyncio.create_task(client.generate([*prefix, number], max_tokens=1)))
        await until(lambda: sum(len(engine.jobs) for engine in pair) == len(tasks))
        assert sum(bool(engine.jobs) for engine in pair) == workers_used
    for engine in pair:
        engine.release()
    await asyncio.gather(*tasks)


async def test_without_sharing_short_waiting_prompts_leave_the_batches_near_even(fleet):
    decoding = Scripted(hold_at=1)
    prefilling = Scripted(hold_at=0)
    client = await fleet.serving(decoding, prefilling)
    views = client.server.router.pool.workers.values()
    tasks = []
    for number in range(18):
        tasks.append(asyncio.create_task(client.generate(random_ids(32, number), max_tokens=2)))
        await until(lambda: len(decoding.jobs) + len(prefilling.jobs) == len(tasks))
        await until(lambda: sum(view.pending_tokens for view in views) == 32 * len(prefilling.jobs))
    assert len(decoding.jobs) == 10
    assert len(prefilling.jobs) == 8
    decoding.release()
    prefilling.release()
    await asyncio.gather(*tasks)


@pytest.mark.slow
async def test_the_cache_index_is_rebuilt_after_either_side_restarts(fleet, tiny):
    worker = await fleet.worker(engines.native(tiny))
    prompt = random_ids(50)
    first = await fleet.client(await fleet.router(worker)).generate(prompt, max_tokens=5, seed=1)
    server = await fleet.router(worker)
    client = fleet.client(server)
    assert (await client.list_workers())[0].cached_blocks == 3
    await worker.kill()
    await until(lambda: not server.router.pool.workers)
    await fleet.worker(engines.native(tiny), port=worker.port)
    await until(lambda: server.router.pool.workers)
    assert (await client.list_workers())[0].cached_blocks == 0
    assert (await client.generate(prompt, max_tokens=5, seed=1)).text == first.text

import asyncio
import socket

from benchmarks.processes import free_port
from tests.support import engines
from tests.support.engines import Scripted
from tests.support.fleet import until
from tests.support.programs import tokenway
from tests.support.proxy import Proxy
from tests.support.stepping import random_ids


async def test_prefixes_spread_over_the_caches_and_are_found_again(fleet, tiny):
    prefixes = [random_ids(160, seed) for seed in range(8)]
    hits = {}
    for policy in ("first-token", "round-robin"):
        pair = [engines.native(tiny, num_gpu_blocks_override=48) for _ in range(2)]
        client = await fleet.serving(*pair, routing=policy)
        order = [*range(8), 1, 0, 3, 2, 5, 4, 7, 6]
        answers = [await client.generate([*prefixes[n], 9], max_tokens=1) for n in order]
        hits[policy] = [answer.usage.cached_tokens for answer in answers[8:]]
    assert hits == {"first-token": [160] * 8, "round-robin": [0] * 8}


async def test_a_burst_stays_together_until_load_outweighs_it(fleet):
    pair = [Scripted(hold_at=0, block_size=16) for _ in range(2)]
    client, prefix, tasks = await fleet.serving(*pair), random_ids(800), []
    for total, expected in ((10, 0), (60, 1)):
        tasks += [
            asyncio.create_task(client.generate([*prefix, n], max_tokens=1))
            for n in range(len(tasks), total)
        ]
        await until(lambda total=total: sum(len(engine.jobs) for engine in pair) == total)
        assert min(1, *(len(engine.jobs) for engine in pair)) == expected
    for engine in pair:
        engine.release()
    await asyncio.gather(*tasks)


async def test_without_sharing_short_waiting_prompts_leave_the_batches_near_even(fleet):
    decoding, prefilling = Scripted(hold_at=1), Scripted(hold_at=0)
    client, tasks = await fleet.serving(decoding, prefilling), []
    views = client.server.router.pool.workers.values()
    for number in range(18):
        tasks.append(asyncio.create_task(client.generate(random_ids(32, number), max_tokens=2)))
        await until(lambda: len(decoding.jobs) + len(prefilling.jobs) == len(tasks))
        await until(lambda: sum(view.pending_tokens for view in views) == 32 * len(prefilling.jobs))
    assert (len(decoding.jobs), len(prefilling.jobs)) == (10, 8)
    decoding.release()
    prefilling.release()
    await asyncio.gather(*tasks)


async def test_the_cache_index_is_rebuilt_after_either_side_restarts(fleet, tiny):
    worker = await fleet.worker(engines.native(tiny), port=(port := free_port()))
    first = await fleet.client(await fleet.router(worker)).generate(
        random_ids(50), max_tokens=5, seed=1
    )
    client = fleet.client(server := await fleet.router(worker))
    assert (await client.list_workers())[0].cached_blocks == 3
    await worker.kill()
    await until(lambda: not server.router.pool.workers)
    await fleet.worker(engines.native(tiny), port=port)
    await until(lambda: server.router.pool.workers)
    assert (await client.list_workers())[0].cached_blocks == 0
    assert (await client.generate(random_ids(50), max_tokens=5, seed=1)).text == first.text


async def test_dns_is_polled_and_its_last_good_answer_kept(fleet):
    port, hosts, lookups = free_port(), ["127.0.0.1", "127.0.0.2", "127.0.0.3"], []
    answer = None

    async def resolve(name):
        lookups.append(name)
        if answer is None:
            raise socket.gaierror("no such name")
        return set(answer)

    server = await fleet.router(f"workers.test:{port}", joined=0, resolve=resolve, dns_seconds=0.05)
    waiting = asyncio.create_task(fleet.client(server).generate("a", max_tokens=1))
    for host in hosts:
        await fleet.worker(Scripted(), host=host, port=port)
    for answer, count in ((hosts[:1], 1), (hosts, 3), (None, 3), (hosts[1:], 2)):  # noqa: B007
        lookups.clear()
        await until(
            lambda count=count: len(lookups) > 7 and len(server.router.pool.workers) == count
        )
    assert ((await waiting).finish_reason, set(lookups)) == ("length", {"workers.test"})


async def test_a_worker_under_two_addresses_counts_once(fleet):
    worker = await fleet.worker(Scripted())
    proxy = await fleet.enter_async_context(Proxy(worker.address))
    server = await fleet.router(worker, proxy, "127.0.0.1:1", joined=1)
    await until(lambda: len(server.router.pool.describe()) == 2)
    shown = await asyncio.to_thread(tokenway, "status", "--target", server.grpc_address)
    words = [
        line.split()[1:3] for line in shown.stdout.splitlines() if line.startswith("127.0.0.1")
    ]
    assert words[:2] == [["connecting"], ["ready", "tiny"]]
    assert "Connection refused" in shown.stdout

"""How a router finds its workers."""

import asyncio
import socket

from benchmarks.processes import free_port
from tests.support.engines import Scripted
from tests.support.fleet import read_tokens, rest_of, until
from tests.support.proxy import Proxy
from tokenway.v1 import fleet_pb2

HOSTS = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]


class Dns:
    """Fails while it has no hosts."""

    def __init__(self, hosts=None):
        self._hosts = hosts
        self._lookups = 0

    async def resolve(self, name):
        assert name == "workers.test"
        self._lookups += 1
        if self._hosts is None:
            raise socket.gaierror("no such name")
        return set(self._hosts)

    async def change_to(self, hosts):
        """Returns once the router has looked twice, and so has acted on the first answer."""
        self._hosts = hosts
        self._lookups = 0
        await until(lambda: self._lookups >= 2)


async def test_dns_is_polled_and_its_last_good_answer_kept(fleet):
    port = free_port()
    dns = Dns()
    entry = f"workers.test:{port}"
    server = await fleet.router(entry, joined=0, resolve=dns.resolve, dns_seconds=0.01)
    waiting = asyncio.create_task(fleet.client(server).generate("a", max_tokens=1))
    for host in HOSTS:
        await fleet.worker(Scripted(), host=host, port=port)
    for hosts, count in ((HOSTS[:1], 1), (HOSTS, 3), (None, 3), (HOSTS[1:], 2)):
        await dns.change_to(hosts)
        await until(lambda count=count: len(server.router.pool.serving("tiny")) == count)
    assert (await waiting).finish_reason == "length"


async def test_a_worker_that_leaves_dns_and_returns_while_it_is_busy_serves_again(fleet):
    worker = await fleet.worker(Scripted(hold_at=2))
    dns = Dns(HOSTS[:1])
    entry = f"workers.test:{worker.port}"
    server = await fleet.router(entry, resolve=dns.resolve, dns_seconds=0.01, worker_wait_seconds=2)
    client = fleet.client(server)
    stream = await read_tokens(client.stream("a", max_tokens=4), 2)
    await dns.change_to([])
    await until(lambda: not server.router.pool.serving("tiny"))
    await dns.change_to(HOSTS[:1])
    await client.generate("a", max_tokens=1)
    worker.engine.release()
    assert (await rest_of(stream)).migration_count == 0


async def test_a_worker_under_two_addresses_counts_once(fleet):
    worker = await fleet.worker(Scripted())
    proxy = await fleet.enter_async_context(Proxy(worker.address))
    server = await fleet.router(worker, proxy, f"127.0.0.1:{free_port()}", joined=1)
    await until(lambda: server.router.pool.has_tried_all)
    unreachable, reached = sorted(await fleet.client(server).list_workers(), key=lambda w: w.state)
    assert reached.state == fleet_pb2.WORKER_STATE_READY
    assert unreachable.state == fleet_pb2.WORKER_STATE_CONNECTING
    assert "Connection refused" in unreachable.last_error


async def test_a_new_router_refuses_no_model_before_it_has_tried_every_worker(fleet):
    late = await fleet.worker(Scripted(name="late"))
    may_resolve = asyncio.Event()

    async def resolve(_name):
        await may_resolve.wait()
        return {"127.0.0.1"}

    early = await fleet.worker(Scripted())
    server = await fleet.router(early, f"workers.test:{late.port}", joined=1, resolve=resolve)
    asking = asyncio.create_task(fleet.client(server).generate("a", model="late", max_tokens=1))
    await until(lambda: server.router.placer.queue)
    may_resolve.set()
    assert (await asking).model == "late"

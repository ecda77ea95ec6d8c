"""A worker as its router sees it."""

import asyncio

import grpc
import pytest

from tests.support import checkpoints
from tests.support.engines import Scripted, job
from tests.support.fleet import until
from tokenway import Reason
from tokenway.errors import invalid
from tokenway.transport import open_async_channel
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link import worker_pb2_grpc
from tokenway_worker.engines.interface import PromptLogprobs, Updates
from tokenway_worker.service import dispatcher, outbox, streams
from tokenway_worker.service.admission import QueueLimits

WIDE_LOGPROBS = pb.TokenLogprobs(top=[pb.Logprob(token_id=300, logprob=-0.1)] * 128)


class Link:
    """One `Run` stream."""

    def __init__(self, call):
        self.call = call
        self.messages = []

    async def send(self, *jobs, first_id=0, **fields):
        starts = [link.Start(id=n, job=each, **fields) for n, each in enumerate(jobs, first_id)]
        await self.call.write(link.RunRequest(starts=starts))

    async def read(self):
        self.messages.append(await self.call.read())
        return self.messages[-1]

    async def endings(self, count):
        """The next endings, in the order of their ids."""
        endings = []
        while len(endings) < count:
            endings += (await self.read()).endings
        return sorted(endings, key=lambda ending: ending.id)


@pytest.fixture
def connect(fleet):
    def connected(worker):
        channel = open_async_channel(worker.address, internal=True)
        fleet.push_async_callback(channel.close)
        return Link(worker_pb2_grpc.WorkerServiceStub(channel).Run())

    return connected


class Bursting(Scripted):
    """Reports all that `fill` adds for its first request in one step."""

    def __init__(self, fill):
        super().__init__()
        self._fill = fill

    async def updates(self):
        await until(lambda: self.active)
        updates = Updates(1)
        self._fill(updates, *self.active)
        yield updates
        await asyncio.Event().wait()


async def test_the_description_states_the_workers_limits(fleet, connect):
    worker = await fleet.worker(Scripted(max_running=2), queue=QueueLimits(requests=3, tokens=99))
    description = (await connect(worker).read()).description
    assert description.max_requests == 5
    assert description.max_queued_tokens == 99
    assert description.ready_time_ns > 0


async def test_the_worker_validates_again_and_names_the_field(fleet, connect):
    engine = Scripted()
    router = connect(await fleet.worker(engine))
    bad = {
        "token_ids": job([checkpoints.VOCAB_SIZE]),
        "prompt": job([]),
        "max_tokens": job(max_tokens=-1),
        "temperature": job(sampling={"temperature": float("nan")}),
        "resume.token_ids": job(max_tokens=1, generated_ids=[1]),
        "stop_token_ids": job(stop_token_ids=[1] * 4097),
        "repetition_penalty": link.Job(prompt_ids=[1], max_tokens=1),
    }
    await router.send(*bad.values())
    assert [ending.failed.field for ending in await router.endings(len(bad))] == list(bad)
    assert engine.jobs == []


async def test_a_full_worker_refuses_without_reading_the_prompt(fleet, connect, monkeypatch):
    checked = []
    monkeypatch.setattr(dispatcher, "check_job", lambda job, _: checked.append(job))
    engine = Scripted(hold_at=0, max_running=1)
    router = connect(await fleet.worker(engine, queue=QueueLimits(requests=0)))
    await router.send(job(), job())
    (refusal,) = await router.endings(1)
    assert refusal.failed.reason == Reason.BUSY
    assert len(checked) == 1


async def test_an_invalid_request_displaces_nobody(fleet, connect):
    engine = Scripted(hold_at=0, max_running=1)
    router = connect(await fleet.worker(engine, queue=QueueLimits(requests=2)))
    await router.send(*[job(tenant="a")] * 3, job([], tenant="b"))
    assert [ending.id for ending in await router.endings(1)] == [3]


@pytest.mark.parametrize("place", ["check", "start", "cancel"])
async def test_an_exception_ends_only_its_own_request(fleet, connect, monkeypatch, place):
    def fail_once(holder, name):
        def failing(*_):
            monkeypatch.undo()
            raise KeyError("a bug")

        monkeypatch.setattr(holder, name, failing)

    engine = Scripted(hold_at=1)
    worker = await fleet.worker(engine)
    router = connect(worker)
    await router.send(job())
    await until(lambda: engine.jobs)
    if place == "check":
        fail_once(dispatcher, "check_job")
    else:
        fail_once(engine, place)
    await router.send(job(), first_id=1)
    if place == "cancel":
        await router.call.write(link.RunRequest(cancels=[1]))
        await router.send(job([]), first_id=2)
        assert (await router.endings(1))[0].id == 2
    else:
        assert (await router.endings(1))[0].failed.reason == Reason.INTERNAL
    engine.release()
    assert await router.endings(1) == [link.Ending(id=0, reason=pb.FINISH_REASON_LENGTH)]


async def test_long_error_messages_do_not_overflow_the_link(fleet, connect):
    async def refuse(_request_id, _job):
        raise invalid("x" * 2**18)

    engine = Scripted()
    engine.start = refuse
    router = connect(await fleet.worker(engine))
    await router.send(*[job()] * 80)
    assert len(await router.endings(80)) == 80


async def test_one_steps_logprobs_may_exceed_a_message(fleet, connect):
    def fill(updates, request_id):
        for position in range(14_000):
            updates.tokens.add(request_id, 5, position, WIDE_LOGPROBS if position else None)

    router = connect(await fleet.worker(Bursting(fill)))
    await router.send(job())
    scored = []
    while len(scored) < 13_999:
        tokens = (await router.read()).tokens
        scored += [tokens.positions[row] for row in sorted(tokens.logprobs)]
    assert scored == list(range(1, 14_000))


@pytest.mark.parametrize("reads", [True, False])
async def test_only_a_router_that_stays_behind_is_dropped(fleet, connect, monkeypatch, reads):
    def fill(updates, request_id):
        updates.prompt_logprobs.append(PromptLogprobs(request_id, 1, [WIDE_LOGPROBS] * 8192))

    monkeypatch.setattr(outbox, "MAX_BACKLOG", 2)
    monkeypatch.setattr(outbox, "MAX_BACKLOG_SECONDS", 60 if reads else 0)
    engine = Bursting(fill)
    router = connect(await fleet.worker(engine))
    await router.send(job())
    if not reads:
        await until(lambda: engine.cancelled, seconds=10)
        return
    count = 0
    while count < 8192:
        count += sum(len(each.logprobs) for each in (await router.read()).prompt_logprobs)
    assert (await router.read()).load.waiting == 1


async def test_tokens_pass_between_the_starts_of_one_message(fleet, connect, monkeypatch):
    monkeypatch.setattr(streams, "_TURN_SECONDS", 0)
    engine = Scripted()
    worker = await fleet.worker(engine)
    router = connect(worker)
    await router.send(job(max_tokens=10**5))
    await until(lambda: engine.jobs)
    steps = set()
    monkeypatch.setattr(dispatcher, "check_job", lambda *_: steps.add(worker.dispatcher.step))
    await router.send(*[job()] * 50, first_id=1)
    await router.endings(50)
    assert len(steps) > 10


async def test_the_number_of_routers_has_a_limit(fleet, connect, monkeypatch):
    monkeypatch.setattr(streams, "MAX_ROUTERS", 1)
    worker = await fleet.worker(Scripted())
    first = connect(worker)
    await first.read()
    with pytest.raises(grpc.aio.AioRpcError, match="at most 1 routers"):
        await connect(worker).read()


async def test_a_draining_worker_takes_only_the_rest_of_a_call(fleet, connect):
    engine = Scripted(hold_at=1)
    worker = await fleet.worker(engine)
    router = connect(worker)
    await router.send(job())
    await until(lambda: engine.jobs)
    worker.stop.set()
    await until(lambda: worker.dispatcher.draining)
    await router.send(job(), first_id=1)
    (refusal,) = await router.endings(1)
    assert refusal.failed.reason == Reason.UNAVAILABLE
    assert router.messages[-1].draining
    await router.send(job(), first_id=2, continues_call=True)
    await until(lambda: len(engine.jobs) == 2)
    engine.release()
    assert [ending.reason for ending in await router.endings(2)] == [pb.FINISH_REASON_LENGTH] * 2
    await worker.task

import asyncio
import threading
import time

import grpc
import pytest

from tests.support import checkpoints, engines
from tests.support.engines import Scripted, Tripwire, ids_of
from tests.support.fleet import is_at_baseline, until
from tests.support.proxy import Proxy
from tokenway import Answer, TokenwayError
from tokenway.client.request import build_request
from tokenway.errors import ServiceError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link

CHAT = [{"role": "user", "content": "the fox"}]
SAMPLED = {
    "seed": 4,
    "top_p": 0.95,
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.4,
    "logprobs": 1,
}
TEXT = {"type": "string", "minLength": 12, "maxLength": 12}
SCHEMA = {
    "type": "object",
    "properties": {"a": TEXT},
    "required": ["a"],
    "additionalProperties": False,
}
XYZ = dict.fromkeys(ids_of(*"xyz"), 7)
CASES = {
    "half characters, and an end held back": {"min_tokens": 25, "logit_bias": {checkpoints.END: 9}},
    "a half-matched stop": {"stop": ["xyzx", "zzy"], "logit_bias": XYZ, "frequency_penalty": 0.01},
    "a schema": {"json_schema": SCHEMA, "presence_penalty": 1},
    "a forced call": {"tools": [{"name": "f", "parameters": SCHEMA}], "tool_choice": "f"},
    "the length, with the prompt scored": {
        "max_tokens": 20,
        "prompt_logprobs": 1,
        "ignore_eos": True,
    },
}


def essence(answer):
    usage = answer.usage.prompt_tokens, answer.usage.completion_tokens
    parts = (
        answer.text,
        answer.token_ids,
        answer.logprobs,
        answer.prompt_logprobs,
        answer.tool_calls,
    )
    return *parts, usage, answer.finish_reason, answer.reproducible


@pytest.mark.parametrize("case", CASES)
async def test_losing_the_worker_at_every_position(fleet, tiny, case):
    tripwire, workers = Tripwire(), []
    for n in range(2):
        # The worker closes its stream with OK and no final event.
        engine = tripwire.around(
            engines.native(tiny), lambda n=n: workers[n].dispatcher.disconnect_all()
        )
        workers.append(await fleet.worker(engine))
    server = await fleet.router(*workers)
    client, options = fleet.client(server), SAMPLED | CASES[case]
    undisturbed = await client.generate(CHAT, **options)
    assert 10 < len(undisturbed.token_ids) < 150
    for position in range(len(undisturbed.token_ids)):
        tripwire.at = position
        answer = await client.generate(CHAT, **options)
        assert (tripwire.fired, answer.migration_count) == (position + 1, 1)
        assert essence(answer) == essence(undisturbed)
    await until(lambda: is_at_baseline(server, *workers))


async def events(stub, request):
    return [event async for event in stub.Generate(request)]


@pytest.mark.parametrize("case", CASES)
async def test_resuming_on_another_router_at_every_position(fleet, tiny, case):
    engine = engines.native(tiny)
    take_commands, permits = engine._take_commands, threading.Semaphore(0)
    engine._take_commands = lambda: permits.acquire() and take_commands()
    fleet.callback(permits.release, 10**6)
    worker = await fleet.worker(engine)
    first, second = [fleet.stub(await fleet.router(worker)) for _ in range(2)]
    request, whole, received = build_request(CHAT, SAMPLED | CASES[case]), Answer(), []
    # One step for each event received, so that the stream can be cut after any token.
    async for event in first.Generate(request):
        whole.add(event)
        received.append(event)
        if event.HasField("started") or event.delta.token_ids:
            permits.release()
    permits.release(10**6)
    assert [len(e.delta.token_ids) for e in received if e.delta.token_ids] == [1] * len(
        whole.token_ids
    )
    for cut in range(1, len(received)):
        if received[cut - 1].delta.prompt_logprobs:
            continue  # These come again; the client's test covers that.
        answer = Answer()
        for event in received[:cut]:
            answer.add(event)
        request.resume.CopyFrom(
            pb.Resume(state=received[0].started.resume_state, token_ids=answer.token_ids)
        )
        for event in await events(second, request):
            answer.add(event)
        assert essence(answer) == essence(whole)


async def test_the_state_pins_the_seed_the_date_and_the_weights(fleet, monkeypatch):
    template = "{{ strftime_now('%Y %j') }}"
    client = await fleet.serving(engine := Scripted(template=template))
    stub, request = fleet.stub(client.server), build_request(CHAT, {"max_tokens": 3})
    request.resume.state = (await events(stub, request))[0].started.resume_state
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    await events(stub, request)
    assert engine.jobs[0] == engine.jobs[1]
    other = await fleet.serving(Scripted(template=template, weights_digest="other"))
    wrong = [
        (fleet.stub(other.server), {}, "FAILED_PRECONDITION"),
        (stub, {"prompt": "another"}, "another prompt"),
        (stub, {"resume": {"token_ids": [5] * 4}}, "resume.token_ids"),
        (stub, {"resume": {"state": b"junk"}}, "resume.state"),
    ]
    for target, changes, error in wrong:
        changed = pb.GenerateRequest.FromString(request.SerializeToString())
        changed.MergeFrom(pb.GenerateRequest(**changes))
        with pytest.raises(grpc.aio.AioRpcError, match=error):
            await events(target, changed)


async def test_the_client_resumes_by_itself_and_repeats_nothing(fleet, tiny):
    tripwire = Tripwire()
    worker = await fleet.worker(tripwire.around(engines.native(tiny), lambda: proxy.close()))
    routers = [await fleet.router(worker) for _ in range(2)]
    options = {"max_tokens": 400, "prompt_logprobs": 0, "ignore_eos": True}
    for position in (0, 1, 200):
        proxy = await fleet.enter_async_context(Proxy(routers[0].grpc_address))
        tripwire.at = position
        answer = await fleet.client(proxy.address, routers[1]).generate(CHAT, **options)
        assert tripwire.at is None
        assert essence(answer) == essence(
            await fleet.client(routers[1]).generate(CHAT, seed=answer.seed, **options)
        )


async def interrupted(fleet, *others, first=None, router=None, **options):
    """An answer that is held at its third token on one worker, with `others` standing by."""
    standby = [await fleet.worker(engine) for engine in others]
    worker = await fleet.worker(first or Scripted(hold_at=2))  # The last, so it is the newest.
    server = await fleet.router(worker, *standby, **{"worker_wait_seconds": 0.3} | (router or {}))
    for view in server.router.pool.workers.values():
        view.last_chosen = int(view.boot_id != worker.dispatcher.description.boot_id)
    stream = fleet.client(server, resume_timeout=0).stream("a", max_tokens=6, **options)
    while len(stream.answer.token_ids) < 2:
        await anext(stream)
    return worker, stream


async def rest_of(stream):
    async for _ in stream:
        pass
    return stream.answer


async def test_an_equal_fingerprint_is_preferred(fleet):
    unlike, alike = Scripted(fingerprint="other"), Scripted()
    worker, stream = await interrupted(fleet, unlike, alike)
    await worker.kill()
    assert (await rest_of(stream)).reproducible
    assert (len(unlike.jobs), list(alike.jobs[0].generated_ids)) == (0, engines.WORDS[:2])


async def test_equal_weights_continue_but_not_reproducibly(fleet):
    worker, stream = await interrupted(fleet, Scripted(fingerprint="other"))
    await worker.kill()
    states = [delta.resume_state async for delta in stream if delta.resume_state]
    assert (stream.answer.token_ids, stream.answer.reproducible) == (engines.WORDS[:6], False)
    assert [link.ResumeState.FromString(state).reproducible for state in states] == [False]


@pytest.mark.parametrize(("others", "error"), [(1, "FAILED_PRECONDITION"), (0, "UNAVAILABLE")])
async def test_other_weights_or_no_worker_end_the_answer_after_a_wait(fleet, others, error):
    worker, stream = await interrupted(fleet, *[Scripted(weights_digest="other")] * others)
    await worker.kill()
    with pytest.raises(TokenwayError, match=error):
        await rest_of(stream)


async def test_a_worker_that_returns_on_its_address_takes_over(fleet):
    worker, stream = await interrupted(fleet, router={"worker_wait_seconds": 30})
    await worker.kill()
    await fleet.worker(Scripted(), port=int(worker.address.rpartition(":")[2]))
    assert (await rest_of(stream)).token_ids == engines.WORDS[:6]


async def test_an_engine_that_cannot_resume_a_grammar_fails_as_retryable(fleet):
    features = [link.FEATURE_CONSTRAINT]
    first = Scripted(hold_at=2, features=features)
    worker, stream = await interrupted(fleet, Scripted(features=features), first=first, regex=".*")
    await worker.kill()
    with pytest.raises(TokenwayError, match="cannot continue a constrained") as failure:
        await rest_of(stream)
    assert failure.value.retryable


async def test_a_draining_worker_hands_over_or_else_finishes(fleet):
    for other, migrations in ((Scripted(), 1), (Scripted(fingerprint="other"), 0)):
        worker, stream = await interrupted(fleet, other)
        worker.stop.set()
        if not migrations:
            await until(lambda worker=worker: worker.dispatcher.draining)
            worker.engine.release()
        answer = await rest_of(stream)
        assert (answer.token_ids, answer.migration_count, answer.reproducible) == (
            engines.WORDS[:6],
            migrations,
            True,
        )
        await worker.task


async def test_a_draining_router_finishes_or_else_hands_over(fleet):
    for seconds in (30, 0):
        worker = await fleet.worker(engine := Scripted(hold_at=2))
        first, second = (
            await fleet.router(worker, drain_seconds=seconds),
            await fleet.router(worker),
        )
        stream = fleet.client(first, second).stream("a", max_tokens=6)
        await anext(stream)
        draining = asyncio.create_task(first.drain())
        with pytest.raises(TokenwayError, match="shutting down"):
            await fleet.client(first).generate("a")
        assert (await (await fleet.http(first)).get("/ready")).status == 503
        await (asyncio.sleep(0) if seconds else draining)
        engine.release()
        assert (await rest_of(stream)).token_ids == engines.WORDS[:6]
        assert len(engine.jobs) == (1 if seconds else 2)
        await draining


async def test_a_link_that_drops_all_packets_is_noticed_but_a_busy_worker_is_kept(fleet):
    stuck, standby = await fleet.worker(Scripted(hold_at=2)), await fleet.worker(Scripted())
    proxy = await fleet.enter_async_context(Proxy(stuck.address))
    server = await fleet.router(proxy.address, standby, worker_silence_seconds=1)
    server.router.pool.workers[standby.dispatcher.description.boot_id].last_chosen = 1
    answering = asyncio.create_task(fleet.client(server).generate("a", max_tokens=6))
    done, _ = await asyncio.wait([answering], timeout=2)
    assert (done, len(stuck.engine.jobs), standby.engine.jobs) == (set(), 1, [])
    proxy.is_silent = True
    assert ((await answering).token_ids, len(standby.engine.jobs)) == (engines.WORDS[:6], 1)


async def test_a_hung_engine_ends_its_worker_and_its_streams_move(fleet):
    hung, standby = (
        await fleet.worker(Scripted(hold_at=2), stall_seconds=0.5),
        await fleet.worker(Scripted()),
    )
    server = await fleet.router(hung, standby)
    server.router.pool.workers[standby.dispatcher.description.boot_id].last_chosen = 1
    assert (await fleet.client(server).generate("a", max_tokens=6)).migration_count == 1
    with pytest.raises(ServiceError, match="no step"):
        await hung.task


@pytest.mark.parametrize(("positions", "survivors"), [([0, 0, 0, 0], 2), ([1, 2, 3, None], 1)])
async def test_crashes_are_capped_unless_the_answer_advances(fleet, positions, survivors):
    def crash():
        raise RuntimeError("poisoned")

    def fragile():
        engine, tripwire = Scripted(), Tripwire()
        start = engine.start

        async def arm_and_start(request_id, job):
            tripwire.at = positions.pop(0)
            await start(request_id, job)

        engine.start = arm_and_start
        return tripwire.around(engine, crash)

    positions = list(positions)
    client = await fleet.serving(*(fragile() for _ in range(4)))
    if survivors == 2:
        with pytest.raises(TokenwayError, match="ABORTED: 2 workers died"):
            await client.generate("a", max_tokens=6)
    else:
        assert (await client.generate("a", max_tokens=6)).migration_count == 3
    assert len(client.server.router.pool.workers) == survivors


async def test_proxy_resets_do_not_count_as_crashes(fleet):
    workers = [await fleet.worker(Scripted(hold_at=0)) for _ in range(2)]
    proxies = [await fleet.enter_async_context(Proxy(worker.address)) for worker in workers]
    answering = asyncio.create_task(
        fleet.client(await fleet.router(*proxies)).generate("a", max_tokens=3)
    )
    for cuts in range(1, 6):
        await until(lambda cuts=cuts: sum(len(worker.engine.jobs) for worker in workers) >= cuts)
        for proxy in proxies:
            proxy.cut()
    for worker in workers:
        worker.engine.release()
    assert (await answering).token_ids == engines.WORDS[:3]

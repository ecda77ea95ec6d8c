"""An answer survives the loss of its worker or its router."""

import asyncio
import threading

import pytest

from tests.support import checkpoints, engines
from tests.support.engines import WORDS, Scripted, Tripwire, ids_of
from tests.support.fleet import (
    choose_next,
    events,
    is_at_baseline,
    read_tokens,
    rest_of,
    until,
    view_of,
)
from tests.support.proxy import Proxy
from tokenway import Answer, TokenwayError
from tokenway.client.request import build_request
from tokenway.errors import ServiceError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_router.requests.generation import State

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
    """All of an answer that no fault may change."""
    return {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "logprobs": answer.logprobs,
        "prompt_logprobs": answer.prompt_logprobs,
        "tool_calls": answer.tool_calls,
        "prompt_tokens": answer.usage.prompt_tokens,
        "completion_tokens": answer.usage.completion_tokens,
        "finish_reason": answer.finish_reason,
        "fingerprint": answer.fingerprint,
        "reproducible": answer.reproducible,
    }


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
async def test_losing_the_worker_at_every_position(fleet, tiny, case):
    tripwire = Tripwire()

    async def worker_that_closes_its_stream():
        engine = tripwire.around(engines.native(tiny), lambda: worker.dispatcher.disconnect_all())
        worker = await fleet.worker(engine)
        return worker

    workers = [await worker_that_closes_its_stream() for _ in range(2)]
    server = await fleet.router(*workers)
    client = fleet.client(server)
    options = SAMPLED | CASES[case]
    undisturbed = await client.generate(CHAT, **options)
    assert 10 < len(undisturbed.token_ids) < 150
    for position in range(len(undisturbed.token_ids)):
        tripwire.at = position
        answer = await client.generate(CHAT, **options)
        assert tripwire.fired == position + 1
        assert answer.migration_count == 1
        assert essence(answer) == essence(undisturbed)
    await until(lambda: is_at_baseline(server, *workers))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
async def test_resuming_on_another_router_at_every_position(fleet, tiny, case):
    engine = engines.native(tiny, speculative_config={"method": "none"})
    take_commands = engine._take_commands
    steps = threading.Semaphore(0)
    engine._take_commands = lambda: steps.acquire() and take_commands()
    fleet.callback(steps.release, 10**6)
    worker = await fleet.worker(engine)
    first = fleet.stub(await fleet.router(worker))
    second = fleet.stub(await fleet.router(worker))
    request = build_request(CHAT, SAMPLED | CASES[case])
    whole = Answer()
    received = []
    # One step for each event received, so that the stream can be cut after any token.
    async for event in first.Generate(request):
        whole.add(event)
        received.append(event)
        if event.HasField("started") or event.delta.token_ids:
            steps.release()
    steps.release(10**6)
    assert max(len(event.delta.token_ids) for event in received) == 1
    state = received[0].started.resume_state
    for cut in range(1, len(received)):
        if received[cut - 1].delta.prompt_logprobs:
            continue  # These come again, and the next test covers that.
        answer = Answer()
        for event in received[:cut]:
            answer.add(event)
        request.resume.CopyFrom(pb.Resume(state=state, token_ids=answer.token_ids))
        for event in await events(second, request):
            answer.add(event)
        assert essence(answer) == essence(whole)


@pytest.mark.slow
async def test_the_client_resumes_by_itself_and_repeats_nothing(fleet, tiny):
    tripwire = Tripwire()
    worker = await fleet.worker(tripwire.around(engines.native(tiny), lambda: proxy.close()))
    first = await fleet.router(worker)
    second = await fleet.router(worker)
    options = {"max_tokens": 400, "prompt_logprobs": 0, "ignore_eos": True}
    for position in (0, 1, 200):
        proxy = await fleet.enter_async_context(Proxy(first.grpc_address))
        tripwire.at = position
        answer = await fleet.client(proxy.address, second).generate(CHAT, **options)
        assert tripwire.at is None
        undisturbed = await fleet.client(second).generate(CHAT, seed=answer.seed, **options)
        assert essence(answer) == essence(undisturbed)


async def held_answer(fleet, *others, first=None, wait_seconds=0.1, **options):
    """A worker, and a stream that it holds at its third token while `others` stand by."""
    standby = [await fleet.worker(engine) for engine in others]
    worker = await fleet.worker(first or Scripted(hold_at=2))
    server = await fleet.router(worker, *standby, worker_wait_seconds=wait_seconds)
    choose_next(server, worker)
    stream = fleet.client(server, resume_timeout=0).stream("a", max_tokens=6, **options)
    return worker, await read_tokens(stream, 2)


async def test_an_equal_fingerprint_is_preferred(fleet):
    unlike = Scripted(fingerprint="other")
    alike = Scripted()
    worker, stream = await held_answer(fleet, unlike, alike)
    await worker.kill()
    assert (await rest_of(stream)).reproducible
    assert not unlike.jobs
    assert alike.jobs[0].generated_ids == WORDS[:2]


async def test_other_arithmetic_continues_but_not_reproducibly(fleet):
    worker, stream = await held_answer(fleet, Scripted(fingerprint="other"))
    await worker.kill()
    (state,) = [delta.resume_state async for delta in stream if delta.resume_state]
    assert stream.answer.token_ids == WORDS[:6]
    assert not stream.answer.reproducible
    assert not link.ResumeState.FromString(state).reproducible


@pytest.mark.parametrize(
    ("others", "error"),
    [
        ([{"weights_digest": "other"}], "FAILED_PRECONDITION"),
        ([{"template": "other"}], "FAILED_PRECONDITION"),
        ([], "UNAVAILABLE"),
    ],
)
async def test_without_a_worker_of_its_version_an_answer_ends_after_a_wait(fleet, others, error):
    worker, stream = await held_answer(fleet, *(Scripted(**other) for other in others))
    await worker.kill()
    with pytest.raises(TokenwayError, match=error):
        await rest_of(stream)


async def test_a_worker_that_returns_on_its_address_takes_over(fleet):
    worker, stream = await held_answer(fleet, wait_seconds=30)
    await worker.kill()
    await fleet.worker(Scripted(), port=worker.port)
    assert (await rest_of(stream)).token_ids == WORDS[:6]


async def test_an_engine_that_cannot_resume_a_grammar_fails_as_retryable(fleet):
    features = [link.FEATURE_CONSTRAINT]
    first = Scripted(hold_at=2, features=features)
    worker, stream = await held_answer(fleet, Scripted(features=features), first=first, regex=".*")
    await worker.kill()
    with pytest.raises(TokenwayError, match="cannot continue a constrained") as failure:
        await rest_of(stream)
    assert failure.value.retryable


@pytest.mark.parametrize(("other", "migrations"), [("arithmetic", 1), ("other", 0)])
async def test_a_draining_worker_hands_over_or_else_finishes(fleet, other, migrations):
    worker, stream = await held_answer(fleet, Scripted(fingerprint=other))
    worker.stop.set()
    if not migrations:
        await until(lambda: worker.dispatcher.draining)
        worker.engine.release()
    answer = await rest_of(stream)
    assert answer.token_ids == WORDS[:6]
    assert answer.migration_count == migrations
    assert answer.reproducible
    await worker.task


@pytest.mark.parametrize(("seconds", "attempts"), [(30, 1), (0, 2)])
async def test_a_draining_router_finishes_or_else_hands_over(fleet, seconds, attempts):
    worker = await fleet.worker(Scripted(hold_at=2))
    first = await fleet.router(worker, drain_seconds=seconds)
    second = await fleet.router(worker)
    stream = await read_tokens(fleet.client(first, second).stream("a", max_tokens=6), 2)
    draining = asyncio.create_task(first.drain())
    with pytest.raises(TokenwayError, match="shutting down"):
        await fleet.client(first).generate("a")
    http = await fleet.http(first)
    assert (await http.get("/ready")).status == 503
    if not seconds:
        await draining
    worker.engine.release()
    assert (await rest_of(stream)).token_ids == WORDS[:6]
    assert len(worker.engine.jobs) == attempts
    await draining


@pytest.mark.slow
async def test_a_link_that_drops_all_packets_is_noticed_but_a_busy_worker_is_kept(fleet):
    stuck = await fleet.worker(Scripted(hold_at=2))
    standby = await fleet.worker(Scripted())
    proxy = await fleet.enter_async_context(Proxy(stuck.address))
    server = await fleet.router(proxy, standby, worker_silence_seconds=1)
    choose_next(server, stuck)
    answering = asyncio.create_task(fleet.client(server).generate("a", max_tokens=6))
    await asyncio.wait([answering], timeout=2)
    assert not standby.engine.jobs
    proxy.is_silent = True
    assert (await answering).token_ids == WORDS[:6]
    assert len(standby.engine.jobs) == 1


@pytest.mark.slow
async def test_a_hung_engine_ends_its_worker_and_its_streams_move(fleet):
    hung = await fleet.worker(Scripted(hold_at=2), stall_seconds=0.5)
    server = await fleet.router(hung, await fleet.worker(Scripted()))
    choose_next(server, hung)
    assert (await fleet.client(server).generate("a", max_tokens=6)).migration_count == 1
    with pytest.raises(ServiceError, match="no step"):
        await hung.task


async def test_an_answer_that_a_smaller_worker_cuts_short_is_not_reproducible(fleet):
    large = await fleet.worker(Scripted(hold_at=5, max_model_len=100, max_request_tokens=100))
    small = await fleet.worker(Scripted(max_model_len=20, max_request_tokens=20))
    server = await fleet.router(large, small)
    choose_next(server, large)
    stream = await read_tokens(fleet.client(server).stream([10, 11]), 5)
    await large.kill()
    answer = await rest_of(stream)
    assert (len(answer.token_ids), answer.reproducible) == (18, False)


@pytest.mark.parametrize("fingerprint", ["same", "other"])
@pytest.mark.parametrize(("route", "field"), [("completions", "prompt"), ("responses", "input")])
async def test_over_http_an_answer_from_two_arithmetics_has_no_fingerprint(
    fleet, route, field, fingerprint
):
    first = await fleet.worker(Scripted(ids_of(*"abcd"), hold_at=2, fingerprint="same"))
    second = await fleet.worker(Scripted(ids_of(*"abcd"), fingerprint=fingerprint))
    server = await fleet.router(first, second)
    http = await fleet.http(server)
    choose_next(server, first)
    posting = asyncio.ensure_future(http.post(f"/v1/{route}", json={field: "a"}))
    await until(lambda: has_streamed(server, first))
    await first.kill()
    reply = await (await posting).json()
    assert (reply["system_fingerprint"] is None) == (fingerprint == "other")


def has_streamed(server, worker):
    generations = view_of(server, worker).listeners.values()
    return any(generation.state is State.STREAMING for generation in generations)

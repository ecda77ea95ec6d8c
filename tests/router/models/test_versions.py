"""Several versions of a model under one name, as in a rollout."""

import asyncio

import grpc
import pytest

from tests.support.engines import Scripted, ids_of
from tests.support.fleet import (
    events,
    is_at_baseline,
    read_tokens,
    reconfigure,
    rest_of,
    until,
    view_of,
)
from tokenway import TokenwayError
from tokenway.client.request import build_request
from tokenway_common.config.deployment.model_config import ModelConfig

CHAT = [{"role": "user", "content": "the fox"}]


def version(letter, **options):
    """An engine whose weights answer with this letter."""
    return Scripted(ids_of(*letter * 8), weights_digest=letter, **options)


async def test_another_template_is_another_version_and_a_resume_finds_its_own(fleet):
    workers = [await fleet.worker(Scripted(template=text)) for text in ("one", "two")]
    request = build_request(CHAT, {"max_tokens": 3, "seed": 1})
    starts = []
    for worker in workers:
        first, *_ = await events(fleet.stub(await fleet.router(worker)), request)
        starts.append(first.started)
    assert starts[0].fingerprint != starts[1].fingerprint
    stub = fleet.stub(await fleet.router(*workers))
    for started in starts * 4:
        request.resume.state = started.resume_state
        first, *_ = await events(stub, request)
        assert first.started.fingerprint == started.fingerprint
    assert [len(worker.engine.jobs) for worker in workers] == [5, 5]


@pytest.mark.parametrize(
    ("declared", "is_same"),
    [
        ({"max_ongoing_requests": 9, "replicas": 3}, True),
        ({"stop": ["zebra"]}, False),
        ({"sampling": {"top_k": 3}}, False),
    ],
)
async def test_only_declared_settings_that_change_answers_change_the_version(
    fleet, declared, is_same
):
    client = await fleet.serving(Scripted())
    before = await client.generate("a", max_tokens=1)
    reconfigure(client.server, models=[ModelConfig(model="tiny", **declared)])
    after = await client.generate("a", max_tokens=1)
    assert (before.version == after.version) == is_same
    assert (before.fingerprint == after.fingerprint) == is_same


async def test_other_arithmetic_is_the_same_version_with_another_fingerprint(fleet):
    client = await fleet.serving(Scripted(), Scripted(fingerprint="other"))
    answers = [await client.generate("a", max_tokens=1) for _ in range(2)]
    assert answers[0].version == answers[1].version
    assert answers[0].fingerprint != answers[1].fingerprint
    listed = {worker.fingerprint for worker in await client.list_workers()}
    assert listed == {answer.fingerprint for answer in answers}


async def test_all_routers_agree_on_the_newest_version_and_a_rollback_changes_it(fleet):
    workers = [await fleet.worker(version(letter)) for letter in "ab"]
    for expected in "ba":
        for order in (workers, workers[::-1]):
            client = fleet.client(await fleet.router(*order))
            answer = await client.generate("x")
            assert answer.text == expected * 8
            (model,) = await client.list_models()
            assert len(model.versions) == 2
            assert model.versions[0].id == answer.version
        workers.append(await fleet.worker(version("a")))


async def test_the_newest_version_is_filled_first_and_then_an_older_one(fleet):
    old = version("a", hold_at=0, max_running=4)
    new = version("b", hold_at=0, max_running=2)
    client = await fleet.serving(old, new)
    tasks = []
    for total, on_new in ((2, 2), (6, 2), (12, 4)):
        tasks += [asyncio.create_task(client.generate("x")) for _ in range(total - len(tasks))]
        await until(lambda total=total: len(old.jobs) + len(new.jobs) == total)
        assert len(new.jobs) == on_new
    old.release()
    new.release()
    await asyncio.gather(*tasks)


async def test_a_pinned_version_answers_or_is_refused(fleet):
    client = await fleet.serving(version("a", name="org@home"), version("b", name="org@home"))
    (model,) = await client.list_models()
    old = model.versions[1].id
    assert (await client.generate("x", model="org@home")).text == "b" * 8
    assert (await client.generate("x", model=f"org@home@{old}")).text == "a" * 8
    assert await client.tokenize("x", model=f"org@home@{old}")
    await client.workers[0].kill()
    await until(lambda: len(client.server.router.pool.workers) == 1)
    with pytest.raises(TokenwayError, match=f"NOT_FOUND: .* no version '{old}'; there is: "):
        await client.generate("x", model=f"org@home@{old}")


async def test_draining_the_old_version_under_load_fails_no_call_and_mixes_none(fleet):
    old = await fleet.worker(version("a", pause=0.001, max_running=16))
    new = await fleet.worker(version("b", pause=0.001, max_running=16))
    server = await fleet.router(old, new, worker_wait_seconds=5)
    http = await fleet.http(server)
    texts = []
    start = old.dispatcher.start

    def drain_as_a_request_arrives(*arguments):
        if len(old.engine.jobs) >= 48:
            old.dispatcher.drain()
            old.stop.set()
        start(*arguments)

    old.dispatcher.start = drain_as_a_request_arrives

    async def keep_asking():
        while not old.task.done():
            reply = await http.post("/v1/completions", json={"prompt": [5], "n": 8})
            assert reply.status == 200, await reply.text()
            texts.append({choice["text"] for choice in (await reply.json())["choices"]})

    await asyncio.gather(*(keep_asking() for _ in range(6)))
    assert all(len(of_one_call) == 1 for of_one_call in texts)
    assert set.union(*texts) == {"a" * 8, "b" * 8}
    await until(lambda: is_at_baseline(server, new))


async def test_a_request_without_tokens_begins_again_when_its_version_is_lost(fleet):
    client = await fleet.serving(version("a"), version("b", hold_at=0), worker_wait_seconds=5)
    survivor, lost = client.workers
    answering = asyncio.create_task(client.generate("x"))
    await until(lambda: lost.dispatcher.load().running)
    await lost.kill()
    answer = await answering
    assert answer.text == "a" * 8
    assert answer.fingerprint == view_of(client.server, survivor).fingerprint
    assert answer.reproducible


async def test_a_request_that_waits_for_a_draining_version_goes_to_its_successor(fleet):
    old = await fleet.worker(version("a", hold_at=2))
    models = [ModelConfig(model="tiny", max_ongoing_requests=1)]
    server = await fleet.router(old, models=models)
    client = fleet.client(server)
    running = await read_tokens(client.stream("x"), 2)
    waiting = asyncio.create_task(client.generate("x"))
    await until(lambda: server.router.placer.queue)
    reconfigure(server, workers=[await fleet.worker(version("b"))])
    assert (await waiting).text == "b" * 8
    old.engine.release()
    assert (await rest_of(running)).text == "a" * 8


async def test_a_resume_is_served_by_a_draining_worker_of_its_version(fleet):
    old = await fleet.worker(version("a", hold_at=2))
    request = build_request("x", {})
    holding = fleet.stub(await fleet.router(old)).Generate(request)
    request.resume.state = (await holding.read()).started.resume_state
    request.resume.token_ids.extend(ids_of(*"aaa"))
    old.stop.set()
    await until(lambda: old.dispatcher.draining)
    stub = fleet.stub(await fleet.router(old, await fleet.worker(version("b"))))
    assert "".join(event.delta.text for event in await events(stub, request)) == "a" * 5
    holding.cancel()
    await old.task
    alone = fleet.stub(await fleet.router(await fleet.worker(version("b"))))
    with pytest.raises(grpc.aio.AioRpcError, match="FAILED_PRECONDITION"):
        await events(alone, request)

"""LoRA adapters in a fleet: naming, loading, spreading, routing and unloading them."""

import asyncio
import json

import pytest

from tests.support import adapters, engines
from tests.support.engines import Scripted, Tripwire
from tests.support.fleet import (
    choose_next,
    is_at_baseline,
    read_tokens,
    reconfigure,
    rest_of,
    until,
    view_of,
)
from tokenway import TokenwayError
from tokenway.errors import ConfigError, Reason
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.link import limits
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.adapter_changes import AdapterChanges
from tokenway_router.access.tenants import Tenants
from tokenway_router.models import adapter_keeper
from tokenway_worker.service.adapters import ServedAdapters

FILES = {"/sql": "sql-1", "/sql-2": "sql-2", "/poems": "poems-1"}


def scripted(**settings):
    return Scripted(**{"adapter_files": dict(FILES)} | settings)


async def digest_served(client, engine, model):
    await client.generate("hi", model=model, max_tokens=1)
    return engine.jobs[-1].adapter.digest


async def refusal_of(call):
    with pytest.raises(TokenwayError) as refusal:
        await call
    return refusal.value


async def test_an_adapter_is_a_model_with_a_version_and_fingerprint_of_its_own(fleet):
    engine = scripted(lora_modules={"sql": "/sql"}, model_names=["tiny", "alias"])
    client = await fleet.serving(engine)
    base = await client.generate("hi", max_tokens=1)
    tuned = await client.generate("hi", model="sql", max_tokens=1)
    assert [job.adapter.digest for job in engine.jobs] == ["", "sql-1"]
    assert tuned.model == "sql"
    assert tuned.version != base.version
    assert tuned.fingerprint != base.fingerprint
    models = await client.list_models()
    assert {each.name: each.parent for each in models} == {"alias": "", "sql": "tiny", "tiny": ""}
    assert (await client.list_workers())[0].adapters == ["sql"]

    assert await digest_served(client, engine, f"sql@{tuned.version}") == "sql-1"
    loaded = await client.load_adapter("sql", "/sql-2", replace=True)
    assert await digest_served(client, engine, f"sql@{loaded.version}") == "sql-2"
    refusal = await refusal_of(client.generate("hi", model=f"sql@{tuned.version}"))
    assert refusal.reason is Reason.MODEL_NOT_FOUND
    assert engine.loaded_adapters == {"sql-2"}


async def test_the_first_listed_model_is_no_adapter(fleet):
    client = await fleet.serving(scripted(lora_modules={"sql": "/sql", "poems": "/poems"}))
    assert [each.name for each in await client.list_models()] == ["tiny", "poems", "sql"]


async def test_new_workers_and_new_routers_learn_what_an_admin_did(fleet):
    first = await fleet.worker(scripted(lora_modules={"poems": "/poems"}))
    server = await fleet.router(first)
    await fleet.client(server).load_adapter("sql", "/sql")
    await fleet.client(server).unload_adapter("poems")

    other = await fleet.router(first, models=[ModelConfig(model="tiny")])
    await server.router.close()
    await first.kill()
    client = fleet.client(other)
    await until(lambda: not other.router.pool.workers)
    waiting = asyncio.create_task(client.generate("hi", model="sql", max_tokens=1))
    await until(lambda: other.router.placer.queue)
    second = await fleet.worker(scripted(lora_modules={"poems": "/poems"}))
    reconfigure(other, workers=[second])
    assert (await waiting).model == "sql"
    await until(lambda: second.engine.loaded_adapters == {"sql-1"})


async def test_a_worker_that_missed_an_unloading_does_not_bring_the_adapter_back(fleet):
    client = await fleet.serving(scripted(), scripted())
    present, absent = client.workers
    await client.load_adapter("sql", "/sql")
    reconfigure(client.server, workers=[present])
    await until(lambda: view_of(client.server, absent) is None)
    await client.unload_adapter("sql")
    assert absent.engine.loaded_adapters == {"sql-1"}
    reconfigure(client.server, workers=client.workers)
    await until(lambda: not absent.engine.loaded_adapters)
    assert not present.engine.loaded_adapters


async def test_a_restarted_worker_never_serves_weights_that_an_admin_has_replaced(fleet):
    modules = {"sql": "/sql", "poems": "/poems"}
    client = await fleet.serving(scripted(lora_modules=modules))
    await client.load_adapter("sql", "/sql-2", replace=True)
    await client.unload_adapter("poems")
    restarted = await fleet.worker(scripted(lora_modules=modules))
    async with restarted.dispatcher.adapters._changing:
        reconfigure(client.server, workers=[*client.workers, restarted])
        await until(lambda: view_of(client.server, restarted))
        refusal = await refusal_of(client.generate("hi", model="poems", max_tokens=1))
        assert refusal.reason is Reason.MODEL_NOT_FOUND
        await client.generate("hi", model="sql", max_tokens=1)
        assert not restarted.engine.jobs


async def test_a_later_configuration_outranks_an_earlier_admin(fleet):
    client = await fleet.serving(scripted())
    await client.load_adapter("sql", "/sql")
    await client.unload_adapter("sql")
    successor = await fleet.worker(scripted(lora_modules={"sql": "/sql-2"}))
    reconfigure(client.server, workers=[successor])
    await until(lambda: successor.dispatcher.adapters.report().changes)
    assert await digest_served(client, successor.engine, "sql") == "sql-2"


async def test_an_admin_reaches_workers_that_started_on_different_weights(fleet):
    client = await fleet.serving(scripted(lora_modules={"sql": "/sql"}))
    (older,) = client.workers
    older.engine.adapter_files["/sql"] = "retrained"
    await client.load_adapter("sql", "/sql", replace=True)
    files = FILES | {"/sql": "retrained"}
    newer = await fleet.worker(scripted(lora_modules={"sql": "/sql"}, adapter_files=files))
    reconfigure(client.server, workers=[older, newer])
    await until(lambda: newer.dispatcher.adapters.report().changes)

    await client.load_adapter("sql", "/sql-2", replace=True)
    assert older.engine.loaded_adapters == newer.engine.loaded_adapters == {"sql-2"}
    await client.unload_adapter("sql")
    assert [each.name for each in await client.list_models()] == ["tiny"]


async def test_a_declared_adapter_waits_for_its_models_first_worker(fleet):
    declared = ModelConfig(model="tiny", engine_args={"lora_modules": ["sql=/sql"]})
    server = await fleet.router(models=[declared])
    waiting = asyncio.create_task(fleet.client(server).generate("hi", model="sql", max_tokens=1))
    await until(lambda: server.router.catalog.ongoing["tiny"])
    reconfigure(server, workers=[await fleet.worker(scripted(lora_modules={"sql": "/sql"}))])
    assert (await waiting).model == "sql"


async def test_an_answer_outlives_its_adapters_name_and_then_its_worker(fleet):
    client = await fleet.serving(scripted(hold_at=2), scripted())
    doomed, survivor = client.workers
    await client.load_adapter("sql", "/sql")
    choose_next(client.server, doomed)
    stream = await read_tokens(client.stream("hi", model="sql", max_tokens=5), 2)
    await client.unload_adapter("sql")
    refusal = await refusal_of(client.generate("hi", model="sql"))
    assert refusal.reason is Reason.MODEL_NOT_FOUND
    assert doomed.engine.loaded_adapters == {"sql-1"}
    assert not survivor.engine.loaded_adapters

    await doomed.kill()
    assert len((await rest_of(stream)).token_ids) == 5
    assert survivor.engine.jobs[0].adapter.digest == "sql-1"
    await until(lambda: is_at_baseline(client.server, survivor))
    assert not survivor.engine.loaded_adapters


async def test_an_answer_never_continues_on_other_weights_at_the_same_path(fleet):
    client = await fleet.serving(scripted(hold_at=2, lora_modules={"sql": "/sql"}))
    stream = await read_tokens(client.stream("hi", model="sql", max_tokens=5), 2)
    retrained = scripted(adapter_files={"/sql": "retrained"}, lora_modules={"sql": "/sql"})
    successor = await fleet.worker(retrained)
    reconfigure(client.server, workers=[successor])
    await until(lambda: view_of(client.server, successor))
    assert await digest_served(client, retrained, "sql") == "retrained"
    assert client.workers[0].engine.active

    await client.workers[0].kill()
    assert (await refusal_of(rest_of(stream))).reason is Reason.MODEL_CHANGED
    assert len(retrained.jobs) == 1
    assert retrained.loaded_adapters == {"retrained"}


async def test_a_resume_keeps_its_adapter(fleet):
    engine = scripted(lora_modules={"sql": "/sql"})
    client = await fleet.serving(engine)
    stub = fleet.stub(client.server)
    request = pb.GenerateRequest(model="sql", prompt="hi", stopping=pb.Stopping(max_tokens=3))
    started = (await stub.Generate(request).read()).started
    request.resume.state = started.resume_state
    request.resume.token_ids.append(engines.WORDS[0])

    async def last_event(model):
        request.model = model
        request.request_id = "resumed"
        call = stub.GenerateMany(iter([pb.GenerateManyRequest(generate=request)]))
        return [event async for batch in call for event in batch.responses][-1]

    assert (await last_event("")).HasField("finished")
    assert engine.jobs[-1].adapter.digest == "sql-1"
    assert (await last_event("tiny")).failed.field == "model"
    await client.unload_adapter("sql")
    assert (await last_event("sql")).failed.reason == Reason.MODEL_CHANGED


async def test_requests_go_where_their_adapter_is_in_a_slot(fleet):
    modules = {"sql": "/sql", "poems": "/poems"}
    client = await fleet.serving(*(scripted(lora_modules=modules) for _ in range(2)))
    for model in ["sql", "poems", "poems", "sql", "sql", "sql"]:
        await client.generate("hi", model=model, max_tokens=1)
    names = [{job.adapter.name for job in worker.engine.jobs} for worker in client.workers]
    assert sorted(map(sorted, names)) == [["poems"], ["sql"]]


async def test_a_worker_that_cannot_load_an_adapter_is_passed_over_and_asked_again(
    fleet, monkeypatch
):
    monkeypatch.setattr(adapter_keeper, "RETRY_SECONDS", 0.01)
    released = scripted(features=[link.FEATURE_MIN_P])
    lacking = scripted(adapter_files={"/other": "other"})
    holder = scripted()
    client = await fleet.serving(released, lacking, holder)
    loaded = await client.load_adapter("sql", "/sql")
    assert loaded.refusals == [f"{client.workers[1].address}: /sql: no such folder"]
    for _ in range(3):
        await client.generate("hi", model="sql", max_tokens=1)
    assert len(holder.jobs) == 3

    await client.workers[2].kill()
    reconfigure(client.server, workers=client.workers[:2])
    lacking.adapter_files |= FILES
    await until(lambda: view_of(client.server, client.workers[1]).adapters)
    assert await digest_served(client, lacking, "sql") == "sql-1"
    assert not released.jobs


async def test_an_admin_call_that_cannot_be_obeyed_changes_nothing(fleet):
    engine = scripted(lora_modules={"sql": "/sql"})
    client = await fleet.serving(engine, Scripted(name="plain", features=[]))
    calls = {
        "no such folder": lambda: client.load_adapter("sql", "/absent", replace=True),
        "loaded already": lambda: client.load_adapter("sql", "/sql-2"),
        "name of a model": lambda: client.load_adapter("plain", "/poems"),
        "or a version": lambda: client.load_adapter("tiny@1", "/poems"),
        "printable": lambda: client.load_adapter("a\nb", "/poems"),
        "not empty": lambda: client.load_adapter("poems", ""),
        "longer than 256": lambda: client.load_adapter("x" * 257, "/poems"),
        "enable_lora": lambda: client.load_adapter("poems", "/poems", model="plain"),
        "base model": lambda: client.load_adapter("poems", "/poems", model="sql"),
        "not served": lambda: client.load_adapter("poems", "/poems", model="absent"),
        "no adapter 'tiny'": lambda: client.unload_adapter("tiny"),
    }
    for cause, call in calls.items():
        assert cause in (await refusal_of(call())).message
    assert engine.loaded_adapters == {"sql-1"}
    assert {each.name for each in await client.list_models()} == {"plain", "sql", "tiny"}
    assert is_at_baseline(client.server)


async def test_vllms_routes_are_for_admins(fleet, tmp_path):
    admin_key = "key-of-the-operator"
    plain_key = "key-of-an-application"
    tenants = {"ops": {"keys": [admin_key], "admin": True}, "app": {"keys": [plain_key]}}
    (tmp_path / "keys.json").write_text(json.dumps({"tenants": tenants}))
    engine = scripted()
    server = await fleet.router(await fleet.worker(engine), tenants=Tenants(tmp_path / "keys.json"))
    http = await fleet.http(server)
    load = {"lora_name": "sql", "lora_path": "/sql"}

    async def post(route, body, key=admin_key, content_type="application/json"):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": content_type}
        return await http.post(f"/v1/{route}", data=json.dumps(body), headers=headers)

    assert (await post("load_lora_adapter", load, plain_key)).status == 403
    assert (await post("load_lora_adapter", load, content_type="text/plain")).status == 400
    plain = fleet.client(server, api_key=plain_key)
    assert (await refusal_of(plain.load_adapter("a", "/sql"))).reason is Reason.PERMISSION_DENIED
    assert not engine.loaded_adapters
    assert (await (await post("load_lora_adapter", load)).text()).startswith("Success")
    again = await (await post("load_lora_adapter", load)).json()
    assert again["error"]["param"] == "lora_name"
    assert (await post("load_lora_adapter", load | {"load_inplace": True})).status == 200
    answer = await post("completions", {"model": "sql", "prompt": "a", "max_tokens": 1}, plain_key)
    assert (await answer.json())["model"] == "sql"
    assert (await post("unload_lora_adapter", {"lora_name": "sql"}, plain_key)).status == 403
    assert (await refusal_of(plain.unload_adapter("sql"))).reason is Reason.PERMISSION_DENIED
    assert (await post("unload_lora_adapter", {"lora_name": "sql"})).status == 200
    assert (await post("unload_lora_adapter", {"lora_name": "sql"})).status == 404
    assert not engine.loaded_adapters


async def test_a_request_that_leaves_while_its_adapter_loads_leaves_nothing_loaded():
    engine = scripted()
    load = engine.load_adapter
    may_finish = asyncio.Event()
    loads = []

    async def slow_load(path):
        loads.append(await load(path))
        await may_finish.wait()
        return loads[0]

    engine.load_adapter = slow_load
    served = ServedAdapters(engine, ["tiny"], on_change=lambda: None)
    holding = asyncio.create_task(served.hold(link.Adapter(path="/sql", digest="sql-1")))
    await until(lambda: loads)
    holding.cancel()
    may_finish.set()
    await until(lambda: not engine.loaded_adapters)


async def test_names_are_limited_and_none_is_the_models_own(fleet, monkeypatch):
    with pytest.raises(ConfigError, match="model's own name"):
        ServedAdapters(scripted(lora_modules={"tiny": "/sql"}), ["tiny"], lambda: None)
    monkeypatch.setattr(limits, "ADAPTERS", 1)
    client = await fleet.serving(scripted(lora_modules={"sql": "/sql"}))
    assert (await refusal_of(client.load_adapter("poems", "/poems"))).reason is Reason.TOO_LARGE
    changes = AdapterChanges()
    for time_ns, name in enumerate("abc"):
        changes.record(link.AdapterChange(adapter=link.Adapter(name=name), time_ns=time_ns))
    assert list(changes.latest) == ["c"]


@pytest.mark.slow
async def test_failover_at_every_position_keeps_an_adapters_answer(fleet, tiny, tmp_path):
    """The workers differ in their slots, which is no part of the fingerprint."""
    tripwire = Tripwire()

    async def worker_that_closes_its_stream(**options):
        engine = engines.native(tiny, enable_lora=True, **options)
        worker = await fleet.worker(
            tripwire.around(engine, lambda: worker.dispatcher.disconnect_all())
        )
        return worker

    modules = [f"first={adapters.by_hand(tmp_path / 'first')}"]
    workers = [
        await worker_that_closes_its_stream(lora_modules=modules, max_loras=1),
        await worker_that_closes_its_stream(lora_modules=modules, max_lora_rank=8),
    ]
    client = fleet.client(await fleet.router(*workers))
    await client.load_adapter("second", adapters.by_hand(tmp_path / "second", seed=1))
    options = {"seed": 4, "logprobs": 1, "max_tokens": 6, "ignore_eos": True}

    async def answers():
        models = ("tiny", "first", "second")
        return await asyncio.gather(*(client.generate("a fox", model=m, **options) for m in models))

    undisturbed = await answers()
    assert len({each.logprobs[0].chosen.logprob for each in undisturbed}) == 3
    for position in range(options["max_tokens"]):
        tripwire.at = position
        disturbed = await answers()
        assert any(each.migration_count for each in disturbed) or position == 0
        assert tripwire.fired == position + 1
        for answer, expected in zip(disturbed, undisturbed, strict=True):
            assert answer.logprobs == expected.logprobs
            assert answer.fingerprint == expected.fingerprint
            assert answer.reproducible


async def test_a_removed_models_adapters_do_not_come_back_with_its_name(fleet):
    declared = [ModelConfig(model="tiny")]
    old = await fleet.worker(Scripted(adapter_files=FILES, hold_at=1))
    server = await fleet.router(old, models=declared)
    client = fleet.client(server)
    await client.load_adapter("sql", "/sql")
    keeps_it_draining = await read_tokens(client.stream("a", max_tokens=2), 1)
    reconfigure(server, workers=[], models=[])
    new = await fleet.worker(Scripted(adapter_files=FILES, weights_digest="other"))
    reconfigure(server, workers=[new], models=declared)
    await client.generate("a", model="tiny", max_tokens=1)
    assert [model.name for model in await client.list_models()] == ["tiny"]
    old.engine.release()
    await rest_of(keeps_it_draining)


async def test_an_admins_adapter_is_gone_while_no_worker_takes_adapters(fleet):
    old = await fleet.worker(Scripted(adapter_files=FILES))
    server = await fleet.router(old, models=[ModelConfig(model="tiny")], worker_wait_seconds=1)
    client = fleet.client(server, resume_timeout=0)
    await client.load_adapter("sql", "/sql")
    reconfigure(server, workers=[await fleet.worker(Scripted(features=[]))])
    await client.generate("a", model="tiny", max_tokens=1)
    assert [model.name for model in await client.list_models()] == ["tiny"]
    with pytest.raises(TokenwayError) as refusal:
        await client.generate("a", model="sql")
    assert refusal.value.reason is Reason.MODEL_NOT_FOUND

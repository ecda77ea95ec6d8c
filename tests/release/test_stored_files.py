"""What users stored with the release opens whole. `read-as.json` is what the release made of it."""

import base64
import json

import aiohttp
import pytest

from tests.support.engines import Scripted, ids_of
from tests.support.programs import in_process
from tests.support.release import FIXTURES
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.engine.sidecar import read_sidecar, resolve_options
from tokenway_common.config.loading import load_deployment
from tokenway_router.access.tenants import Tenants
from tokenway_tools.bench.results.stored_result import read_result

READ_AS = json.loads((FIXTURES / "read-as.json").read_text())


def assert_holds(now, before, path="the top level"):
    """Later releases may add keys, but not lose or change one."""
    if not isinstance(before, dict):
        assert now == before, path
        return
    for key, value in before.items():
        assert_holds(now[key], value, key)


@pytest.mark.parametrize("name", READ_AS["sidecars"])
def test_sidecars(name):
    options = resolve_options([read_sidecar(FIXTURES / "sidecars" / name)]).options
    assert_holds(options.model_dump(mode="json"), READ_AS["sidecars"][name])


@pytest.mark.parametrize("name", READ_AS["deployments"])
def test_deployment_files(name):
    loaded = load_deployment(FIXTURES / "deployments" / name)
    expected = READ_AS["deployments"][name]
    assert_holds(loaded.http_options.model_dump(), expected["http_options"])
    for model, before in zip(loaded.models, expected["models"], strict=True):
        assert_holds(model.config.model_dump(mode="json"), before)


def test_a_bench_result(capsys):
    path = FIXTURES / "bench-result.json"
    assert_holds(read_result(path).figures, READ_AS["bench-result.json"])
    status, output, _ = in_process(capsys, "bench", "compare", path, path)
    assert status == 0
    assert "output_throughput" in output


async def test_a_keys_file(fleet):
    engine = Scripted(hold_at=1)
    worker = await fleet.worker(engine)
    server = await fleet.router(worker, tenants=Tenants(FIXTURES / "keys.json"))

    async def begin(key):
        session = await fleet.http(server, headers={aiohttp.hdrs.AUTHORIZATION: f"Bearer {key}"})
        response = await session.post("/v1/completions", json={"prompt": "the", "stream": True})
        fleet.callback(response.close)
        return response.status

    assert await begin("search-key-0123456789") == 200
    assert await begin("search-key-abcdefghij") == 429
    assert await begin("mail-key-0123456789") == 200
    assert await begin("nobodys-key-0123456789") == 401
    assert [job.tenant for job in engine.jobs] == ["search", "mail"]


async def test_a_resume_state(fleet):
    """The template prints the date, which only the state can supply."""
    stored = json.loads((FIXTURES / "resume-state.json").read_text())
    engine = Scripted(ids_of(stored["answer"]), template=stored["template"])
    client = await fleet.serving(engine)
    request = pb.GenerateRequest.FromString(base64.b64decode(stored["request"]))
    request.resume.state = base64.b64decode(stored["resume_state"])
    request.resume.token_ids.extend(engine.script[:2])

    events = [event async for event in fleet.stub(client.server).Generate(request)]

    assert events[0].started.seed == stored["seed"]
    assert [token for event in events for token in event.delta.token_ids][:-1] == engine.script[2:]
    assert events[-1].finished.reproducible
    assert list(engine.jobs[0].prompt_ids) == stored["prompt_ids"]
    assert engine.jobs[0].sampling.temperature == 0.5

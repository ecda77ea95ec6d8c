"""What `tokenway batch --model` settles before it starts any process."""

import json

import pytest

from tests.support.programs import in_process
from tests.tools.batch.lines import completion
from tokenway.errors import ServiceError
from tokenway_tools.batch import command, fleets
from tokenway_tools.batch.output_file import Response

MODEL = {"model": "a/model"}
STARTED = "the fleet was started"


@pytest.fixture
def run_batch(capsys, tmp_path, monkeypatch):
    """Runs a batch of one line up to the start of its fleet, on a file of these models."""

    def start_fleet(*_, **__):
        raise ServiceError(STARTED)

    def run(models, *flags):
        deployment = tmp_path / "models.json"
        deployment.write_text(json.dumps({"models": models}))
        files = ("-i", tmp_path / "in", "-o", tmp_path / "out")
        status, _, errors = in_process(capsys, "batch", *files, "--model", deployment, *flags)
        return status, errors

    monkeypatch.setattr(fleets, "Supervisor", start_fleet)
    monkeypatch.setattr(fleets, "configure_logging", lambda *_: None)
    (tmp_path / "in").write_text(json.dumps(completion(0)))
    return run


@pytest.fixture
def resumes(run_batch, monkeypatch):
    """Whether a batch under the second settings takes the output of one under the first."""

    async def answer(*arguments):
        arguments[-1].write(1, "r0", Response(200, "id", {}), None)

    def run_twice(first, second, *flags):
        assert run_batch(first)[0] == 0
        status, errors = run_batch(second, *flags)
        assert status == 0 or "is not a result of this input and model" in errors
        return status == 0

    monkeypatch.setattr(command, "_answer_until_stopped", answer)
    return run_twice


@pytest.mark.parametrize(
    "flags",
    [
        '--override-generation-config {"temperature":0}',
        "--generation-config vllm",
        "--tokenizer a/other",
        "--tool-call-parser hermes",
        "--reasoning-parser qwen3",
        '--pooler-config {"pooling_type":"CLS"}',
        "--convert embed",
        "--load-format dummy",
        "--max-model-len 64",
    ],
)
def test_a_flag_that_changes_answers_refuses_the_output(resumes, flags):
    assert not resumes(MODEL, MODEL, *flags.split())


@pytest.mark.parametrize(
    "edit",
    [
        {"model": "a/other"},
        {"engine_args": {"quantization": "int4"}},
        {"sampling": {"temperature": 0}},
        {"stop": ["x"]},
        {"seed": 1},
    ],
)
def test_an_edit_that_changes_answers_refuses_the_output(resumes, edit):
    assert not resumes(MODEL, MODEL | edit)


def test_an_option_that_is_not_known_counts(resumes):
    model = MODEL | {"engine": "vllm"}
    assert not resumes(model, model | {"engine_args": {"of_a_later_release": 1}})


def test_models_may_not_swap_their_names(resumes):
    def named(*names):
        return [{"model": f"a/{number}", "name": name} for number, name in enumerate(names)]

    assert not resumes(named("x", "y"), named("y", "x"))


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("native", {"max_num_seqs": 2, "device": "cpu", "dtype": "auto"}),
        ("vllm", {"hf_token": "secret", "pipeline_parallel_size": 2}),
        ("sglang", {"tp_size": 2, "mem_fraction_static": 0.5}),
    ],
)
def test_sizes_places_and_secrets_may_change(resumes, engine, options):
    model = MODEL | {"engine": engine}
    edit = {"engine_args": options, "env": {"HF_TOKEN": "secret"}, "resources": {"cpus": 1}}
    assert resumes(model, model | edit, "--replicas", 2)


def test_a_model_that_serve_refuses_starts_nothing(run_batch, tiny):
    status, errors = run_batch({"model": str(tiny), "stop": ["x"]}, "--convert", "embed")
    assert status == 2
    assert "generates no text; remove stop" in errors


def test_a_field_without_effect_is_reported(run_batch):
    _, errors = run_batch(MODEL | {"resources": {"accelerator": "H100"}})
    assert STARTED in errors
    assert "No effect: a/model: resources.accelerator" in errors

"""`tokenway check` reads a model's config, and nothing else of it."""

import json

import pytest

from tests.support.programs import in_process
from tests.tools.supervisor.scripted_worker import CONFIG
from tokenway_common.service import machine
from tokenway_worker.checkpoint import hub

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}


def config_only(folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


@pytest.mark.parametrize("is_on_the_hub", [False, True])
def test_it_says_how_much_memory_a_model_needs(tmp_path, capsys, monkeypatch, is_on_the_hub):
    folder = config_only(tmp_path / "llama", **LLAMA_3_8B)
    monkeypatch.setattr(hub, "download", lambda *_: folder)
    model = "some/llama" if is_on_the_hub else folder
    status, output, errors = in_process(capsys, "check", model, "--max-model-len", 4096)
    assert status == 0, errors
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "8.0 billion parameters in bfloat16" in output
    assert "Weights 14.96" in lines
    assert "KV pool for one request of 4,096 tokens 0.50" in lines


@pytest.mark.parametrize(("gibibytes", "fits"), [(8, False), (64, True)])
def test_it_says_when_a_model_does_not_fit_here(tmp_path, capsys, monkeypatch, gibibytes, fits):
    monkeypatch.setattr(machine, "available_memory", lambda: gibibytes * 2**30)
    folder = config_only(tmp_path / "llama", **LLAMA_3_8B)
    _, output, _ = in_process(capsys, "check", folder, "--device", "cpu")
    assert ("needs more memory" in output) != fits


@pytest.mark.parametrize("command", ["check", "serve"])
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"model": "mamba"}, "MambaForCausalLM"),
        ({"model": "llama", "engine_args": {"max_model_len": 4096}}, "max_position_embeddings"),
        ({"model": "./missing"}, "no such folder"),
    ],
)
def test_a_model_at_zero_replicas_that_cannot_load_is_refused(
    tmp_path, capsys, command, model, cause
):
    config_only(tmp_path / "llama")
    config_only(tmp_path / "mamba", model_type="mamba", architectures=["MambaForCausalLM"])
    path = tmp_path / "deployment.json"
    path.write_text(json.dumps(model | {"name": "idle", "autoscaling": {"min_replicas": 0}}))
    status, _, errors = in_process(capsys, command, path)
    assert status == 2
    assert "idle cannot load: " in errors
    assert cause in errors


@pytest.mark.parametrize("command", ["check", "serve"])
def test_an_embedder_with_settings_for_generating_is_refused_at_once(tmp_path, capsys, command):
    config_only(tmp_path / "llama")
    model = {"model": "llama", "name": "vectors", "engine_args": {"convert": "embed"}}
    path = tmp_path / "deployment.json"
    path.write_text(json.dumps(model | {"stop": ["."], "seed": 0}))
    status, _, errors = in_process(capsys, command, path)
    assert status == 2
    assert "vectors generates no text; remove stop from" in errors

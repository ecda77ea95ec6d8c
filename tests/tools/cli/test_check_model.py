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


HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({}, "float32"),
        ({"quantization_config": {"quant_method": "fp8"}}, "bfloat16"),
        ({"torch_dtype": "float16"}, "float16"),
        ({"torch_dtype": "float16", "model_type": "gemma3_text"}, "bfloat16"),
    ],
)
def test_the_default_dtype(tmp_path, capsys, changes, dtype):
    folder = config_only(tmp_path / "model", **{"torch_dtype": None} | changes)
    _, output, errors = in_process(capsys, "check", folder)
    assert f"parameters in {dtype}" in output, errors


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"model_type": "gemma3_text"}, ["--dtype", "half"], "overflow float16"),
        ({}, ["--kv-cache-memory-bytes", 100], "no room for the smallest KV pool"),
        ({}, ["--speculative-config", '{"model": "./missing"}'], "no such folder"),
        ({}, ["--speculative-config", '{"model": "./hybrid"}'], "a hybrid model cannot draft"),
        (
            HYBRID,
            ["--num-gpu-blocks-override", 8, "--speculative-config", '{"method": "ngram"}'],
            "drafts need a pool of 7 recurrent states",
        ),
    ],
)
def test_it_refuses_what_a_worker_would(tmp_path, capsys, monkeypatch, changes, flags, cause):
    monkeypatch.chdir(tmp_path)
    config_only(tmp_path / "hybrid", **HYBRID)
    folder = config_only(tmp_path / "model", **changes)
    status, _, errors = in_process(capsys, "check", folder, "--device", "cpu", *flags)
    assert status == 2
    assert cause in errors


def test_it_shows_a_hybrids_states_and_an_override_without_effect(tmp_path, capsys):
    folder = config_only(tmp_path / "model", **HYBRID)
    overrides = json.dumps({"rope_scalling": {"classifier_from_token": ["no", "yes"]}})
    flags = ("--num-gpu-blocks-override", 8, "--hf-overrides", overrides)
    _, output, _ = in_process(capsys, "check", folder, *flags)
    assert "The pool holds 2 recurrent states" in output
    assert "No effect: hf_overrides.rope_scalling: unused" in output
    assert "<hidden>" not in output


@pytest.mark.parametrize("command", ["check", "serve"])
def test_an_embedder_with_settings_for_generating_is_refused_at_once(tmp_path, capsys, command):
    config_only(tmp_path / "llama")
    model = {"model": "llama", "name": "vectors", "engine_args": {"convert": "embed"}}
    path = tmp_path / "deployment.json"
    path.write_text(json.dumps(model | {"stop": ["."], "seed": 0}))
    status, _, errors = in_process(capsys, command, path)
    assert status == 2
    assert "vectors generates no text; remove stop from" in errors

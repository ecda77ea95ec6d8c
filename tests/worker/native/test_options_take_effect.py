"""Every accepted option changes behaviour, or is listed as having no effect here."""

import asyncio
import json
import threading

import pytest

from tests.support import checkpoints, engines, families
from tests.support.stepping import job, random_ids
from tokenway import ConfigError, TokenwayError
from tokenway_common.config.engine.options import EngineOptions

DESCRIBED = {
    "dtype": ("half", lambda d, a: "float16" in d.engine),
    "quantization": ("int8", lambda d, a: "int8 weights" in d.engine),
    "kv_cache_dtype": ("fp8", lambda d, a: "fp8 KV cache" in d.engine),
    "kernels": ("reference", lambda d, a: "reference" in d.engine and not d.batch_invariant),
    "max_model_len": (100, lambda d, a: d.max_model_len == 100),
    "max_logprobs": (0, lambda d, a: d.max_logprobs == 0),
    "block_size": (32, lambda d, a: d.block_size == 32),
    "num_gpu_blocks_override": (3, lambda d, a: d.max_request_tokens == 48),
    "served_model_name": (["a", "b"], lambda d, a: d.model_names == ["a", "b"]),
    "chat_template": ("{{ 1 }}", lambda d, a: a.chat_templates["default"] == "{{ 1 }}"),
    "hf_overrides": ({"max_position_embeddings": 77}, lambda d, a: d.max_model_len == 77),
    "override_generation_config": ({"top_k": 3}, lambda d, a: a.default_sampling.top_k == 3),
}
STEPPED = {
    "max_num_seqs": ({"max_num_seqs": 1}, [1, 2]),
    "max_num_batched_tokens": ({"max_num_batched_tokens": 30}, [2, 3]),
    "enable_chunked_prefill": (
        {"enable_chunked_prefill": False, "max_num_batched_tokens": 70, "max_model_len": 70},
        [1, 2],
    ),
}
INACTIVE_ON_CPU = {
    "gpu_memory_utilization": 0.5,
    "enforce_eager": True,
    "batch_invariant": False,
    "trust_remote_code": True,
}
TESTED_BELOW = """device num_threads kv_cache_memory_bytes enable_prefix_caching scheduling_policy
tokenizer generation_config load_format revision download_dir""".split()
TESTED_WITH_THE_ROUTER = ["tool_call_parser", "reasoning_parser", "enable_auto_tool_choice"]
TESTED_WITH_THEIR_FEATURE = """tensor_parallel_size speculative_config enable_lora lora_modules
max_loras max_lora_rank runner convert pooler_config""".split()


def test_no_option_is_left_out():
    here = {*DESCRIBED, *STEPPED, *INACTIVE_ON_CPU, *TESTED_BELOW}
    elsewhere = {*TESTED_WITH_THE_ROUTER, *TESTED_WITH_THEIR_FEATURE}
    assert here | elsewhere == set(EngineOptions.model_fields)


@pytest.mark.parametrize("name", DESCRIBED)
def test_options_that_the_worker_reports(tiny, name):
    value, holds = DESCRIBED[name]
    assert holds(*engines.native(tiny, **{name: value}).describe())
    assert not holds(*engines.native(tiny).describe())


async def ending_steps(engine, lengths):
    for index, length in enumerate(lengths):
        await engine.start(index, job(random_ids(length, index), 1))
    steps = []
    async for updates in engine.updates():
        steps += [updates.step] * len(updates.endings)
        if len(steps) == len(lengths):
            await engine.close()
            return steps
    return None


@pytest.mark.parametrize("name", STEPPED)
async def test_options_that_shape_the_steps(tiny, name):
    options, steps = STEPPED[name]
    assert await ending_steps(engines.native(tiny, **options), [40, 40]) == steps
    assert await ending_steps(engines.native(tiny), [40, 40]) == [1, 1]


async def test_without_chunking_a_prompt_waits_for_a_whole_step(tiny):
    options = {"max_num_batched_tokens": 60, "max_model_len": 60}
    for chunked, steps in ((True, [1, 2, 2]), (False, [1, 2, 3])):
        engine = engines.native(tiny, enable_chunked_prefill=chunked, **options)
        assert await ending_steps(engine, [40, 40, 40]) == steps


def test_options_without_effect_are_listed_at_start(tiny, capsys):
    engines.native(tiny, **INACTIVE_ON_CPU)
    logged = [line for line in "".join(capsys.readouterr()).splitlines() if "has no effect" in line]
    assert [sum(name in line for line in logged) for name in INACTIVE_ON_CPU] == [1] * 4


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "overrides", "warning"),
    [
        ("qwen3", {"rope_scaling": LINEAR}, None),
        ("qwen3", {"torch_dtype": "float32"}, None),
        ("qwen3", {"rope_scalling": LINEAR}, "hf_overrides.rope_scalling"),
        ("qwen3", {"architectures": ["LlamaForCausalLM"]}, "hf_overrides.architectures"),
        ("qwen3", {"rope_parameters": LINEAR}, "removes the checkpoint's rope_theta"),
        ("qwen3", {"rope_parameters": LINEAR, "rope_theta": 5e6}, None),
        ("qwen3_5", {"text_config": {"rope_scaling": LINEAR}}, None),
        ("qwen3_5", {"text_config": {"rope_scalling": LINEAR}}, "text_config.rope_scalling"),
        ("qwen3_5", {"rope_scaling": LINEAR}, "unused outside text_config"),
    ],
)
def test_a_mistaken_override_is_named_at_start(tmp_path, capsys, family, overrides, warning):
    engines.native(families.build(tmp_path, family), kernels="reference", hf_overrides=overrides)
    logged = [line for line in "".join(capsys.readouterr()).splitlines() if "hf_overrides" in line]
    assert [warning in line for line in logged] == ([True] if warning else [])


def test_device_and_threads(tiny, monkeypatch):
    before = set(threading.enumerate())
    engine = engines.native(tiny, num_threads=4)
    assert sum(each.name == "kernel" for each in set(threading.enumerate()) - before) == 3
    asyncio.run(engine.close())
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(ConfigError, match=r"finds no GPU.*use --device cpu"):
        engines.native(tiny, device="cuda")


def test_the_pool_is_sized_in_bytes(tiny):
    engine = engines.native(tiny, kv_cache_memory_bytes=5 * 8192, num_gpu_blocks_override=None)
    assert engine.describe()[0].max_request_tokens == 5 * 16
    with pytest.raises(ConfigError, match="kv_cache_memory_bytes leaves no room"):
        engines.native(tiny, kv_cache_memory_bytes=1, num_gpu_blocks_override=None)


@pytest.mark.parametrize("enabled", [True, False])
async def test_prefix_caching_and_priorities_can_be_turned_off(tiny, fleet, enabled):
    policy = "priority" if enabled else "fcfs"
    client = await fleet.serving(
        engines.native(tiny, enable_prefix_caching=enabled, scheduling_policy=policy)
    )
    answers = [await client.generate(random_ids(40), max_tokens=1) for _ in range(2)]
    assert answers[1].usage.cached_tokens == 32 * enabled
    if enabled:
        assert (await client.generate("a", max_tokens=1, priority=1)).finish_reason
    else:
        with pytest.raises(TokenwayError, match="priority is not supported"):
            await client.generate("a", priority=1)


def test_where_text_settings_come_from(tiny, tmp_path):
    model = checkpoints.copy(tiny, tmp_path / "model", generation_config={"temperature": 0.5})
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.25}))
    checkpoints.sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    for source, temperature in (("auto", 0.5), ("vllm", 0), (str(tmp_path), 0.25)):
        _, assets = engines.native(model, generation_config=source).describe()
        assert assets.default_sampling.temperature == temperature
    assert "<0x0A>" in engines.native(model, tokenizer=str(tmp_path)).describe()[1].tokenizer_json


def test_dummy_weights_need_no_files(tiny, tmp_path):
    (checkpoints.copy(tiny, tmp_path / "model") / "model.safetensors").unlink()
    dummy = engines.native(tmp_path / "model", load_format="dummy")
    assert dummy.describe()[0].weights_digest != engines.native(tiny).describe()[0].weights_digest


@pytest.mark.slow
def test_a_cached_revision_starts_without_a_network(tiny, tmp_path, processes):
    repository = tmp_path / "cache/models--a--b"
    checkpoints.copy(tiny, repository / "snapshots" / ("c" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text("c" * 40)
    flags = ["--revision", "v2", "--download-dir", tmp_path / "cache", "--kernels", "reference"]
    worker = processes.worker("a/b", *flags, env={"HF_ENDPOINT": "http://127.0.0.1:1"})
    assert (
        worker.wait_until_ready().wait_for(lambda: worker.events("worker ready"))[0]["model"]
        == "a/b"
    )

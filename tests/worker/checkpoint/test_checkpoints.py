"""Checkpoints load whole, or are refused by name."""

import json

import pytest
import safetensors.torch
import torch
from grpc import StatusCode
from transformers import PreTrainedTokenizerFast

from tests.support import checkpoints, engines
from tests.support.stepping import Driver, job, load_backend, random_ids
from tokenway import ConfigError, TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.engine.options import EngineOptions
from tokenway_router.text.model_text import ModelText
from tokenway_worker.checkpoint.text_assets import load_text_assets

DOWN = "model.layers.1.mlp.down_proj.weight"


def rewritten(tiny, folder, change):
    tensors = safetensors.torch.load_file(tiny / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, checkpoints.copy(tiny, folder) / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(DOWN), DOWN),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight"),
        (lambda tensors: tensors.update({DOWN: torch.zeros(3, 3)}), rf"{DOWN} has shape \(3, 3\)"),
        (
            lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.int8)}),
            f"{DOWN} is quantized",
        ),
        (lambda tensors: tensors.update({"model.extra": torch.zeros(1)}), "model.extra"),
    ],
)
def test_a_wrong_tensor_is_named(tiny, tmp_path, change, named):
    with pytest.raises(ConfigError, match=named):
        engines.native(rewritten(tiny, tmp_path / "model", change))


@pytest.mark.parametrize("damage", ["is missing", "cut short"])
def test_a_damaged_shard_is_named_with_a_tensor(tmp_path, damage):
    shard = sorted(checkpoints.build(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    if damage == "is missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(
        ConfigError, match=rf"{shard.name}, which should hold \S+weight, .*{damage}"
    ):
        engines.native(tmp_path)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config", "eos_token_id", "2"),
        ("config", "tie_word_embeddings", "false"),
        ("generation_config", "eos_token_id", [2, 3.5]),
        ("generation_config", "eos_token_id", 2**40),
        ("tokenizer_config", "chat_template", [{"template": "x"}]),
    ],
)
def test_a_mistyped_setting_of_a_checkpoint_is_named(tiny, tmp_path, file, key, value):
    folder = checkpoints.copy(tiny, tmp_path / "model", **{file: {key: value}})
    with pytest.raises(ConfigError, match=f"{key} must"):
        engines.native(folder)


def test_a_mistyped_shard_index_is_named(tiny, tmp_path):
    index = {"model.safetensors.index": {"weight_map": ["model-1.safetensors"]}}
    folder = checkpoints.copy(tiny, tmp_path / "model", **index)
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    with pytest.raises(ConfigError, match="weight_map must"):
        engines.native(folder)


def test_a_whole_file_wins_over_a_stale_index_and_its_shards(tiny, tmp_path):
    shards = {DOWN: "model-00001-of-00002.safetensors", "x": "model-00002-of-00002.safetensors"}
    index = {"model.safetensors.index": {"weight_map": shards}}
    folder = checkpoints.copy(tiny, tmp_path / "model", **index)
    safetensors.torch.save_file({DOWN: torch.zeros(1)}, folder / shards[DOWN])
    assert engines.native(folder).describe()[0] == engines.native(tiny).describe()[0]


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_refused_by_name(tiny, tmp_path, has_base):
    folder = checkpoints.copy(tiny, tmp_path / "model", adapter_config={"peft_type": "LORA"})
    if not has_base:
        (folder / "config.json").unlink()
    with pytest.raises(ConfigError, match=r"adapter_config\.json: adapters are not supported"):
        engines.native(folder)


def test_nan_logits_fail_one_request_and_stay_out_of_the_cache(tiny, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][1] = float("nan")

    backend = load_backend(rewritten(tiny, tmp_path / "model", poison), "cpu")
    healthy = job(random_ids(9), 20, logprobs=1)
    driver = Driver(backend, budget=20)
    alone = Driver(backend).run(healthy)
    poisoned = job([1, *random_ids(50)])
    failed, beside = driver.run(poisoned, healthy)
    assert failed.tokens == []
    assert failed.outcome.code == StatusCode.INTERNAL
    assert [beside] == alone
    assert driver.run(poisoned)[0].cached == 0


async def test_end_tokens_are_the_union_and_ignore_eos_keeps_the_callers(tiny, tmp_path, fleet):
    files = {"config": {"eos_token_id": 7}, "generation_config": {"eos_token_id": [8, 9.0, -1]}}
    client = await fleet.serving(
        engines.native(checkpoints.copy(tiny, tmp_path / "model", **files))
    )

    async def length(token, **options):
        answer = await client.generate("a", max_tokens=3, logit_bias={token: 100}, **options)
        return len(answer.token_ids)

    assert [await length(token) for token in (7, 8, 9, checkpoints.END, 10)] == [1, 1, 1, 1, 3]
    assert await length(8, ignore_eos=True) == 3
    assert await length(8, ignore_eos=True, stop_token_ids=[8]) == 1


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'tool' %}"
    "{{ raise_exception('no tools') }}"
    "{% endif %}[{{ m.role }}] {% generation %}"
    "{{ m.content | tojson }}{% endgeneration %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def model_text(folder, **settings):
    checkpoints.sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    bos = {"__type": "AddedToken", "content": "<s>", "special": True}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": bos, "eos_token": "</s>"} | settings)
    )
    return ModelText(load_text_assets(folder, {}, EngineOptions()))


def chat_ids(text, **message):
    return text.encode_chat(text.render(pb.Chat(messages=[message]), None, 0), None, None)


@pytest.mark.parametrize("form", ["file", "string", "named list"])
def test_chat_ids_equal_those_of_transformers(tmp_path, form):
    if form == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    named = [{"name": "rag", "template": "x"}, {"name": "default", "template": TEMPLATE}]
    text = model_text(
        tmp_path, chat_template={"string": TEMPLATE, "named list": named}.get(form, "stale")
    )
    message = {"role": "user", "content": "hello <the> 안녕"}
    oracle = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = oracle.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
    assert chat_ids(text, **message) == expected
    assert expected.count(1) == 1
    with pytest.raises(TokenwayError, match=r"INVALID_ARGUMENT.*no tools"):
        chat_ids(text, role="tool")


@pytest.mark.parametrize("template", [None, "{% broken", "{{ messages.__class__.__mro__ }}"])
def test_completions_work_without_a_usable_template(tmp_path, template):
    text = model_text(tmp_path, chat_template=template)
    assert text.encode("the", True) == checkpoints.sentencepiece_tokenizer().encode("the").ids
    with pytest.raises(TokenwayError, match=r"INVALID_ARGUMENT.*template"):
        chat_ids(text, role="user")

"""A `config.json` is read as transformers reads it, or refused by the key at fault."""

import json

import pytest
import torch
import transformers

from tests.support import checkpoints, families
from tests.support.stepping import last_logits, load_backend, random_ids, transformers_logits
from tokenway import ConfigError
from tokenway_worker.checkpoint.files import read_model_config
from tokenway_worker.native.models import config as config_module
from tokenway_worker.native.models.registry import FAMILIES, read_spec

SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 30,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "num_local_experts": 12,
    "shared_expert_intermediate_size": 8,
}
YARN = {"factor": 2.0, "original_max_position_embeddings": 4096}
LONG_ROPE = {"type": "su", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
NOT_ARITHMETIC = """initializer_range use_cache pad_token_id bos_token_id eos_token_id
pretraining_tp attention_dropout resid_pdrop embd_pdrop output_router_logits router_aux_loss_coef
router_jitter_noise vision_config mm_tokens_per_image boi_token_index eoi_token_index
image_token_index image_token_id video_token_id vision_start_token_id vision_end_token_id""".split()


def minimal(model_type, **keys):
    if model_type in ("gemma3", "qwen3_5", "qwen3_5_moe"):
        return {"model_type": model_type, "text_config": SIZES | keys}
    return {"model_type": model_type} | SIZES | keys


def as_transformers_saves_it(values):
    """With every default written out, and RoPE and the layer types in the newest spelling."""
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    return json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize(
    "values",
    [
        *(minimal(family.model_type) for family in FAMILIES),
        minimal("llama", rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2.0}),
        minimal("qwen2", use_sliding_window=True, rope_scaling={"type": "yarn"} | YARN),
        minimal("gemma3", sliding_window_pattern=4, rope_local_base_freq=500, rope_theta=9000),
        minimal("gemma3_text", rope_scaling={"rope_type": "linear", "factor": 8.0}),
        minimal("olmo3", rope_scaling={"rope_type": "yarn"} | YARN),
        minimal("phi3", rope_scaling=LONG_ROPE, original_max_position_embeddings=2048),
        minimal("phi3", partial_rotary_factor=0.75),
        minimal("smollm3", use_sliding_window=True, sliding_window=9, no_rope_layer_interval=3),
        {"model_type": "gemma3", "text_config": {"hidden_size": 2560}},
    ],
    ids=lambda values: values["model_type"],
)
def test_defaults_and_older_spellings_mean_what_they_mean_to_transformers(values):
    assert read_spec(values) == read_spec(as_transformers_saves_it(values))


@pytest.mark.parametrize("model_type", [family.model_type for family in FAMILIES])
def test_every_setting_that_transformers_has_is_read(model_type, monkeypatch):
    """So a key that a new release of transformers adds is noticed."""
    read = set()
    get = config_module.Config.get
    monkeypatch.setattr(
        config_module.Config, "get", lambda self, key: read.add(key) or get(self, key)
    )
    read_spec(minimal(model_type, use_sliding_window=True))
    unread = set(transformers.CONFIG_MAPPING[model_type].__annotations__) - read
    # The sizes above give the number of experts in its other spelling.
    ignored_there_too = {"gpt_oss": {"hidden_act"}}
    for name in ("qwen3_moe", "qwen3_next", "qwen3_5_moe_text"):
        ignored_there_too[name] = {"num_experts"}
    assert unread - set(NOT_ARITHMETIC) == ignored_there_too.get(model_type, set())


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (minimal("gpt2"), "architecture 'gpt2'.*--engine vllm"),
        (minimal("qwen3", architectures=["Qwen3Model"]), "Qwen3Model"),
        (minimal("own", auto_map={"AutoModelForCausalLM": "own.Model"}), "own code"),
        (minimal("gpt_oss", quantization_config={"quant_method": "hqq"}), "quant_method 'hqq'"),
        (minimal("gpt_oss", swiglu_limit=5), "swiglu_limit"),
        (minimal("llama", rope_parameters={"rope_type": "proportional"}), "proportional"),
        (minimal("llama", rope_scaling={"type": "dynamic", "alpha": 1000}), "alpha"),
        (minimal("llama", rope_parameters={families.FULL: {}}), "by layer type"),
        (minimal("olmo3", rope_parameters={"rope_type": "linear", "factor": 2}), "rope_parameters"),
        (minimal("llama", partial_rotary_factor=0.5), "partial_rotary_factor"),
        (minimal("phi3", partial_rotary_factor=0.2), "partial_rotary_factor"),
        (minimal("phi3", rope_scaling=LONG_ROPE | {"long_factor": [1]}), "long_factor.*list of 8"),
        (minimal("llama", hidden_act="relu2"), "hidden_act 'relu2'"),
        (minimal("llama", is_causal=False), "is_causal"),
        (minimal("llama", per_layer_config={"0": {"head_dim": 8}}), "per_layer_config"),
        (minimal("llama", head_dim=512), "head_dim of 512"),
        (minimal("llama", hidden_size="64"), "hidden_size must be a number"),
        (minimal("llama", num_hidden_layers=10**12), "num_hidden_layers must be at most"),
        (minimal("llama", num_key_value_heads=3), "num_key_value_heads must divide"),
        (minimal("gemma2", layer_types=["chunked_attention"] * 30), "chunked_attention"),
        (minimal("gemma2", layer_types=[families.FULL]), "layer_types must be a list of 30"),
        (minimal("gemma3", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (minimal("gemma3_text", attn_logit_softcapping=50), "attn_logit_softcapping"),
        (minimal("mixtral", num_experts_per_tok=13), "num_experts_per_tok must be at most"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(values, named):
    with pytest.raises(ConfigError, match=named):
        read_spec(values)


def test_the_family_follows_from_model_type_and_else_from_the_architecture():
    llama = read_spec(minimal("llama"))
    assert read_spec(minimal("llama", auto_map={"AutoModelForCausalLM": "own.Model"})) == llama
    assert read_spec(minimal("llama", architectures=["Qwen2ForCausalLM"])) == llama
    assert read_spec(minimal(None, architectures=["LlamaForCausalLM"])) == llama


def test_overriding_one_key_of_a_text_config_keeps_the_others(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(minimal("gemma3")))
    config = read_model_config(tmp_path, {"text_config": {"sliding_window": 9}})
    assert config == minimal("gemma3", sliding_window=9)


def test_overriding_part_of_a_text_configs_rope_keeps_its_theta(tmp_path):
    stored = minimal("qwen3_5", rope_parameters={"rope_type": "default", "rope_theta": 1e7})
    (tmp_path / "config.json").write_text(json.dumps(stored))
    stretched = {"text_config": {"rope_parameters": {"rope_type": "yarn"} | YARN}}
    rope = read_spec(read_model_config(tmp_path, stretched)).layers[3].attention.rope
    assert (rope.theta, rope.scaling.factor) == (1e7, 2)


def test_long_rope_takes_its_short_factors_while_no_sequence_can_be_longer(tmp_path):
    folder = families.build(tmp_path, "phi3")
    tokens = random_ids(32)
    expected = transformers_logits(folder, tokens)
    short, long = (
        last_logits(load_backend(folder, "reference", max_length=length), tokens, 32)
        for length in (32, 33)
    )
    torch.testing.assert_close(short, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(long, expected, atol=1e-2)


def test_gemma_3_opens_with_either_prefix_for_its_text_half(tmp_path):
    published = families.build(tmp_path / "published", "gemma3")
    resaved = checkpoints.copy(published, tmp_path / "resaved")
    model = transformers.AutoModelForCausalLM.from_pretrained(published)
    model.save_pretrained(resaved, save_original_format=False)
    assert b'"language_model.model.' in (published / "model.safetensors").read_bytes()
    assert b'"model.language_model.' in (resaved / "model.safetensors").read_bytes()
    first, second = (
        last_logits(load_backend(folder, "reference"), random_ids(9), 1)
        for folder in (published, resaved)
    )
    assert torch.equal(first, second)


def test_an_original_length_beside_the_rope_settings_wins(tmp_path):
    built = families.build(tmp_path / "built", "qwen3")
    changes = {"original_max_position_embeddings": 64}
    folder = checkpoints.copy(built, tmp_path / "changed", config=changes)
    tokens = random_ids(40)
    actual = last_logits(load_backend(folder, "reference"), tokens, 40)
    torch.testing.assert_close(actual, transformers_logits(folder, tokens), atol=1e-4, rtol=0)

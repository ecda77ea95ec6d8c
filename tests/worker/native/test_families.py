"""transformers is the oracle for the arithmetic."""

import contextlib

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import checkpoints
from tests.support.stepping import INTERPRETED, Driver, job, last_logits, load_backend, random_ids
from tokenway_worker.checkpoint import files as checkpoint

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
MODELS = {
    "llama2": ("Llama", {"num_key_value_heads": 4}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama with biases and odd sizes": (
        "Llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_size": 60,
            "intermediate_size": 37,
            "num_attention_heads": 6,
            "vocab_size": 397,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        },
    ),
    "llama with yarn": ("Llama", {"rope_parameters": YARN}),
    "mistral": ("Mistral", {"head_dim": 24, "sliding_window": None}),
    "qwen2": ("Qwen2", {"shard_size": "100KB"}),
    "qwen3": ("Qwen3", {"head_dim": 48, "num_key_value_heads": 1}),
    "granite": ("Granite", MULTIPLIERS),
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    family, settings = MODELS[request.param]
    return checkpoints.build(tmp_path_factory.mktemp("model"), family, **settings)


def expected_logits(folder, tokens, count):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -count:]


@pytest.mark.parametrize("kernels", ["reference", "cpu", "cuda"])
def test_logits_match(folder, kernels):
    tokens = random_ids(70 if kernels == "cuda" and INTERPRETED else 1500)
    actual = last_logits(load_backend(folder, kernels), tokens, 20)
    torch.testing.assert_close(actual, expected_logits(folder, tokens, 20), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.005), ("bfloat16", 0.03)])
def test_narrow_dtypes_stay_close(folder, dtype, tolerance):
    tokens = random_ids(301)
    expected = expected_logits(folder, tokens, 20)
    actual = last_logits(load_backend(folder, "cpu", dtype, block_size=32), tokens, 20)
    assert 1e-5 < (actual - expected).norm() / expected.norm() < tolerance


def test_the_older_spelling_of_rope_settings_gives_the_same_logits(tmp_path):
    new = checkpoints.build(tmp_path / "new", rope_parameters=LLAMA3_ROPE)
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    changes = {"rope_parameters": None, "rope_scaling": scaling, "rope_theta": 5e5}
    old = checkpoints.copy(new, tmp_path / "old", config=changes)
    logits = [last_logits(load_backend(each, "cpu"), random_ids(900), 2) for each in (new, old)]
    assert torch.equal(*logits)


def test_prompt_logprobs_match(tiny):
    tokens = random_ids(100)
    (result,) = Driver(load_backend(tiny, "cpu"), budget=45).run(job(tokens, 0, prompt_logprobs=2))
    expected = expected_logits(tiny, tokens, 100).log_softmax(-1)[:-1]
    assert result.tokens == []
    assert [entry.chosen.token_id for entry in result.prompt_logprobs] == tokens[1:]
    chosen = [entry.chosen.logprob for entry in result.prompt_logprobs]
    assert chosen == pytest.approx(expected[range(99), tokens[1:]].tolist(), abs=1e-4)
    tops = [[each.token_id for each in entry.top] for entry in result.prompt_logprobs]
    assert tops == expected.topk(2).indices.tolist()


def test_greedy_tokens_of_smollm2_match():
    folder = checkpoint.locate(checkpoints.SMOL, checkpoint.TEXT_FILES + checkpoint.WEIGHT_FILES)
    chat = [{"role": "user", "content": "Explain gravity to a child."}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True
    )
    ids = prompt["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=32)[
        0, len(ids) :
    ]
    assert len(expected) == 32
    for kernels in ("reference", "cpu"):
        with contextlib.closing(load_backend(folder, kernels, threads=2)) as backend:
            (result,) = Driver(backend).run(job(ids, 32, {"temperature": 0}))
        assert result.tokens == expected.tolist()

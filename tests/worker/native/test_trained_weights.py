"""Published checkpoints give transformers' logprobs and greedy tokens."""

import contextlib

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import trained
from tests.support.stepping import Driver, job, load_backend
from tokenway_worker.checkpoint import files
from tokenway_worker.native.models.registry import FAMILIES

CHAT = [{"role": "user", "content": "Explain gravity to a child."}]
ANSWER = 24
LARGE = [
    family.checked_with
    for family in FAMILIES
    if family.checked_with and family.checked_with not in trained.CHAT_MODELS
]


def greedy_answer_of_transformers(folder, prompt):
    """Its tokens, and their logprobs."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = model.generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=ANSWER,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = torch.cat(output.logits).log_softmax(1).max(1)
    return logprobs.indices.tolist(), logprobs.values.tolist()


def check_against_transformers(model):
    folder = files.locate(model, files.TEXT_FILES)
    files.download_weights(model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    tokens, logprobs = greedy_answer_of_transformers(folder, prompt)
    assert len(tokens) == ANSWER
    for kernels in ("reference", "cpu"):
        with contextlib.closing(load_backend(folder, kernels, threads=2)) as runner:
            (result,) = Driver(runner).run(job(prompt, ANSWER, {"temperature": 0}, logprobs=0))
        del runner
        assert result.tokens == tokens
        chosen = [entry.chosen.logprob for entry in result.logprobs]
        assert chosen == pytest.approx(logprobs, abs=1e-3)
    with contextlib.closing(load_backend(folder, "cpu", "bfloat16", threads=2)) as runner:
        (scored,) = Driver(runner).run(job(prompt + tokens, 0, prompt_logprobs=0))
    chosen = [entry.chosen.logprob for entry in scored.prompt_logprobs[-ANSWER:]]
    assert chosen == pytest.approx(logprobs, abs=0.2)


def test_a_small_llama(trained_model):
    check_against_transformers(trained_model)


@pytest.mark.peer
@pytest.mark.parametrize("model", LARGE)
def test_the_other_families_that_have_a_small_checkpoint(model):
    check_against_transformers(model)

"""Gated DeltaNet, gated attention, and routed and shared experts, in steps that replay graphs."""

import dataclasses

import pytest
import torch

from tests.support.drafting import Oracle, eagerly
from tests.support.stepping import (
    INTERPRETED,
    Driver,
    job,
    last_logits,
    load_spec,
    random_ids,
    small_spec,
)
from tokenway_worker.native.backends.cuda.launch import current_card
from tokenway_worker.native.models.spec import DeltaNetSpec, MlpSpec, QkNorm, Routing
from tokenway_worker.native.weights.sources import RandomWeights

# A race needs a state that is spread over many threads, so a card gets Qwen3.5's heads.
STATE_DIM = 16 if INTERPRETED else 128
PROMPT = random_ids(25)  # Its snapshot lies at 16.


class Remembering(RandomWeights):
    """A state decays slowly, so that a wrong one shows long after."""

    def take(self, name, *shape):
        return super().take(name, *shape) - 5 * name.endswith("A_log")


def load(kernels):
    attention = {"qk_norm": QkNorm.EACH_HEAD, "has_output_gate": True}
    spec = small_spec(attention, {"width": 32}, heads=2, kv_heads=1, hidden_size=32)
    (attending,) = spec.layers
    recurrent = dataclasses.replace(
        attending,
        delta_net=DeltaNetSpec(1, 2, STATE_DIM, STATE_DIM),
        mlp=MlpSpec(32, routing=Routing(3, 2), shared_width=32),
    )
    spec = dataclasses.replace(spec, layers=(recurrent, attending))
    sizes = {"max_length": 32, "max_tokens": 32, "max_sequences": 8, "blocks": 2048}
    return load_spec(spec, kernels, weights=Remembering(), **sizes)


@pytest.fixture(scope="module")
def runner():
    return load("cuda")


@pytest.fixture(autouse=True)
def only_graphs(monkeypatch, runner):
    def launch(kernel, *_arguments, **_constants):
        pytest.fail(f"{kernel.__name__} was launched outside a graph")

    monkeypatch.setattr(current_card(), "launch", launch)


def test_a_padded_step_matches_the_reference(runner):
    expected = last_logits(load("reference"), PROMPT[:11], 4)
    torch.testing.assert_close(last_logits(runner, PROMPT[:11], 4), expected, atol=1e-3, rtol=0)


def test_a_saved_state_a_neighbour_and_a_rejected_draft_change_no_bit(runner):
    asked = job(PROMPT, 4, {"seed": 0}, logprobs=1)
    (alone,) = Driver(runner, blocks=2048).run(asked)

    speculate = eagerly(Oracle([alone, alone], wrong=0.4, seed=1), most_tokens=2)
    driver = Driver(runner, blocks=2048, overlap=True, speculate=speculate)
    driver.run(job(PROMPT, 1))
    crowded, _ = driver.run(asked, job(random_ids(3, seed=1), 2))
    assert crowded == alone
    assert crowded.cached == 16
    assert crowded.accepted < crowded.drafted

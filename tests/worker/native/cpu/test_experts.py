"""Rows that are grouped by expert get the bits that each would get alone."""

import contextlib

import pytest
import torch

from tests.support.stepping import last_logits, load_spec, random_ids, small_spec
from tokenway_worker.native.models.spec import Activation, Routing
from tokenway_worker.native.weights.sources import RandomWeights

MLPS = {
    "several row blocks for each expert": {"routing": Routing(3, 2)},
    "many experts": {"routing": Routing(37, 5, renormalizes=False), "width": 24},
    "biases": {"routing": Routing(4, 2), "has_bias": True, "activation": Activation.CLAMPED_SWISH},
}


class EditedWeights(RandomWeights):
    def __init__(self, edit):
        super().__init__()
        self._edit = edit

    def take(self, name, *shape):
        values = super().take(name, *shape)
        self._edit(name, values)
        return values


@pytest.mark.parametrize("name", MLPS)
def test_they_agree_with_the_reference(name):
    spec = small_spec(mlp=MLPS[name], hidden_size=72)
    tokens = random_ids(300)
    expected = last_logits(load_spec(spec, "reference"), tokens, 32)
    actual = last_logits(load_spec(spec, "cpu"), tokens, 32)
    assert (actual - expected).norm() / expected.norm() < 1e-5


@pytest.mark.parametrize("name", MLPS)
def test_a_row_is_the_same_among_few_and_many(name):
    tokens = random_ids(300)
    spec = small_spec(mlp=MLPS[name], layers=2)
    with contextlib.closing(
        load_spec(spec, "cpu", "bfloat16", threads=2, max_sequences=300)
    ) as cpu:
        among_many = last_logits(cpu, tokens, len(tokens))
        for count in (1, 5, 16, 70):
            assert torch.equal(last_logits(cpu, tokens[:count], count), among_many[:count])


def test_ties_go_to_the_lower_experts_and_no_other_is_used():
    def edit(name, values):
        if name.endswith("mlp.gate.weight"):
            values.zero_()
        if "experts.2" in name or "experts.3" in name:
            values.fill_(torch.nan)

    spec = small_spec(mlp={"routing": Routing(4, 2)})
    tokens = random_ids(20)
    expected = last_logits(load_spec(spec, "reference", weights=EditedWeights(edit)), tokens, 20)
    actual = last_logits(load_spec(spec, "cpu", weights=EditedWeights(edit)), tokens, 20)
    assert (actual - expected).norm() / expected.norm() < 1e-5


def test_a_row_of_nan_disturbs_no_other():
    def edit(name, values):
        if "embed_tokens" in name:
            values[0] = torch.nan

    runner = load_spec(small_spec(mlp=MLPS["many experts"]), "cpu", weights=EditedWeights(edit))
    # After 24 rows, the last one has a tile of attention to itself.
    tokens = random_ids(24)
    expected = last_logits(runner, tokens, 24)
    actual = last_logits(runner, [*tokens, 0], 25)
    assert torch.equal(actual[:24], expected)
    assert actual[24].isnan().all()

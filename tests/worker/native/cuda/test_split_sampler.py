"""The sampler on a vocabulary that takes several programs, against the reference's."""

import math
import runpy

import numpy as np
import pytest
import torch

from tests.support.stepping import job
from tokenway_worker.native.backends.cuda.launch import current_card
from tokenway_worker.native.backends.cuda.sampler import shared
from tokenway_worker.native.backends.cuda.sampler.host import Sampler
from tokenway_worker.native.backends.reference import sampler as reference
from tokenway_worker.native.sampling import interface
from tokenway_worker.native.sampling.interface import NOT_FINITE
from tokenway_worker.native.sampling.request import Request, sample_batch

VOCAB_SIZE = 4201
SMOOTH = 3 * torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
TIED = SMOOTH.round() - 20


def sample(logits, jobs):
    card = current_card()
    logits = logits.expand(len(jobs), -1).contiguous()
    batch = sample_batch([Request(0, each) for each in jobs], VOCAB_SIZE)
    on_card = logits.to(card.device, copy=True)
    sampler = Sampler(card, on_card)
    sampler.stage.capture(len(jobs))
    sampled = sampler.sample(on_card, batch)()
    expected = reference.sample(logits, batch)
    assert sampled.tokens.tolist() == expected.tokens.tolist()
    assert sampled.logprob_ids.tolist() == expected.logprob_ids.tolist()
    np.testing.assert_allclose(sampled.logprobs, expected.logprobs, atol=1e-4)
    return sampled


@pytest.mark.slow
@pytest.mark.parametrize("logits", [SMOOTH, TIED], ids=["smooth", "tied"])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 4},
        {"temperature": 4, "top_k": 3},
        {"temperature": 9, "top_k": 600},
        {"temperature": 4, "top_p": 0.2},
        {"temperature": 4, "min_p": 0.3},
        {"temperature": 4, "top_k": 20, "top_p": 0.5, "min_p": 0.05},
    ],
    ids=str,
)
def test_filters_keep_what_the_references_keep(logits, settings):
    sampled = sample(logits, [job([1], sampling=settings | {"seed": seed}) for seed in range(6)])
    assert len(set(sampled.tokens)) > 1


def test_edits_and_masks_reach_every_part_and_leave_the_logprobs_raw():
    likeliest = SMOOTH.topk(300).indices.tolist()
    biases = {VOCAB_SIZE - 1: 50, 2047: 29}
    jobs = [
        job(likeliest, sampling={"temperature": 0, "repetition_penalty": 2}, logprobs=1),
        job([1], sampling={"temperature": 0}, min_tokens=1, stop_token_ids=likeliest),
        job([1], sampling={"seed": 1, "top_p": 0.3, "logit_bias": biases}, logprobs=0),
    ]
    sampled = sample(SMOOTH, jobs)
    assert sampled.tokens[1] == SMOOTH.topk(301).indices[-1]
    assert sampled.tokens[2] == VOCAB_SIZE - 1


def test_more_logprobs_than_a_graph_has_room_for_come_in_order_of_id_among_ties():
    sample(TIED, [job([1], sampling={"temperature": 0}, logprobs=33)])


def test_a_bad_logit_in_any_part_fails_its_row_alone():
    logits = SMOOTH.repeat(4, 1)
    logits[0, -1] = math.nan
    logits[1, 2048] = math.inf
    logits[2, 0] = -math.inf
    sampled = sample(logits, [job([1], sampling={"seed": 0}, logprobs=1)] * 4)
    assert sampled.tokens.tolist().count(NOT_FINITE) == 3


def test_kernels_that_were_cached_for_another_layout_of_the_inputs_are_not_used(monkeypatch):
    monkeypatch.setattr(interface, "ROW", np.dtype([*interface.ROW.descr, ("added", np.int32)]))
    upgraded = runpy.run_path(shared.__file__)["Vocabulary"]
    assert repr(upgraded(VOCAB_SIZE)) != repr(shared.Vocabulary(VOCAB_SIZE))

"""A tiny encoder of random weights, on any backend's runner."""

import functools

import numpy as np
import torch

from tokenway_worker.native.backends.encoder_interface import EncoderBatch
from tokenway_worker.native.models.encoder import Encoder
from tokenway_worker.native.models.encoder_ops import EncoderLayout
from tokenway_worker.native.models.encoder_spec import EncoderSpec
from tokenway_worker.native.weights.sources import RandomWeights

SPEC = EncoderSpec(
    vocab_size=50,
    hidden_size=52,
    mlp_width=24,
    layers=1,
    heads=2,
    token_types=2,
    position_rows=80,
    first_position=0,
    norm_epsilon=1e-12,
)


def hidden_states(runner, *lengths):
    """Inputs of one length are the same."""
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    tokens = (7 * positions + np.repeat(np.int32(lengths), lengths)) % SPEC.vocab_size
    row_starts = np.cumsum([0, *lengths], dtype=np.int32)
    batch = EncoderBatch(tokens, positions // 2 % 2, positions, row_starts)
    return runner.forward(batch).to("cpu", torch.float32, copy=True)


def loaded(runner_type, dtype, spec=SPEC, max_tokens=80):
    layout = EncoderLayout(spec, getattr(torch, dtype), max_length=80, max_tokens=max_tokens)
    runner = runner_type(layout)
    runner.load(functools.partial(Encoder, layout, RandomWeights()))
    return runner

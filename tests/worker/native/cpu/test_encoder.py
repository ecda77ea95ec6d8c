"""An encoder's CPU kernels, beside the reference."""

import contextlib
import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tokenway_worker.native.backends.cpu.runtime.encoder import CpuEncoderRunner
from tokenway_worker.native.backends.encoder_interface import EncoderBatch
from tokenway_worker.native.backends.reference.encoder import ReferenceEncoderRunner
from tokenway_worker.native.models.encoder import Encoder
from tokenway_worker.native.models.encoder_ops import Embeddings, EncoderLayout
from tokenway_worker.native.models.encoder_spec import EncoderSpec
from tokenway_worker.native.weights.linear import LinearWeights
from tokenway_worker.native.weights.sources import RandomWeights

SPEC = EncoderSpec(
    vocab_size=40,
    hidden_size=64,
    mlp_width=24,
    layers=1,
    heads=2,
    token_types=1,
    position_rows=40,
    first_position=0,
    norm_epsilon=1e-12,
)


def hidden_states(runner, *lengths):
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    row_starts = np.cumsum([0, *lengths], dtype=np.int32)
    return runner.forward(EncoderBatch(positions, 0 * positions, positions, row_starts)).clone()


@pytest.mark.parametrize("head_dim", [6, 26, 32, 80])
def test_every_remainder_of_a_tile_matches_the_reference_and_has_its_bits_alone(head_dim):
    lengths = range(1, 41)
    spec = replace(SPEC, hidden_size=SPEC.heads * head_dim)
    layout = EncoderLayout(spec, torch.float32, max(lengths), sum(lengths))
    build = functools.partial(Encoder, layout)
    reference = ReferenceEncoderRunner(layout)
    reference.load(functools.partial(build, RandomWeights()))
    with contextlib.closing(CpuEncoderRunner(layout, threads=2)) as runner:
        runner.load(functools.partial(build, RandomWeights()))
        packed = hidden_states(runner, *lengths)
        alone = torch.cat([hidden_states(runner, length) for length in lengths])
    torch.testing.assert_close(packed, hidden_states(reference, *lengths), atol=2e-5, rtol=0)
    assert torch.equal(packed, alone)


def test_gelu_is_exact_to_the_last_digits_at_any_size():
    rows = SPEC.vocab_size
    large = torch.logspace(1, 37, 200)
    usual = torch.linspace(-10, 10, rows * SPEC.hidden_size - 2 * len(large))
    values = torch.cat([usual, large, -large]).view(rows, -1)

    def only_gelu(ops):
        zeros = ops.pack_vector(torch.zeros_like(values))
        tables = Embeddings(ops.pack_table(values), zeros, zeros)
        identity = ops.pack_matrix(LinearWeights(torch.eye(SPEC.hidden_size)))
        return SimpleNamespace(
            hidden_states=lambda: ops.gelu_linear(ops.embed_inputs(tables), identity)
        )

    layout = EncoderLayout(SPEC, torch.float32, rows, rows)
    with contextlib.closing(CpuEncoderRunner(layout, threads=1)) as runner:
        runner.load(only_gelu)
        activated = hidden_states(runner, rows)
    expected = torch.nn.functional.gelu(values.double())
    torch.testing.assert_close(activated.double(), expected, atol=1e-6, rtol=1e-7)

"""An encoder's CPU kernels, beside the reference."""

import contextlib
import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.encoders import SPEC, hidden_states, loaded
from tokenway_worker.native.backends.cpu.runtime.encoder import CpuEncoderRunner
from tokenway_worker.native.backends.encoder_interface import EncoderBatch
from tokenway_worker.native.backends.reference.encoder import ReferenceEncoderRunner
from tokenway_worker.native.models.encoder_ops import Embeddings, EncoderLayout
from tokenway_worker.native.weights.linear import LinearWeights


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 4e-3)])
@pytest.mark.parametrize("head_dim", [6, 26, 32, 80])
def test_every_remainder_of_a_tile_matches_the_reference_and_has_its_bits_alone(
    head_dim, dtype, tolerance
):
    lengths = range(1, 41)
    spec = replace(SPEC, hidden_size=SPEC.heads * head_dim)
    reference = loaded(ReferenceEncoderRunner, "float32", spec, sum(lengths))
    on_two_threads = functools.partial(CpuEncoderRunner, threads=2)
    with contextlib.closing(loaded(on_two_threads, dtype, spec, sum(lengths))) as runner:
        packed = hidden_states(runner, *lengths)
        alone = torch.cat([hidden_states(runner, length) for length in lengths])
    torch.testing.assert_close(packed, hidden_states(reference, *lengths), atol=tolerance, rtol=0)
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

    tokens = np.arange(rows, dtype=np.int32)
    every_row = EncoderBatch(tokens, 0 * tokens, tokens, np.int32([0, rows]))
    layout = EncoderLayout(SPEC, torch.float32, rows, rows)
    with contextlib.closing(CpuEncoderRunner(layout, threads=1)) as runner:
        runner.load(only_gelu)
        activated = runner.forward(every_row)
    expected = torch.nn.functional.gelu(values.double())
    torch.testing.assert_close(activated.double(), expected, atol=1e-6, rtol=1e-7)

"""An encoder on the CUDA kernels, beside the reference."""

import pytest
import torch

from tests.support.encoders import hidden_states, loaded
from tokenway_worker.native.backends.cuda.encoder import CudaEncoderRunner
from tokenway_worker.native.backends.reference.encoder import ReferenceEncoderRunner

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.15}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_packed_inputs_match_the_reference_and_have_their_bits_alone(dtype):
    length = 18 if dtype == "float32" else 66  # More than a tile of queries.
    runner = loaded(CudaEncoderRunner, dtype)
    packed = hidden_states(runner, 3, length, 1)
    expected = hidden_states(loaded(ReferenceEncoderRunner, "float32"), 3, length, 1)
    torch.testing.assert_close(packed, expected, atol=TOLERANCES[dtype], rtol=0)
    assert torch.equal(hidden_states(runner, length), packed[3:-1])

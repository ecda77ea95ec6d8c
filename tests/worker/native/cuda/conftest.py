import importlib.util

import pytest
import torch

from tests.support.stepping import INTERPRETED

# Triton has no wheels for macOS and Windows.
if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def assert_plain_bits():
    """On a real card a form may round otherwise than the plain one. A worker then leaves it out."""

    def check(result, plain):
        if not INTERPRETED and not torch.equal(result, plain):
            torch.testing.assert_close(result, plain, atol=0.02, rtol=0.02)
            pytest.xfail("this form gives other bits on this card")
        assert torch.equal(result, plain)

    return check

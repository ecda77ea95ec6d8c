"""bfloat16 weights that are stored in 12 bits lose nothing."""

import contextlib
import types

import pytest
import torch

from tests.support.stepping import last_logits, small_spec
from tokenway_worker.native.backends.cpu.runtime.memory import Arena
from tokenway_worker.native.backends.cpu.runtime.packing import Packer
from tokenway_worker.native.backends.cpu.runtime.runner import CpuRunner
from tokenway_worker.native.backends.cpu.simd import target
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.weights.linear import LinearWeights

COLUMNS = 300
DEPTH = 256


def awkward():
    """Has zeros, tiny weights, an outlier and an empty column, at scales far apart."""
    weight = torch.randn(COLUMNS, DEPTH, generator=torch.Generator().manual_seed(0))
    weight[::9, 5] = 0
    weight[::11, 254] = -3e-9
    weight[::13, 255] = 2.0**-16
    weight[40, 7] = 300
    weight[41] = 0
    return (weight * torch.logspace(-12, 12, COLUMNS)[:, None]).bfloat16()


def pruned():
    weight = awkward()
    weight[-1, ::2] = 0
    return weight


def run(table, head, count):
    """The first `count` rows of the embedding `table`, multiplied by `head` if there is one."""

    def build(ops):
        packed = ops.pack_matrix(LinearWeights(table))
        model = types.SimpleNamespace(hidden_states=lambda: ops.embed(packed, 1.0))
        model.logits = lambda x: x
        if head is not None:
            model.logits = lambda x: ops.logits(x, ops.pack_matrix(LinearWeights(head)), 1.0, None)
        return model

    layout = Layout(small_spec(), torch.bfloat16, 16, count, count, count)
    with contextlib.closing(CpuRunner(layout, 1)) as runner:
        runner.load(build)
        runner.allocate(1)
        return last_logits(runner, range(count), count)


def test_each_expert_is_compact_unless_it_has_too_many_exceptions():
    stack = LinearWeights(torch.stack([awkward(), pruned(), awkward()]))
    matrices = Packer(torch.bfloat16, Arena()).pack_matrix(stack).matrices
    is_compact = [matrix.is_compact for matrix in matrices]
    assert is_compact == [target.HAS_BF16_DOT, False, target.HAS_BF16_DOT]
    if target.HAS_BF16_DOT:
        assert matrices[0].panel_bytes <= 0.78 * matrices[1].panel_bytes


@pytest.mark.parametrize("make_weight", [awkward, pruned])
def test_an_embedding_gives_back_every_weight(make_weight):
    weight = make_weight()
    assert torch.equal(run(weight, None, COLUMNS), weight.float())


@pytest.mark.parametrize("make_weight", [awkward, pruned])
@pytest.mark.parametrize("rows", [1, 3, 6, 32, DEPTH])
def test_a_product_with_unit_rows_gives_back_every_weight(make_weight, rows):
    weight = make_weight()
    actual = run(torch.eye(DEPTH).roll(5, 1), weight, rows)
    expected = weight.float().T.roll(-5, 0)[:rows]
    # An exception is the sum of its placeholder and a correction, rounded to float32.
    allowed = weight.float().abs().amax(1) * 2.0**-38
    assert ((actual - expected).abs() <= allowed).all()

"""bfloat16 weights that are stored in 12 bits lose nothing."""

import types

import numpy as np
import pytest
import torch

from tokenway_worker.native.backends.cpu.runtime.backend import CpuBackend
from tokenway_worker.native.backends.cpu.simd import target
from tokenway_worker.native.backends.interface import Layout
from tokenway_worker.native.models.architecture import Architecture, Rope
from tokenway_worker.native.runner.batch import Batch
from tokenway_worker.native.scheduling.sequence import Sequence

COLUMNS, DEPTH = 300, 256
SHAPE = Architecture(COLUMNS, DEPTH, 32, 1, 1, 1, 16, 0.0, Rope(1e4), 512)


def awkward():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(COLUMNS, DEPTH, generator=generator)
    weight[::9, 5], weight[::11, 254], weight[::13, 255] = 0, -3e-9, 2.0**-16
    weight[40, 7], weight[41] = 300, 0
    return (weight * torch.logspace(-12, 12, COLUMNS)[:, None]).bfloat16()


def pruned():
    weight = awkward()
    weight[-1, ::2] = 0
    return weight


@pytest.fixture(params=[awkward, pruned])
def packed(request):
    weight, backend = request.param(), CpuBackend(Layout(SHAPE, torch.bfloat16, 16, *[512] * 3), 1)
    matrix = backend.pack_matrix(weight)
    assert matrix.is_compact == (target.HAS_BF16_DOT and request.param is awkward)
    assert matrix.panels.nbytes / (2 * matrix.columns * DEPTH) <= (0.78 if matrix.is_compact else 1)
    return weight.float(), backend, matrix


def run(backend, table, logits, count):
    model = types.SimpleNamespace(hidden_states=lambda: backend.embed(table), logits=logits)
    backend.prepare(model, 1)
    backend.forward(Batch.of([(Sequence(0, list(range(count)), count), 0, count)]))
    return backend.logits(np.arange(count, dtype=np.int32))


def test_an_embedding_gives_back_every_weight(packed):
    weight, backend, matrix = packed
    assert torch.equal(run(backend, matrix, lambda x: x, COLUMNS)[:, :DEPTH], weight)


@pytest.mark.parametrize("rows", [1, 6, 32, DEPTH])
def test_a_product_with_unit_rows_gives_back_every_weight(packed, rows):
    weight, backend, matrix = packed
    units = backend.pack_matrix(torch.eye(DEPTH).roll(5, 1))
    scale = backend.pack_vector(torch.full([DEPTH], DEPTH**-0.5))
    actual = run(
        backend, units, lambda x: backend.project(backend.rms_norm(x, scale), matrix), rows
    )
    # An exception is the sum of its stand-in and a correction, rounded to float32.
    allowed = weight.abs().amax(1) * 2.0**-38
    assert ((actual - weight.T.roll(-5, 0)[:rows]).abs() <= allowed).all()

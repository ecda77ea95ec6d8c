"""Any operation may follow any other: random chains give the reference's result on any backend."""

import contextlib
import functools
import random
from dataclasses import dataclass, replace

import pytest
import torch

from tests.support.stepping import (
    CUDA_DTYPES,
    VOCAB_SIZE,
    last_logits,
    make_runner,
    random_ids,
    small_spec,
)
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.ops import Attention, Experts
from tokenway_worker.native.models.rope_table import rope_table
from tokenway_worker.native.models.spec import Activation, QkNorm, Routing
from tokenway_worker.native.weights.linear import LinearWeights

TOKENS = 21
OPERATIONS = 8
TOLERANCES = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.06}


@dataclass(eq=False)
class Value:
    """A result that later operations may read. Calling `compute` runs its operation."""

    width: int
    compute: object
    rows: object = None


class Chain:
    """A model of random operations, which read the latest result and sometimes an older one."""

    def __init__(self, layout, seed, ops):
        self.layout = layout
        self.spec = layout.spec
        self.ops = ops
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.unused_layers = list(range(len(self.spec.layers)))
        self.values = []
        self.readable = []
        table = ops.pack_matrix(self.weights(VOCAB_SIZE, self.spec.hidden_size, bias=False))
        self.push(self.spec.hidden_size, lambda: ops.embed(table, 8.0))
        choices = [self.norm, self.linear, self.gated, self.add, self.add_linear]
        choices += [self.attention, self.experts]
        for _ in range(OPERATIONS):
            self.random.choice(choices)()
        self.widen(self.spec.hidden_size)
        self.softcap = self.random.choice([None, 3.0])
        self.head = ops.pack_matrix(self.weights(VOCAB_SIZE, self.spec.hidden_size, bias=False))

    def hidden_states(self):
        for value in self.values:
            value.rows = value.compute()
        return self.values[-1].rows

    def logits(self, x):
        return self.ops.logits(x, self.head, 0.5, self.softcap)

    def norm(self):
        x = self.values[-1]
        weight = self.vector(x.width)
        self.push(x.width, lambda: self.ops.rms_norm(x.rows, weight))

    def linear(self, width=None):
        x = self.values[-1]
        width = width or self.any_width()
        matrix = self.ops.pack_matrix(self.weights(width, x.width))
        self.push(width, lambda: self.ops.linear(x.rows, matrix))

    def gated(self):
        x = self.values[-1]
        width = self.spec.layers[0].mlp.width
        matrix = self.ops.pack_gated(self.weights(2 * width, x.width))
        activation = self.random.choice(list(Activation))
        self.push(width, lambda: self.ops.gated_linear(x.rows, matrix, activation))

    def add(self):
        pair = self.two_values()
        if pair and pair[0].width == pair[1].width:
            self.readable.remove(pair[0])
            self.push(pair[0].width, lambda: self.ops.add(pair[0].rows, pair[1].rows, 0.7))

    def add_linear(self):
        if pair := self.two_values():
            residual, x = pair
            self.readable.remove(residual)
            matrix = self.ops.pack_matrix(self.weights(residual.width, x.width))
            self.push(
                residual.width, lambda: self.ops.add_linear(residual.rows, x.rows, matrix, 0.7)
            )

    def attention(self):
        if not self.unused_layers:
            return
        index = self.unused_layers.pop(self.random.randrange(len(self.unused_layers)))
        spec = self.spec.layers[index].attention
        rope = self.ops.pack_vector(rope_table(spec.rope, self.spec.head_dim, TOKENS))
        norms = {
            QkNorm.NONE: [],
            QkNorm.EACH_HEAD: [self.spec.head_dim] * 2,
            QkNorm.ALL_HEADS: [self.spec.query_width, self.spec.kv_width],
        }
        attention = Attention(
            spec,
            self.layout.kv.places[index],
            rope,
            *map(self.vector, norms[spec.qk_norm]),
            sinks=self.vector(self.spec.heads) if spec.has_sinks else None,
        )
        qkv = self.widen(self.spec.qkv_width)
        self.readable.remove(qkv)
        self.push(self.spec.query_width, lambda: self.ops.attention(qkv.rows, attention))

    def experts(self):
        x = self.widen(self.spec.hidden_size)
        mlp = self.spec.layers[-1].mlp
        count = mlp.routing.experts
        experts = Experts(
            mlp.routing,
            self.random.choice(list(Activation)),
            self.ops.pack_matrix(self.weights(count, x.width)),
            self.ops.pack_gated(self.weights(count, 2 * mlp.width, x.width)),
            self.ops.pack_matrix(self.weights(count, x.width, mlp.width)),
        )
        self.push(x.width, lambda: self.ops.experts(x.rows, experts))

    def two_values(self):
        """The latest result and an older one, in either order."""
        if len(self.readable) < 2:
            return None
        return self.random.sample([self.readable[-1], self.random.choice(self.readable[:-1])], 2)

    def widen(self, width):
        if self.values[-1].width != width:
            self.linear(width)
        return self.values[-1]

    def push(self, width, compute):
        self.values.append(Value(width, compute))
        self.readable.append(self.values[-1])

    def any_width(self):
        spec = self.spec
        return self.random.choice([spec.hidden_size, spec.qkv_width, spec.layers[0].mlp.width])

    def vector(self, size):
        return self.ops.pack_vector(1 + 0.2 * torch.randn(size, generator=self.generator))

    def weights(self, *shape, bias=True):
        data = torch.randn(shape, generator=self.generator) / shape[-1] ** 0.5
        biases = 0.2 * torch.randn(shape[:-1], generator=self.generator)
        return LinearWeights(data, biases if bias and self.random.random() < 0.5 else None)


def chain_spec(experts_per_token):
    sizes = {"hidden_size": 40, "head_dim": 10}
    capped = {"window": 7, "softcap": 2.0, "qk_norm": QkNorm.EACH_HEAD}
    with_sinks = {"has_sinks": True, "qk_norm": QkNorm.ALL_HEADS}
    routed = {"width": 24, "routing": Routing(3, experts_per_token)}
    specs = [
        small_spec(**sizes),
        small_spec(capped, **sizes),
        small_spec(with_sinks, routed, **sizes),
    ]
    return replace(specs[0], layers=tuple(spec.layers[0] for spec in specs))


def chain_logits(spec, kernels, dtype, seed):
    layout = Layout(spec, getattr(torch, dtype), 16, TOKENS, TOKENS, TOKENS)
    with contextlib.closing(make_runner(layout, kernels, cuda={"graphs": False})) as runner:
        runner.load(functools.partial(Chain, layout, seed))
        runner.allocate(16)
        # Whatever an earlier step has left in the buffers must not matter.
        last_logits(runner, random_ids(TOKENS if kernels == "cpu" else 1, seed + 1), 1)
        return last_logits(runner, random_ids(TOKENS, seed), TOKENS)


CASES = [("cpu", dtype, 40) for dtype in TOLERANCES]
CASES += [pytest.param("cuda", dtype, 6, marks=pytest.mark.slow) for dtype in CUDA_DTYPES]


@pytest.mark.parametrize(("kernels", "dtype", "chains"), CASES)
def test_random_chains_agree_with_the_reference(kernels, dtype, chains):
    # In a narrow dtype a row takes every expert, so that rounding cannot change its choice.
    spec = chain_spec(experts_per_token=2 if dtype == "float32" else 3)
    for seed in range(chains):
        expected = chain_logits(spec, "reference", "float32", seed)
        actual = chain_logits(spec, kernels, dtype, seed)
        assert (actual - expected).norm() / expected.norm() < TOLERANCES[dtype], seed

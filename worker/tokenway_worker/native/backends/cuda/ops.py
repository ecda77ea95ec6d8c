"""The model's operations as launches of Triton kernels. None of them waits for the card."""

import math

import torch
from torch import Tensor

from tokenway_worker.native.backends.cuda.kernels import experts as expert_kernels
from tokenway_worker.native.backends.cuda.kernels import products, rowwise
from tokenway_worker.native.backends.cuda.kernels.attention import Operands
from tokenway_worker.native.backends.cuda.kernels.epilogue import Epilogue, apply_epilogue
from tokenway_worker.native.backends.cuda.kernels.experts import Groups
from tokenway_worker.native.backends.cuda.kernels.products import Matrix
from tokenway_worker.native.backends.cuda.kernels.rotation import HeadNorms, rotate_and_cache
from tokenway_worker.native.backends.cuda.steps.inputs import StepInputs
from tokenway_worker.native.backends.cuda.steps.paged_attention import (
    PagedAttention,
    attention_shape,
)
from tokenway_worker.native.backends.cuda.tuning.forms import Forms
from tokenway_worker.native.backends.cuda.tuning.products import ProductCase
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.ops import Attention, Experts
from tokenway_worker.native.models.spec import Activation, QkNorm
from tokenway_worker.native.weights.linear import LinearWeights


class CudaOps:
    def __init__(
        self,
        forms: Forms,
        layout: Layout,
        attention: PagedAttention,
        logits: Tensor,
        invariant: bool,
    ) -> None:
        """The head writes to `logits`, where the sampler's graphs expect to find it."""
        self._card = forms.card
        self._layout = layout
        self._forms = forms
        self._attention = attention
        self._logits = logits
        self._invariant = invariant

    def begin_step(self, inputs: StepInputs, latest_tokens: Tensor, cache: Tensor) -> None:
        self._inputs = inputs
        self._latest_tokens = latest_tokens
        self._cache = cache

    def end_step(self) -> None:
        """Let go of the KV pool, so that it can be freed."""
        del self._cache

    def pack_vector(self, values: Tensor) -> Tensor:
        return self._empty(*values.shape, dtype=torch.float32).copy_(values)

    def pack_matrix(self, weights: LinearWeights) -> Matrix:
        weight = self._empty(*weights.data.shape).copy_(weights.data)
        if weights.bias is None:
            return Matrix(weight, None)
        return Matrix(weight, self._empty(*weights.bias.shape).copy_(weights.bias))

    def pack_gated(self, weights: LinearWeights) -> Matrix:
        """Gate and up alternate, so that any tile holds both halves of its outputs."""
        weight = self._interleave(weights.data)
        if weights.bias is None:
            return Matrix(weight, None)
        return Matrix(weight, self._interleave(weights.bias[..., None])[..., 0])

    def embed(self, table: Matrix, scale: float) -> Tensor:
        token_ids = self._inputs.token_ids
        return rowwise.look_up(self._card, table.weight, token_ids, scale, self._latest_tokens)

    def rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        result = torch.empty_like(x)
        rowwise.rms_norm(self._card, x, weight, self._layout.spec.norm_epsilon, result)
        return result

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(x, matrix, Epilogue(), self._empty(len(x), len(matrix.weight)))

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        result = self._empty(len(x), len(matrix.weight) // 2)
        return self._product(x, matrix, Epilogue.gated(activation), result)

    def add(self, residual: Tensor, x: Tensor, scale: float) -> Tensor:
        apply_epilogue(self._card, x, None, Epilogue(scale=scale), residual, residual)
        return residual

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> Tensor:
        return self._product(x, matrix, Epilogue(scale=scale), residual, residual)

    def logits(self, x: Tensor, head: Matrix, scale: float, softcap: float | None) -> Tensor:
        epilogue = Epilogue(scale=scale, softcap=softcap)
        result = self._logits[: len(x)]
        return self._product(x, head, epilogue, result, most_rows=len(self._logits))

    def attention(self, qkv: Tensor, attention: Attention[Tensor]) -> Tensor:
        inputs = self._inputs
        place = attention.place
        shape = attention_shape(self._layout, attention.spec, self._attention.cutting.split)
        cache = self._cache[place.layer]
        norms = HeadNorms()
        if attention.spec.qk_norm is QkNorm.EACH_HEAD:
            norms = HeadNorms(attention.q_norm, attention.k_norm, self._layout.spec.norm_epsilon)
        elif attention.spec.qk_norm is QkNorm.ALL_HEADS:
            self._norm_all_heads(qkv, attention)
        slots = inputs.slots[place.table]
        queries = rotate_and_cache(
            self._card, shape, qkv, norms, attention.rope, inputs.positions, slots, cache
        )
        operands = Operands(queries, cache, place.table, attention.sinks, torch.empty_like(queries))
        self._attention.attend(shape, operands, inputs.work[attention.spec.window])
        return operands.result

    def experts(self, x: Tensor, experts: Experts[Matrix]) -> Tensor:
        card = self._card
        routing = experts.routing
        logits = self._empty(len(x), routing.experts, dtype=torch.float32)
        self._tiled_product(x, experts.router, Epilogue(), logits, None, self._layout.max_tokens)
        choices = expert_kernels.route(card, logits, routing, self._inputs.live_rows)
        groups = expert_kernels.group(card, choices.experts, routing.experts)
        ranks = routing.experts_per_token
        gated = Epilogue.gated(experts.activation)
        activated = self._expert_product(x, experts.gate_up, gated, groups, ranks)
        outputs = self._expert_product(activated, experts.down, Epilogue(), groups, ranks)
        return expert_kernels.weighted_sum(card, outputs, choices.weights)

    def _empty(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(size, dtype=dtype or self._layout.dtype, device=self._card.device)

    def _interleave(self, matrix: Tensor) -> Tensor:
        result = self._empty(*matrix.shape)
        gate, up = matrix.chunk(2, -2)
        result[..., 0::2, :] = gate
        result[..., 1::2, :] = up
        return result

    def _norm_all_heads(self, qkv: Tensor, attention: Attention[Tensor]) -> None:
        spec = self._layout.spec
        q, k, _ = qkv.split([spec.query_width, spec.kv_width, spec.kv_width], 1)
        assert attention.q_norm is not None and attention.k_norm is not None
        rowwise.rms_norm(self._card, q, attention.q_norm, spec.norm_epsilon, q)
        rowwise.rms_norm(self._card, k, attention.k_norm, spec.norm_epsilon, k)

    def _product(
        self,
        x: Tensor,
        matrix: Matrix,
        epilogue: Epilogue,
        result: Tensor,
        residual: Tensor | None = None,
        most_rows: int | None = None,
    ) -> Tensor:
        if self._invariant:
            most_rows = most_rows or self._layout.max_tokens
            self._tiled_product(x, matrix, epilogue, result, residual, most_rows)
        else:
            products.cublas_product(self._card, x, matrix, epilogue, result, residual)
        return result

    def _tiled_product(
        self,
        x: Tensor,
        matrix: Matrix,
        epilogue: Epilogue,
        result: Tensor,
        residual: Tensor | None,
        most_rows: int,
    ) -> None:
        case = ProductCase.of(matrix, epilogue, result.dtype, adds=residual is not None)
        tile = self._forms.product_tiles(case, matrix, most_rows).for_rows(len(x))
        products.product(self._card, tile, x, matrix, epilogue, result, residual)

    def _expert_product(
        self, x: Tensor, stack: Matrix, epilogue: Epilogue, groups: Groups, ranks: int
    ) -> Tensor:
        experts, rows = groups.members.shape
        result = self._empty(rows * ranks, epilogue.width(stack.weight.shape[1]))
        case = ProductCase.of(stack, epilogue, result.dtype, adds=False)
        # The tile suits the rows that an expert gets on average.
        most_rows = math.ceil(self._layout.max_tokens * ranks / experts)
        tiles = self._forms.product_tiles(case, stack, most_rows)
        tile = tiles.for_rows(math.ceil(rows * ranks / experts))
        expert_kernels.expert_product(self._card, tile, x, stack, epilogue, result, groups)
        return result

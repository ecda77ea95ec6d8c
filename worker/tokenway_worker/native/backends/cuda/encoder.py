"""An encoder's operations and its runner. Its steps are wide, so they need no graphs."""

import numpy as np
import torch
from torch import Tensor

from tokenway_worker.native.arrays import Ints
from tokenway_worker.native.backends.cuda.kernels import encoding
from tokenway_worker.native.backends.cuda.kernels.epilogue import Epilogue
from tokenway_worker.native.backends.cuda.kernels.weights import Matrix
from tokenway_worker.native.backends.cuda.multiplier import Multiplier
from tokenway_worker.native.backends.cuda.packing import Packing
from tokenway_worker.native.backends.cuda.tuning.forms import Forms
from tokenway_worker.native.backends.cuda.tuning.tuner import current_forms
from tokenway_worker.native.backends.cuda.version import describe_arithmetic
from tokenway_worker.native.backends.encoder_interface import EncoderBatch
from tokenway_worker.native.models.encoder_ops import (
    Embeddings,
    EncoderBuilder,
    EncoderLayout,
    LayerNorm,
)


class CudaEncoderOps(Packing):
    def __init__(self, forms: Forms, layout: EncoderLayout, invariant: bool) -> None:
        super().__init__(forms.card, layout.dtype)
        self._spec = layout.spec
        self._multiplier = Multiplier(forms, layout.max_tokens, invariant)

    def begin_step(self, batch: EncoderBatch) -> None:
        self._inputs = self._upload(np.stack([batch.token_ids, batch.token_types, batch.positions]))
        self._items = self._upload(encoding.list_items(batch.row_starts, self._dtype))

    def pack_table(self, rows: Tensor) -> Tensor:
        return self._copy(rows, self._dtype)

    def embed_inputs(self, tables: Embeddings[Tensor]) -> Tensor:
        return encoding.embed(self._card, tables, self._inputs)

    def layer_norm(self, x: Tensor, norm: LayerNorm[Tensor]) -> Tensor:
        encoding.layer_norm(self._card, x, norm, self._spec.norm_epsilon)
        return x

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiplier.product(x, matrix, Epilogue())

    def gelu_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiplier.product(x, matrix, Epilogue(is_gelu=True))

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float) -> Tensor:
        return self._multiplier.product(x, matrix, Epilogue(scale=scale), residual, residual)

    def bidirectional_attention(self, qkv: Tensor) -> Tensor:
        return encoding.attend(self._card, qkv, self._spec.heads, self._items)

    def _upload(self, values: Ints) -> Tensor:
        staged = self._card.staging(values.size).view(values.shape).copy_(torch.from_numpy(values))
        return staged.to(self._card.device, non_blocking=True)


class CudaEncoderRunner:
    def __init__(self, layout: EncoderLayout, invariant: bool = True, graphs: bool = True) -> None:
        forms = current_forms(graphs)  # Graphs serve only to time the kernels' forms.
        self.layout = layout
        self.is_invariant = invariant
        self._card = forms.card
        self._ops = CudaEncoderOps(forms, layout, invariant)

    def arithmetic(self) -> str:
        return describe_arithmetic(self._card, self.is_invariant)

    def load(self, build: EncoderBuilder) -> None:
        self._model = build(self._ops)
        # A product is tuned when it is first met, which no request should wait for.
        zero = np.zeros(1, np.int32)
        self.forward(EncoderBatch(zero, zero, zero, np.array([0, 1], np.int32)))
        self._card.release_memory()

    def forward(self, batch: EncoderBatch) -> Tensor:
        self._ops.begin_step(batch)
        return self._model.hidden_states()

    def close(self) -> None:
        """Holds nothing but memory."""

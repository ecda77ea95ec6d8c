"""The CUDA backend. Nothing here waits for the device, but reading a sampling's result."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor
from torch.nn import functional

from tokenway_worker.native.backends.cuda import interpreter, rowwise, sampler, step_inputs
from tokenway_worker.native.backends.cuda.attention import SPLIT, PagedAttention
from tokenway_worker.native.backends.cuda.graphs import DecodeGraphs
from tokenway_worker.native.backends.cuda.launch import device_name, is_interpreted, to_device
from tokenway_worker.native.backends.cuda.matmul import matmul
from tokenway_worker.native.backends.cuda.step_inputs import StepInputs
from tokenway_worker.native.backends.interface import Layout
from tokenway_worker.native.backends.tensor_weights import Matrix, TensorWeights
from tokenway_worker.native.models.decoder import Transformer
from tokenway_worker.native.models.rope import rope_table
from tokenway_worker.native.runner.batch import Batch, Ints
from tokenway_worker.native.sampling.interface import SampleBatch, Sampled


class CudaBackend(TensorWeights):
    def __init__(
        self, layout: Layout, *, invariant: bool = True, graphs: bool = True, split: int = SPLIT
    ) -> None:
        super().__init__(device_name(), layout.dtype)
        if is_interpreted():
            interpreter.use_ordered_dot()
        self.layout = layout
        self.is_invariant, self._uses_graphs = invariant, graphs
        rope = rope_table(layout.architecture, layout.max_length).to(self.device)
        self._attention = PagedAttention(layout, rope, split)
        self._latest_tokens = torch.zeros(
            layout.max_sequences, dtype=torch.int32, device=self.device
        )
        self._graphs: DecodeGraphs | None = None

    def arithmetic(self) -> str:
        card = "Triton's interpreter" if is_interpreted() else torch.cuda.get_device_name()
        products = "" if self.is_invariant else f", cuBLAS of torch {torch.__version__}"
        return f"cuda kernels on {card}, Triton {triton.__version__}{products}"

    def prepare(self, model: Transformer, blocks: int) -> None:
        shape, slots = self.layout.architecture, (blocks + 1) * self.layout.block_size
        self._model, self._graphs = model, None
        self.cache = torch.empty(0)  # Frees the earlier pool first.
        size = (shape.layers, 2, shape.kv_heads, slots, shape.head_dim)
        self.cache = torch.empty(size, dtype=self.layout.dtype, device=self.device)
        if self._uses_graphs:
            self._graphs = DecodeGraphs(self.layout, spare_block=blocks, run=self._run)

    def forward(self, batch: Batch) -> None:
        if self._graphs and self._graphs.covers(batch):
            self._hidden = self._graphs.replay(batch)
            return
        tiles = batch.tiles(self._attention.rows_per_tile)
        packed = to_device(torch.from_numpy(step_inputs.pack(batch, tiles, self.layout.block_size)))
        self._hidden = self._run(step_inputs.unpack(packed, len(batch), len(tiles) - 1))

    def logits(self, rows: Ints) -> Tensor:
        chosen = self._hidden
        if len(rows) < len(chosen):
            chosen = chosen.index_select(0, to_device(torch.from_numpy(rows)))
        logits: Tensor = self._model.logits(chosen)
        return logits

    def sample(self, logits: Tensor, batch: SampleBatch) -> Callable[[], Sampled]:
        tokens = self._latest_tokens[: len(logits)]
        results = (tokens, *sampler.sample(logits, batch, tokens))
        copies = [result.to("cpu", non_blocking=True, copy=True) for result in results]
        copied = None if is_interpreted() else torch.cuda.current_stream().record_event()

        def wait() -> Sampled:
            if copied:
                copied.synchronize()
            return Sampled(*(copy.numpy() for copy in copies))

        return wait

    def close(self) -> None:
        self._graphs = None

    def embed(self, table: Matrix) -> Tensor:
        return rowwise.embed(self._inputs.token_ids, self._latest_tokens, table[0])

    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor:
        return rowwise.rms_norm(x, scale, self.layout.architecture.norm_epsilon)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(x, matrix, x.dtype)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        if not self.is_invariant:
            return residual.add_(functional.linear(x, *matrix))
        matmul(x, matrix, residual, adds=True)
        return residual

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return rowwise.gate(self.linear(x, matrix))

    def project(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product(x, matrix, torch.float32)

    def attention(
        self, qkv: Tensor, layer: int, q_norm: Tensor | None, k_norm: Tensor | None
    ) -> Tensor:
        cache = self.cache[layer]
        self._attention.write(qkv, cache, q_norm, k_norm, self._inputs)
        return self._attention.attend(qkv, cache, self._inputs)

    def _run(self, inputs: StepInputs) -> Tensor:
        self._inputs = inputs
        hidden: Tensor = self._model.hidden_states()
        return hidden

    def _product(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        if not self.is_invariant:
            return functional.linear(x, *matrix).to(dtype)
        result = x.new_empty(len(x), len(matrix[0]), dtype=dtype)
        matmul(x, matrix, result)
        return result

"""The model's operations on a CPU. They compute nothing: each appends to a recording.

A result is float32, or an operand where a product most likely reads it next. An operation that gets
the other kind first records a conversion.
"""

import torch
from torch import Tensor

from tokenway_worker.native.backends.cpu.kernels import activations, experts, linear, rowwise
from tokenway_worker.native.backends.cpu.kernels.experts import Routes
from tokenway_worker.native.backends.cpu.kernels.linear import RowBlock, Weights
from tokenway_worker.native.backends.cpu.kernels.step import ONCE, ROW_BLOCKS
from tokenway_worker.native.backends.cpu.runtime.attention import PagedAttention
from tokenway_worker.native.backends.cpu.runtime.buffers import Buffer, BufferPool
from tokenway_worker.native.backends.cpu.runtime.memory import Arena
from tokenway_worker.native.backends.cpu.runtime.packing import PackedMatrix, Packer
from tokenway_worker.native.backends.cpu.runtime.program import Recording
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.ops import Attention, Experts
from tokenway_worker.native.models.spec import Activation, Routing


class CpuOps(Packer):
    def __init__(self, layout: Layout, arena: Arena) -> None:
        super().__init__(layout.dtype, arena)
        self._spec = layout.spec
        self._operand = torch.bfloat16 if self._is_paired else torch.float32
        self._buffers = BufferPool(arena)
        self._shared_routes: dict[tuple[Routing, int], Routes] = {}

    def record_into(self, recording: Recording, paged_attention: PagedAttention) -> None:
        self._recording = recording
        self._paged_attention = paged_attention

    def embed(self, table: PackedMatrix, scale: float) -> Buffer:
        result = self._buffer(torch.float32, table.inputs)
        op = rowwise.Embedding(result.rows, table.matrices[0], table.depth, scale)
        self._recording.need_scratch(linear.scratch_bytes(table.depth))
        self._recording.add("embedding", rowwise.embed, op)
        return result

    def gather(self, x: Buffer) -> Buffer:
        """The rows that the step names in place of tokens."""
        result = self._buffer(x.memory.dtype, x.width)
        self._recording.add("gather", rowwise.gather, rowwise.Gathering(x.rows, result.rows))
        return result

    def rms_norm(self, x: Buffer, weight: Tensor) -> Buffer:
        x = self._as(torch.float32, x)
        result = self._buffer(self._operand, x.width)
        op = rowwise.Norm(x.rows, result.rows, x.width, weight.data_ptr(), self._spec.norm_epsilon)
        self._recording.add("norm", rowwise.rms_norm, op)
        return result

    def add(self, residual: Buffer, x: Buffer, scale: float) -> Buffer:
        residual = self._as(torch.float32, residual)
        x = self._as(torch.float32, x)
        op = rowwise.Addition(x.rows, residual.rows, x.width, scale)
        self._recording.add("add", rowwise.add, op)
        return residual

    def linear(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        result = self._buffer(torch.float32, matrix.outputs)
        self._multiply("linear", x, self._weights(matrix), result)
        return result

    def gated_linear(self, x: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        result = self._buffer(self._operand, matrix.outputs)
        code = activations.CODES[activation]
        self._multiply("gated linear", x, self._weights(matrix), result, activation=code)
        return result

    def add_linear(self, residual: Buffer, x: Buffer, matrix: PackedMatrix, scale: float) -> Buffer:
        residual = self._as(torch.float32, residual)
        self._multiply("add linear", x, self._weights(matrix), residual, scale=scale, adds=True)
        return residual

    def logits(self, x: Buffer, head: PackedMatrix, scale: float, softcap: float | None) -> Buffer:
        result = self._buffer(torch.float32, head.outputs)
        self._multiply("head", x, self._weights(head), result, scale=scale, softcap=softcap or 0.0)
        return result

    def attention(self, qkv: Buffer, attention: Attention[Tensor]) -> Buffer:
        qkv = self._as(torch.float32, qkv)
        result = self._buffer(self._operand, self._spec.query_width)
        self._paged_attention.record(self._recording, qkv.rows, result.rows, attention)
        return result

    def experts(self, x: Buffer, layer: Experts[PackedMatrix]) -> Buffer:
        recording = self._recording
        routing = layer.routing
        routes = self._routes(routing)
        count_index = recording.new_count()
        x = self._as(self._operand, x)

        logits = self._buffer(torch.float32, routing.experts)
        self._multiply("router", x, self._weights(layer.router), logits)
        recording.need_scratch(experts.scratch_bytes(routing.experts))
        choosing = experts.Choosing(logits.rows, routing.experts, routing.renormalizes, routes)
        recording.add("routing", experts.choose, choosing)
        grouping = experts.Grouping(routes, routing.experts, count_index)
        recording.add("routing", experts.group, grouping, ONCE)

        places = recording.max_rows * routing.experts_per_token
        grouped = self._buffers.take(self._operand, places, x.width)
        activated = self._buffers.take(self._operand, places, layer.gate_up.outputs)
        outputs = self._buffers.take(torch.float32, places, layer.down.outputs)
        result = self._buffer(torch.float32, outputs.width)
        gate_up = self._weights(layer.gate_up, routes.row_blocks, count_index)
        down = self._weights(layer.down, routes.row_blocks, count_index)
        code = activations.CODES[layer.activation]
        inward = experts.Transfer(x.rows, grouped.rows, x.width, routes)
        recording.add("dispatch", experts.dispatch, inward)
        self._multiply("experts: gate and up", grouped, gate_up, activated, activation=code)
        self._multiply("experts: down", activated, down, outputs)
        outward = experts.Transfer(outputs.rows, result.rows, result.width, routes)
        recording.add("combine", experts.combine, outward)
        return result

    def _routes(self, routing: Routing) -> Routes:
        """Layers that route alike share them."""
        rows = self._recording.max_rows
        if (routing, rows) not in self._shared_routes:
            choices = rows * routing.experts_per_token
            arrays = self._arena.zeros(torch.int32, 3, choices)
            blocks = [RowBlock(0, 0, 0)] * experts.most_row_blocks(routing.experts, choices)
            self._shared_routes[routing, rows] = Routes(
                per_row=routing.experts_per_token,
                experts=arrays[0].data_ptr(),
                weights=arrays[1].data_ptr(),
                places=arrays[2].data_ptr(),
                row_blocks=self._arena.store(blocks),
            )
        return self._shared_routes[routing, rows]

    def _weights(
        self, matrix: PackedMatrix, row_blocks: int = 0, count_index: int = ROW_BLOCKS
    ) -> Weights:
        matrices = self._arena.store(matrix.matrices)
        return Weights(matrices, matrix.panel_count, matrix.depth, row_blocks, count_index)

    def _multiply(
        self,
        name: str,
        x: Buffer,
        weights: Weights,
        result: Buffer,
        *,
        activation: int = activations.NONE,
        scale: float = 1.0,
        softcap: float = 0.0,
        adds: bool = False,
    ) -> None:
        x = self._as(self._operand, x)
        op = linear.Product(
            source=x.rows,
            target=result.rows,
            weights=weights,
            next_weights=weights,
            activation=activation,
            scale=scale,
            softcap=softcap,
            adds_to_target=adds,
        )
        self._recording.need_scratch(linear.scratch_bytes(weights.depth))
        self._recording.add(name, linear.multiply, op, weights.count_index, weights.panel_count)

    def _as(self, dtype: torch.dtype, x: Buffer) -> Buffer:
        if x.memory.dtype is dtype:
            return x
        result = self._buffer(dtype, x.width)
        op = rowwise.Conversion(x.rows, result.rows, x.width, to_operands=dtype is self._operand)
        self._recording.add("conversion", rowwise.convert, op)
        return result

    def _buffer(self, dtype: torch.dtype, width: int) -> Buffer:
        return self._buffers.take(dtype, self._recording.max_rows, width)

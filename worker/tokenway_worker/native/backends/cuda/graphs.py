"""CUDA graphs for decode steps, which would otherwise wait on hundreds of launches."""

import bisect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenway.errors import ServiceError
from tokenway_worker.native.backends.cuda import step_inputs
from tokenway_worker.native.backends.cuda.launch import device_name, is_interpreted, to_device
from tokenway_worker.native.backends.cuda.step_inputs import StepInputs
from tokenway_worker.native.backends.interface import Layout
from tokenway_worker.native.runner.batch import Batch

_LARGEST_BUCKET = 512


def bucket_sizes(max_rows: int) -> list[int]:
    largest = min(max_rows, _LARGEST_BUCKET)
    return [*(size for size in (1, 2, 4, 8, *range(16, largest, 16)) if size < largest), largest]


class DecodeGraphs:
    """A graph for each bucket of batch sizes, all reading one buffer and writing another."""

    def __init__(
        self, layout: Layout, spare_block: int, run: Callable[[StepInputs], Tensor]
    ) -> None:
        self._layout, self._spare_block, self._run = layout, spare_block, run
        self._sizes = bucket_sizes(min(layout.max_sequences, layout.max_tokens))
        rows, width = self._sizes[-1], layout.architecture.hidden_size
        capacity = step_inputs.packed_size(rows, rows * layout.blocks_for(layout.max_length) + 1)
        self._inputs = torch.zeros(capacity, dtype=torch.int32, device=device_name())
        self._hidden = torch.zeros(rows, width, dtype=layout.dtype, device=device_name())
        self._pool = None if is_interpreted() else torch.cuda.graph_pool_handle()
        # Largest first, so that the smaller ones fit in the memory that it has used.
        self._replays = {size: self._capture(size) for size in reversed(self._sizes)}

    def covers(self, batch: Batch) -> bool:
        return len(batch) == len(batch.row_starts) - 1 and len(batch) <= self._sizes[-1]

    def replay(self, batch: Batch) -> Tensor:
        size = self._sizes[bisect.bisect_left(self._sizes, len(batch))]
        self._load(batch, size)
        self._replays[size]()
        return self._hidden[: len(batch)]

    def _load(self, batch: Batch, size: int) -> None:
        padded = step_inputs.pad_batch(batch, size, self._spare_block)
        packed = step_inputs.pack(padded, padded.row_starts, self._layout.block_size)
        to_device(torch.from_numpy(packed), self._inputs[: len(packed)])

    def _capture(self, size: int) -> Callable[[], None]:
        inputs = step_inputs.unpack(self._inputs, size, size)

        def step() -> None:
            self._hidden[:size] = self._run(inputs)

        if is_interpreted():
            return step
        none = np.zeros(0, np.int32)
        self._load(Batch(none, none, none, none, np.zeros(1, np.int32)), size)
        step()  # Compiles the kernels, which a capture cannot do.
        expected = self._hidden[:size].clone()
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._pool):
                step()
        except RuntimeError as error:
            raise ServiceError(
                f"cannot capture a CUDA graph; set enforce_eager: {error}"
            ) from error
        self._hidden.zero_()
        graph.replay()
        if not torch.allclose(self._hidden[:size], expected, rtol=0.02, atol=0.02):
            raise ServiceError(
                f"the CUDA graph for {size} rows gives wrong numbers; set enforce_eager to true"
            )
        return graph.replay

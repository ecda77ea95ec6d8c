"""The CPU backend: records the model once, and replays it in one native call a step."""

from collections.abc import Callable

import numpy as np
import torch

from tokenway_worker.native.backends.cpu.kernels import attention, linear, records
from tokenway_worker.native.backends.cpu.kernels.program import run_program
from tokenway_worker.native.backends.cpu.kernels.records import StepRows
from tokenway_worker.native.backends.cpu.kernels.sampler import run_sampler
from tokenway_worker.native.backends.cpu.runtime.memory import (
    Arena,
    populate_in_background,
    round_up,
)
from tokenway_worker.native.backends.cpu.runtime.recorder import Recorder
from tokenway_worker.native.backends.cpu.runtime.threads import Team
from tokenway_worker.native.backends.cpu.simd import target
from tokenway_worker.native.backends.cpu.simd.target import LANES, PAGE, PANEL, TILE_ROWS
from tokenway_worker.native.backends.interface import Layout
from tokenway_worker.native.models.decoder import Transformer
from tokenway_worker.native.models.rope import rope_table
from tokenway_worker.native.runner.batch import Batch, Ints
from tokenway_worker.native.sampling.interface import SampleBatch, Sampled

_ELEMENTS = {torch.bfloat16: np.uint16(0), torch.float16: np.int16(0), torch.float32: np.float32(0)}
_READY_PAGES = 1024  # The first requests then wait for no page faults, which can be slow in a VM.


class CpuBackend(Recorder):
    is_invariant = True

    def __init__(self, layout: Layout, threads: int) -> None:
        super().__init__(layout)
        shape = layout.architecture
        self._element = _ELEMENTS[layout.dtype]
        self._team = Team(threads, owner=self)
        self._latest_tokens = np.zeros(0, np.int32)
        self._sampler_scratch = self._arena.zeros(
            torch.float32, threads, 2, round_up(shape.vocab_size, LANES)
        ).numpy()
        rope = self._arena.zeros(torch.float32, layout.max_length, shape.head_dim)
        rope.copy_(rope_table(shape, layout.max_length))
        score_stride = 4 * (round_up(layout.max_length, PANEL) + 3 * LANES)
        deepest = max(shape.hidden_size, shape.intermediate_size, shape.heads * shape.head_dim)
        scratch_bytes = max(
            attention.scratch_bytes(shape.head_dim, score_stride),
            linear.scratch_bytes(round_up(deepest, LANES)),
        )
        scratch_stride = round_up(scratch_bytes, 4096)
        self._shape = np.zeros(1, records.SHAPE)
        for name in ("hidden_size", "heads", "kv_heads", "head_dim", "norm_epsilon"):
            self._shape[name] = getattr(shape, name)
        self._shape["rope"] = rope.data_ptr()
        self._shape["page_shift"] = (layout.block_size // PAGE).bit_length() - 1
        self._shape["scratch"] = self._arena.zeros(torch.uint8, threads, scratch_stride).data_ptr()
        self._shape["scratch_stride"] = scratch_stride
        self._shape["score_stride"] = score_stride

    def arithmetic(self) -> str:
        return f"cpu kernels {target.SOURCE_DIGEST} on {target.instruction_set()}"

    def prepare(self, model: Transformer, blocks: int) -> None:
        shape, pages = self.layout.architecture, blocks * self.layout.block_size // PAGE
        # Up to 64 pages a shelf, and so few that rounding the pool up adds at most 1/32.
        shift = min(6, max(0, pages.bit_length() - 6))
        shelf = (shape.layers, shape.kv_heads, 2, 2**shift, PAGE * shape.head_dim)
        self.cache = Arena().zeros(self.layout.dtype, -(-pages >> shift), *shelf)
        self._shape["shelf_shift"], self._shape["shelf_stride"] = shift, self.cache[0].nbytes
        populate_in_background(self.cache[: _READY_PAGES >> shift])
        hidden = model.hidden_states()
        self._forward_program = self._take_program()
        logits: torch.Tensor = model.logits(self.gather(hidden))[:, : shape.vocab_size]
        # Sliced beforehand: after a step, torch's code has left the caches and is slow to call.
        self._logits = [logits[:rows] for rows in range(len(logits) + 1)]
        self._logits_program = self._take_program()

    def forward(self, batch: Batch) -> None:
        tiles, token_ids = batch.tiles(TILE_ROWS), batch.known_token_ids(self._latest_tokens)
        rows = StepRows(token_ids, batch.positions, batch.tables, batch.blocks, tiles)
        program = self._forward_program
        self._team.run(run_program, len(program), self._element, program, self._shape, rows)

    def logits(self, rows: Ints) -> torch.Tensor:
        program, chosen = self._logits_program, StepRows(rows, rows, rows, rows, rows)
        self._team.run(run_program, len(program), self._element, program, self._shape, chosen)
        return self._logits[len(rows)]

    def sample(self, logits: torch.Tensor, batch: SampleBatch) -> Callable[[], Sampled]:
        size = (len(batch.rows), batch.logprob_width)
        results = np.empty(size[0], np.int32), np.zeros(size, np.float32), np.zeros(size, np.int32)
        source = (logits.data_ptr(), 4 * logits.stride(0), logits.shape[1])
        edits = (batch.edit_ids, batch.edit_scales, batch.edit_offsets)
        arguments = (source, batch.rows, edits, batch.masks, self._sampler_scratch, results)
        self._team.run(run_sampler, 1, *arguments, most=size[0])
        self._latest_tokens = results[0]
        return lambda: Sampled(*results)

    def close(self) -> None:
        self._team.close()

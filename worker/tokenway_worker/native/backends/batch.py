"""A planned step, as the flat arrays that backends take."""

import itertools
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenway_worker.native.scheduling.sequence import Sequence

Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Batch:
    """One row for each token to compute. A sequence's rows are adjacent and in order."""

    token_ids: Ints
    """-1 - i stands for the token that the latest sampling chose in its row i."""
    positions: Ints
    tables: Ints
    """For each row, where its sequence's blocks start in `blocks`."""
    blocks: Ints
    row_starts: Ints
    """Each sequence's first row, and then the number of rows."""

    @classmethod
    def of(cls, spans: SequenceOf[tuple[Sequence, int, int]]) -> "Batch":
        token_ids: list[int] = []
        positions: list[int] = []
        tables: list[int] = []
        row_starts = [0]
        table = 0
        for sequence, start, end in spans:
            if sequence.pending_row is None:
                token_ids += sequence.tokens[start:end]
            else:
                token_ids.append(-1 - sequence.pending_row)
            positions += range(start, end)
            tables += [table] * (end - start)
            table += len(sequence.blocks)
            row_starts.append(len(positions))
        blocks = bytearray().join([sequence.blocks for sequence, _, _ in spans])
        return cls(
            np.array(token_ids, np.int32),
            np.array(positions, np.int32),
            np.array(tables, np.int32),
            np.frombuffer(blocks, np.int32),
            np.array(row_starts, np.int32),
        )

    def __len__(self) -> int:
        return len(self.positions)

    def known_token_ids(self, latest_sampled: Ints) -> Ints:
        if not (pending := self.token_ids < 0).any():
            return self.token_ids
        token_ids = self.token_ids.copy()
        # A failed sampling leaves -1, and its request ends before this row is read.
        token_ids[pending] = latest_sampled[-1 - token_ids[pending]].clip(0)
        return token_ids

    def slots(self, block_size: int) -> Ints:
        """Where each row's key and value go, counted in tokens from the start of the pool."""
        block, offset = np.divmod(self.positions, block_size)
        return (self.blocks[self.tables + block] * block_size + offset).astype(np.int32)

    def tiles(self, rows_per_tile: int) -> Ints:
        """Like `row_starts`, with long sequences cut into tiles."""
        if len(self.row_starts) == len(self) + 1:
            return self.row_starts
        bounds = self.row_starts.tolist()
        starts = [
            row
            for start, end in itertools.pairwise(bounds)
            for row in range(start, end, rows_per_tile)
        ]
        return np.array([*starts, len(self)], np.int32)

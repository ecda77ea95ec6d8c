"""The tiles that a product may have, and the trials that choose among them."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenway_worker.native.backends.cuda.cards.interface import Card
from tokenway_worker.native.backends.cuda.kernels import experts
from tokenway_worker.native.backends.cuda.kernels.epilogue import Epilogue
from tokenway_worker.native.backends.cuda.kernels.products import AdapterTerms, Tile, product
from tokenway_worker.native.backends.cuda.kernels.weights import Coding, Matrix
from tokenway_worker.native.backends.cuda.tuning.choices import StoredChoices
from tokenway_worker.native.backends.cuda.tuning.contest import Contest

PLAIN_TILE = Tile(64, 64, 64, stages=3)
"""It defines a product's bits."""
FLOAT32_TILE = Tile(32, 64, 16, stages=3)
"""float32 is multiplied without tensor cores, and has only this tile."""
TILES_FOR_ANY_CARD = (
    Tile(16, 32, 256, stages=4),
    Tile(32, 64, 128, stages=4),
    PLAIN_TILE,
    Tile(128, 128, 64, stages=3, warps=8),
)
"""Each fits the 99 KiB of shared memory that the smallest cards have."""
TILES_FOR_HOPPER = (
    Tile(16, 64, 128, stages=5, swapped=True),
    Tile(16, 64, 256, stages=5, swapped=True, tma=True),
    Tile(32, 64, 256, stages=4, swapped=True, tma=True),
    Tile(64, 32, 256, stages=4, tma=True),
    Tile(64, 128, 64, stages=4, tma=True),
    Tile(128, 64, 128, stages=4, tma=True),
    Tile(128, 128, 64, stages=5, warps=8, tma=True),
    Tile(128, 256, 64, stages=4, warps=8, tma=True),
)
"""For compute capabilities 9 and 10, which have TMA and 227 KiB of shared memory."""
DECODING_TILES_FOR_HOPPER = (
    Tile(16, 64, 256, stages=4, swapped=True),
    Tile(32, 64, 128, stages=5, swapped=True),
    Tile(128, 128, 64, stages=4, warps=8, swapped=True),
)
"""For weights that are decoded. Only the left operand can reach the tensor cores from registers."""

PLAIN_EIGHT_BIT_TILE = Tile(64, 64, 128, stages=3)
"""It defines the bits of a product of 8-bit codes, whose tiles are one group of inputs deep."""
EIGHT_BIT_TILES_FOR_ANY_CARD = (
    Tile(16, 32, 128, stages=8),
    PLAIN_EIGHT_BIT_TILE,
    Tile(128, 128, 128, stages=3, warps=8),
)
EIGHT_BIT_TILES_FOR_HOPPER = (
    Tile(16, 64, 128, stages=8, swapped=True),
    PLAIN_EIGHT_BIT_TILE,
    Tile(128, 128, 128, stages=4, warps=8),
)
"""All take the wide instruction, since the narrow one is not expected to round FP8 sums alike."""

_ROW_COUNTS = (16, 32, 64, 128, 256, 512, 1024, 4096)
_MOST_TRIAL_ROWS = 16384


class ProductCase(NamedTuple):
    """All that tells one product from another, but the number of rows."""

    size: tuple[int, ...]
    """[columns, depth], with the number of experts in front for a stack."""
    coding: Coding
    has_zeros: bool
    has_bias: bool
    epilogue: Epilogue
    dtype: torch.dtype
    result_dtype: torch.dtype
    adds: bool = False
    has_terms: bool = False

    @classmethod
    def of(
        cls, matrix: Matrix, epilogue: Epilogue, dtype: torch.dtype, result_dtype: torch.dtype
    ) -> "ProductCase":
        size = (*matrix.weight.shape[:-1], matrix.depth)
        has_zeros = matrix.zeros is not None
        has_bias = matrix.bias is not None
        return cls(size, matrix.coding, has_zeros, has_bias, epilogue, dtype, result_dtype)

    @property
    def experts(self) -> int | None:
        if len(self.size) == 3:
            return self.size[0]
        return None


class ProductTiles(NamedTuple):
    row_counts: list[int]
    """Each tile serves up to that many rows, and the last one any number."""
    tiles: list[Tile]

    def for_rows(self, rows: int) -> Tile:
        return self.tiles[bisect.bisect_left(self.row_counts, rows, hi=len(self.tiles) - 1)]


def plain_tile(case: ProductCase) -> Tile:
    if case.coding.quantizes_inputs:
        return PLAIN_EIGHT_BIT_TILE
    return PLAIN_TILE


def tiles_for(capability: int, case: ProductCase) -> list[Tile]:
    """All the tiles that may compute this product on this kind of card."""
    is_hopper = capability // 10 in (9, 10)
    if case.coding.quantizes_inputs:
        return list(EIGHT_BIT_TILES_FOR_HOPPER if is_hopper else EIGHT_BIT_TILES_FOR_ANY_CARD)
    if not is_hopper:
        return list(TILES_FOR_ANY_CARD)
    if case.coding.format != "FLOAT":
        return [TILES_FOR_ANY_CARD[0], PLAIN_TILE, *DECODING_TILES_FOR_HOPPER]
    # TMA loads a rectangle whose rows are aligned, and an expert's rows lie scattered.
    suits_tma = not case.experts and case.size[-1] * case.dtype.itemsize % 16 == 0
    tiles = [tile for tile in TILES_FOR_HOPPER if suits_tma or not tile.tma]
    if case.has_terms:  # The widest tile has no registers left for them.
        tiles = [tile for tile in tiles if tile.columns < 256]
    return [*TILES_FOR_ANY_CARD, *tiles]


def tune_product(
    card: Card, stored: StoredChoices, case: ProductCase, matrix: Matrix, most_rows: int
) -> ProductTiles:
    """For each number of rows, find the fastest tile that gives the plain tile's bits."""
    if case.dtype is torch.float32:
        return ProductTiles([most_rows], [FLOAT32_TILE])
    # Rounding to 16 bits hides most differences between two sums, so many are compared.
    checked_rows = max(131, card.checked_outputs // math.prod(case.size[:-1])) | 1
    check = _Trial(card, case, checked_rows)
    name = f"product {tuple(case)}"
    matrix = _for_trials(matrix)
    contest = Contest(name, plain_tile(case), functools.partial(check.result, matrix))
    # Between two uses of a layer's weights, the other layers' have pushed them out of the L2 cache.
    copies = min(32, card.uncached_bytes // matrix.weight.nbytes)
    matrices = [matrix, *(matrix._replace(weight=matrix.weight.clone()) for _ in range(copies))]

    row_counts = list(_ROW_COUNTS[: bisect.bisect_left(_ROW_COUNTS, most_rows) + 1])
    winners = []
    for rows in row_counts:
        candidates = [tile for tile in tiles_for(card.capability, case) if _suits(tile, rows)]
        timing = functools.partial(_Trial(card, case, rows).seconds, matrices)
        winners.append(contest.winner(stored, f"{rows} rows", candidates, timing))
    return ProductTiles(row_counts, winners)


def _for_trials(matrix: Matrix) -> Matrix:
    """The matrix, or a random one in place of empty adapter slots, where all tiles would agree."""
    if matrix.scales is not None or matrix.weight.any():
        return matrix
    generator = torch.Generator(matrix.weight.device).manual_seed(0)
    return matrix._replace(weight=torch.empty_like(matrix.weight).normal_(generator=generator))


def _suits(tile: Tile, rows: int) -> bool:
    """Whether its height is near enough to these rows to be worth timing."""
    return min(rows // 4, 64) <= tile.rows <= 2 * rows


class _Trial:
    """Random inputs for a product. As many stacked experts as fit get about `rows` each."""

    def __init__(self, card: Card, case: ProductCase, rows: int) -> None:
        self._card = card
        self._case = case
        generator = torch.Generator(card.device).manual_seed(0)
        random: Callable[..., Tensor] = functools.partial(
            torch.randn, generator=generator, device=card.device
        )
        busy_experts = max(1, min(case.experts or 1, _MOST_TRIAL_ROWS // rows))
        rows = min(rows * busy_experts, _MOST_TRIAL_ROWS)
        self._x = random(rows, case.size[-1], dtype=case.dtype)
        self._result = random(rows, case.epilogue.width(case.size[-2]), dtype=case.result_dtype)
        self._residual = self._result.clone() if case.adds else None
        self._terms = None
        if case.has_terms:
            slots = torch.zeros(rows, dtype=torch.int32, device=card.device)
            self._terms = AdapterTerms(random(rows, case.size[-2], dtype=case.dtype), slots)
        if case.experts:
            chosen = torch.randint(busy_experts, (rows, 1), generator=generator, device=card.device)
            self._groups = experts.group(card, chosen.int(), case.experts)

    def result(self, matrix: Matrix, tile: Tile) -> Tensor:
        self._result = torch.full_like(self._result, math.nan)
        self._launch(matrix, tile)
        return self._result

    def seconds(self, matrices: list[Matrix], tile: Tile) -> float:
        def work() -> None:
            for matrix in matrices:
                self._launch(matrix, tile)

        return self._card.seconds(work)

    def _launch(self, matrix: Matrix, tile: Tile) -> None:
        arguments = (self._card, tile, self._x, matrix, self._case.epilogue, self._result)
        if self._case.experts:
            experts.expert_product(*arguments, self._groups)
        else:
            product(*arguments, self._residual, self._terms)

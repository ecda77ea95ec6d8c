"""Checking the two ways to launch faster: graphs, and dependent launches."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tokenway_worker.native.backends.cuda.cards.interface import Card
from tokenway_worker.native.backends.cuda.kernels import rowwise
from tokenway_worker.native.backends.cuda.kernels.epilogue import Epilogue
from tokenway_worker.native.backends.cuda.kernels.products import Matrix, product
from tokenway_worker.native.backends.cuda.tuning.choices import StoredChoices
from tokenway_worker.native.backends.cuda.tuning.contest import Contest
from tokenway_worker.native.backends.cuda.tuning.products import PLAIN_TILE

_ROWS = 8
_LAYERS = 8


class Launching(NamedTuple):
    graphs: bool
    chained: bool


def tune_launching(card: Card, stored: StoredChoices, graphs: bool) -> Launching:
    """Leaves the card set to the winner. Without `graphs`, none is captured."""
    chain = _Chain(card)
    plain = Launching(graphs=False, chained=False)
    contest = Contest("launches", plain, chain.result, stored)
    winner = plain
    if graphs and contest.admits(Launching(graphs=True, chained=False)):
        winner = Launching(graphs=True, chained=False)
    if card.capability >= 90 and contest.admits(winner._replace(chained=True)):
        winner = winner._replace(chained=True)
    card.chained = winner.chained
    return winner


class _Chain:
    """Kernels that each read what the one before wrote, and overwrite what that one read."""

    def __init__(self, card: Card) -> None:
        self._card = card
        width = math.isqrt(card.checked_outputs)
        generator = torch.Generator(card.device).manual_seed(0)
        random = functools.partial(torch.randn, generator=generator, device=card.device)
        self._start = random(_ROWS, width).half()
        self._matrix = Matrix(random(width, width).half(), None)
        self._norm = random(width)

    def result(self, launching: Launching) -> Tensor:
        self._card.chained = launching.chained
        x = self._start.clone()
        work = functools.partial(self._launch, x, torch.zeros_like(x))
        if not launching.graphs:
            work()
            return x
        (replay,) = self._card.capture([work])
        x.copy_(self._start)
        replay()
        self._card.fence()()  # The graph must outlive its replay.
        return x

    def _launch(self, x: Tensor, normed: Tensor) -> None:
        for _ in range(_LAYERS):
            rowwise.rms_norm(self._card, x, self._norm, 1e-6, normed)
            product(self._card, PLAIN_TILE, normed, self._matrix, Epilogue(), x)

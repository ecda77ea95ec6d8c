"""What has been chosen for this process's card. Each choice is made when it is first needed."""

import functools
import hashlib
import os
from pathlib import Path

import triton

from tokenway_worker.native.backends.cuda.cards.interface import Card
from tokenway_worker.native.backends.cuda.kernels.attention import QueryTile
from tokenway_worker.native.backends.cuda.kernels.products import Matrix, Tile
from tokenway_worker.native.backends.cuda.launch import current_card
from tokenway_worker.native.backends.cuda.steps.paged_attention import AttentionTiles
from tokenway_worker.native.backends.cuda.tuning import attention, products
from tokenway_worker.native.backends.cuda.tuning.choices import StoredChoices
from tokenway_worker.native.backends.cuda.tuning.launching import Launching, tune_launching
from tokenway_worker.native.backends.cuda.tuning.products import ProductCase, ProductTiles
from tokenway_worker.native.backends.cuda.version import SOURCE_DIGEST
from tokenway_worker.native.models.layout import Layout


class Untuned:
    """Fixed forms, for the interpreter: it is too slow for trials, and its timings mean nothing."""

    def __init__(self, card: Card) -> None:
        self.card = card

    def launching(self, graphs: bool) -> Launching:
        return Launching(graphs, chained=False)

    def product_tiles(self, case: ProductCase, matrix: Matrix, most_rows: int) -> ProductTiles:
        return ProductTiles([16, most_rows], [Tile(16, 256, 64, 1), Tile(64, 128, 64, 1)])

    def attention_tiles(self, layout: Layout, split: int) -> AttentionTiles:
        walk = attention.holding_a_group(QueryTile(64, 1), layout)
        return AttentionTiles(walk, attention.holding_a_group(QueryTile(16, 1), layout))


class Tuner(Untuned):
    def __init__(self, card: Card, stored: StoredChoices) -> None:
        super().__init__(card)
        self._stored = stored
        self._launching: dict[bool, Launching] = {}
        self._products: dict[tuple[ProductCase, int], ProductTiles] = {}
        self._attention: dict[object, AttentionTiles] = {}

    def launching(self, graphs: bool) -> Launching:
        if graphs not in self._launching:
            self._launching[graphs] = tune_launching(self.card, self._stored, graphs)
        return self._launching[graphs]

    def product_tiles(self, case: ProductCase, matrix: Matrix, most_rows: int) -> ProductTiles:
        key = (case, most_rows)
        if key not in self._products:
            tiles = products.tune_product(self.card, self._stored, case, matrix, most_rows)
            self._products[key] = tiles
        return self._products[key]

    def attention_tiles(self, layout: Layout, split: int) -> AttentionTiles:
        key = (layout.dtype, attention.layer_kinds(layout, split))
        if key not in self._attention:
            self._attention[key] = attention.tune_attention(self.card, self._stored, layout, split)
        return self._attention[key]


@functools.cache
def current_tuner() -> Untuned:
    card = current_card()
    if not card.is_timed:
        return Untuned(card)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    identity = f"{card.name} {card.multiprocessors} {triton.__version__} {SOURCE_DIGEST}"
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return Tuner(card, StoredChoices(Path(home, "tokenway", "tiles", f"{name}.json")))

"""Layers with different windows share one pool, in blocks of one size."""

import dataclasses

import pytest

from tests.support.stepping import small_spec
from tokenway_worker.native.models.kv_layout import KvLayout


@pytest.mark.parametrize(
    ("pattern", "layers_per_block", "tables"),
    [
        ("F" * 32, 32, 1),
        ("W" * 32, 32, 1),
        ("WF" * 13, 13, 2),  # Gemma 2.
        ("WWWWWF" * 4 + "WW", 4, 7),  # Gemma 3 1B.
        ("WWWWWF" * 10 + "WW", 10, 7),  # Gemma 3 27B.
        ("F" * 28 + "W" * 8, 14, 3),
    ],
)
def test_each_layer_has_a_place_of_its_own_in_a_table_of_its_window(
    pattern, layers_per_block, tables
):
    kinds = {"F": small_spec().layers[0], "W": small_spec({"window": 8}).layers[0]}
    spec = dataclasses.replace(small_spec(), layers=tuple(kinds[kind] for kind in pattern))
    layout = KvLayout.of(spec)
    assert layout.layers_per_block == layers_per_block
    assert len(layout.windows) == tables
    assert len(set(layout.places)) == len(pattern)
    for layer, place in zip(spec.layers, layout.places, strict=True):
        assert layout.windows[place.table] == layer.attention.window
        assert place.layer < layers_per_block

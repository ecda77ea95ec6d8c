"""Qwen3.5: Qwen3-Next's layers, with a dense MLP."""

from dataclasses import replace

from tokenway_worker.native.models.config import Config
from tokenway_worker.native.models.families import common, qwen3_next
from tokenway_worker.native.models.spec import ModelSpec

NAMES = replace(
    qwen3_next.NAMES,
    # Some trainers save a fine-tune with its prefixes nested.
    renamed=(
        ("model.language_model.language_model.language_model.", "model."),
        ("model.language_model.", "model."),
    ),
    unused=(*qwen3_next.NAMES.unused, "model.visual.", "model.language_model.visual."),
)


def read(config: Config) -> ModelSpec:
    mlps = [common.read_mlp(config)] * common.read_layer_count(config)
    return replace(qwen3_next.read_hybrid(config, mlps), names=NAMES)

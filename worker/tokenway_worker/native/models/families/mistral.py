"""Mistral: Llama with one window on every layer."""

from dataclasses import replace

from tokenway_worker.native.models.config import Config
from tokenway_worker.native.models.families.common import read_attention, read_mlp, read_model
from tokenway_worker.native.models.spec import LayerSpec, ModelSpec


def read(config: Config) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096)
    attention = replace(read_attention(config), window=config.optional_count("sliding_window"))
    layer = LayerSpec(attention, read_mlp(config))
    return read_model(config, [layer] * config.count("num_hidden_layers"))

"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from dataclasses import replace

from tokenway_worker.native.models.config import Config
from tokenway_worker.native.models.families.common import read_attention, read_mlp, read_model
from tokenway_worker.native.models.spec import LayerSpec, ModelSpec


def read(config: Config) -> ModelSpec:
    attention = replace(read_attention(config), window=read_window(config), has_qkv_bias=True)
    layer = LayerSpec(attention, read_mlp(config))
    return read_model(config, [layer] * config.count("num_hidden_layers"))


def read_window(config: Config) -> int | None:
    if not config.flag("use_sliding_window"):
        return None
    return config.with_defaults(sliding_window=4096).optional_count("sliding_window")

"""Llama 2 and 3: the baseline, from which the other families state their differences."""

from dataclasses import replace

from tokenway_worker.native.models.config import Config
from tokenway_worker.native.models.families.common import read_attention, read_mlp, read_model
from tokenway_worker.native.models.spec import LayerSpec, ModelSpec


def read(config: Config) -> ModelSpec:
    has_bias = config.flag("attention_bias")
    attention = replace(read_attention(config), has_qkv_bias=has_bias, has_output_bias=has_bias)
    mlp = replace(read_mlp(config), has_bias=config.flag("mlp_bias"))
    return read_model(config, [LayerSpec(attention, mlp)] * config.count("num_hidden_layers"))

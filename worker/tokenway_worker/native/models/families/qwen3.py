"""Qwen3: Llama with a norm on each head of the queries and keys."""

from dataclasses import replace

from tokenway_worker.native.models.config import Config
from tokenway_worker.native.models.families import qwen2
from tokenway_worker.native.models.families.common import read_attention, read_mlp, read_model
from tokenway_worker.native.models.spec import LayerSpec, ModelSpec, QkNorm


def read(config: Config) -> ModelSpec:
    config = config.with_defaults(head_dim=128)
    attention = replace(
        read_attention(config),
        window=qwen2.read_window(config),
        qk_norm=QkNorm.EACH_HEAD,
        has_qkv_bias=config.flag("attention_bias"),
        has_output_bias=config.flag("attention_bias"),
    )
    layer = LayerSpec(attention, read_mlp(config))
    return read_model(config, [layer] * config.count("num_hidden_layers"))

"""GLM-4: norms on both sides of each branch, and RoPE on neighbours in half of each head."""

from dataclasses import replace

from tokenway_worker.native.models.config import Config
from tokenway_worker.native.models.families import common
from tokenway_worker.native.models.rope_config import read_rope, rope_settings
from tokenway_worker.native.models.spec import LayerSpec, ModelSpec, Norms, TensorNames

_NAMES = TensorNames(gate_up=("mlp.gate_up_proj",))
_NORMS = Norms(attention_output="post_self_attn_layernorm", mlp_output="post_mlp_layernorm")


def read(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=128, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5, attention_bias=True
    )
    rope = read_rope(rope_settings(config), common.read_head_dim(config))
    attention = common.read_attention(config, replace(rope, is_interleaved=True))
    attention = replace(attention, has_qkv_bias=config.flag("attention_bias"))
    layer = LayerSpec(attention, common.read_mlp(config), _NORMS)
    spec = common.read_model(config, [layer] * common.read_layer_count(config))
    return replace(spec, names=_NAMES)

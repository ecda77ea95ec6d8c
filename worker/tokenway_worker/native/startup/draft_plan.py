"""How a draft model will be served beside its target. It needs no torch."""

import contextlib
from collections.abc import Iterator, Mapping

from tokenway.errors import ConfigError
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.config.engine.speculation import SpeculativeConfig
from tokenway_worker.native.models.registry import read_spec
from tokenway_worker.native.startup.plan import ServingPlan, plan_serving

_GPU_POOL_BYTES = 2**31
"""The draft model's, where the target's KV pool takes all the room that is left."""
_SHARED_OPTIONS = (
    "block_size",
    "download_dir",
    "dtype",
    "enable_prefix_caching",
    "kernels",
    "load_format",
)


def plan_draft_model(config: Mapping[str, object], target: ServingPlan) -> ServingPlan:
    spec = read_spec(config)
    if spec.is_hybrid:
        raise ConfigError("a hybrid model cannot draft, since it cannot take a guess back")
    if spec.vocab_size != target.spec.vocab_size:
        raise ConfigError(
            f"its vocabulary has {spec.vocab_size} tokens and the served model's has "
            f"{target.spec.vocab_size}; choose a model with the same tokenizer"
        )
    return plan_serving(config, _draft_options(target, spec.max_positions), target.device)


def _draft_options(target: ServingPlan, max_positions: int) -> EngineOptions:
    shared = {name: getattr(target.options, name) for name in _SHARED_OPTIONS}
    own = {
        "max_model_len": min(target.max_length, max_positions),
        "max_num_batched_tokens": target.limits.max_tokens,
        "max_num_seqs": min(target.limits.max_sampled_rows, target.limits.max_tokens),
        "kv_cache_memory_bytes": target.pool_bytes // 2 if target.pool_bytes else _GPU_POOL_BYTES,
        "quantization": target.options.speculative_config.quantization,
        "speculative_config": SpeculativeConfig(method="none"),
    }
    return EngineOptions().model_copy(update=shared | own)


@contextlib.contextmanager
def blaming_the_draft_model() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"speculative_config.model: {error}") from None

"""Whether the native engine runs a model, and in how much memory. It needs no torch."""

import functools
from dataclasses import dataclass, field

from tokenway_common.config.engine.options import EngineOptions
from tokenway_worker.checkpoint import files
from tokenway_worker.native.models.registry import read_spec
from tokenway_worker.native.models.sizes import parameter_count
from tokenway_worker.native.pooling.checkpoint import is_pooling_model, read_pooling_model
from tokenway_worker.native.startup.draft_plan import blaming_the_draft_model, plan_draft_model
from tokenway_worker.native.startup.overrides import unused_overrides
from tokenway_worker.native.startup.plan import ServingPlan, plan_serving
from tokenway_worker.native.startup.pooling.plan import PoolingPlan, plan_pooling

_RUNTIME_BYTES = 2**29
"""Python with torch and the compiled kernels on a CPU, or the CUDA context on a GPU."""


@dataclass(frozen=True)
class ModelReport:
    """What a model needs. Where several GPUs share it, sizes in bytes are those on each."""

    family: str
    parameters: int
    dtype: str
    """With the format of quantized weights, and of the KV cache if it is another."""
    max_model_len: int
    longest_request: int
    """In tokens. It is below `max_model_len` if the KV pool cannot hold that."""
    weight_bytes: int
    kv_bytes_per_request: int
    """Of one request of `max_model_len`. With windows it is not in proportion to the length."""
    kv_pool_bytes: int
    """On a GPU whose pool takes all that is left, the room for that one request."""
    memory_bytes: int
    """An estimate of all that a worker needs in the device's memory, with its pool full."""
    generates: bool = True
    """False for a model that embeds or reranks."""
    recurrent_states: int = 0
    """In a hybrid model's pool, if its size is known. Each running request needs one."""
    unused_options: dict[str, str] = field(default_factory=dict)
    """Those that have no effect on this model, each with the reason."""


def inspect_model(model: str, options: EngineOptions, device: str) -> ModelReport:
    """Report on a model from its config alone. Raises the `ConfigError` that a worker would."""
    folder = files.locate(model, files.CONFIG_FILES, options.revision, options.download_dir)
    stored = files.read_model_config(folder, {})
    config = files.with_overrides(stored, options.hf_overrides)
    if is_pooling_model(folder, config, options):
        read_model = functools.partial(read_pooling_model, folder, options=options)
        unused = unused_overrides(stored, config, read_model)
        return _pooling_report(plan_pooling(folder, config, options, device), unused)
    plan = plan_serving(config, options, device)
    _check_draft_model(plan)
    return _serving_report(plan, unused_overrides(stored, config, read_spec))


def _check_draft_model(target: ServingPlan) -> None:
    """One on the Hub is left to the worker, which may have a token that this process lacks."""
    model = target.options.speculative_config.model
    if model and not files.is_on_the_hub(model):
        with blaming_the_draft_model():
            folder = files.locate(model, files.CONFIG_FILES)
            plan_draft_model(files.read_model_config(folder, {}), target)


def _serving_report(plan: ServingPlan, unused_options: dict[str, str]) -> ModelReport:
    pool_bytes = plan.pool_bytes or plan.request_bytes
    blocks = plan.blocks_in(pool_bytes)
    ranks = plan.ranks_per_device
    return ModelReport(
        family=plan.family,
        parameters=parameter_count(plan.spec),
        dtype=plan.precision,
        max_model_len=plan.max_length,
        longest_request=plan.limits.longest_sequence(blocks, plan.max_length),
        weight_bytes=ranks * plan.weight_bytes,
        kv_bytes_per_request=ranks * plan.request_bytes,
        kv_pool_bytes=ranks * pool_bytes,
        memory_bytes=ranks * (plan.weight_bytes + plan.working_bytes + pool_bytes + _RUNTIME_BYTES),
        recurrent_states=plan.limits_for(blocks).state_slots if plan.pool_bytes else 0,
        unused_options=unused_options,
    )


def _pooling_report(plan: PoolingPlan, unused_options: dict[str, str]) -> ModelReport:
    return ModelReport(
        family=plan.summary,
        parameters=plan.parameters,
        dtype=plan.dtype,
        max_model_len=plan.max_length,
        longest_request=plan.max_length,
        weight_bytes=plan.weight_bytes,
        kv_bytes_per_request=plan.pool_bytes,
        kv_pool_bytes=plan.pool_bytes,
        memory_bytes=plan.weight_bytes + plan.working_bytes + plan.pool_bytes + _RUNTIME_BYTES,
        generates=False,
        unused_options=unused_options,
    )

"""What decides the answers of a batch's own fleet, and so must stay the same between its runs."""

import json
from collections.abc import Sequence
from typing import Any

from tokenway_common.config.engine import peer_options
from tokenway_common.config.engine.sidecar import merge
from tokenway_tools.redaction import names_a_secret
from tokenway_tools.supervisor.plan import ModelPlan

# Both sets name what may change, so that a new field or option counts until it is listed.
_FREE_FIELDS = {
    "autoscaling",
    "env",  # Any variable may hold a secret.
    "max_ongoing_requests",
    "max_queued_requests",
    "python",
    "replicas",
    "resources",
}
_FREE_OPTIONS = {
    "block_size",
    "device",
    "download_dir",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_logprobs",
    "max_lora_rank",
    "max_loras",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_gpu_blocks_override",
    "num_threads",
    "scheduling_policy",
    "tensor_parallel_size",
    # Only other engines have these.
    "cpu_offload_gb",
    "data_parallel_size",
    "dp_size",
    "max_prefill_tokens",
    "max_total_tokens",
    "mem_fraction_static",
    "pipeline_parallel_size",
    "pp_size",
    "schedule_policy",
}


def answer_settings(plans: Sequence[ModelPlan]) -> bytes:
    """The models' part of a job's digest."""
    # Only among several models do the names decide which one answers a line.
    with_names = len(plans) > 1
    return json.dumps([_settings(plan, with_names) for plan in plans], sort_keys=True).encode()


def _settings(plan: ModelPlan, with_names: bool) -> dict[str, Any]:
    settings = plan.config.model_dump(mode="json", exclude=_FREE_FIELDS, exclude_defaults=True)
    settings["engine_args"] = {
        name: value
        for name, value in _options(plan).items()
        if name not in _FREE_OPTIONS and not names_a_secret(name)
    }
    if not with_names:
        settings.pop("name", None)
        settings["engine_args"].pop("served_model_name", None)
    return settings


def _options(plan: ModelPlan) -> dict[str, Any]:
    if plan.native:
        return plan.native.options.model_dump(mode="json", exclude_defaults=True)
    return dict(merge(plan.layers, peer_options.translate).values)

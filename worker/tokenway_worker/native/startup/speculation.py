"""From `speculative_config` to a speculator, with its draft model if it has one."""

import contextlib
from collections.abc import Iterator

import structlog

from tokenway.errors import ConfigError
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.config.engine.speculation import SpeculativeConfig
from tokenway_worker.checkpoint import files
from tokenway_worker.native.models.registry import read_spec
from tokenway_worker.native.scheduling.scheduler import Scheduler
from tokenway_worker.native.scheduling.states import least_slots_for_drafts
from tokenway_worker.native.speculation.draft_model import DraftModel
from tokenway_worker.native.speculation.drafter import Drafter
from tokenway_worker.native.speculation.matching import LONGEST_MATCH
from tokenway_worker.native.speculation.ngram import NgramDrafter
from tokenway_worker.native.speculation.prediction import PredictionDrafter
from tokenway_worker.native.speculation.speculator import (
    LEAST_CHANCE,
    MOST_DRAFT_TOKENS,
    Speculator,
)
from tokenway_worker.native.speculation.suffix import SuffixDrafter
from tokenway_worker.native.startup.devices import Backend
from tokenway_worker.native.startup.memory import require_room
from tokenway_worker.native.startup.plan import ServingPlan, plan_serving
from tokenway_worker.native.startup.runners import load_runner

log = structlog.get_logger()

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


def load_draft_model(target: ServingPlan, backend: Backend) -> DraftModel | None:
    """Load the draft model. It comes before the target, whose KV pool may take all memory."""
    config = target.options.speculative_config
    if config.model is None:
        return None
    download_dir = target.options.download_dir
    with _blaming_the_draft_model():
        folder = files.locate(config.model, files.TEXT_FILES, config.revision, download_dir)
        model_config = files.read_model_config(folder, {})
        spec = read_spec(model_config)
        if spec.is_hybrid:
            raise ConfigError("a hybrid model cannot draft, since it cannot take a guess back")
        if spec.vocab_size != target.spec.vocab_size:
            raise ConfigError(
                f"its vocabulary has {spec.vocab_size} tokens and the served model's has "
                f"{target.spec.vocab_size}; choose a model with the same tokenizer"
            )
        options = _draft_options(target, spec.max_positions)
        plan = plan_serving(model_config, options, target.device)
        require_room(plan, backend)
        if options.load_format != "dummy":
            files.download_weights(config.model, config.revision, download_dir)
        loaded = load_runner(folder, plan, backend)
    return DraftModel(loaded.runner, loaded.blocks, plan.limits)


def make_speculator(
    config: SpeculativeConfig, scheduler: Scheduler, model: DraftModel | None = None
) -> Speculator | None:
    limits = scheduler.limits
    if not limits.draft_rows:
        return None
    if 0 < limits.state_slots < least_slots_for_drafts(limits):
        cause = (
            f"drafts need a pool of {least_slots_for_drafts(limits)} recurrent states, and this "
            f"one holds {limits.state_slots}; raise kv_cache_memory_bytes"
        )
        if config.model_fields_set:
            raise ConfigError(f"speculative_config: {cause}")
        log.warning("speculation is off", cause=cause)
        return None
    least_chance = config.suffix_decoding_min_token_prob
    return Speculator(
        scheduler,
        _drafters(config),
        model,
        most_tokens=config.num_speculative_tokens or MOST_DRAFT_TOKENS,
        least_chance=LEAST_CHANCE if least_chance is None else least_chance,
    )


def _drafters(config: SpeculativeConfig) -> list[Drafter]:
    """The drafters that need no model. Of two equal matches, the earlier drafter's is taken."""
    drafters: list[Drafter] = [PredictionDrafter()]
    if config.method == "ngram":
        shortest = config.prompt_lookup_min or 1
        longest = config.prompt_lookup_max or max(shortest, LONGEST_MATCH)
        drafters.append(NgramDrafter(shortest, longest))
    if config.method == "suffix":
        suffix = SuffixDrafter(
            config.suffix_decoding_max_tree_depth,
            config.suffix_decoding_max_cached_requests,
            config.suffix_decoding_max_spec_factor,
        )
        drafters.append(suffix)
    return drafters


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
def _blaming_the_draft_model() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"speculative_config.model: {error}") from None

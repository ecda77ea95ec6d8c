"""From `speculative_config` to a speculator, with its draft model if it has one."""

from tokenway_common.config.engine.speculation import SpeculativeConfig
from tokenway_worker.checkpoint import files
from tokenway_worker.native.scheduling.scheduler import Scheduler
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
from tokenway_worker.native.startup.draft_plan import blaming_the_draft_model, plan_draft_model
from tokenway_worker.native.startup.memory import require_room
from tokenway_worker.native.startup.plan import ServingPlan
from tokenway_worker.native.startup.runners import load_runner


def load_draft_model(target: ServingPlan, backend: Backend) -> DraftModel | None:
    """Load the draft model. It comes before the target, whose KV pool may take all memory."""
    config = target.options.speculative_config
    if config.model is None:
        return None
    download_dir = target.options.download_dir
    with blaming_the_draft_model():
        folder = files.locate(config.model, files.TEXT_FILES, config.revision, download_dir)
        plan = plan_draft_model(files.read_model_config(folder, {}), target)
        require_room(plan, backend)
        if plan.options.load_format != "dummy":
            files.download_weights(config.model, config.revision, download_dir)
        loaded = load_runner(folder, plan, backend)
    return DraftModel(loaded.runner, loaded.blocks, plan.limits)


def make_speculator(
    config: SpeculativeConfig, scheduler: Scheduler, model: DraftModel | None = None
) -> Speculator | None:
    if not scheduler.limits.draft_rows:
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

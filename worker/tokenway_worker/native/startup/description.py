"""What a loaded engine tells routers about itself."""

import importlib.metadata

import structlog

from tokenway_common.link import worker_pb2 as link
from tokenway_worker.checkpoint.files import digest_of
from tokenway_worker.native.models.rope import LongRopeScaling
from tokenway_worker.native.startup.plan import ServingPlan
from tokenway_worker.native.startup.runners import LoadedRunner

log = structlog.get_logger()


def describe(
    loaded: LoadedRunner, plan: ServingPlan, weights_digest: str, drafts: bool
) -> link.Description:
    limits = plan.limits
    longest = limits.longest_sequence(loaded.blocks, plan.max_length)
    if longest < plan.max_length:
        log.warning(
            "the KV pool is smaller than max_model_len, so longer requests are refused",
            pool_tokens=longest,
            max_model_len=plan.max_length,
        )
    features = [link.FEATURE_PROMPT_LOGPROBS, link.FEATURE_LOGIT_BIAS, link.FEATURE_MIN_P]
    features += [link.FEATURE_ALLOWED_TOKEN_IDS, link.FEATURE_BAD_WORDS, link.FEATURE_PROMPT_RANKS]
    if drafts:
        features.append(link.FEATURE_PREDICTION)
    if plan.options.scheduling_policy == "priority":
        features.append(link.FEATURE_PRIORITY)
    arithmetic = loaded.runner.arithmetic()
    if _uses_long_factors(plan):
        arithmetic += ", LongRoPE's long factors"
    release = importlib.metadata.version("tokenway")
    return link.Description(
        engine=f"native, {plan.precision}, {arithmetic}",
        weights_digest=weights_digest,
        fingerprint=digest_of(
            weights_digest, plan.precision, limits.block_size, arithmetic, release
        ),
        vocab_size=plan.spec.vocab_size,
        max_model_len=plan.max_length,
        max_request_tokens=longest,
        max_logprobs=min(plan.options.max_logprobs, plan.spec.vocab_size),
        block_size=limits.block_size if limits.prefix_caching else 0,
        max_running=_max_running(plan, loaded.blocks),
        batch_invariant=loaded.runner.is_invariant,
        features=features,
    )


def _max_running(plan: ServingPlan, blocks: int) -> int:
    slots = plan.state_slots(blocks)
    if not 0 < slots < plan.limits.max_sequences:
        return plan.limits.max_sequences
    log.warning(
        "the pool has room for fewer recurrent states than max_num_seqs",
        states=slots,
        option_to_raise=plan.pool_option,
    )
    return slots


def _uses_long_factors(plan: ServingPlan) -> bool:
    """Whether LongRoPE switches, the one way in which `max_model_len` changes an answer."""
    scalings = [layer.attention.rope.scaling for layer in plan.spec.layers if layer.attention.rope]
    return any(
        isinstance(scaling, LongRopeScaling) and scaling.is_long(plan.max_length)
        for scaling in scalings
    )

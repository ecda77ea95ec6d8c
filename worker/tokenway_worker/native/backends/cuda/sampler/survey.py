"""The sampler's first kernel, which reads every logit once and summarises each segment."""

import triton
import triton.language as tl

from tokenway_worker.native.backends.cuda.kernels.chaining import await_inputs
from tokenway_worker.native.backends.cuda.sampler import shared
from tokenway_worker.native.backends.cuda.sampler.shared import INFINITY, SEGMENT

_EDITS_AT_ONCE = tl.constexpr(256)


@triton.jit
def _adjust(
    raw: tl.tensor,
    token: tl.tensor,
    adjusted: tl.tensor,
    inputs: tl.tensor,
    settings: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """Apply the mask and the edits to this program's tokens, and keep the result in `adjusted`."""
    exists = token < VOCABULARY.size
    mask = tl.load(settings + shared.MASK)
    words = inputs + tl.load(inputs + shared.MASKS_START) + mask * VOCABULARY.mask_words
    bits = tl.load(words + token // 32, token < tl.where(mask < 0, 0, VOCABULARY.size), -1)
    tl.store(adjusted + token, tl.where((bits >> (token % 32)) & 1 == 1, raw, -INFINITY), exists)
    tl.debug_barrier()  # An edit may fall to another thread than the one that stored its logit.

    ids = inputs + tl.load(inputs + shared.EDITS_START)
    count = tl.load(inputs + shared.EDIT_COUNT)
    end = tl.load(settings + shared.EDIT_END)
    for start in range(tl.load(settings + shared.EDIT_START), end, _EDITS_AT_ONCE):
        edit = start + tl.arange(0, _EDITS_AT_ONCE)
        edited = tl.load(ids + edit, edit < end, 0)
        owner = edited // (VOCABULARY.segments_at_once * SEGMENT)
        is_own = (edit < end) & (owner == tl.program_id(1))
        scale = tl.load(ids + count + edit, is_own, 0).to(tl.float32, bitcast=True)
        offset = tl.load(ids + 2 * count + edit, is_own, 0).to(tl.float32, bitcast=True)
        logit = tl.load(adjusted + edited, is_own, 0.0)
        scaled = tl.where(logit > 0, tl.div_rn(logit, scale), logit * scale)
        tl.store(adjusted + edited, scaled + offset, is_own)
    tl.debug_barrier()
    return tl.load(adjusted + token, exists, -INFINITY)


@triton.jit
def survey_kernel(
    logits: tl.tensor,
    adjusted: tl.tensor,
    inputs: tl.tensor,
    summaries: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(inputs + shared.LIVE_ROWS):
        return
    settings = inputs + shared.HEADER_WORDS + row * shared.ROW_WORDS
    first_segment = tl.program_id(1) * VOCABULARY.segments_at_once
    segment = first_segment + tl.arange(0, VOCABULARY.segments_at_once)
    token = segment[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    exists = token < VOCABULARY.size
    stride = VOCABULARY.padded_segments
    summary = summaries + row * shared.SUMMARY_FIELDS * stride + segment

    logit = tl.load(logits + row * VOCABULARY.size + token, exists, -INFINITY)
    raw_peak = tl.max(logit, 1)
    is_finite = tl.abs(logit) < INFINITY
    raw_weight = tl.where(is_finite, tl.exp(logit - raw_peak[:, None]), float("nan"))
    tl.store(summary + shared.RAW_PEAK * stride, raw_peak)
    tl.store(summary + shared.RAW_MASS * stride, tl.sum(tl.where(exists, raw_weight, 0.0), 1))

    if shared.is_adjusted(settings):
        logit = _adjust(
            logit, token, adjusted + row * VOCABULARY.size, inputs, settings, VOCABULARY
        )
    peak = tl.max(logit, 1)
    tl.store(summary + shared.PEAK * stride, peak)
    temperature = shared.load_float(settings + shared.TEMPERATURE)
    score = logit
    if temperature > 0:
        weight = shared.weight_of(logit, peak[:, None], temperature)
        tl.store(summary + shared.MASS * stride, tl.sum(weight, 1))
        score = weight / shared.noise_of(token, settings)
    best_score = tl.max(score, 1)
    best_token = tl.min(tl.where(score == best_score[:, None], token, VOCABULARY.size - 1), 1)
    tl.store(summary + shared.BEST_SCORE * stride, best_score)
    tl.store(summary + shared.BEST_TOKEN * stride, best_token.to(tl.float32, bitcast=True))

"""What makes a job valid. The router checks it, and the worker checks it again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenway.errors import Reason, context_exceeded, invalid, unsupported
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import limits
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.pooling_rules import check_pooling_job


class _Range(NamedTuple):
    lowest: float
    highest: float


GREEDY_BELOW = 1e-5
NEUTRAL_SAMPLING = pb.Sampling(
    temperature=1,
    top_p=1,
    top_k=0,
    min_p=0,
    repetition_penalty=1,
    presence_penalty=0,
    frequency_penalty=0,
)
# For llguidance. Given free rein, a small model can fill its whole answer with white space.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_RANGES = {
    "temperature": _Range(0, 100),
    "top_p": _Range(0, 1),
    "top_k": _Range(-1, 2**31 - 1),
    "min_p": _Range(0, 1),
    "repetition_penalty": _Range(0.01, 100),
    "presence_penalty": _Range(-2, 2),
    "frequency_penalty": _Range(-2, 2),
}
_FIELD_OF_FEATURE = {
    link.FEATURE_PRIORITY: "priority",
    link.FEATURE_PROMPT_LOGPROBS: "prompt_logprobs",
    link.FEATURE_CONSTRAINT: "constraint",
    link.FEATURE_CONSTRAINT_RESUME: "resume",
    link.FEATURE_LOGIT_BIAS: "logit_bias",
    link.FEATURE_MIN_P: "min_p",
    link.FEATURE_PREDICTION: "prediction",
    link.FEATURE_ALLOWED_TOKEN_IDS: "allowed_token_ids",
    link.FEATURE_BAD_WORDS: "bad_words",
    link.FEATURE_ADAPTERS: "adapter",
    link.FEATURE_PROMPT_RANKS: "prompt_ranks",
}


def check_job(job: link.Job, worker: link.Description) -> None:
    """Raise INVALID_ARGUMENT, naming the field, unless this worker can run this job.

    The length of each list is checked before any of its entries is read.
    """
    if job.HasField("pooling") or worker.task:
        check_pooling_job(job, worker)
        check_token_ids("input", job.prompt_ids, worker.vocab_size)
        _check_features(job, worker)
        return
    check_prompt_length(len(job.prompt_ids), worker.max_model_len)
    _check_lengths(job, worker)
    check_count("logit_bias", len(job.sampling.logit_bias), limits.LOGIT_BIASES)
    check_count("stop_token_ids", len(job.stop_token_ids), limits.JOB_STOP_TOKEN_IDS)
    check_token_ids("token_ids", job.prompt_ids, worker.vocab_size)
    check_token_ids("resume.token_ids", job.generated_ids, worker.vocab_size)
    check_token_ids("logit_bias", list(job.sampling.logit_bias), worker.vocab_size)
    check_token_ids("stop_token_ids", job.stop_token_ids, worker.vocab_size)
    _check_token_lists(job, worker.vocab_size)
    _check_sampling(job.sampling)
    _check_range("logprobs", job.logprobs, 0, worker.max_logprobs)
    _check_range("prompt_logprobs", job.prompt_logprobs, 0, worker.max_logprobs)
    if job.constraint.ByteSize() > limits.CONSTRAINT_BYTES:
        raise invalid(
            f"constraint is larger than {limits.CONSTRAINT_BYTES} bytes",
            field="constraint",
            reason=Reason.TOO_LARGE,
        )
    _check_features(job, worker)


def features_needed(job: link.Job) -> frozenset[link.Feature]:
    """What an engine must offer to run this job."""
    has_constraint = job.HasField("constraint")
    uses = {
        link.FEATURE_PRIORITY: job.priority != 0,
        link.FEATURE_PROMPT_LOGPROBS: job.HasField("prompt_logprobs"),
        link.FEATURE_CONSTRAINT: has_constraint,
        link.FEATURE_CONSTRAINT_RESUME: has_constraint and len(job.generated_ids) > 0,
        link.FEATURE_LOGIT_BIAS: len(job.sampling.logit_bias) > 0,
        link.FEATURE_MIN_P: job.sampling.min_p != 0,
        link.FEATURE_PREDICTION: len(job.prediction_ids) > 0,
        link.FEATURE_ALLOWED_TOKEN_IDS: len(job.allowed_token_ids) > 0,
        link.FEATURE_BAD_WORDS: len(job.bad_words) > 0,
        link.FEATURE_ADAPTERS: job.HasField("adapter"),
        link.FEATURE_PROMPT_RANKS: job.prompt_ranks,
    }
    return frozenset(feature for feature, is_used in uses.items() if is_used)


def check_prompt_length(length: int, max_model_len: int) -> None:
    if length == 0:
        raise invalid("prompt is empty", field="prompt")
    if length >= max_model_len:
        raise context_exceeded(
            f"prompt has {length} tokens, which leaves no room in the model's context of "
            f"{max_model_len} (max_model_len)",
            field="prompt",
        )


def check_token_ids(name: str, token_ids: Sequence[int], vocab_size: int) -> None:
    if token_ids:
        listed = token_ids[:]  # A message makes its numbers anew for each pass over them.
        _check_range(name, min(listed), 0, vocab_size - 1)
        _check_range(name, max(listed), 0, vocab_size - 1)


def check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise invalid(
            f"{name} has {count} entries; the limit is {limit}", field=name, reason=Reason.TOO_LARGE
        )


def _check_features(job: link.Job, worker: link.Description) -> None:
    if missing := features_needed(job).difference(worker.features):
        field = _FIELD_OF_FEATURE[min(missing)]
        what = "resume with a constraint" if field == "resume" else field
        cause = f"{what} is not supported by this model's engine ({worker.engine})"
        raise unsupported(cause, field=field)


def _check_token_lists(job: link.Job, vocab_size: int) -> None:
    check_count("prediction", len(job.prediction_ids), limits.TOKEN_IDS)
    check_count("allowed_token_ids", len(job.allowed_token_ids), limits.TOKEN_IDS)
    check_count("bad_words", len(job.bad_words), limits.JOB_BAD_WORDS)
    check_token_ids("prediction", job.prediction_ids, vocab_size)
    check_token_ids("allowed_token_ids", job.allowed_token_ids, vocab_size)
    for word in job.bad_words:
        if not 1 <= len(word.ids) <= limits.BAD_WORD_TOKENS:
            cause = f"each of bad_words must have 1 to {limits.BAD_WORD_TOKENS} tokens"
            raise invalid(cause, field="bad_words")
        check_token_ids("bad_words", word.ids, vocab_size)
    if len({word.ids[-1] for word in job.bad_words}) >= vocab_size:
        raise invalid("bad_words could forbid every token of the vocabulary", field="bad_words")


def _check_sampling(sampling: pb.Sampling) -> None:
    for name, allowed in _RANGES.items():
        _check_range(name, getattr(sampling, name), allowed.lowest, allowed.highest)
    if sampling.top_p == 0:
        raise invalid("top_p must be above 0", field="top_p")
    for bias in sampling.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)


def _check_lengths(job: link.Job, worker: link.Description) -> None:
    prompt_tokens = len(job.prompt_ids)
    room = worker.max_model_len - prompt_tokens
    if job.max_tokens > room:
        raise context_exceeded(
            f"max_tokens is {job.max_tokens}, but a prompt of {prompt_tokens} tokens leaves "
            f"{room} in the model's context of {worker.max_model_len} (max_model_len)",
            field="max_tokens",
        )
    fewest = 0 if job.HasField("prompt_logprobs") else 1
    _check_range("max_tokens", job.max_tokens, fewest, room)
    _check_range("min_tokens", job.min_tokens, 0, job.max_tokens)
    check_count("resume.token_ids", len(job.generated_ids), job.max_tokens)
    needed = prompt_tokens + job.max_tokens
    if needed > worker.max_request_tokens:
        raise context_exceeded(
            f"the prompt and max_tokens need {needed} tokens, but the worker's KV pool holds "
            f"{worker.max_request_tokens}; ask for fewer, or raise kv_cache_memory_bytes",
            field="max_tokens" if prompt_tokens < worker.max_request_tokens else "prompt",
        )


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise invalid(f"{name} must be from {low} to {high}, not {value}", field=name)

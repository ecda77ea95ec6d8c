"""From a client's request to a job that a worker can run. Nothing else can be dispatched."""

import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass

from tokenway.errors import Reason, invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import limits
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import check_count, check_job
from tokenway_common.link.pooling_rules import check_task
from tokenway_router.access.tenants import Tenant
from tokenway_router.models.version import ModelVersion
from tokenway_router.requests.encoding import (
    add_prompt,
    bad_word_ids,
    encode_prompt,
    prediction_ids,
    prompt_text,
)
from tokenway_router.requests.seeds import SEED_BITS
from tokenway_router.text.answer_shape import (
    AnswerShape,
    chat_shape,
    first_release_shape,
    plain_shape,
)

_CACHE_SALT_BYTES = 1024
_BAD_WORD_LENGTH = 256
# What takes as long as this many bytes of text.
_BYTES_PER_MESSAGE = 256
_BYTES_PER_RESUMED_TOKEN = 8


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request with nothing left to default. Its choices differ only in `job` and `state`."""

    model: ModelVersion
    job: link.Job
    state: link.ResumeState
    stops: list[str]
    is_chat: bool
    shape: AnswerShape
    prediction_ids: list[int]
    keeps_special_tokens: bool
    includes_stop_text: bool


def check_sizes(request: pb.GenerateRequest | pb.TokenizeRequest) -> None:
    """The refusals that cost nothing, before any work is done."""
    kind = request.WhichOneof("input")
    if kind is None:
        raise invalid("the request has no input: set prompt, token_ids or chat")
    if kind == "chat":
        _check_chat_counts(request.chat)
    _check_bytes(kind, len(request.prompt.encode()) + request.chat.ByteSize(), limits.INPUT_BYTES)
    if isinstance(request, pb.TokenizeRequest):
        return
    check_request_id(request.request_id)
    check_count("token_ids", len(request.token_ids.ids), limits.TOKEN_IDS)
    check_count("resume.token_ids", len(request.resume.token_ids), limits.TOKEN_IDS)
    check_count("logit_bias", len(request.sampling.logit_bias), limits.LOGIT_BIASES)
    check_count("stop", len(request.stopping.stop), limits.STOP_TEXTS)
    check_count("stop_token_ids", len(request.stopping.stop_token_ids), limits.STOP_TOKEN_IDS)
    if not all(0 < len(stop) <= limits.STOP_TEXT_LENGTH for stop in request.stopping.stop):
        raise invalid(
            f"each stop must have 1 to {limits.STOP_TEXT_LENGTH} characters", field="stop"
        )
    _check_bytes("prediction", len(request.prediction.encode()), limits.INPUT_BYTES)
    _check_bytes("cache_salt", len(request.cache_salt.encode()), _CACHE_SALT_BYTES)
    check_count("allowed_token_ids", len(request.allowed_token_ids), limits.TOKEN_IDS)
    check_count("bad_words", len(request.bad_words), limits.BAD_WORDS)
    if not all(0 < len(word) <= _BAD_WORD_LENGTH for word in request.bad_words):
        raise invalid(
            f"each of bad_words must have 1 to {_BAD_WORD_LENGTH} characters", field="bad_words"
        )
    if request.HasField("constraint"):
        check_count(
            "constraint.choice", len(request.constraint.choice.options), limits.CHOICE_OPTIONS
        )
        _check_bytes("constraint", request.constraint.ByteSize(), limits.CONSTRAINT_BYTES)


def check_request_id(request_id: str) -> None:
    if len(request_id.encode()) > limits.REQUEST_ID_BYTES:
        raise invalid(
            f"request_id is longer than {limits.REQUEST_ID_BYTES} bytes", field="request_id"
        )


def work_size(request: pb.GenerateRequest | pb.TokenizeRequest) -> int:
    """The bytes of text that take about as long to prepare as this request."""
    size = request.ByteSize()
    for message in request.chat.messages:
        size += _BYTES_PER_MESSAGE * (1 + len(message.tool_calls))
    if isinstance(request, pb.GenerateRequest):
        size += _BYTES_PER_RESUMED_TOKEN * len(request.resume.token_ids)
    return size


def tokenize(request: pb.TokenizeRequest, model: ModelVersion) -> pb.TokenizeResponse:
    text = prompt_text(request, model, int(time.time()))
    ids = encode_prompt(text, request, model)
    return pb.TokenizeResponse(token_ids=ids, max_model_len=model.limits.max_model_len)


def prepare(
    request: pb.GenerateRequest, model: ModelVersion, tenant: Tenant, state: link.ResumeState | None
) -> Prepared:
    """Turn a request into a job with nothing left to default.

    `state` is that of the answer to resume. Call this off the event loop.
    """
    check_task(pb.TASK_UNSPECIFIED, model.limits.task)
    now = state.template_time if state else int(time.time())
    job = _new_job(request, model, tenant)
    text = prompt_text(request, model, now)
    add_prompt(job, text, request, model)
    shape = _shape(request, model, text, state)

    digest = hashlib.sha256(pb.TokenIds(ids=job.prompt_ids).SerializeToString()).digest()[:8]
    if state is None:
        state = _new_state(request, model, len(job.prompt_ids))
        state.template_time = now
        state.prompt_digest = digest
    elif state.prompt_digest != digest:
        raise invalid(
            "resume.state belongs to another prompt; send the same request again",
            field="resume.state",
        )
    job.sampling.CopyFrom(state.sampling)
    job.sampling.logit_bias.update(request.sampling.logit_bias)
    job.max_tokens = state.max_tokens

    if shape.constraint is not None:
        if request.stopping.ignore_eos:
            raise invalid(
                "ignore_eos cannot be combined with a constraint, which ends the answer",
                field="ignore_eos",
            )
        job.constraint.CopyFrom(shape.constraint)
    stops = list(dict.fromkeys([*request.stopping.stop, *model.config.stop]))
    job.stop_token_ids.extend(_stop_ids(request, model, stops, shape))
    job.bad_words.extend(bad_word_ids(request, model))
    check_job(job, model.limits)
    return Prepared(
        model=model,
        job=job,
        state=state,
        stops=stops,
        is_chat=request.HasField("chat"),
        shape=shape,
        prediction_ids=prediction_ids(request, model),
        keeps_special_tokens=request.keep_special_tokens,
        includes_stop_text=request.stopping.include_stop_text,
    )


def _check_chat_counts(chat: pb.Chat) -> None:
    check_count("messages", len(chat.messages), limits.CHAT_MESSAGES)
    check_count("tools", len(chat.tools), limits.TOOLS)
    check_count("tool_choice.allowed", len(chat.tool_choice.allowed), limits.TOOLS)
    for index, message in enumerate(chat.messages):
        check_count(
            f"messages[{index}].tool_calls", len(message.tool_calls), limits.CALLS_PER_MESSAGE
        )


def _check_bytes(field: str, size: int, limit: int) -> None:
    if size > limit:
        message = f"{field} is larger than the limit of {limit} bytes"
        raise invalid(message, field=field, reason=Reason.TOO_LARGE)


def _new_job(request: pb.GenerateRequest, model: ModelVersion, tenant: Tenant) -> link.Job:
    job = link.Job(
        generated_ids=request.resume.token_ids,
        min_tokens=request.stopping.min_tokens,
        priority=request.priority,
        tenant=tenant.name,
        cache_salt=_cache_salt(tenant, request.cache_salt),
        allowed_token_ids=request.allowed_token_ids,
        unseeded=not request.sampling.HasField("seed"),
        adapter=model.adapter,
    )
    if request.HasField("logprobs"):
        job.logprobs = request.logprobs
    if request.prompt_ranks and not request.HasField("prompt_logprobs"):
        raise invalid("prompt_ranks needs prompt_logprobs", field="prompt_ranks")
    if request.HasField("prompt_logprobs") and not request.resume.token_ids:
        job.prompt_logprobs = request.prompt_logprobs
        # HTTP always asks for ranks, so a model whose engine has none still gives its logprobs.
        has_ranks = link.FEATURE_PROMPT_RANKS in model.limits.features
        job.prompt_ranks = request.prompt_ranks and has_ranks
    return job


def _cache_salt(tenant: Tenant, salt: str) -> bytes:
    """The salt of a job's cached blocks.

    A caller's salt divides its tenant's cache, and cannot reach another tenant's.
    """
    if not salt:
        return tenant.cache_salt
    return hmac.digest(tenant.cache_salt, salt.encode(), "sha256")


def _shape(
    request: pb.GenerateRequest, model: ModelVersion, prompt: str, state: link.ResumeState | None
) -> AnswerShape:
    constraint = _constraint(request)
    if not request.HasField("chat"):
        return plain_shape(constraint)
    is_forced = request.chat.tool_choice.mode == pb.TOOL_MODE_REQUIRED
    if state and not state.version and (is_forced or constraint is not None):
        return first_release_shape(model.text, request.chat, constraint)
    return chat_shape(model.text, request.chat, prompt, constraint)


def _constraint(request: pb.GenerateRequest) -> pb.Constraint | None:
    if not request.HasField("constraint"):
        return None
    kind = request.constraint.WhichOneof("kind")
    if kind is None:
        raise invalid(
            "constraint is empty: set json_schema, regex, grammar or choice", field="constraint"
        )
    if kind == "choice" and not request.constraint.choice.options:
        raise invalid("constraint.choice needs at least one option", field="constraint.choice")
    return request.constraint


def _new_state(
    request: pb.GenerateRequest, model: ModelVersion, prompt_tokens: int
) -> link.ResumeState:
    sampling = model.default_sampling()
    sampling.seed = secrets.randbits(SEED_BITS)
    sampling.MergeFrom(request.sampling)
    sampling.ClearField("logit_bias")
    if sampling.top_p == 0 and sampling.top_k >= -1:  # Engines refuse a top_p of 0.
        sampling.top_p = 1
        sampling.top_k = 1
    return link.ResumeState(
        model=model.served_name,
        version=model.id,
        weights_digest=model.limits.weights_digest,
        sampling=sampling,
        max_tokens=_max_tokens(request.stopping, model, prompt_tokens),
        reproducible=True,
    )


def _max_tokens(stopping: pb.Stopping, model: ModelVersion, prompt_tokens: int) -> int:
    room = max(1, model.limits.max_request_tokens - prompt_tokens)
    if not stopping.HasField("max_tokens"):
        default = model.config.sampling.max_new_tokens or model.text.default_max_tokens or room
        return min(room, max(default, stopping.min_tokens))
    if stopping.fit_max_tokens:
        return min(room, stopping.max_tokens)
    return stopping.max_tokens


def _stop_ids(
    request: pb.GenerateRequest, model: ModelVersion, stops: list[str], shape: AnswerShape
) -> list[int]:
    # A special token has no text in an answer, so it stops by its id.
    spellings = list(stops)
    model_ids: set[int] = set()
    if not request.stopping.ignore_eos:
        model_ids.update(model.text.eos_token_ids)
        spellings += shape.format.end_tags if shape.format else ()
    special_ids = model.text.vocabulary.special_ids
    model_ids.update(special_ids[each] for each in spellings if each in special_ids)
    # A fine-tune's tokenizer may have tokens that its weights do not.
    possible = {token_id for token_id in model_ids if token_id < model.limits.vocab_size}
    return sorted(possible.union(request.stopping.stop_token_ids))

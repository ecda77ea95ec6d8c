"""From a client's request to a job that a worker can run. Nothing else can be dispatched."""

import hashlib
import secrets
import time
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from tokenway.errors import Reason, invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import limits
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import (
    check_count,
    check_job,
    check_prompt_length,
)
from tokenway_router.access.tenants import Tenant
from tokenway_router.models.version import ModelVersion
from tokenway_router.text.formats.reasoning import OPEN_TAG
from tokenway_router.text.formats.tool_calls import forcing_grammar

_LAST_TEMPLATE_TIME = 2**36
_BYTES_PER_MESSAGE = 256


@dataclass(frozen=True, slots=True)
class Prepared:
    model: ModelVersion
    job: link.Job
    state: link.ResumeState
    stops: list[str]
    is_chat: bool
    reasoning: str | None
    """"open" if the prompt has opened a `<think>` section, "possible" if the answer may."""
    tool_names: frozenset[str]
    """The tools whose calls are to be parsed."""
    single_call: bool


def check_sizes(request: pb.GenerateRequest | pb.TokenizeRequest) -> None:
    """The refusals that cost nothing, before any work is done."""
    kind = request.WhichOneof("input")
    if kind is None:
        raise invalid("the request has no input: set prompt, token_ids or chat")
    check_count("messages", len(request.chat.messages), limits.CHAT_MESSAGES)
    check_count("tools", len(request.chat.tools), limits.TOOLS)
    if max(len(request.prompt.encode()), request.chat.ByteSize()) > limits.INPUT_BYTES:
        raise invalid(
            f"{kind} is larger than the limit of {limits.INPUT_BYTES} bytes",
            field=kind,
            reason=Reason.TOO_LARGE,
        )
    if isinstance(request, pb.TokenizeRequest):
        return
    if len(request.request_id.encode()) > limits.REQUEST_ID_BYTES:
        raise invalid(
            f"request_id is longer than {limits.REQUEST_ID_BYTES} bytes", field="request_id"
        )
    check_count("token_ids", len(request.token_ids.ids), limits.TOKEN_IDS)
    check_count("resume.token_ids", len(request.resume.token_ids), limits.TOKEN_IDS)
    check_count("stop", len(request.stopping.stop), limits.STOP_TEXTS)
    check_count("stop_token_ids", len(request.stopping.stop_token_ids), limits.STOP_TOKEN_IDS)
    if not all(0 < len(stop) <= limits.STOP_TEXT_LENGTH for stop in request.stopping.stop):
        raise invalid(
            f"each stop must have 1 to {limits.STOP_TEXT_LENGTH} characters", field="stop"
        )


def work_size(request: pb.GenerateRequest | pb.TokenizeRequest) -> int:
    """The bytes of text that take about as long to prepare as this request."""
    return request.ByteSize() + _BYTES_PER_MESSAGE * len(request.chat.messages)


def tokenize(request: pb.TokenizeRequest, model: ModelVersion) -> pb.TokenizeResponse:
    text, style, is_chat = model.text, model.config.prompt_format, request.HasField("chat")
    source = text.render(request.chat, style, int(time.time())) if is_chat else request.prompt
    if request.HasField("add_special_tokens"):
        ids = text.encode(source, request.add_special_tokens)
    else:
        ids = text.encode_chat(source, style, None) if is_chat else text.encode(source, True)
    return pb.TokenizeResponse(token_ids=ids, max_model_len=model.limits.max_model_len)


def read_resume_state(request: pb.GenerateRequest) -> link.ResumeState | None:
    if not request.HasField("resume"):
        return None
    try:
        state = link.ResumeState.FromString(request.resume.state)
    except DecodeError:
        state = link.ResumeState()
    if not (state.weights_digest and 0 <= state.template_time < _LAST_TEMPLATE_TIME):
        raise invalid("resume.state is not one that a router has given out", field="resume.state")
    return state


def prepare(
    request: pb.GenerateRequest, model: ModelVersion, tenant: Tenant, state: link.ResumeState | None
) -> Prepared:
    now = state.template_time if state else int(time.time())
    job = link.Job(
        generated_ids=request.resume.token_ids,
        min_tokens=request.stopping.min_tokens,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        priority=request.priority,
        tenant=tenant.name,
        cache_salt=tenant.cache_salt,
        unseeded=not request.sampling.HasField("seed"),
    )
    if request.HasField("prompt_logprobs") and not request.resume.token_ids:
        job.prompt_logprobs = request.prompt_logprobs
    rendered = _add_prompt(job, request, model, now)
    digest = hashlib.sha256(pb.TokenIds(ids=job.prompt_ids).SerializeToString()).digest()[:8]
    if state is None:
        state = _new_state(request, model, len(job.prompt_ids))
        state.template_time, state.prompt_digest = now, digest
    elif state.prompt_digest != digest:
        raise invalid(
            "resume.state belongs to another prompt; send the same request again",
            field="resume.state",
        )
    job.sampling.CopyFrom(state.sampling)
    job.sampling.logit_bias.update(request.sampling.logit_bias)
    job.max_tokens = state.max_tokens
    _add_constraint(job, request)
    stops = _add_stops(job, request, model)
    check_job(job, model.limits)

    chat, reasoning = request.chat, None
    if request.HasField("chat") and model.text.templates.has_reasoning:
        reasoning = "open" if rendered.rstrip().endswith(OPEN_TAG) else "possible"
    parses_tools = chat.tool_choice.mode != pb.TOOL_MODE_NONE and not request.HasField("constraint")
    return Prepared(
        model,
        job,
        state,
        stops,
        is_chat=request.HasField("chat"),
        reasoning=None if job.HasField("constraint") else reasoning,
        tool_names=frozenset(tool.name for tool in chat.tools if parses_tools),
        single_call=chat.tool_choice.single_call,
    )


def _add_prompt(job: link.Job, request: pb.GenerateRequest, model: ModelVersion, now: int) -> str:
    """Returns the text of a chat."""
    context, style, rendered = model.limits.max_model_len, model.config.prompt_format, ""
    if request.HasField("chat"):
        rendered = model.text.render(request.chat, style, now)
        job.prompt_ids.extend(model.text.encode_chat(rendered, style, context))
    elif request.prompt:
        job.prompt_ids.extend(model.text.encode(request.prompt, True, context))
    else:
        job.prompt_ids.MergeFrom(request.token_ids.ids)
    check_prompt_length(len(job.prompt_ids), context)
    return rendered


def _new_state(request: pb.GenerateRequest, model: ModelVersion, prompt: int) -> link.ResumeState:
    sampling = model.default_sampling()
    sampling.seed = secrets.randbits(53)
    sampling.MergeFrom(request.sampling)
    sampling.ClearField("logit_bias")
    max_tokens = request.stopping.max_tokens
    if not request.stopping.HasField("max_tokens"):
        room = max(1, model.limits.max_request_tokens - prompt)
        default = model.config.sampling.max_new_tokens or model.text.default_max_tokens or room
        max_tokens = min(room, max(default, request.stopping.min_tokens))
    return link.ResumeState(
        model=model.name,
        weights_digest=model.limits.weights_digest,
        sampling=sampling,
        max_tokens=max_tokens,
        reproducible=True,
    )


def _add_constraint(job: link.Job, request: pb.GenerateRequest) -> None:
    choice = request.chat.tool_choice
    if request.HasField("constraint"):
        if request.constraint.WhichOneof("kind") is None:
            raise invalid(
                "constraint is empty: set json_schema, regex, grammar or choice", field="constraint"
            )
        if choice.mode == pb.TOOL_MODE_REQUIRED:
            raise invalid(
                "a constraint cannot be combined with a tool_choice that forces a call",
                field="constraint",
            )
        job.constraint.CopyFrom(request.constraint)
    elif choice.mode == pb.TOOL_MODE_REQUIRED:
        tools = [tool for tool in request.chat.tools if choice.name in ("", tool.name)]
        job.constraint.grammar = forcing_grammar(tools)
    if job.HasField("constraint") and request.stopping.ignore_eos:
        raise invalid(
            "ignore_eos cannot be combined with a constraint, which ends the answer",
            field="ignore_eos",
        )


def _add_stops(job: link.Job, request: pb.GenerateRequest, model: ModelVersion) -> list[str]:
    """Returns the stop texts. Special tokens have no text in an answer, so they stop by id."""
    special_ids = model.text.vocabulary.special_ids
    stops = list(dict.fromkeys([*request.stopping.stop, *model.config.stop]))
    stop_ids = {*request.stopping.stop_token_ids}
    stop_ids.update(special_ids[stop] for stop in stops if stop in special_ids)
    if not request.stopping.ignore_eos:
        stop_ids |= model.text.eos_token_ids
    job.stop_token_ids.extend(sorted(stop_ids))
    return stops

"""Reading a resume's state, and making sure that it repeats the request that it continues."""

import hashlib

from google.protobuf.message import DecodeError

from tokenway.errors import TokenwayError, invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_router.models.catalog import Catalog

_LAST_TEMPLATE_TIME = 2**36


def read_resume_state(request: pb.GenerateRequest) -> link.ResumeState | None:
    if not request.HasField("resume"):
        return None
    try:
        state = link.ResumeState.FromString(request.resume.state)
    except DecodeError:
        state = link.ResumeState()
    is_sound = state.weights_digest and not state.sampling.logit_bias
    if not (is_sound and 0 <= state.template_time < _LAST_TEMPLATE_TIME):
        raise invalid("resume.state is not one that a router has given out", field="resume.state")
    return state


def settings_digest(request: pb.GenerateRequest) -> bytes:
    """A digest of what decides an answer, but for the prompt and seed, which the state holds."""
    sampling = pb.Sampling()
    sampling.CopyFrom(request.sampling)
    sampling.ClearField("seed")
    sampling.ClearField("logit_bias")  # Protobuf does not fix the order of a map.
    parts = (sampling, request.stopping, request.constraint, request.chat.tool_choice)
    content = [part.SerializeToString() for part in parts]
    # Without these, the digest is the one that every release computes.
    if request.allowed_token_ids or request.bad_words or request.keep_special_tokens:
        edits = pb.GenerateRequest(
            allowed_token_ids=request.allowed_token_ids,
            bad_words=request.bad_words,
            keep_special_tokens=request.keep_special_tokens,
        )
        content.append(edits.SerializeToString())
    biases = sorted(request.sampling.logit_bias.items())
    return hashlib.sha256(repr((content, biases)).encode()).digest()[:8]


def version_to_resume(asked: str, state: link.ResumeState, catalog: Catalog) -> str:
    """The version that the state or the request names. Raises if they name different ones."""
    if not asked:
        return state.version
    named = catalog.parse(asked)
    resumed = catalog.parse(state.model)
    if named is None or resumed is None or named.name != resumed.name:
        raise _differs("another model", field="model")
    if named.adapter != resumed.adapter:
        raise _differs("another adapter", field="model")
    if named.version and state.version and named.version != state.version:
        raise _differs("another version", field="model")
    return state.version or named.version


def check_same_settings(request: pb.GenerateRequest, state: link.ResumeState) -> None:
    """Refuse a resume whose settings are not those that the answer began with.

    The states of earlier releases have no digest, so only some changes show in them.
    """
    stopping = request.stopping
    # The state holds a `max_tokens` as it was fitted, and then only the digest can tell.
    has_exact_limit = stopping.HasField("max_tokens") and not stopping.fit_max_tokens
    if has_exact_limit and stopping.max_tokens != state.max_tokens:
        raise _differs("another max_tokens", field="max_tokens")
    if request.sampling.HasField("seed") and request.sampling.seed != state.sampling.seed:
        raise _differs("another seed", field="seed")
    if state.request_digest and state.request_digest != settings_digest(request):
        raise _differs("other sampling, stops or constraints", field="resume.state")


def _differs(what: str, field: str) -> TokenwayError:
    message = f"resume.state belongs to a request with {what}; send the same request again"
    return invalid(message, field=field)

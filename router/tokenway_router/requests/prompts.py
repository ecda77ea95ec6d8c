"""Preparing all the prompts of one submission for one version, on a thread where that pays."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenway.errors import unsupported
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_router.access.tenants import Tenant
from tokenway_router.models.version import ModelVersion
from tokenway_router.placement.needs import can_run, needs_of
from tokenway_router.requests import resuming
from tokenway_router.requests.preparation import Prepared, prepare, work_size
from tokenway_router.requests.transcript import Transcript
from tokenway_router.text.executor import TextExecutor

_INLINE_BYTES = 16_384
"""A request of ids up to this size is prepared faster than a thread could be woken."""


class Prompt(NamedTuple):
    """One request, ready for its choices to start."""

    prepared: Prepared
    transcript: Transcript
    """That of the first choice, with what a resume has received replayed."""
    is_open_ended: bool
    """Whether its caller gave no `max_tokens`."""


async def prepare_prompts(
    executor: TextExecutor,
    requests: Sequence[pb.GenerateRequest],
    tenant: Tenant,
    state: link.ResumeState | None,
    version: ModelVersion,
) -> list[Prompt]:
    """A prompt for each request. `state` is that of the answer to resume."""
    size = sum(map(work_size, requests))
    if size <= _INLINE_BYTES and not any(map(_needs_tokenizer, requests)):
        prompts = _prepare_each(requests, version, tenant, state)
    else:
        prompts = await executor.run(
            size, _prepare_each, requests, version, tenant, state, tenant=tenant.name
        )
    if len(version.kinds) > 1:
        for prompt in prompts:
            _check_one_worker_can_run(prompt)
    return prompts


def _needs_tokenizer(request: pb.GenerateRequest) -> bool:
    return not request.HasField("token_ids") or bool(request.prediction or request.bad_words)


def _check_one_worker_can_run(prompt: Prompt) -> None:
    """Refuse a request whose needs no single worker meets.

    `prepare` has checked each limit alone, against whichever worker is best at it.
    """
    version = prompt.prepared.model
    needs = needs_of(prompt.prepared.job, version, prompt.is_open_ended)
    if not any(can_run(needs, kind) for kind in version.kinds):
        raise unsupported(
            f"no worker of {version.name} has both the context length and the features that "
            "this request needs"
        )


def _prepare_each(
    requests: Sequence[pb.GenerateRequest],
    version: ModelVersion,
    tenant: Tenant,
    state: link.ResumeState | None,
) -> list[Prompt]:
    prompts = []
    for request in requests:
        prepared = prepare(request, version, tenant, state)
        transcript = Transcript(prepared)
        if state is None:
            prepared.state.request_digest = resuming.settings_digest(request)
        else:
            transcript.replay(request.resume.token_ids)
        is_open_ended = not request.stopping.HasField("max_tokens")
        prompts.append(Prompt(prepared, transcript, is_open_ended))
    return prompts

"""What the worker needs from an engine, whether native, vLLM or SGLang."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Protocol

from tokenway.errors import TokenwayError
from tokenway.v1 import fleet_pb2
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link

Outcome = pb.FinishReason | TokenwayError


@dataclass(slots=True)
class Updates:
    """What has happened since the last batch. Each tuple starts with the request's id."""

    step: int = 0
    """Must grow while there are requests, or the worker takes the engine for hung."""
    scheduled: list[tuple[int, int]] = field(default_factory=list)
    """Requests that left the queue, with their cached tokens."""
    prompt_logprobs: list[tuple[int, int, list[pb.TokenLogprobs]]] = field(default_factory=list)
    """With the prompt position of the first entry."""
    tokens: list[tuple[int, int, int, pb.TokenLogprobs | None]] = field(default_factory=list)
    """Token id, position in the answer, and logprobs."""
    endings: list[tuple[int, Outcome]] = field(default_factory=list)
    cache_changes: list[tuple[bool, bytes]] = field(default_factory=list)
    """Block hashes, stored (True) or evicted, in order. Optional."""
    load: fleet_pb2.Load | None = None
    """Without it, the worker reports its own count of requests."""
    preemptions: int = 0


class Engine(Protocol):
    def describe(self) -> tuple[link.Description, link.TextAssets]:
        """The worker fills in `boot_id` and `assets_digest`."""

    async def start(self, request_id: int, job: link.Job) -> None:
        """Queue a job that passed `check_job`, or raise `TokenwayError`.

        Unless it is cancelled, the request ends with one entry in `Updates.endings`.
        """

    def cancel(self, request_id: int) -> None:
        """Stop a request, if it still runs. Updates already on their way may follow."""

    def updates(self) -> AsyncIterator[Updates]:
        """For one reader. Raises if the engine dies."""

    async def close(self) -> None: ...

"""One answer: kept running on some worker through refusals, drains and deaths."""

import enum
import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol

from grpc import StatusCode

from tokenway.enum_names import finish_reason_name
from tokenway.errors import TokenwayError, unavailable
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_router.placement.crashes import Crashes
from tokenway_router.placement.placer import Placer
from tokenway_router.placement.ticket import Ticket
from tokenway_router.pool.worker_view import WorkerView
from tokenway_router.requests import events
from tokenway_router.requests.preparation import Prepared
from tokenway_router.requests.report import Report, unexpected_error
from tokenway_router.requests.starts import new_start
from tokenway_router.requests.transcript import Events, Transcript

Arguments = ParamSpec("Arguments")


class State(enum.Enum):
    """A generation goes through these in order. Losing its worker takes it back to WAITING."""

    PREPARING = enum.auto()
    """Its submission has not started it: it has no version yet, or it is not its turn."""
    WAITING = enum.auto()
    """In the router's queue."""
    SENT = enum.auto()
    QUEUED = enum.auto()
    """In its worker's queue."""
    RUNNING = enum.auto()
    STREAMING = enum.auto()
    """Its worker has sent a token."""
    ENDED = enum.auto()


# Python 3.11 takes 0.1 microseconds to look up an enum's member, a tenth of a token's handling.
_STREAMING = State.STREAMING


class Owner(Protocol):
    """What a generation needs from its submission."""

    expires_at: float | None
    arithmetic: str
    """That of the first worker to get one of the call's answers."""

    def on_output(self) -> None: ...

    def on_ended(self, generation: "Generation", error: TokenwayError | None) -> None: ...

    def change_version(self) -> bool:
        """Begin again on another version, if this one has left and the call is free to."""

    def last_active_at(self) -> float:
        """When a worker last held one of the call's answers."""


def _fails_alone(
    method: Callable[Concatenate["Generation", Arguments], None],
) -> Callable[Concatenate["Generation", Arguments], None]:
    """Let an exception end this request, and not the link, queue or timer that called it."""

    @functools.wraps(method)
    def guarded(self: "Generation", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            method(self, *args, **kwargs)
        except TokenwayError as error:
            self.fail(error)
        except Exception:
            self.fail(unexpected_error(self.request_id))

    return guarded


class Generation:
    """Places one answer's job, and gathers the events that come of it.

    It runs by callbacks. It calls `notify` when `take` has something, and ends exactly once.
    """

    prepared: Prepared
    """Set before the `started` event."""

    def __init__(
        self,
        request_id: str,
        owner: Owner,
        placer: Placer,
        report: Report,
        notify: Callable[["Generation"], None],
    ) -> None:
        self.request_id = request_id
        self.state = State.PREPARING
        self.report = report
        self.worker: WorkerView | None = None
        self._owner = owner
        self._placer = placer
        self._notify = notify
        self._transcript: Transcript | None = None
        self._ticket: Ticket | None = None
        self._earlier_crashes: Crashes | None = None
        """Those on a version that it has left."""
        self._attempt = 0
        self._started: pb.GenerateResponse | None = None
        self._final: pb.GenerateResponse | None = None
        """The last event, until it is taken."""

    # What the submission and the call use.

    @_fails_alone
    def start(self, prepared: Prepared, transcript: Transcript, ticket: Ticket) -> None:
        self.prepared = prepared
        self._transcript = transcript
        self.report.version = prepared.model.id
        if transcript.finish_reason:  # A resume that lacks nothing but its last event.
            self._announce_start()
            self._finish(transcript.finish_reason)
            return
        ticket.crashes = self._earlier_crashes
        self._ticket = ticket
        self.place()

    @_fails_alone
    def place(self) -> None:
        """Send the job to a worker, or wait in the queue, which calls this again."""
        ticket = self._ticket
        assert ticket
        self.state = State.WAITING
        if self._owner.change_version():
            return
        ticket.arithmetic = ticket.arithmetic or self._owner.arithmetic
        if ticket.waiting_since is not None:
            # A choice that waits behind others of its own call is not stuck.
            ticket.waiting_since = max(ticket.waiting_since, self._owner.last_active_at())
        if workers := self._placer.place(ticket):
            self._send(ticket, workers)

    def bind(self) -> None:
        """Tie the answer to its version.

        Its call has begun to answer, which lets it use the draining workers of its version, and
        wait for room like the call's later choices.
        """
        if self._ticket:
            self._ticket.is_bound = True
            self._ticket.is_owed |= self.state is not State.STREAMING
        if self.state is State.WAITING:
            self.place()

    def withdraw(self) -> None:
        """Go back to the beginning, to be started on another version."""
        if self._ticket:
            self._earlier_crashes = self._ticket.crashes
        self._leave()
        self.state = State.PREPARING
        self._transcript = None
        self._started = None

    def fail(self, error: TokenwayError) -> None:
        if self.state is not State.ENDED:
            self._final = events.failed(self.request_id, error)
            self._end(error)

    def discard(self, error: TokenwayError) -> None:
        """Fail, and drop what the client has not taken, even a finished answer."""
        self.fail(error)
        if self._transcript and self._transcript.drop_untaken():
            self._final = events.failed(self.request_id, error)

    def take(self, into: Events) -> bool:
        """Add the events that wait for the client. Returns whether some had to be left."""
        if self._started is not None:
            into.append(self._started)
            self._started = None
        try:
            if self._transcript and self._transcript.take(into, self.request_id):
                return True
        except Exception:
            error = unexpected_error(self.request_id)
            self.fail(error)
            self._final = events.failed(self.request_id, error)
        if self._final is not None:
            into.append(self._final)
            self._final = None
        return False

    # What the worker's link calls.

    @_fails_alone
    def on_accepted(self) -> None:
        worker = self.worker
        assert worker and self._ticket and self._transcript
        if self.state is State.SENT:
            has_slot = worker.requests <= worker.description.max_running
            self.state = State.RUNNING if has_slot else State.QUEUED
        self.report.workers.append(worker.address)
        is_first = not self._ticket.was_accepted
        self._ticket.on_accepted()
        self._note_arithmetic(worker, is_first)
        if is_first:
            self._announce_start()

    def on_scheduled(self, cached_tokens: int) -> None:
        self.state = State.RUNNING
        self.report.on_scheduled(cached_tokens)

    @_fails_alone
    def on_prompt_logprobs(self, position: int, entries: list[pb.TokenLogprobs]) -> None:
        assert self._transcript
        self._transcript.add_prompt_logprobs(position, entries)
        self._on_output()
        self._notify(self)

    def on_speculated(self, drafted: int, accepted: int) -> None:
        self.report.drafted_tokens += drafted
        self.report.accepted_tokens += accepted

    def on_pooled(self, values: bytes) -> None:
        self.fail(TokenwayError(StatusCode.INTERNAL, "a worker sent vectors in place of tokens"))

    def on_token(self, token_id: int, position: int, logprobs: pb.TokenLogprobs | None) -> None:
        """Take a token from the worker.

        This runs for every token, so it catches its own errors and spares a call.
        """
        transcript = self._transcript
        try:
            assert transcript
            if position != len(transcript.token_ids):
                cause = f"a worker sent token {position} where {len(transcript.token_ids)} was due"
                raise TokenwayError(StatusCode.INTERNAL, cause)
            transcript.add(token_id, logprobs)
            if self.state is not _STREAMING:
                self._begin_streaming()
            if transcript.finish_reason:
                self._finish(transcript.finish_reason)
            else:
                self._notify(self)
        except TokenwayError as error:
            self.fail(error)
        except Exception:
            self.fail(unexpected_error(self.request_id))

    @_fails_alone
    def on_ending(self, outcome: pb.FinishReason | TokenwayError) -> None:
        worker = self.worker
        self.worker = None
        ticket = self._ticket
        transcript = self._transcript
        assert worker and ticket and transcript
        if isinstance(outcome, TokenwayError):
            if not outcome.retryable or not (self.state is State.SENT or ticket.is_owed):
                raise outcome
            self._placer.note_refusal(ticket, worker, outcome)
            ticket.continue_from(transcript.token_ids)
            self.place()
        elif outcome == pb.FINISH_REASON_LENGTH and self._has_outgrown(worker):
            self._migrate("context")
        else:
            if outcome == pb.FINISH_REASON_LENGTH and self._is_cut_short():
                self.prepared.state.reproducible = False
            transcript.end(outcome)
            self._on_output()
            self._finish(transcript.finish_reason or outcome)

    @_fails_alone
    def on_lost(self) -> None:
        worker = self.worker
        self.worker = None
        assert worker and self._ticket
        if worker.is_shutting_down:
            self._migrate("drain")
            return
        was_running = self.state in (State.RUNNING, State.STREAMING)
        self._ticket.on_crash(worker, was_running)
        self._migrate("loss")

    @_fails_alone
    def offer_move(self, to: WorkerView) -> None:
        """Leave a draining worker, if `to` could give the same tokens and as many."""
        if self.worker is None:  # Another choice of its call has just failed.
            return
        assert self._ticket and self._transcript
        token_ids = self._transcript.token_ids
        if token_ids and not self.worker.description.batch_invariant:
            return
        job = self.prepared.job
        length = min(len(job.prompt_ids) + job.max_tokens, self.worker.kind.max_request_tokens)
        if length > to.kind.max_request_tokens:
            return
        self._ticket.continue_from(token_ids)
        if self._placer.can_move(self._ticket, to):
            self.worker.abandon(self._attempt, cancel=True)
            self.worker = None
            self._migrate("drain")

    def _send(self, ticket: Ticket, workers: list[WorkerView]) -> None:
        worker, prefill = self._placer.routing.choose(workers, ticket.job)
        self._owner.arithmetic = self._owner.arithmetic or worker.kind.arithmetic
        start = new_start(ticket, self.report, self._owner.expires_at)
        room = worker.kind.max_request_tokens - len(ticket.job.prompt_ids)
        start.job.max_tokens = min(ticket.job.max_tokens, room)
        # A prediction changes no token, so it must not keep the job from a worker that has no use
        # for it.
        if self.prepared.prediction_ids and link.FEATURE_PREDICTION in worker.kind.features:
            start.job.prediction_ids.extend(self.prepared.prediction_ids)
        self.state = State.SENT
        self.worker = worker
        self._attempt = worker.start(self, start, prefill)

    def _migrate(self, cause: str) -> None:
        """Go on with the tokens so far on another worker."""
        ticket = self._ticket
        assert ticket and self._transcript
        ticket.continue_from(self._transcript.token_ids)
        if not ticket.needs.features.issubset(ticket.version.limits.features):
            raise unavailable(
                "the worker was lost, and its engine cannot continue a constrained answer"
            )
        if self.state is not State.SENT:
            ticket.is_owed = True
            self.report.on_migration(cause)
        self.place()

    def _has_outgrown(self, worker: WorkerView) -> bool:
        """Whether it has filled this worker's context, and a larger one could go on."""
        ticket = self._ticket
        assert ticket and self._transcript
        token_ids = self._transcript.token_ids
        is_cut = len(ticket.job.prompt_ids) + len(token_ids) >= worker.kind.max_request_tokens
        if not (is_cut and token_ids):
            return False
        ticket.continue_from(token_ids)
        return bool(self._placer.candidates(ticket))

    def _is_cut_short(self) -> bool:
        """Whether it has fewer tokens than the workers that it began among would have given it."""
        assert self._transcript
        return len(self._transcript.token_ids) < self.prepared.job.max_tokens

    def _note_arithmetic(self, worker: WorkerView, is_first: bool) -> None:
        """Keep the resume state true to the worker that has accepted the job."""
        assert self._ticket and self._transcript
        state = self.prepared.state
        if is_first and not self._transcript.token_ids:
            state.fingerprint = worker.kind.arithmetic
            state.reproducible = True
        self._ticket.arithmetic = state.fingerprint
        is_exact = (
            worker.description.batch_invariant and worker.kind.arithmetic == state.fingerprint
        )
        was_reproducible = state.reproducible
        state.reproducible &= is_exact
        if was_reproducible and not (is_exact or is_first):
            self._transcript.announce_state(state.SerializeToString())

    def _announce_start(self) -> None:
        self._started = events.started(self.request_id, self.prepared)
        self._notify(self)

    def _begin_streaming(self) -> None:
        assert self._ticket
        self.state = State.STREAMING
        self._ticket.crashes = None
        self._on_output()

    def _on_output(self) -> None:
        self.report.on_output()
        self._owner.on_output()

    def _finish(self, reason: pb.FinishReason) -> None:
        assert self._transcript
        if self.state is State.ENDED:  # Another choice of its call has just failed.
            return
        self._final = events.finished(self.request_id, self.prepared, self._transcript, self.report)
        self._end(finish_reason_name(reason))

    def _end(self, outcome: str | TokenwayError) -> None:
        self.state = State.ENDED
        self._leave()
        self._notify(self)
        prompt_tokens = generated_tokens = 0
        if self._transcript:
            job = self.prepared.job
            prompt_tokens = len(job.prompt_ids)
            generated_tokens = len(self._transcript.token_ids) - len(job.generated_ids)
        self.report.end(outcome, prompt_tokens, generated_tokens)
        self._owner.on_ended(self, outcome if isinstance(outcome, TokenwayError) else None)

    def _leave(self) -> None:
        """Leave the queue or the worker."""
        if self._ticket:
            self._placer.queue.remove(self._ticket.wake)
            self._ticket = None
        if self.worker:
            self.worker.abandon(self._attempt, cancel=not self._worker_ends_it())
            self.worker = None

    def _worker_ends_it(self) -> bool:
        """Whether the worker stops at the latest token by itself, and so needs no cancel."""
        assert self._transcript
        token_ids = self._transcript.token_ids
        job = self.prepared.job
        if not token_ids:
            return False
        return len(token_ids) >= job.max_tokens or token_ids[-1] in job.stop_token_ids

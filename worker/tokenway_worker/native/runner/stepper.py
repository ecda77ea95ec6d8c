"""The engine's step: plan, forward, commit the previous step, sample."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from grpc import StatusCode

from tokenway.errors import TokenwayError
from tokenway.v1 import fleet_pb2
from tokenway.v1 import inference_pb2 as pb
from tokenway_worker.engines.interface import Ending, Outcome, PromptLogprobs, Updates
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.backends.interface import Runner
from tokenway_worker.native.sampling.interface import NOT_FINITE, Sampled
from tokenway_worker.native.sampling.request import Request, sample_batch, scoring_batch
from tokenway_worker.native.scheduling.scheduler import Plan, Scheduler
from tokenway_worker.native.scheduling.sequence import Span

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


@dataclass(slots=True)
class _Scoring:
    """The logprobs of some prompt tokens, of which the first is at `position`."""

    request: Request
    position: int
    wait: Callable[[], Sampled]


@dataclass(slots=True)
class _Launched:
    """A step whose results have not been read."""

    filling: list[Span]
    sampled_for: list[Request] = field(default_factory=list)
    wait: Callable[[], Sampled] | None = None
    scorings: list[_Scoring] = field(default_factory=list)


def calm_garbage_collector() -> None:
    """Keep the spans of a large step from setting off collections, which stall every stream.

    By default 700 new objects start one, and then the step's own objects age until all is searched.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


class Stepper:
    """Runs the scheduler's steps on a runner.

    With `overlap`, a step stays in flight while the next is planned and launched.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner, overlap: bool) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._overlap = overlap
        self._vocab_size = runner.layout.spec.vocab_size
        self._requests: dict[int, Request] = {}
        self._in_flight: _Launched | None = None
        self._steps = 0

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight)

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        self.scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        request = self._requests.pop(request_id, None)
        if request is not None:
            self.scheduler.remove(request)

    def step(self) -> Updates:
        self._steps += 1
        plan = self.scheduler.plan()
        updates = Updates(self._steps, preemptions=plan.preemptions)
        updates.scheduled += plan.admitted
        if plan.spans:
            self.runner.forward(Batch.of(plan.spans))
        self._commit(updates)
        if plan.spans:
            self._in_flight = self._sample(plan)
        if not self._overlap:
            self._commit(updates)
        updates.cache_changes += self.scheduler.pool.take_changes()
        updates.load = self.load()
        return updates

    def load(self) -> fleet_pb2.Load:
        scheduler = self.scheduler
        return fleet_pb2.Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pending_tokens=scheduler.pending_tokens(),
            used_blocks=scheduler.pool.size - scheduler.pool.available,
            total_blocks=scheduler.pool.size,
        )

    def _sample(self, plan: Plan) -> _Launched:
        launched = _Launched(plan.filling)
        rows: list[int] = []
        last_row = -1
        for span in plan.spans:
            last_row += span.end - span.start
            request: Request = span.sequence  # type: ignore[assignment]  # Only those are added.
            if request.ended:
                continue
            if not request.reads_cache:
                launched.scorings += self._score_prompt(request, span, last_row)
            if span.end == len(request.tokens):
                request.pending_row = len(rows)
                rows.append(last_row)
                launched.sampled_for.append(request)
        if rows:
            logits = self.runner.logits(np.array(rows, np.int32))
            batch = sample_batch(launched.sampled_for, self._vocab_size)
            launched.wait = self.runner.sample(logits, batch)
        return launched

    def _score_prompt(self, request: Request, span: Span, last_row: int) -> list[_Scoring]:
        """A token is scored by the row before it, so `last_row` scores position `span.end`."""
        scorings = []
        end = min(span.end + 1, request.prompt_length)
        at_once = self.runner.layout.max_sequences
        for first in range(request.unscored, end, at_once):
            request.unscored = min(end, first + at_once)
            rows = np.arange(first, request.unscored, dtype=np.int32) + (last_row - span.end)
            tokens = request.tokens[first : request.unscored]
            batch = scoring_batch(tokens, request.prompt_logprobs, self._vocab_size)
            wait = self.runner.sample(self.runner.logits(rows), batch)
            scorings.append(_Scoring(request, first, wait))
        request.reads_cache = request.unscored == request.prompt_length
        return scorings

    def _commit(self, updates: Updates) -> None:
        """Wait for the step in flight, if there is one, and take its results."""
        launched = self._in_flight
        if launched is None:
            return
        self._in_flight = None
        sampled = launched.wait() if launched.wait else None
        self.scheduler.commit(launched.filling)
        for scoring in launched.scorings:
            self._commit_scores(scoring, updates)
        if sampled is not None:
            self._commit_tokens(launched.sampled_for, sampled, updates)

    def _commit_tokens(self, requests: list[Request], sampled: Sampled, updates: Updates) -> None:
        tokens = updates.tokens
        for row, token_id in enumerate(sampled.tokens.tolist()):
            request = requests[row]
            request.pending_row = None
            if request.ended:
                continue
            if token_id == NOT_FINITE:
                self._end_poisoned(request, updates)
                continue
            if request.max_tokens == 0:
                self._end(request, pb.FINISH_REASON_LENGTH, updates)
                continue
            if request.logprobs >= 0:
                tokens.logprobs[len(tokens)] = _logprobs(sampled, row, request.logprobs)
            tokens.request_ids.append(request.id)
            tokens.token_ids.append(token_id)
            tokens.positions.append(len(request.tokens) - request.prompt_length)
            try:
                outcome: Outcome | None = request.append(token_id)
            except TokenwayError as error:
                outcome = error
            if outcome is not None:
                self._end(request, outcome, updates)

    def _commit_scores(self, scoring: _Scoring, updates: Updates) -> None:
        request = scoring.request
        scored = scoring.wait()
        if request.ended:
            return
        if NOT_FINITE in scored.tokens:
            self._end_poisoned(request, updates)
            return
        rows = range(len(scored.tokens))
        entries = [_logprobs(scored, row, request.prompt_logprobs) for row in rows]
        record = PromptLogprobs(request.id, scoring.position, entries)
        updates.prompt_logprobs.append(record)

    def _end_poisoned(self, request: Request, updates: Updates) -> None:
        cause = "the model produced NaN or infinite logits; dtype bfloat16 or float32 may avoid it"
        self._end(request, TokenwayError(StatusCode.INTERNAL, cause), updates, poisoned=True)

    def _end(
        self, request: Request, outcome: Outcome, updates: Updates, poisoned: bool = False
    ) -> None:
        del self._requests[request.id]
        self.scheduler.remove(request, poisoned=poisoned)
        updates.endings.append(Ending(request.id, outcome))


def _logprobs(sampled: Sampled, row: int, alternatives: int) -> pb.TokenLogprobs:
    ids = sampled.logprob_ids[row, : alternatives + 1].tolist()
    values = sampled.logprobs[row, : alternatives + 1].tolist()
    entries = [
        pb.Logprob(token_id=token_id, logprob=value)
        for token_id, value in zip(ids, values, strict=True)
    ]
    return pb.TokenLogprobs(chosen=entries[0], top=entries[1:])

"""The engine's step: plan, forward, commit the previous step, sample."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from grpc import StatusCode

from tokenway.errors import TokenwayError
from tokenway.v1 import fleet_pb2
from tokenway.v1 import inference_pb2 as pb
from tokenway_worker.engines.interface import Outcome, Updates
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.backends.interface import Runner
from tokenway_worker.native.sampling.interface import NOT_FINITE, Sampled
from tokenway_worker.native.sampling.request import Request, sample_batch, scoring_batch
from tokenway_worker.native.scheduling.scheduler import Plan, Scheduler


@dataclass(slots=True)
class _Launched:
    """A step whose results have not been read. Calling for them waits for the device."""

    plan: Plan
    sampled_for: list[Request] = field(default_factory=list)
    sampled: Callable[[], Sampled] | None = None
    scores: list[tuple[Request, int, Callable[[], Sampled]]] = field(default_factory=list)


class Stepper:
    """With `overlap`, a step stays in flight while the next is planned and launched."""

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
        self._requests[request.sequence.id] = request
        self.scheduler.add(request.sequence)

    def cancel(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            self.scheduler.remove(request.sequence)

    def step(self) -> Updates:
        self._steps += 1
        plan = self.scheduler.plan()
        updates = Updates(self._steps, preemptions=plan.preemptions)
        updates.scheduled = [(sequence.id, cached) for sequence, cached in plan.admitted]
        if plan.spans:
            self.runner.forward(Batch.of(plan.spans))
        if self._in_flight:
            self._commit(self._in_flight, updates)
        self._in_flight = self._sample(plan) if plan.spans else None
        if self._in_flight and not self._overlap:
            self._commit(self._in_flight, updates)
            self._in_flight = None
        updates.cache_changes = self.scheduler.pool.take_changes()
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
        launched = _Launched(plan)
        rows: list[int] = []
        next_row = 0
        for span in plan.spans:
            sequence, start, end = span.sequence, span.start, span.end
            next_row += end - start
            if sequence.ended:
                continue
            request = self._requests[sequence.id]
            if not sequence.reads_cache:
                self._score_prompt(launched, request, end, next_row - end)
            if end == len(sequence.tokens):
                sequence.pending_row = len(rows)
                rows.append(next_row - 1)
                launched.sampled_for.append(request)
        if rows:
            logits = self.runner.logits(np.array(rows, np.int32))
            batch = sample_batch(launched.sampled_for, self._vocab_size)
            launched.sampled = self.runner.sample(logits, batch)
        return launched

    def _score_prompt(self, launched: _Launched, request: Request, end: int, row_zero: int) -> None:
        """Position p is scored by the logits of position p - 1, which is row `row_zero` + p - 1."""
        last = min(end + 1, request.prompt_length)
        while (first := request.unscored) < last:
            request.unscored = min(last, first + self.runner.layout.max_sequences)
            rows = np.arange(first, request.unscored, dtype=np.int32) + (row_zero - 1)
            tokens = request.sequence.tokens[first : request.unscored]
            batch = scoring_batch(tokens, request.prompt_logprobs, self._vocab_size)
            scored = self.runner.sample(self.runner.logits(rows), batch)
            launched.scores.append((request, first, scored))
        request.sequence.reads_cache = request.unscored == request.prompt_length

    def _commit(self, launched: _Launched, updates: Updates) -> None:
        sampled = launched.sampled() if launched.sampled else None
        self.scheduler.commit(launched.plan)
        for request, position, result in launched.scores:
            self._commit_scores(request, position, result(), updates)
        if sampled is None:
            return
        for row, token_id in enumerate(sampled.tokens.tolist()):
            request = launched.sampled_for[row]
            sequence = request.sequence
            sequence.pending_row = None
            if sequence.ended:
                continue
            if token_id == NOT_FINITE:
                self._end_poisoned(request, updates)
            elif request.max_tokens == 0:
                self._end(request, pb.FINISH_REASON_LENGTH, updates)
            else:
                position = len(sequence.tokens) - request.prompt_length
                wanted = request.logprobs
                logprobs = _logprobs(sampled, row, wanted) if wanted >= 0 else None
                updates.tokens.append((sequence.id, token_id, position, logprobs))
                try:
                    if reason := request.append(token_id):
                        self._end(request, reason, updates)
                except TokenwayError as error:
                    self._end(request, error, updates)

    def _commit_scores(
        self, request: Request, position: int, scored: Sampled, updates: Updates
    ) -> None:
        if request.sequence.ended:
            return
        if NOT_FINITE in scored.tokens:
            self._end_poisoned(request, updates)
            return
        rows = range(len(scored.tokens))
        entries = [_logprobs(scored, row, request.prompt_logprobs) for row in rows]
        updates.prompt_logprobs.append((request.sequence.id, position, entries))

    def _end_poisoned(self, request: Request, updates: Updates) -> None:
        cause = "the model produced NaN or infinite logits; dtype bfloat16 or float32 may avoid it"
        self._end(request, TokenwayError(StatusCode.INTERNAL, cause), updates, poisoned=True)

    def _end(
        self, request: Request, outcome: Outcome, updates: Updates, poisoned: bool = False
    ) -> None:
        del self._requests[request.sequence.id]
        self.scheduler.remove(request.sequence, poisoned=poisoned)
        updates.endings.append((request.sequence.id, outcome))


def _logprobs(sampled: Sampled, row: int, alternatives: int) -> pb.TokenLogprobs:
    ids = sampled.logprob_ids[row, : alternatives + 1].tolist()
    values = sampled.logprobs[row, : alternatives + 1].tolist()
    chosen, *top = (pb.Logprob(token_id=i, logprob=v) for i, v in zip(ids, values, strict=True))
    return pb.TokenLogprobs(chosen=chosen, top=top)

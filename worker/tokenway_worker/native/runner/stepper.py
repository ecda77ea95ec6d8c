"""The engine's step: plan, forward, commit the previous step, sample."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from grpc import StatusCode
from torch import Tensor

from tokenway.errors import TokenwayError
from tokenway.v1 import fleet_pb2
from tokenway_worker.engines.interface import Ending, Outcome, PromptLogprobs, Speculated, Updates
from tokenway_worker.native.backends.batch import Batch, int_array
from tokenway_worker.native.backends.interface import Runner
from tokenway_worker.native.runner.results import Check, logprobs_of, ranks_of, take_token
from tokenway_worker.native.sampling.interface import NOT_FINITE, Sampled
from tokenway_worker.native.sampling.request import Request
from tokenway_worker.native.sampling.rows import SampleRows, scoring_batch
from tokenway_worker.native.scheduling.scheduler import Plan, Scheduler
from tokenway_worker.native.scheduling.sequence import Span
from tokenway_worker.native.speculation.speculator import Speculator


@dataclass(slots=True)
class _Scoring:
    """The logprobs of some prompt tokens, of which the first is at `position`."""

    request: Request
    position: int
    wait: Callable[[], Sampled]
    ranks: Tensor | None


@dataclass(slots=True)
class _Launched:
    """A step whose results have not been read."""

    plan: Plan
    sampled_for: list[Request] = field(default_factory=list)
    """The request of each of the first sampled rows."""
    checks: list[Check] = field(default_factory=list)
    """The remaining rows, which belong to spans with a draft."""
    wait: Callable[[], Sampled] | None = None
    scorings: list[_Scoring] = field(default_factory=list)


class Stepper:
    """Runs the scheduler's steps on a runner.

    With `overlap`, a step stays in flight while the next is planned and launched. One with
    drafts does not, since where the next step starts depends on its results.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        overlap: bool,
        speculator: Speculator | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.speculator = speculator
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
        if request_id in self._requests:
            self._remove(self._requests[request_id])

    def close(self) -> None:
        self.runner.close()
        if self.speculator:
            self.speculator.close()

    def step(self) -> Updates:
        self._steps += 1
        plan = self.scheduler.plan()
        updates = Updates(self._steps, preemptions=plan.preemptions)
        updates.scheduled += plan.admitted
        if plan.decoding.sequences or plan.spans:
            self._launch(plan, updates)
        else:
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

    def _launch(self, plan: Plan, updates: Updates) -> None:
        speculator = self.speculator
        if speculator:
            speculator.add_drafts(plan)
        batch = Batch.of(plan.spans, plan.decoding, self.scheduler.row_states(plan))
        self.runner.forward(batch)
        self._commit(updates)
        self._in_flight = self._sample(plan)
        if not self._overlap or (speculator and speculator.needs_results(plan)):
            self._commit(updates)

    def _sample(self, plan: Plan) -> _Launched:
        launched = _Launched(plan)
        asked = SampleRows(self._vocab_size)
        rows = array("i")
        decoding: list[Request] = plan.decoding.sequences  # type: ignore[assignment]  # All are.
        for row, request in enumerate(decoding):
            if not request.ended:
                request.pending_row = len(rows)
                rows.append(row)
                launched.sampled_for.append(request)
                asked.add(request.row, request.is_greedy, request.computed, request.rules)
        row = len(decoding)
        for span in plan.spans:
            row += span.end - span.start
            rows.extend(self._sample_span(span, row - 1, asked, launched))
            row += len(span.draft)
        if rows:
            logits = self.runner.logits(int_array(rows))
            launched.wait = self.runner.sample(logits, asked.batch())
        return launched

    def _sample_span(
        self, span: Span, last_row: int, asked: SampleRows, launched: _Launched
    ) -> range:
        """Ask for what follows a span, and return the rows whose logits that needs."""
        request = cast(Request, span.sequence)
        if request.ended:
            return range(0)
        if not request.reads_cache:
            launched.scorings += self._score_prompt(request, span, last_row)
        if span.end < len(request.tokens):
            return range(0)
        first = len(asked)
        request.add_rows(asked, span.draft)
        if span.draft:
            launched.checks.append(Check(request, span, range(first, len(asked))))
        else:
            request.pending_row = first
            launched.sampled_for.append(request)
        return range(last_row, last_row + len(asked) - first)

    def _score_prompt(self, request: Request, span: Span, last_row: int) -> list[_Scoring]:
        """Ask for a span's prompt logprobs. `last_row` scores the token at `span.end`."""
        scorings = []
        end = min(span.end + 1, request.prompt_length)
        at_once = self.runner.layout.max_sequences
        for first in range(request.unscored, end, at_once):
            request.unscored = min(end, first + at_once)
            rows = np.arange(first, request.unscored, dtype=np.int32) + (last_row - span.end)
            tokens = request.tokens[first : request.unscored]
            batch = scoring_batch(tokens, request.prompt_logprobs, self._vocab_size)
            logits = self.runner.logits(rows)
            ranks = ranks_of(tokens, logits) if request.prompt_ranks else None
            wait = self.runner.sample(logits, batch)
            scorings.append(_Scoring(request, first, wait, ranks))
        request.reads_cache = request.unscored == request.prompt_length
        return scorings

    def _commit(self, updates: Updates) -> None:
        """Wait for the step in flight, if there is one, and take its results."""
        launched = self._in_flight
        if launched is None:
            return
        self._in_flight = None
        sampled = launched.wait() if launched.wait else None
        if self.speculator:
            self.speculator.note_results(launched.plan)
        self.scheduler.commit(launched.plan.filling)
        for scoring in launched.scorings:
            self._commit_scores(scoring, updates)
        if sampled is None:
            return
        self._commit_tokens(launched.sampled_for, sampled, updates)
        for check in launched.checks:
            self._commit_check(check, sampled, updates)

    def _commit_tokens(self, requests: list[Request], sampled: Sampled, updates: Updates) -> None:
        tokens = updates.tokens
        token_ids = sampled.tokens.tolist()
        for row, request in enumerate(requests):
            token_id = token_ids[row]
            request.pending_row = None
            if request.ended:
                continue
            if token_id == NOT_FINITE:
                self._end_poisoned(request, updates)
                continue
            length = len(request.tokens)
            is_last = length + 1 >= request.max_length or token_id in request.stop_ids
            if request.is_plain and not is_last:
                # What `take_token` would come to. Two calls less matter in a step of thousands.
                request.tokens.append(token_id)
                tokens.request_ids.append(request.id)
                tokens.token_ids.append(token_id)
                tokens.positions.append(length - request.prompt_length)
                continue
            outcome = take_token(request, token_id, sampled, row, tokens)
            if outcome is not None:
                self._end(request, outcome, updates)

    def _commit_check(self, check: Check, sampled: Sampled, updates: Updates) -> None:
        request = check.request
        span = check.span
        kept = check.kept(sampled)
        if kept[-1] == NOT_FINITE and self.speculator:
            # A draft's NaN spreads to the rows before it, so the span is done again without one.
            self.scheduler.commit_draft(span, span.start)
            self.speculator.bar(request)
            return
        outcome = None
        for row, token_id in enumerate(kept, check.rows.start):
            outcome = take_token(request, token_id, sampled, row, updates.tokens)
            if outcome is not None:
                break
        accepted = len(request.tokens) - 1 - span.end
        self.scheduler.commit_draft(span, span.end + accepted)
        updates.speculated.append(Speculated(request.id, len(span.draft), accepted))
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
        entries = [logprobs_of(scored, row, request.prompt_logprobs) for row in rows]
        if scoring.ranks is not None:
            for entry, rank in zip(entries, scoring.ranks.tolist(), strict=True):
                entry.rank = rank
        record = PromptLogprobs(request.id, scoring.position, entries)
        updates.prompt_logprobs.append(record)

    def _end_poisoned(self, request: Request, updates: Updates) -> None:
        cause = "the model produced NaN or infinite logits; dtype bfloat16 or float32 may avoid it"
        self._end(request, TokenwayError(StatusCode.INTERNAL, cause), updates, poisoned=True)

    def _end(
        self, request: Request, outcome: Outcome, updates: Updates, poisoned: bool = False
    ) -> None:
        self._remove(request, poisoned)
        updates.endings.append(Ending(request.id, outcome))

    def _remove(self, request: Request, poisoned: bool = False) -> None:
        del self._requests[request.id]
        self.scheduler.remove(request, poisoned=poisoned)
        if self.speculator:
            self.speculator.end(request)

"""Adding drafts to a planned step."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from tokenway_worker.native.sampling.request import Request
from tokenway_worker.native.scheduling.scheduler import Plan, Scheduler
from tokenway_worker.native.speculation.acceptance import Acceptance
from tokenway_worker.native.speculation.draft_model import DraftModel
from tokenway_worker.native.speculation.drafter import Drafter, Guess
from tokenway_worker.native.speculation.tuner import Tuner

MOST_DRAFT_TOKENS = 15
"""The default for one draft. With the known token, that is two tiles of rows on a CPU."""
LEAST_CHANCE = 0.05
"""By default, a token that is less likely than this is not worth weighing."""


class _Offer(NamedTuple):
    """What a request could check, with the chance of each token."""

    request: Request
    tokens: Sequence[int]
    chances: list[float]


class Speculator:
    """Asks the drafters for guesses, and the tuner how much of each is worth its rows."""

    def __init__(
        self,
        scheduler: Scheduler,
        drafters: Sequence[Drafter],
        model: DraftModel | None = None,
        *,
        most_tokens: int = MOST_DRAFT_TOKENS,
        least_chance: float = LEAST_CHANCE,
        tuner: Tuner | None = None,
    ) -> None:
        limits = scheduler.limits
        self._scheduler = scheduler
        self._drafters = drafters
        self._model = model
        self._most_tokens = most_tokens
        self._least_chance = least_chance
        self._most_rows = min(limits.max_sampled_rows, limits.max_tokens)
        self._tuner = tuner or Tuner(self._most_rows)
        self._acceptances: dict[Request, Acceptance] = {}
        self._barred: set[Request] = set()

    def add_drafts(self, plan: Plan) -> None:
        sequences = len(plan)
        room = min(self._most_rows - sequences, self._scheduler.longest_draft())
        if not (room and self._has_room(plan) and self._tuner.may_draft()):
            return
        began = self._tuner.clock()
        requests = cast("list[Request]", plan.decoding.sequences)
        guesses = {each: self._look_up(each) for each in requests if self._may_draft(each)}
        asked_model = self._ask_model(guesses, sequences, room)
        offers = [self._offer(request, guess) for request, guess in guesses.items() if guess]
        chances = [offer.chances for offer in offers]
        widths = self._tuner.widths(chances, sequences, room=room)
        for offer, width in zip(offers, widths, strict=True):
            if width:
                self._scheduler.add_draft(plan, offer.request, tuple(offer.tokens[:width]))
        if not plan.drafted and not asked_model:
            self._tuner.note_vain_search(self._tuner.clock() - began)

    def needs_results(self, plan: Plan) -> bool:
        """Whether this step's results must be read before the next step is planned."""
        return plan.drafted > 0 or (self._model is not None and self._has_room(plan))

    def note_results(self, plan: Plan) -> None:
        """Call this as soon as a step's results have arrived."""
        self._tuner.note_step(len(plan), plan.drafted, self._has_room(plan))

    def bar(self, request: Request) -> None:
        """Draft no more for this request."""
        self._barred.add(request)

    def end(self, request: Request) -> None:
        self._acceptances.pop(request, None)
        self._barred.discard(request)
        for drafter in self._drafters:
            drafter.learn(request)
        if self._model:
            self._model.forget(request)

    def close(self) -> None:
        if self._model:
            self._model.runner.close()

    def _has_room(self, plan: Plan) -> bool:
        """Whether a step reads no prompt, preempts nobody, and has a spare row per sequence."""
        reads_prompt = bool(plan.spans) and not plan.drafted
        return not reads_prompt and not plan.preemptions and 2 * len(plan) <= self._most_rows

    def _may_draft(self, request: Request) -> bool:
        return request.computed + 1 < request.max_length and request not in self._barred

    def _look_up(self, request: Request) -> Guess | None:
        """The guess with the longest match, unless a grammar knows better."""
        if request not in self._acceptances:
            self._acceptances[request] = Acceptance()
        self._acceptances[request].update(request)
        # While a token is pending, a guess spends its first token on that.
        most_tokens = self._most_tokens + (request.pending_row is not None)
        best = None
        for drafter in self._drafters:
            guess = drafter.guess(request, most_tokens)
            if guess and (best is None or guess.matched > best.matched):
                best = guess
        if not (request.rules and request.rules.grammar):
            return best
        forced = request.rules.grammar.forced_tokens()[:most_tokens]
        if not forced:
            return best
        if best and list(best.tokens[: len(forced)]) == forced:
            return best._replace(forced=len(forced))
        return Guess(forced, forced=len(forced))

    def _ask_model(self, guesses: dict[Request, Guess | None], sequences: int, room: int) -> bool:
        """Let the draft model guess where nothing better is known, if that pays."""
        if self._model is None:
            return False
        requests = [request for request, guess in guesses.items() if self._is_weak(request, guess)]
        if not requests or any(request.pending_row is not None for request in guesses):
            return False
        rates = [self._acceptances[request].model_rate for request in requests]
        most_passes = min(self._most_tokens, room // len(requests))
        passes = self._tuner.model_passes(rates, sequences, most_passes)
        if not passes:
            for request in requests:
                self._acceptances[request].rest_model()
            return False
        began = self._tuner.clock()
        guessed = self._model.guess(requests, passes)
        self._tuner.note_model(self._tuner.clock() - began, guessed.plain_passes)
        for request, tokens in guessed.tokens.items():
            guesses[request] = Guess(tokens)
        return True

    def _is_weak(self, request: Request, guess: Guess | None) -> bool:
        """Whether the draft model would more likely be right."""
        acceptance = self._acceptances[request]
        return guess is None or not acceptance.chances(guess, least=acceptance.model_rate)

    def _offer(self, request: Request, guess: Guess) -> _Offer:
        acceptance = self._acceptances[request]
        acceptance.expect(request, guess)
        chances = acceptance.chances(guess, self._least_chance)
        # While a token is pending, the guess begins with it.
        first = request.computed - len(request.tokens)
        # No row is needed after the answer's last token.
        end = min(len(chances), request.max_length - len(request.tokens) - 1)
        for index, token_id in enumerate(guess.tokens[:end]):
            if token_id in request.stop_ids:
                end = index
                break
        return _Offer(request, guess.tokens[first:end], chances[first:end])

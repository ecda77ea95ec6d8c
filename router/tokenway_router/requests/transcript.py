"""An answer's text and its end, as a function of its ids alone. That makes resuming exact."""

from collections.abc import Iterable

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from tokenway.errors import invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.requests.preparation import Prepared
from tokenway_router.text.formats.reasoning import ReasoningParser
from tokenway_router.text.formats.tool_calls import ToolCallParser
from tokenway_router.text.scanner import Scanner
from tokenway_router.text.tokenizing.detokenizer import new_detokenizer

Events = RepeatedCompositeFieldContainer[pb.GenerateResponse]
_TOKENS_PER_DELTA = 256


class Transcript:
    """Tokens that the client has not taken yet are merged into one delta."""

    def __init__(self, prepared: Prepared) -> None:
        job, vocabulary = prepared.job, prepared.model.text.vocabulary
        self.token_ids: list[int] = []
        self.finish_reason: pb.FinishReason | None = None
        self.stop_text = ""
        self.reasoning_tokens = 0
        self._vocabulary = vocabulary
        self._stop_ids = frozenset(job.stop_token_ids)
        self._min_tokens, self._max_tokens = job.min_tokens, job.max_tokens
        context = () if prepared.is_chat else job.prompt_ids[-16:]
        self._detokenizer = new_detokenizer(vocabulary, context)
        self._stops = Scanner(prepared.stops) if prepared.stops else None
        self._reasoning = (
            ReasoningParser(prepared.reasoning == "open") if prepared.reasoning else None
        )
        self._tools = None
        if prepared.tool_names:
            id_seed = prepared.state.prompt_digest + str(job.sampling.seed).encode()
            self._tools = ToolCallParser(prepared.tool_names, id_seed, prepared.single_call)
        self._scored_prompt = 1
        self._sealed: list[pb.Delta] = []
        self._taken = 0
        self._text = ""
        self._extras: pb.Delta | None = None

    def add(self, token_id: int, logprobs: pb.TokenLogprobs | None = None) -> None:
        self.token_ids.append(token_id)
        count, reason = len(self.token_ids), None
        if token_id in self._stop_ids:
            text, reason = self._detokenizer.flush(), pb.FINISH_REASON_STOP
        else:
            text = self._detokenizer.add(token_id)
            if count >= self._max_tokens:
                text, reason = text + self._detokenizer.flush(), pb.FINISH_REASON_LENGTH
        self._add_text(text, reason)
        if logprobs is not None:
            self._extra().logprobs.append(self._spelled(logprobs))
        if count - self._taken >= _TOKENS_PER_DELTA:
            self._sealed.append(self._seal(pb.Delta()))

    def replay(self, token_ids: Iterable[int]) -> None:
        """Catch up with the ids that a resuming client has already."""
        for token_id in token_ids:
            if self.finish_reason:
                raise invalid(
                    "resume.token_ids go on past the end of the answer", field="resume.token_ids"
                )
            self.add(token_id)
        self.drop_untaken()

    def end(self, reason: pb.FinishReason) -> None:
        """For an end that the ids do not show, as when only the prompt was scored."""
        self._add_text(self._detokenizer.flush(), reason)

    def add_prompt_logprobs(self, position: int, entries: list[pb.TokenLogprobs]) -> None:
        """A worker that takes over starts from the beginning, and each position counts once."""
        if fresh := entries[self._scored_prompt - position :]:
            self._scored_prompt += len(fresh)
            self._sealed.append(pb.Delta(prompt_logprobs=map(self._spelled, fresh)))

    def announce_state(self, resume_state: bytes) -> None:
        self._extra().resume_state = resume_state

    def take(self, into: Events, request_id: str) -> bool:
        """Write what is new into `into`. Returns whether more is waiting."""
        if self._sealed:
            for delta in self._sealed:
                into.add(request_id=request_id, delta=delta)
            self._sealed = []
        if self._has_news():
            self._seal(into.add(request_id=request_id).delta)
        return False

    def drop_untaken(self) -> bool:
        """Returns whether there was anything."""
        had_news = bool(self._sealed) or self._has_news()
        self._sealed, self._taken, self._text, self._extras = [], len(self.token_ids), "", None
        return had_news

    def _has_news(self) -> bool:
        return self._taken < len(self.token_ids) or self._text != "" or self._extras is not None

    def _add_text(self, text: str, reason: pb.FinishReason | None) -> None:
        if self._stops:
            text, rest = self._stops.feed(text, armed=len(self.token_ids) > self._min_tokens)
            if rest is not None:
                reason = pb.FINISH_REASON_STOP
            elif reason:
                text += self._stops.flush()
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, final=bool(reason))
            if reasoning:
                self._extra().reasoning += reasoning
        if self._tools:
            text, calls = self._tools.feed(text, final=bool(reason))
            if calls:
                self._extra().tool_calls.extend(calls)
            if self._tools.is_complete or (
                self._tools.call_count and reason == pb.FINISH_REASON_STOP
            ):
                reason = pb.FINISH_REASON_TOOL_CALLS
        self._text += text
        self.finish_reason = reason

    def _extra(self) -> pb.Delta:
        if self._extras is None:
            self._extras = pb.Delta()
        return self._extras

    def _seal(self, delta: pb.Delta) -> pb.Delta:
        delta.text = self._text
        delta.token_ids.extend(self.token_ids[self._taken :])
        if self._extras is not None:
            delta.MergeFrom(self._extras)
        self._taken, self._text, self._extras = len(self.token_ids), "", None
        return delta

    def _spelled(self, logprobs: pb.TokenLogprobs) -> pb.TokenLogprobs:
        for entry in (logprobs.chosen, *logprobs.top):
            entry.token = self._vocabulary.token_bytes(entry.token_id)
        return logprobs

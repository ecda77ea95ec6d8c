"""An answer's parts and its end, as a function of its ids alone. That makes resuming exact."""

import hashlib
from collections import deque
from collections.abc import Iterable

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from tokenway.errors import invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.requests.preparation import Prepared
from tokenway_router.text.answer_parser import AnswerParser
from tokenway_router.text.parsing.answer import Kind, Part
from tokenway_router.text.stop_scanner import StopScanner
from tokenway_router.text.tokenizing.detokenizer import new_detokenizer

Events = RepeatedCompositeFieldContainer[pb.GenerateResponse]
_TOKENS_PER_DELTA = 256
_LOGPROBS_PER_TAKE = 2000
_CONTEXT_TOKENS = 16
_JOINED_KINDS = (Kind.REASONING, Kind.ARGUMENTS)


class Transcript:
    """Turns an answer's ids into deltas. What the client has not taken yet is merged into one."""

    def __init__(self, prepared: Prepared) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: pb.FinishReason | None = None
        self.stop_text = ""
        self.reasoning_tokens = 0

        job = prepared.job
        text = prepared.model.text
        self._prepared = prepared
        self._vocabulary = text.vocabulary
        self._stop_ids = frozenset(job.stop_token_ids)
        self._min_tokens = job.min_tokens
        self._max_tokens = job.max_tokens
        context = () if prepared.is_chat else job.prompt_ids[-_CONTEXT_TOKENS:]
        self._detokenizer = new_detokenizer(text.vocabulary, context, prepared.keeps_special_tokens)

        self._parser: AnswerParser | None = None
        self._marker_characters: dict[int, str] = {}
        stops = set(prepared.stops)
        if prepared.shape.format:
            markers = text.visible_markers if prepared.keeps_special_tokens else text.markers
            self._parser = AnswerParser(prepared.shape.format, prepared.shape.plan, markers)
            self._marker_characters = text.markers.characters
            stops.update(map(text.markers.mark, prepared.stops))
        self._stops = StopScanner(sorted(stops), prepared.includes_stop_text) if stops else None
        self._calls: list[pb.ToolCall] = []
        self._has_whole_call = False

        self._scored_prompt = 1
        self._sealed: deque[pb.Delta] = deque()
        self._taken = 0
        self._parts: list[Part] = []
        self._text = ""
        """The text after `_parts`. For a plain answer it is all that there is."""
        self._extras: pb.Delta | None = None
        """Logprobs and a new resume state, which most deltas do not have."""

    def add(self, token_id: int, logprobs: pb.TokenLogprobs | None = None) -> None:
        self.token_ids.append(token_id)
        count = len(self.token_ids)
        reason = None
        if token_id in self._stop_ids:
            text = self._detokenizer.add(token_id) if self._prepared.includes_stop_text else ""
            reason = pb.FINISH_REASON_STOP
        elif token_id in self._marker_characters:
            text = self._detokenizer.flush() + self._marker_characters[token_id]
        else:
            text = self._detokenizer.add(token_id)
        if count >= self._max_tokens and not reason:
            reason = pb.FINISH_REASON_LENGTH
        if reason or self._stops or self._parser:
            self._add_text(text, reason)
        else:
            self._text += text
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
            self._sealed.clear()
        self.drop_untaken()

    def end(self, reason: pb.FinishReason) -> None:
        """End the answer where its ids do not show an end, as when only the prompt was scored."""
        self._add_text("", reason)

    def add_prompt_logprobs(self, position: int, entries: list[pb.TokenLogprobs]) -> None:
        """Take the logprobs of the prompt from `position` on.

        A worker that takes over starts from the beginning, and each position counts once.
        """
        fresh = entries[self._scored_prompt - position :]
        self._scored_prompt += len(fresh)
        step = max(1, _LOGPROBS_PER_TAKE // (1 + self._prepared.job.prompt_logprobs))
        for start in range(0, len(fresh), step):
            self._sealed.append(pb.Delta(prompt_logprobs=fresh[start : start + step]))

    def announce_state(self, resume_state: bytes) -> None:
        self._extra().resume_state = resume_state

    def take(self, into: Events, request_id: str) -> bool:
        """Write what is new into `into`, and return whether more is waiting."""
        is_one_token = self._taken + 1 == len(self.token_ids)
        if not is_one_token or self._sealed or self._parts or self._extras is not None:
            return self._take_any(into, request_id)
        # Writing in place, field by field, is much cheaper than building a message and copying it.
        event = into.add()
        event.request_id = request_id
        delta = event.delta
        delta.text = self._text
        delta.token_ids.append(self.token_ids[-1])
        self._taken += 1
        self._text = ""
        return False

    def drop_untaken(self) -> bool:
        """Forget what the client has not taken, and return whether there was anything."""
        had_news = bool(self._sealed) or self._has_news()
        self._sealed.clear()
        self._seal(pb.Delta())
        return had_news

    def _take_any(self, into: Events, request_id: str) -> bool:
        """Spelling a prompt's logprobs is slow, so each call does only one delta of them."""
        while self._sealed:
            delta = self._sealed.popleft()
            for logprobs in delta.prompt_logprobs:
                self._spelled(logprobs)
            into.add(request_id=request_id, delta=delta)
            if delta.prompt_logprobs:
                return bool(self._sealed) or self._has_news()
        if self._has_news():
            self._seal(into.add(request_id=request_id).delta)
        return False

    def _has_news(self) -> bool:
        has_ids = self._taken < len(self.token_ids)
        return has_ids or bool(self._text or self._parts) or self._extras is not None

    def _add_text(self, text: str, reason: pb.FinishReason | None) -> None:
        if reason:
            text += self._detokenizer.flush()
        if self._stops:
            text = self._stops.feed(text, armed=len(self.token_ids) > self._min_tokens)
            if self._stops.matched:
                self.stop_text = self._prepared.model.text.markers.as_data(self._stops.matched)
                reason = pb.FINISH_REASON_STOP
            elif reason:
                text += self._stops.flush()
        self.finish_reason = reason
        if self._parser:
            self._parse(self._parser, text)
        else:
            self._text += text

    def _parse(self, parser: AnswerParser, text: str) -> None:
        plan = self._prepared.shape.plan
        for part in parser.feed(text, bool(self.finish_reason)):
            if part.kind is Kind.TEXT:
                self._text += part.text
                continue
            self._add_part(part)
            if part.kind is Kind.CALL_END:
                self._has_whole_call = True
                if plan.single_call:
                    self.finish_reason = pb.FINISH_REASON_TOOL_CALLS
                    break
        self.reasoning_tokens = parser.reasoning_tokens
        if self._has_whole_call and self.finish_reason == pb.FINISH_REASON_STOP:
            self.finish_reason = pb.FINISH_REASON_TOOL_CALLS
        # The stop scanner may still hold a marker, which only the parser can spell.
        if parser.has_only_text_left and not (self._stops or plan.must_call):
            self._parser = None
            self._marker_characters = {}

    def _add_part(self, part: Part) -> None:
        if self._text:
            self._parts.append(Part(Kind.TEXT, self._text))
            self._text = ""
        if self._parts and self._parts[-1].kind is part.kind and part.kind in _JOINED_KINDS:
            self._parts[-1].text += part.text
        else:
            self._parts.append(part)

    def _write_parts(self, delta: pb.Delta) -> None:
        if self._text:
            self._parts.append(Part(Kind.TEXT, self._text))
        for part in self._parts:
            match part.kind:
                case Kind.REASONING:
                    delta.reasoning += part.text
                    delta.parts.add().reasoning = part.text
                case Kind.ARGUMENTS:
                    delta.parts.add().arguments = part.text
                case Kind.TEXT:
                    delta.text += part.text
                    delta.parts.add().text = part.text
                case Kind.CALL:
                    self._calls.append(pb.ToolCall(id=self._next_call_id(), name=part.text))
                    delta.parts.add(tool_call=self._calls[-1])
                case Kind.CALL_END:
                    call = self._calls[-1]
                    delta.tool_calls.add(id=call.id, name=call.name, arguments_json=part.text)
        self._parts = []

    def _next_call_id(self) -> str:
        """The id of the next tool call. It is derived, so that a resumed answer gives the same."""
        prepared = self._prepared
        assert prepared.shape.format
        source = f"{prepared.job.sampling.seed}{len(self._calls)}".encode()
        digest = hashlib.sha256(prepared.state.prompt_digest + source).hexdigest()
        return prepared.shape.format.call_id(digest)

    def _extra(self) -> pb.Delta:
        if self._extras is None:
            self._extras = pb.Delta()
        return self._extras

    def _seal(self, delta: pb.Delta) -> pb.Delta:
        """Move all that has not been taken into `delta`."""
        if self._parts:
            self._write_parts(delta)
        else:
            delta.text = self._text
        if self._extras is not None:
            delta.MergeFrom(self._extras)
            self._extras = None
        delta.token_ids.extend(self.token_ids[self._taken :])
        self._taken = len(self.token_ids)
        self._text = ""
        return delta

    def _spelled(self, logprobs: pb.TokenLogprobs) -> pb.TokenLogprobs:
        for entry in (logprobs.chosen, *logprobs.top):
            entry.token = self._vocabulary.token_bytes(entry.token_id)
        return logprobs

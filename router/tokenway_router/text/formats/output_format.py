"""What every output format has: optional reasoning, and then text with tool calls in it."""

import abc
from collections.abc import Sequence
from typing import ClassVar

from tokenway_router.text.formats.think_tags import ThinkTags
from tokenway_router.text.grammars.lark import (
    ANY_TEXT,
    Lark,
    either,
    escaped,
    regex,
)
from tokenway_router.text.parsing.answer import Answer
from tokenway_router.text.parsing.reader import Steps
from tokenway_router.text.plan import AnswerPlan, Call, Thinking, Tool


class OutputFormat(abc.ABC):
    """One family's way to write an answer: its parser, its grammar, and its writer.

    A family sets the attributes below and says how to read, constrain and write its calls.
    """

    parser_names: ClassVar[tuple[str, ...]] = ()
    """The values of the `tool_call_parser` option that choose it."""
    signature: ClassVar[str]
    """A regular expression that finds a call in an assistant's turn as a template prints it."""
    mention: ClassVar[str] = ""
    """What gives the format away in a template that only describes calls."""
    openers: ClassVar[tuple[str, ...]] = ()
    """The tags that announce calls. A grammar writes the first."""
    other_tags: ClassVar[tuple[str, ...]] = ()
    end_tags: ClassVar[tuple[str, ...]] = ()
    """Tokens that end the answer, whether or not the checkpoint lists them."""
    unmarked_start: ClassVar[str] = ""
    """How calls begin that no tag announces. Those can only open an answer."""
    is_unmarked: ClassVar[bool] = False
    """Whether unmarked calls are the family's own way, and not a slip that is forgiven."""
    forgets_opener: ClassVar[bool] = False
    """Whether, without a grammar, `unmarked_start` also begins a call on any later line."""
    separator: ClassVar[str | None] = None
    """A grammar's expression for what may follow a call, if each has its own opener."""
    efforts: ClassVar[tuple[str, ...]] = ()
    """The reasoning efforts that the model knows, if not all."""

    def __init__(self, think_tags: ThinkTags | None = None) -> None:
        self.think_tags = think_tags

    @abc.abstractmethod
    def read_calls(self, answer: Answer) -> Steps[None]:
        """Read the calls that follow one opener. Raises `Malformed` where there are none."""

    @abc.abstractmethod
    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """A grammar's expression for one call of `tool`."""

    @abc.abstractmethod
    def write_calls(self, calls: Sequence[Call]) -> str:
        """Earlier calls as the model would write them, for a template that prints none."""

    def calls_rule(self, lark: Lark, call: str, single_call: bool) -> str:
        """A grammar's expression for all that follows one opener, given that for one `call`."""
        return call

    def call_id(self, digest: str) -> str:
        return f"call_{digest[:24]}"

    def unmarked_pattern(self, plan: AnswerPlan) -> str:
        """A regular expression for the start of any text that would be read as unmarked calls."""
        return escaped(self.unmarked_start)

    def tags(self) -> list[str]:
        tags = [*self.openers, *self.other_tags, *self.end_tags]
        if self.think_tags:
            tags += [self.think_tags.opener, self.think_tags.closer]
        return tags

    def reasoning_end(self) -> str:
        """The tag that ends reasoning, or "" if the model does not reason."""
        return self.think_tags.closer if self.think_tags else ""

    def thinking_after(self, prompt: str) -> Thinking:
        if self.think_tags is None:
            return Thinking.CLOSED
        return self.think_tags.after(prompt)

    def read(self, answer: Answer) -> Steps[None]:
        """Parse an answer. Whatever is left when this returns is plain text."""
        plan = answer.plan
        if self.think_tags and plan.thinking is not Thinking.CLOSED:
            yield from self.think_tags.read(answer)
        if not plan.tools:
            return
        answer.add_text((yield from answer.reader.space()))
        yield from self._read_unmarked_calls(answer)
        is_at_calls = answer.calls_begun or (yield from answer.reader.sees(*self.openers))
        if plan.constrains_text and not is_at_calls:
            return
        starts = self.openers
        if self.forgets_opener and not plan.has_grammar:
            starts += (f"\n{self.unmarked_start}",)
        while (yield from answer.reader.copy_before(starts, answer.add_text)):
            if opener := (yield from answer.reader.accept(*self.openers)):
                yield from answer.attempt(self.read_calls(answer), opener)
            else:
                answer.add_text((yield from answer.reader.space()))
                yield from self._read_unmarked_calls(answer)

    def answer_rule(self, lark: Lark, plan: AnswerPlan, text: str | None) -> str:
        """A grammar's expression for the whole answer. `text` is the caller's constraint."""
        if not plan.tools:
            assert text
            body = text
        elif plan.must_call:
            body = self._only_calls_rule(lark, plan)
        elif text:
            body = either([self._only_calls_rule(lark, plan), text])
        else:
            body = self._text_and_calls_rule(lark, plan)
        if self.think_tags and plan.thinking is not Thinking.CLOSED:
            return f"{self.think_tags.rule(lark, plan.thinking)} {body}"
        return body

    def _read_unmarked_calls(self, answer: Answer) -> Steps[None]:
        is_doubtful = answer.plan.constrains_text
        if not self.unmarked_start or (is_doubtful and not self.is_unmarked):
            return
        if (yield from answer.reader.sees(self.unmarked_start)):
            answer.is_unmarked = True
            answer.needs_known_name = is_doubtful or not self.is_unmarked
            yield from answer.attempt(self.read_calls(answer))
            answer.is_unmarked = False
            answer.needs_known_name = False

    def _after_opener_rule(self, lark: Lark, plan: AnswerPlan) -> str:
        call = lark.rule(either(self.call_rule(lark, tool) for tool in plan.tools.values()))
        return lark.rule(self.calls_rule(lark, call, plan.single_call))

    def _only_calls_rule(self, lark: Lark, plan: AnswerPlan) -> str:
        calls = self._after_opener_rule(lark, plan)
        if self.is_unmarked:
            tokens = [lark.literal(opener) for opener in self.openers if lark.is_token(opener)]
            return f"{either(tokens)}? {calls}" if tokens else calls
        calls = f"{lark.literal(self.openers[0])} {calls}"
        if plan.single_call or self.separator is None:
            return calls
        return f"({calls} {self.separator})+"

    def _text_and_calls_rule(self, lark: Lark, plan: AnswerPlan) -> str:
        """Free text, in which whatever the parser would take for a call is a valid one."""
        calls = self._after_opener_rule(lark, plan)
        first_text = ANY_TEXT
        if self.unmarked_start:
            unmarked = regex(rf"[ \t\r\n]*{self.unmarked_pattern(plan)}(?s:.*)")
            first_text = f"{ANY_TEXT} & ~{unmarked}"
        first_calls = [f"{lark.text_through(tag, first_text)} {calls}" for tag in self.openers]
        if self.is_unmarked:
            first_calls.append(calls)
        more = ""
        if self.separator is not None and not plan.single_call:
            opening = either(lark.text_through(tag) for tag in self.openers)
            more = f"({opening} {calls})* {lark.terminal(ANY_TEXT)}"
        return either([lark.terminal(first_text), f"{either(first_calls)} {more}"])

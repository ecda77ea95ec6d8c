"""Hermes, Qwen 2.5 and 3, Granite 4 and SmolLM3: a JSON object between `<tool_call>` tags."""

from collections.abc import Sequence

from tokenway_router.text.formats.json_family import JsonFamily
from tokenway_router.text.grammars.lark import LINE_BREAKS, Lark
from tokenway_router.text.parsing.answer import Answer
from tokenway_router.text.parsing.json_calls import read_call_object, read_call_sequence
from tokenway_router.text.parsing.reader import Steps
from tokenway_router.text.plan import Call

_OPENER = "<tool_call>"
_CLOSER = "</tool_call>"


class Hermes(JsonFamily):
    parser_names = ("hermes", "qwen25", "granite4")
    signature = r"<tool_call>\s*\{"
    mention = _OPENER
    openers = (_OPENER,)
    other_tags = (_CLOSER,)
    unmarked_start = "{"
    separator = LINE_BREAKS

    def read_calls(self, answer: Answer) -> Steps[None]:
        if answer.is_unmarked:
            yield from read_call_sequence(answer)
            return
        has_more = True
        while has_more:
            yield from read_call_object(answer)
            yield from answer.reader.space()
            closer = yield from answer.reader.accept(_CLOSER)
            answer.end_call()
            has_more = not closer and bool((yield from answer.reader.sees("{")))

    def calls_rule(self, lark: Lark, call: str, single_call: bool) -> str:
        return f'"\\n"? {call} "\\n"? {lark.literal(_CLOSER)}'

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{_OPENER}\n{self.write_call(call)}\n{_CLOSER}" for call in calls)

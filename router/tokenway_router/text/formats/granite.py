"""Granite 3: a tag, and then a JSON array of calls."""

from collections.abc import Sequence

from tokenway_router.text.formats.json_family import JsonFamily
from tokenway_router.text.grammars.lark import Lark, repeated
from tokenway_router.text.parsing.answer import Answer
from tokenway_router.text.parsing.json_calls import read_call_list
from tokenway_router.text.parsing.reader import Steps
from tokenway_router.text.plan import Call

_OPENER = "<|tool_call|>"


class Granite(JsonFamily):
    parser_names = ("granite",)
    signature = r"<\|?tool_call\|?>\s*\["
    mention = _OPENER
    openers = (_OPENER, "<tool_call>")  # Granite 3.1 writes the second.
    unmarked_start = "["

    def read_calls(self, answer: Answer) -> Steps[None]:
        return read_call_list(answer)

    def calls_rule(self, lark: Lark, call: str, single_call: bool) -> str:
        calls = repeated(call, '", "', single_call)
        return f'" "? "[" {calls} "]"'

    def write_calls(self, calls: Sequence[Call]) -> str:
        return f"{_OPENER}[{', '.join(map(self.write_call, calls))}]"

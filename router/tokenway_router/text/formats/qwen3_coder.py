"""Qwen3-Coder and Qwen 3.5: `<function=name>` with a `<parameter=key>` for each argument."""

import re
from collections.abc import Sequence

from tokenway_router.text.formats.output_format import OutputFormat
from tokenway_router.text.grammars.arguments import (
    Argument,
    keyed_arguments_rule,
    tagged_value_rule,
)
from tokenway_router.text.grammars.lark import LINE_BREAKS, Lark
from tokenway_router.text.grammars.value_types import argument_type
from tokenway_router.text.parsing.answer import NAME, Answer
from tokenway_router.text.parsing.json_values import quote
from tokenway_router.text.parsing.reader import Steps
from tokenway_router.text.parsing.tagged_values import ValueEnd, copy_tagged_value, unquoted
from tokenway_router.text.plan import Call, Tool

_OPENER = "<tool_call>"
_CLOSER = "</tool_call>"
_FUNCTION = "<function="
_FUNCTION_END = "</function>"
_PARAMETER = "<parameter="
_PARAMETER_END = "</parameter>"
_KEY = re.compile(r"[^>\n\ud800-\udfff]*")
_VALUE_END = ValueEnd(("\n" + _PARAMETER_END, _PARAMETER_END), (_PARAMETER, _FUNCTION_END))


class Qwen3Coder(OutputFormat):
    parser_names = ("qwen3_coder", "qwen3_xml")
    signature = r"<tool_call>\s*<function="
    mention = _PARAMETER
    openers = (_OPENER,)
    other_tags = (_CLOSER, _FUNCTION_END, _PARAMETER_END)
    unmarked_start = _FUNCTION
    forgets_opener = True
    separator = LINE_BREAKS

    def read_calls(self, answer: Answer) -> Steps[None]:
        yield from self._read_call(answer)
        while not answer.plan.has_grammar and (yield from answer.reader.sees(_FUNCTION)):
            yield from self._read_call(answer)

    def _read_call(self, answer: Answer) -> Steps[None]:
        reader = answer.reader
        yield from reader.expect(_FUNCTION)
        name = yield from reader.run(NAME)
        yield from reader.expect(">")
        answer.begin_call(name)
        answer.add_arguments("{")
        separator = ""
        while (yield from reader.expect(_PARAMETER, _FUNCTION_END)) == _PARAMETER:
            key = yield from reader.run(_KEY)
            yield from reader.expect(">")
            yield from reader.accept("\n")
            answer.add_arguments(f"{separator}{quote(key)}: ")
            value_type = argument_type(answer.plan.tools.get(name), key)
            yield from copy_tagged_value(answer, value_type, _VALUE_END)
            separator = ", "
        answer.add_arguments("}")
        yield from reader.space()
        yield from reader.accept(_CLOSER)
        answer.end_call()

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        def argument_rule(argument: Argument) -> str:
            key = argument.key_rule(lark, "\n" + _PARAMETER, ">\n", _KEY)
            value = tagged_value_rule(lark, argument, "\n", _PARAMETER_END)
            return f"{key} {value}"

        opening = lark.literal(f"\n{_FUNCTION}{tool.name}>")
        closing = lark.literal(f"\n{_FUNCTION_END}\n{_CLOSER}")
        return f"{opening} {keyed_arguments_rule(lark, tool, argument_rule)} {closing}"

    def write_calls(self, calls: Sequence[Call]) -> str:
        lines = []
        for call in calls:
            lines += [_OPENER, f"{_FUNCTION}{call.name}>"]
            for key, value in call.arguments.items():
                lines += [f"{_PARAMETER}{key}>", unquoted(value), _PARAMETER_END]
            lines += [_FUNCTION_END, _CLOSER]
        return "\n".join(lines)

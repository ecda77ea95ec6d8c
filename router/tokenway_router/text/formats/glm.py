"""GLM 4.5 to 4.7: the tool's name, and then `<arg_key>` and `<arg_value>` for each argument."""

import re
from collections.abc import Sequence

from tokenway_router.text.formats.output_format import OutputFormat
from tokenway_router.text.grammars.arguments import (
    Argument,
    keyed_arguments_rule,
    tagged_value_rule,
)
from tokenway_router.text.grammars.lark import LINE_BREAKS, Lark, string
from tokenway_router.text.grammars.value_types import argument_type
from tokenway_router.text.parsing.answer import NAME, Answer
from tokenway_router.text.parsing.json_values import quote
from tokenway_router.text.parsing.reader import Steps
from tokenway_router.text.parsing.tagged_values import ValueEnd, copy_tagged_value, unquoted
from tokenway_router.text.plan import Call, Tool

_OPENER = "<tool_call>"
_CLOSER = "</tool_call>"
_KEY = "<arg_key>"
_KEY_END = "</arg_key>"
_VALUE = "<arg_value>"
_VALUE_END = "</arg_value>"
_WHOLE_KEY = re.compile(rf"(?!.*{_KEY_END})[^\ud800-\udfff]*", re.DOTALL)
_END_OF_VALUE = ValueEnd((_VALUE_END,), (_KEY, _CLOSER))
_NEWLINE = '"\\n"?'  # GLM 4.7 leaves out the line breaks that its predecessors write.


class Glm(OutputFormat):
    parser_names = ("glm45", "glm47")
    signature = r"<tool_call>\w+\s*<arg_key>"
    mention = _KEY
    openers = (_OPENER,)
    other_tags = (_CLOSER, _KEY, _KEY_END, _VALUE, _VALUE_END)
    end_tags = ("<|observation|>",)
    separator = LINE_BREAKS

    def read_calls(self, answer: Answer) -> Steps[None]:
        reader = answer.reader
        yield from reader.space()
        name = yield from reader.run(NAME)
        tag = yield from reader.expect(_KEY, _CLOSER)
        answer.begin_call(name)
        answer.add_arguments("{")
        separator = ""
        while tag == _KEY:
            pieces: list[str] = []
            yield from reader.copy_until((_KEY_END,), pieces.append)
            key = reader.markers.as_data("".join(pieces))
            yield from reader.expect(_VALUE)
            answer.add_arguments(f"{separator}{quote(key)}: ")
            value_type = argument_type(answer.plan.tools.get(name), key)
            yield from copy_tagged_value(answer, value_type, _END_OF_VALUE)
            separator = ", "
            tag = yield from reader.expect(_KEY, _CLOSER)
        answer.add_arguments("}")
        answer.end_call()

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        def argument_rule(argument: Argument) -> str:
            key = argument.key_rule(lark, _KEY, _KEY_END, _WHOLE_KEY)
            value = tagged_value_rule(lark, argument, "", _VALUE_END)
            return f"{key} {_NEWLINE} {lark.literal(_VALUE)} {value} {_NEWLINE}"

        arguments = keyed_arguments_rule(lark, tool, argument_rule)
        return f"{string(tool.name)} {_NEWLINE} {arguments} {lark.literal(_CLOSER)}"

    def write_calls(self, calls: Sequence[Call]) -> str:
        lines = []
        for call in calls:
            lines.append(_OPENER + call.name)
            for key, value in call.arguments.items():
                lines += [_KEY + key + _KEY_END, _VALUE + unquoted(value) + _VALUE_END]
            lines.append(_CLOSER)
        return "\n".join(lines)

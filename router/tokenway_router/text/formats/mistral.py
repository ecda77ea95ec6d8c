"""Mistral: `[TOOL_CALLS]`, and then a JSON array or, from tokenizer 11 on, `name[ARGS]{...}`."""

from collections.abc import Sequence

from tokenway_router.text.formats.json_family import JsonFamily
from tokenway_router.text.grammars.arguments import json_arguments_rule, json_call_rule
from tokenway_router.text.grammars.lark import Lark, repeated, string
from tokenway_router.text.parsing.answer import NAME, Answer
from tokenway_router.text.parsing.json_calls import read_arguments, read_call_list
from tokenway_router.text.parsing.json_values import quote
from tokenway_router.text.parsing.reader import Steps
from tokenway_router.text.plan import Call, Tool

_OPENER = "[TOOL_CALLS]"
_CALL_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"
_ID = "/[A-Za-z0-9]{9}/"


class Mistral(JsonFamily):
    parser_names = ("mistral",)
    signature = r"\[TOOL_CALLS\]\s*\["
    mention = "[AVAILABLE_TOOLS]"
    openers = (_OPENER,)
    other_tags = (_CALL_ID, _ARGUMENTS)

    def read_calls(self, answer: Answer) -> Steps[None]:
        """Read either form. An id that the model makes up is dropped for the router's own."""
        reader = answer.reader
        yield from reader.space()
        if (yield from reader.sees("[")):
            yield from read_call_list(answer)
            return
        name = yield from reader.run(NAME)
        if (yield from reader.accept(_CALL_ID)):
            yield from reader.run(NAME)
        yield from reader.accept(_ARGUMENTS)
        yield from read_arguments(answer, name)
        answer.end_call()

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        id_key = string(', "id": "')
        return json_call_rule(lark, tool, "arguments", more=f'({id_key} {_ID} "\\"")?')

    def calls_rule(self, lark: Lark, call: str, single_call: bool) -> str:
        calls = repeated(call, '", "', single_call)
        return f'" "? "[" {calls} "]"'

    def write_calls(self, calls: Sequence[Call]) -> str:
        return f"{_OPENER}[{', '.join(map(self.write_call, calls))}]"

    def call_id(self, digest: str) -> str:
        return digest[:9]  # Mistral's templates take no other length.


class MistralV11(Mistral):
    signature = r"\[TOOL_CALLS\]\s*\w"
    mention = _ARGUMENTS
    separator = ""

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.literal(_CALL_ID)} {_ID})?"
        arguments = json_arguments_rule(lark, tool)
        return f"{string(tool.name)} {call_id} {lark.literal(_ARGUMENTS)} {arguments}"

    def calls_rule(self, lark: Lark, call: str, single_call: bool) -> str:
        return call

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "".join(_OPENER + call.name + _ARGUMENTS + quote(call.arguments) for call in calls)

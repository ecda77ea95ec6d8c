"""Llama 3.1 to 3.3: the answer is a JSON object, sometimes after `<|python_tag|>`."""

from collections.abc import Sequence

from tokenway_router.text.formats.json_family import JsonFamily
from tokenway_router.text.grammars.lark import Lark, repeated
from tokenway_router.text.parsing.answer import Answer
from tokenway_router.text.parsing.json_calls import read_call_sequence
from tokenway_router.text.parsing.reader import Steps
from tokenway_router.text.plan import Call


class Llama3Json(JsonFamily):
    parser_names = ("llama3_json", "llama4_json")
    signature = r'\A\s*(<\|python_tag\|>)?\s*\{\s*"name"|<\|python_tag\|>\s*\{'
    mention = "<|python_tag|>"
    openers = ("<|python_tag|>",)
    end_tags = ("<|eom_id|>",)
    unmarked_start = "{"
    is_unmarked = True
    arguments_key = "parameters"

    def read_calls(self, answer: Answer) -> Steps[None]:
        return read_call_sequence(answer)

    def calls_rule(self, lark: Lark, call: str, single_call: bool) -> str:
        return repeated(call, '"; "', single_call)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "; ".join(map(self.write_call, calls))

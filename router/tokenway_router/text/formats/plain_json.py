"""For a model whose own format is unknown: a grammar can still force one call, as bare JSON."""

from collections.abc import Sequence

from tokenway_router.text.formats.json_family import JsonFamily
from tokenway_router.text.parsing.answer import Answer
from tokenway_router.text.parsing.json_calls import read_call_sequence
from tokenway_router.text.parsing.reader import Steps
from tokenway_router.text.plan import Call


class PlainJson(JsonFamily):
    unmarked_start = "{"
    is_unmarked = True

    def read_calls(self, answer: Answer) -> Steps[None]:
        return read_call_sequence(answer)

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "\n".join(map(self.write_call, calls))

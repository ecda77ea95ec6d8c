"""What the families have in common that write a call as one JSON object."""

from typing import ClassVar

from tokenway_router.text.formats.output_format import OutputFormat
from tokenway_router.text.grammars.arguments import json_call_rule
from tokenway_router.text.grammars.lark import Lark, escaped
from tokenway_router.text.parsing.json_values import quote
from tokenway_router.text.plan import AnswerPlan, Call, Tool


class JsonFamily(OutputFormat):
    arguments_key: ClassVar[str] = "arguments"

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        return json_call_rule(lark, tool, self.arguments_key)

    def write_call(self, call: Call) -> str:
        return quote({"name": call.name, self.arguments_key: call.arguments})

    def unmarked_pattern(self, plan: AnswerPlan) -> str:
        start = super().unmarked_pattern(plan)
        if self.is_unmarked:
            return start
        # A slip is forgiven only with a tool's name, so other JSON remains possible as text.
        names = "|".join(map(escaped, plan.tools))
        return rf"""{start}(?s:.*)name["']\s*:\s*["']({names})["']"""

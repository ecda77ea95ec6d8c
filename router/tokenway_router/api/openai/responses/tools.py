"""The tools of a Responses request as plain functions, which is all that chat templates know."""

from collections.abc import Iterator
from typing import NamedTuple

from tokenway.enum_names import TOOL_MODES
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.http.generating import json_text
from tokenway_router.api.openai.conventions import allowed_tools_choice
from tokenway_router.api.openai.responses import bodies

CUSTOM_PARAMETER = "input"
"""The one parameter of the function that stands for a custom tool."""
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_PARAMETER: {"type": "string"}},
    "required": [CUSTOM_PARAMETER],
    "additionalProperties": False,
}


class Offer(NamedTuple):
    """A tool as the client names it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


def function_name(name: str, namespace: str) -> str:
    """What the model calls the tool."""
    return f"{namespace}__{name}" if namespace else name


def offers(body: bodies.ResponsesBody) -> dict[str, Offer]:
    """The tools that the model may call, by the name of the function."""
    return {
        function_name(tool.name, namespace): Offer(tool.name, namespace, tool.type == "custom")
        for tool, namespace, _ in _callable_tools(body)
    }


def functions(body: bodies.ResponsesBody) -> Iterator[pb.Tool]:
    for tool, namespace, preface in _callable_tools(body):
        function = pb.Tool(
            name=function_name(tool.name, namespace),
            description="\n".join(text for text in (preface, tool.description) if text),
        )
        if isinstance(tool, bodies.CustomTool):
            function.parameters_json = json_text(_CUSTOM_SCHEMA)
            function.strict = True
        else:
            function.parameters_json = json_text(tool.parameters)
            function.strict = tool.strict
        yield function


def tool_choice(choice: bodies.ToolChoice) -> pb.ToolChoice:
    if isinstance(choice, bodies.ToolMode):
        return pb.ToolChoice(mode=TOOL_MODES[choice.type])
    if isinstance(choice, bodies.NamedTool):
        name = function_name(choice.name, choice.namespace)
        return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, name=name)
    names = [function_name(tool.name, tool.namespace) for tool in choice.tools]
    return allowed_tools_choice(names, choice.mode)


class _CallableTool(NamedTuple):
    tool: bodies.FunctionTool | bodies.CustomTool
    namespace: str = ""
    preface: str = ""
    """The namespace's description, which only its first tool carries."""


def _callable_tools(body: bodies.ResponsesBody) -> Iterator[_CallableTool]:
    for tool in body.tools:
        if isinstance(tool, bodies.Namespace):
            for index, member in enumerate(tool.tools):
                yield _CallableTool(member, tool.name, "" if index else tool.description)
        elif not isinstance(tool, bodies.OfflineSearch):
            yield _CallableTool(tool)

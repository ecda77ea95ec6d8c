"""Checking a chat, and writing it out with the model's template."""

import datetime
from collections.abc import Mapping
from typing import Any

import jinja2

from tokenway.errors import ConfigError, invalid, quoted, unsupported
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.reading.strict_json import JsonError, parse_json
from tokenway_common.link.chat_template import compile_template
from tokenway_router.text.formats.reasoning import OPEN_TAG
from tokenway_router.text.formats.tool_calls import check_tools

_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = {"messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception"}


def check_chat(chat: pb.Chat) -> None:
    if not chat.messages:
        raise invalid("messages is empty", field="messages")
    for index, message in enumerate(chat.messages):
        if message.role not in _ROLES:
            roles = ", ".join(_ROLES)
            raise invalid(
                f"messages[{index}].role is {quoted(message.role)}; use one of {roles}",
                field=f"messages[{index}].role",
            )
    check_tools(chat)


def wants_generation_prompt(chat: pb.Chat) -> bool:
    return chat.add_generation_prompt or not chat.HasField("add_generation_prompt")


class ChatTemplates:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources, self._special_tokens = dict(sources), dict(special_tokens)
        self._compiled: dict[str, jinja2.Template | ConfigError] = {}
        for name, source in sources.items():
            try:
                self._compiled[name] = compile_template(source)
            except ConfigError as error:
                self._compiled[name] = error  # Completions still work.
        self.has_reasoning = any(OPEN_TAG in source for source in sources.values())

    def render(self, chat: pb.Chat, now: int) -> str:
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        template = self._compiled.get(name)
        if not isinstance(template, jinja2.Template):
            raise unsupported(
                f"this model has no usable chat template{f' ({template})' if template else ''}; "
                "send a prompt, or give its worker the chat_template option",
                field="messages",
            )
        source = self._sources[name]
        # The turn after a forced call repeats the tools, and only asks for the answer.
        must_choose = (
            chat.tool_choice.mode == pb.TOOL_MODE_UNSPECIFIED and chat.messages[-1].role != "tool"
        )
        if chat.tools and must_choose and "tools" not in source:
            raise unsupported(
                "tools: this model's chat template does not show tools to the model; force a call "
                "with tool_choice, or give its worker a chat_template that does",
                field="tools",
            )
        extra = _json_object("chat_template_kwargs", chat.template_kwargs_json or "{}")
        if reserved := extra.keys() & _RESERVED:
            raise invalid(
                f"chat_template_kwargs cannot set {min(reserved)}", field="chat_template_kwargs"
            )
        variables = {
            **self._special_tokens,
            **extra,
            "messages": [_message(message, "developer" in source) for message in chat.messages],
            "tools": [_tool(index, tool) for index, tool in enumerate(chat.tools)] or None,
            "add_generation_prompt": wants_generation_prompt(chat),
            "strftime_now": datetime.datetime.fromtimestamp(now, datetime.UTC).strftime,
        }
        try:
            return template.render({"documents": None} | variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise invalid(
                f"the chat template refused the messages: {str(error)[:500]}", field="messages"
            ) from None


def _message(message: pb.ChatMessage, knows_developer: bool) -> dict[str, Any]:
    role = "system" if message.role == "developer" and not knows_developer else message.role
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
        "tool_calls": [_call(call) for call in message.tool_calls],
    }
    return {"role": role, "content": message.content} | {k: v for k, v in optional.items() if v}


def _call(call: pb.ToolCall) -> dict[str, Any]:
    arguments = _json_object("tool_calls.arguments", call.arguments_json or "{}")
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool(index: int, tool: pb.Tool) -> dict[str, Any]:
    function: dict[str, Any] = {"name": tool.name}
    if tool.description:
        function["description"] = tool.description
    if tool.parameters_json:
        function["parameters"] = _json_object(f"tools[{index}].parameters", tool.parameters_json)
    return {"type": "function", "function": function}


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = parse_json(text)
    except JsonError as error:
        raise invalid(f"{name}: {error}", field=name) from None
    if not isinstance(value, dict):
        raise invalid(f"{name} must be a JSON object", field=name)
    return value

"""One conversation in each HTTP dialect, held through the official client and its stream helper."""

import json
from dataclasses import dataclass, field

import anthropic

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
SHOWS_ALL = "{# <think> #}{{ messages | tojson }}"
"""A template that prints every field of every message, for a model that may think."""
SYSTEM = "Be brief."
QUESTION = "Is it warm in Oslo?"


@dataclass
class Said:
    """An answer, whichever dialect it came in. A call is its name and its arguments."""

    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    call_ids: list = field(default_factory=list, compare=False)


def openai_client(fleet, server, **options):
    """A client that checks every reply against its own types."""
    return fleet.openai(server, _strict_response_validation=True, **options)


def anthropic_client(fleet, server, **options):
    defaults = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    client = anthropic.AsyncAnthropic(base_url=server.url, **defaults | options)
    fleet.push_async_callback(client.close)
    return client


async def events_of(response):
    """The JSON of each event of a raw stream, whose name must be its `type`."""
    events = []
    for record in (await response.text()).split("\n\n")[:-1]:
        name, data = record.split("\n")
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        events.append(event)
    return events


class Chat:
    def __init__(self, fleet, server, tools=()):
        self._api = openai_client(fleet, server).chat.completions
        self._tools = [{"type": "function", "function": tool} for tool in tools]
        self._history = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": QUESTION},
        ]

    async def ask(self, stream, max_tokens=400, **extra):
        request = {
            "model": "tiny",
            "messages": self._history,
            "max_tokens": max_tokens,
            "extra_body": {"tools": self._tools, **extra},
        }
        if stream:
            async with self._api.stream(**request) as events:
                await events.until_done()
                completion = events.current_completion_snapshot
        else:
            completion = await self._api.create(**request)
        message = completion.choices[0].message
        self._history.append(message)
        said = Said(message.content or "", getattr(message, "reasoning", ""))
        for call in message.tool_calls or []:
            said.calls.append((call.function.name, json.loads(call.function.arguments)))
            said.call_ids.append(call.id)
        return said

    def add_result(self, call_id, text):
        self._history.append({"role": "tool", "tool_call_id": call_id, "content": text})


class Responses:
    def __init__(self, fleet, server, tools=()):
        self._api = openai_client(fleet, server).responses
        self._tools = [{"type": "function", **tool} for tool in tools]
        self._history = [{"role": "user", "content": QUESTION}]

    async def ask(self, stream, max_tokens=400, **extra):
        request = {
            "model": "tiny",
            "instructions": SYSTEM,
            "input": self._history,
            "tools": self._tools,
            "max_output_tokens": max_tokens,
            "extra_body": extra,
        }
        if stream:
            async with self._api.stream(**request) as events:
                response = [event async for event in events][-1].response
        else:
            response = await self._api.create(**request)
        self._history += response.output
        said = Said(response.output_text)
        for item in response.output:
            if item.type == "reasoning":
                said.reasoning += item.content[0].text
            elif item.type == "function_call":
                said.calls.append((item.name, json.loads(item.arguments)))
                said.call_ids.append(item.call_id)
        return said

    def add_result(self, call_id, text):
        self._history.append({"type": "function_call_output", "call_id": call_id, "output": text})


class Messages:
    def __init__(self, fleet, server, tools=()):
        self._api = anthropic_client(fleet, server).messages
        self._tools = [anthropic_tool(tool) for tool in tools]
        self._history = [{"role": "user", "content": QUESTION}]

    async def ask(self, stream, max_tokens=400, **extra):
        request = {
            "model": "tiny",
            "system": SYSTEM,
            "messages": self._history,
            "tools": self._tools,
            "max_tokens": max_tokens,
            "extra_body": extra,
        }
        if stream:
            async with self._api.stream(**request) as events:
                message = await events.get_final_message()
        else:
            message = await self._api.create(**request)
        self._history.append({"role": "assistant", "content": message.content})
        said = Said()
        for block in message.content:
            if block.type == "text":
                said.text += block.text
            elif block.type == "thinking":
                said.reasoning += block.thinking
            else:
                said.calls.append((block.name, block.input))
                said.call_ids.append(block.id)
        return said

    def add_result(self, call_id, text):
        result = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        self._history.append({"role": "user", "content": [result]})


def anthropic_tool(function):
    return {
        "name": function["name"],
        "description": function["description"],
        "input_schema": function["parameters"],
    }


DIALECTS = (Chat, Responses, Messages)

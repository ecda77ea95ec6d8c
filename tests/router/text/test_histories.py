"""Histories against templates that are particular in the ways that real ones are."""

import dataclasses
import functools
import json

import pytest

from tests.support.answers import prepared, record, tools
from tests.support.formats import FORMATS
from tokenway import TokenwayError

HERMES = FORMATS["hermes"]
TOOLS = tools(f=record(city={"type": "string"}))
OPENING = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
TURN = "[{{ m.role }}]{{ m.content }}"
CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
)
CLOSING = "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}" + TURN + CALLS


def only_if(condition):
    return "{% if " + condition + " %}" + TURN + CALLS + "{% endif %}"


TURNS = {
    "prints no calls": TURN,
    "prints one call": TURN + CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
    "prints calls or text": "{% if m.tool_calls %}" + CALLS + "{% else %}" + TURN + "{% endif %}",
    "adds up arguments": TURN + CALLS.replace("c.function | tojson", "'' + c.function.arguments"),
    "skips results": only_if("m.role != 'tool'"),
    "skips later systems": only_if("loop.first or m.role != 'system'"),
    "skips the system amid calls": only_if("m.role != 'system' or messages[-1].role == 'user'"),
    "refuses systems": refusing("m.role == 'system'"),
    "refuses later systems": refusing("m.role == 'system' and not loop.first"),
    "refuses parallel calls": refusing("(m.tool_calls or []) | length > 1"),
    "refuses long ids": refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
    "refuses nameless results": refusing("m.role == 'tool' and not m.name"),
    "refuses empty turns": refusing("not m.content and not m.tool_calls"),
    "demands alternation": refusing("(m.role == 'user') != (loop.index0 % 2 == 0)"),
}


def call(city):
    return {"id": f"call_{city}", "name": "f", "arguments_json": json.dumps({"city": city})}


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


HISTORY = [
    turn("system", "S1"),
    turn("developer", "S2"),
    turn("assistant", "A1"),
    turn("user", "U1"),
    turn("user", "U2"),
    turn("assistant", "A2", tool_calls=[call("C1"), call("C2")]),
    turn("tool", "R1", tool_call_id="call_C1"),
    turn("tool", "R2", tool_call_id="call_C2"),
    turn("user", "U3"),
    turn("assistant", reasoning="cut short"),
    turn("system", "S3"),
    turn("user", "U4"),
    turn("assistant", tool_calls=[call("C3")]),
    turn("tool", "R3", tool_call_id="call_C3"),
]
LABELS = "S1 S2 A1 U1 U2 A2 C1 C2 R1 R2 U3 S3 U4 C3 R3".split()


@functools.cache
def text_of(template):
    return dataclasses.replace(HERMES, template=template).text


def prompt(template, messages, **chat):
    text = text_of(template)
    return text.vocabulary.decode(prepared(text, messages=messages, **chat).job.prompt_ids, False)


@pytest.mark.parametrize("peculiarity", TURNS)
def test_every_turn_reaches_the_prompt(peculiarity):
    written = prompt(OPENING + TURNS[peculiarity] + CLOSING, HISTORY)
    assert [label for label in LABELS if written.count(label) != 1] == []


@pytest.mark.parametrize("peculiarity", ["skips later systems", "demands alternation"])
def test_a_repair_leaves_the_earlier_prompt_as_it_was(peculiarity):
    template = OPENING + TURNS[peculiarity] + CLOSING
    assert prompt(template, HISTORY).startswith(prompt(template, HISTORY[:9]))


def test_a_template_that_needs_no_repair_gets_none():
    messages = [turn("assistant", "a"), turn("user", "b"), turn("user", "c"), turn("system", "d")]
    assert prompt(HERMES.template, messages) == HERMES.rendered(messages)


def test_a_turn_that_no_repair_saves_is_refused_by_its_index():
    template = OPENING + only_if("loop.revindex < 3") + CLOSING
    messages = [turn("user", "a"), turn("assistant", "b"), turn("user", "c")]
    with pytest.raises(TokenwayError, match="would leave this user message out") as refusal:
        prompt(template, messages)
    assert refusal.value.field == "messages[0]"


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ("null", {}),
        ("", {}),
        ('{"city": "Os', {"city": "Os"}),
        ("[1]", {"arguments": [1]}),
        ("Oslo", {"arguments": "Oslo"}),
    ],
)
def test_broken_arguments_in_the_history_are_accepted(arguments, printed):
    calling = turn("assistant", tool_calls=[{"name": "f", "arguments_json": arguments}])
    written = prompt(HERMES.template, [turn("user", "a"), calling, turn("tool", "b")], tools=TOOLS)
    assert json.dumps({"name": "f", "arguments": printed}) in written


def test_a_tool_without_a_description_or_parameters_suits_a_template_that_needs_them():
    listing = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    template = listing + "{{ t.function.parameters.properties }}{% endfor %}" + HERMES.template
    assert prompt(template, [turn("user", "a")], tools=[{"name": "f"}]).startswith("f{}")


def test_a_final_message_is_continued():
    messages = [turn("user", "a"), turn("assistant", "It is ")]
    assert prompt(HERMES.template, messages, continue_final_message=True).endswith("\nIt is ")
    trimming = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"
    assert prompt(trimming, messages, continue_final_message=True) == "[a][It is"
    with pytest.raises(TokenwayError, match="needs the last message to be the assistant's"):
        prompt(HERMES.template, messages[:1], continue_final_message=True)


@pytest.mark.parametrize(
    ("chat", "printed"),
    [
        ({}, "|"),
        ({"reasoning_effort": "none"}, "none|False"),
        ({"reasoning_effort": "low"}, "high|True"),
        ({"reasoning_effort": "high", "template_kwargs_json": '{"enable_thinking": 0}'}, "high|0"),
    ],
)
def test_the_reasoning_effort_becomes_one_that_the_template_knows(chat, printed):
    template = (
        "{% if reasoning_effort | default('none') not in ['none', 'high'] %}"
        "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}|{{ enable_thinking }}"
    )
    assert prompt(template, [turn("user", "a")], **chat) == printed


def test_no_effort_closes_the_reasoning_that_a_template_always_opens():
    written = prompt(HERMES.template + "<think>", [turn("user", "a")], reasoning_effort="none")
    assert written.endswith("<think>\n</think>\n\n")

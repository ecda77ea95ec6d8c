"""What holds in chat completions, Responses and Messages alike."""

import itertools

import pytest

from tests.router.api.dialects import DIALECTS, QUESTION, SYSTEM, WEATHER, Said
from tests.support import engines
from tests.support.engines import Scripted
from tests.support.formats import FORMATS

OPENING = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]


@pytest.mark.slow
async def test_one_seed_gives_one_text_in_every_dialect(fleet, tiny):
    grpc = await fleet.serving(engines.native(tiny))
    options = {"seed": 3, "max_tokens": 40, "temperature": 0.9, "top_k": 50, "ignore_eos": True}
    expected = (await grpc.generate(OPENING, **options)).text
    assert expected != (await grpc.generate(OPENING, **options | {"seed": 4})).text
    for dialect in DIALECTS:
        for stream in (False, True):
            assert await dialect(fleet, grpc.server).ask(stream, **options) == Said(expected)


async def test_the_same_request_is_the_same_job_in_every_dialect(fleet):
    engine = Scripted()
    server = (await fleet.serving(engine)).server
    options = {"seed": 3, "max_tokens": 5, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1}
    for dialect in DIALECTS:
        await dialect(fleet, server, [WEATHER]).ask(stream=False, **options)
    chat, responses, messages = engine.jobs
    assert chat == responses == messages
    assert chat.sampling.min_p == 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
async def test_a_call_its_result_and_a_second_call_go_back_into_the_template(fleet, name):
    family = FORMATS[name]
    reasoning = "I need the weather." if family.thinks else ""
    text = "One moment." if family.talks_before_calls else ""
    answers = [
        Said(text, reasoning, [("get_weather", {"city": "Oslo"})]),
        Said("", reasoning, [("get_weather", {"city": 'Tromsø, the "north"'})]),
        Said("It is cold.", reasoning),
    ]
    tools = [{"type": "function", "function": WEATHER}]
    engine = family.engine()
    server = (await fleet.serving(engine)).server
    for dialect, stream in itertools.product(DIALECTS, (False, True)):
        conversation = dialect(fleet, server, [WEATHER])
        messages = list(OPENING)
        for expected in answers:
            engine.script = family.answer(expected.reasoning, expected.text, expected.calls)
            said = await conversation.ask(stream)
            assert list(engine.jobs[-1].prompt_ids) == family.oracle(messages, tools), dialect
            assert said == expected, dialect
            messages.append(as_transformers_message(said))
            for call_id in said.call_ids:
                conversation.add_result(call_id, "-3 degrees")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": "-3 degrees"})


def as_transformers_message(said):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(said.call_ids, said.calls, strict=True)
    ]
    return {
        "role": "assistant",
        "content": said.text,
        "reasoning_content": said.reasoning,
        "thinking": said.reasoning,
        "tool_calls": calls,
    }

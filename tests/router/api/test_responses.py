"""`/v1/responses`."""

import itertools
import json

import openai
import pydantic
import pytest

from tests.router.api.dialects import CALL, SHOWS_ALL, WEATHER, events_of, openai_client
from tests.support.engines import Scripted

HI = {"model": "tiny", "input": "hi"}
TOOL = {"type": "function", **WEATHER}
EVERY_PART = f"<think>Look it up.</think>One moment.{CALL}"


async def test_the_events_come_in_order_and_add_up_to_the_whole_response(fleet, reciting):
    service = await reciting(EVERY_PART, pause=0.001)
    body = HI | {"tools": [TOOL], "seed": 1, "request_id": "one"}
    events = await events_of(await service.http.post("/v1/responses", json=body | {"stream": True}))
    names = [event["type"].removeprefix("response.") for event in events]
    assert [name for name, _ in itertools.groupby(names)] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert names.count("function_call_arguments.delta") > 1
    deltas = "".join(event.get("delta", "") for event in events)
    assert deltas == 'Look it up.One moment.{"city": "Oslo"}'

    whole = await (await service.http.post("/v1/responses", json=body)).json()
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"] == whole["output"]
    assert events[-1]["response"]["usage"] == whole["usage"]
    assert whole["usage"]["input_tokens"] == len(service.engine.jobs[0].prompt_ids)
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


async def test_an_answer_that_is_cut_short_is_incomplete(fleet, reciting):
    service = await reciting(CALL)
    api = openai_client(fleet, service.server).responses
    response = await api.create(
        **HI, tools=[TOOL], max_output_tokens=len(service.engine.script) - 16
    )
    (call,) = response.output
    assert response.status == call.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert '{"city": "Oslo"}'.startswith(call.arguments)


async def test_structured_output_is_parsed_by_the_official_helper(fleet, reciting):
    class City(pydantic.BaseModel):
        name: str

    service = await reciting('{"name": "Oslo"}', template="{{ messages }}")
    api = openai_client(fleet, service.server).responses
    response = await api.parse(**HI, text_format=City)
    assert response.output_parsed == City(name="Oslo")
    assert json.loads(service.engine.jobs[0].constraint.json_schema)["required"] == ["name"]
    await api.create(model="tiny", input=[*response.output, {"role": "user", "content": "And?"}])


async def test_reasoning_comes_back_from_whichever_field_a_client_keeps(fleet, reciting):
    service = await reciting("<think>Look it up.</think>Yes", template=SHOWS_ALL)
    api = openai_client(fleet, service.server).responses
    first = await api.create(**HI, include=["reasoning.encrypted_content"])
    reasoning, message = (item.to_dict() for item in first.output)
    summary = [{"type": "summary_text", "text": "Look it up."}]
    for kept in (
        {"content": reasoning["content"]},
        {"encrypted_content": reasoning["encrypted_content"]},
        {"encrypted_content": "of another vendor", "summary": summary},
    ):
        question = {"role": "user", "content": "hi"}
        items = [question, {"type": "reasoning", **kept}, message, question]
        await api.create(model="tiny", input=items)
        assert json.loads(await service.prompt())[1]["reasoning_content"] == "Look it up."


async def test_tools_in_a_namespace_and_custom_tools_make_the_round_trip(fleet, reciting):
    answer = CALL.replace("get_", "sky__get_")
    answer += '<tool_call>{"name": "run", "arguments": {"input": "ls \\"a\\""}}</tool_call>'
    service = await reciting(answer)
    api = openai_client(fleet, service.server).responses
    tools = [
        {"type": "namespace", "name": "sky", "description": "All about air", "tools": [TOOL]},
        {"type": "custom", "name": "run"},
    ]
    async with api.stream(**HI, tools=tools) as events:
        weather, run = (await events.get_final_response()).output
    assert "All about air" in await service.prompt()
    assert weather.namespace == "sky"
    assert weather.name == "get_weather"
    assert run.type == "custom_tool_call"
    assert run.input == 'ls "a"'

    results = [
        {"type": "function_call_output", "call_id": weather.call_id, "output": "cold"},
        {"type": "custom_tool_call_output", "call_id": run.call_id, "output": "no such file"},
    ]
    question = {"role": "user", "content": "hi"}
    await api.create(model="tiny", tools=tools, input=[question, weather, run, *results])
    assert answer in await service.prompt()
    assert "no such file" in await service.prompt()


@pytest.mark.parametrize(
    ("fields", "field", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the earlier items"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "earlier items"),
        ({"background": True}, "background", "use stream"),
        ({"truncation": "auto"}, "truncation", "shorten input"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type", "use function"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].external_web_access", '"disabled"'),
        (
            {"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar"}}]},
            "tools[0].format.type",
            "strict function",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "input_text",
        ),
        ({"input": []}, "input", "empty"),
        ({"max_output_tokens": 0}, "max_output_tokens", "from 1"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "medium"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_refusal_names_the_field_and_a_way_out(reciting, fields, field, advice):
    service = await reciting()
    response = await service.http.post("/v1/responses", json=HI | fields | {"stream": True})
    error = (await response.json())["error"]
    assert response.status == 400
    assert error["field"] == field
    assert advice in error["message"]


async def test_an_overflow_is_a_status_or_in_a_stream_a_failed_response(fleet, reciting):
    service = await reciting(max_model_len=20, max_request_tokens=20)
    body = HI | {"input": "the fox " * 20}
    with pytest.raises(openai.BadRequestError) as refusal:
        await fleet.openai(service.server).responses.create(**body)
    assert refusal.value.code == "context_length_exceeded"
    assert refusal.value.param == "input"
    events = await events_of(await service.http.post("/v1/responses", json=body | {"stream": True}))
    assert events[0]["type"] == "response.created"
    assert events[-1]["type"] == "response.failed"
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"


async def test_a_failure_after_the_header_makes_the_client_raise(fleet):
    client = await fleet.serving(Scripted(hold_at=2), worker_wait_seconds=0)
    async with fleet.openai(client.server).responses.stream(**HI) as events:
        await client.workers[0].kill()
        with pytest.raises(openai.APIError, match="no worker"):
            await events.until_done()

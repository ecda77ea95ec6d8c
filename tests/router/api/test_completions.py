"""`/v1/chat/completions`, `/v1/completions`, and the routes beside them."""

import asyncio
import json

import aiohttp
import openai
import pytest

from tests.support import checkpoints, engines
from tests.support.engines import Scripted, ids_of
from tests.support.fleet import is_at_baseline, until

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "the fox and a very old owl"}]}
NO_END = {"extra_body": {"ignore_eos": True}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = '{"name": "f", "arguments": {"x": 1}}'
TAGGED_CALL = f"<tool_call>{CALL}</tool_call>"


@pytest.fixture
async def native(fleet, tiny):
    """A gRPC client of a router with a real model."""
    return await fleet.serving(engines.native(tiny))


async def chunks_of(service, body):
    response = await service.http.post("/v1/chat/completions", json=body | {"stream": True})
    *events, done, rest = (await response.text()).split("\n\n")
    assert done == "data: [DONE]"
    assert rest == ""
    return [json.loads(event.removeprefix("data: ")) for event in events]


@pytest.mark.slow
async def test_grpc_streamed_and_plain_agree_through_both_clients(fleet, native):
    client = fleet.openai(native.server)
    options = {"seed": 3, "max_tokens": 40, "temperature": 0.9, "top_p": 0.9, "presence_penalty": 1}
    extras = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 40}
    expected = await native.generate(CHAT["messages"], **options, **extras)
    prompt_ids = await native.tokenize(CHAT["messages"])

    plain = await client.chat.completions.create(**CHAT, **options, extra_body=extras)
    assert plain.choices[0].message.content == expected.text
    assert plain.system_fingerprint == expected.fingerprint
    assert plain.usage.prompt_tokens == len(prompt_ids)
    assert plain.usage.completion_tokens == 40
    assert plain.usage.prompt_tokens_details.cached_tokens == (len(prompt_ids) - 1) // 16 * 16 > 0
    stream = await client.chat.completions.create(**CHAT, **options, extra_body=extras, stream=True)
    assert "".join([chunk.choices[0].delta.content async for chunk in stream]) == expected.text

    def complete_with_the_blocking_client():
        request = {"model": "tiny", "prompt": prompt_ids, **options, "extra_body": extras}
        with openai.OpenAI(base_url=client.base_url, api_key="none") as blocking:
            assert blocking.completions.create(**request).choices[0].text == expected.text
            chunks = blocking.completions.create(**request, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text

    await asyncio.to_thread(complete_with_the_blocking_client)


async def test_the_order_of_a_stream_with_usage(reciting):
    service = await reciting("a 안녕\u2028🙂 END x", pause=0.002)
    body = CHAT | {"stream_options": {"include_usage": True}, "stop": "END"}
    *chunks, last = await chunks_of(service, body)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert choices[0]["delta"]["role"] == "assistant"
    assert "".join(choice["delta"]["content"] for choice in choices) == "a 안녕\u2028🙂 "
    assert {choice["finish_reason"] for choice in choices[:-1]} == {None}
    assert choices[-1]["finish_reason"] == "stop"
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] > 3


@pytest.mark.slow
async def test_n_and_lists_of_prompts(fleet, native):
    api = fleet.openai(native.server).completions
    options = {"model": "tiny", "seed": 1, "max_tokens": 9, **NO_END}
    both = await api.create(prompt=["the", "a fox"], n=3, **options)
    first_alone = await api.create(prompt=[ids_of("the")], **options)
    second_alone = await api.create(prompt="a fox", n=2, **options)
    texts = [choice.text for choice in both.choices]
    assert [choice.index for choice in both.choices] == list(range(6))
    assert len(set(texts)) == 6
    assert texts[0] == first_alone.choices[0].text
    assert texts[3:5] == [choice.text for choice in second_alone.choices]
    assert both.usage.prompt_tokens == len(ids_of("the", "a fox"))
    assert both.usage.completion_tokens == 6 * 9


async def test_one_bad_prompt_of_a_list_refuses_the_stream(reciting):
    service = await reciting(max_model_len=100, max_request_tokens=100)
    body = {"prompt": ["the", "the fox " * 100], "stream": True}
    assert (await service.http.post("/v1/completions", json=body)).status == 400


@pytest.mark.slow
async def test_logprobs_and_bias(fleet, native):
    (token,) = ids_of("q")
    completion = await fleet.openai(native.server).chat.completions.create(
        **CHAT, max_tokens=2, logprobs=True, top_logprobs=3, logit_bias={str(token): 100}
    )
    (choice,) = completion.choices
    assert choice.message.content == "qq"
    assert [entry.token for entry in choice.logprobs.content] == ["q", "q"]
    for entry in choice.logprobs.content:
        first, second, third = (each.logprob for each in entry.top_logprobs)
        assert entry.bytes == [113]
        assert entry.logprob < third <= second <= first < 0


@pytest.mark.slow
async def test_top_p_0_takes_the_likeliest_token(fleet, native):
    api = fleet.openai(native.server).chat.completions
    narrowest = await api.create(**CHAT, top_p=0, max_tokens=20, **NO_END)
    greedy = await api.create(**CHAT, temperature=0, max_tokens=20, **NO_END)
    assert narrowest.choices == greedy.choices


@pytest.mark.slow
@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_echo_scores_the_prompt_as_grpc_does(fleet, native, max_tokens):
    prompt = "the quick fox"
    length = len(ids_of(prompt))
    scored = (await native.generate(prompt, prompt_logprobs=1, max_tokens=0)).prompt_logprobs
    for given in (prompt, ids_of(prompt)):
        completion = await fleet.openai(native.server).completions.create(
            model="tiny", prompt=given, echo=True, logprobs=1, max_tokens=max_tokens, **NO_END
        )
        (choice,) = completion.choices
        tokens = choice.logprobs.tokens
        assert choice.text.startswith(prompt)
        assert choice.finish_reason == "length"
        assert len(tokens) == length + max_tokens
        expected = [None, *(each.chosen.logprob for each in scored)]
        assert choice.logprobs.token_logprobs[:length] == expected
        offsets = [len("".join(tokens[:count])) for count in range(length)]
        assert choice.logprobs.text_offset[:length] == offsets


async def test_what_openai_clients_send_is_honoured(fleet, reciting):
    service = await reciting("the quick brown fox")
    parts = [{"type": "text", "text": "the"}, {"type": "text", "text": "fox"}]
    nulls = dict.fromkeys(("temperature", "stop", "n", "tools", "max_tokens", "logit_bias"))
    completion = await fleet.openai(service.server).chat.completions.create(
        model="tiny",
        messages=[{"role": "developer", "content": parts}],
        max_completion_tokens=3,
        extra_body=nulls | {"stop_token_ids": [399], "best_of": 1},
        extra_headers={"x-request-id": "mine"},
    )
    assert completion.usage.completion_tokens == 3
    assert completion.id == "chatcmpl-mine"
    assert completion._request_id == "mine"
    assert (await service.prompt()).startswith("<|im_start|>system\nthe\nfox<")
    assert list(service.engine.jobs[0].stop_token_ids) == [checkpoints.END, 399]


async def test_labels_and_echoes_change_nothing(reciting):
    def conversation(part, call, message):
        function = {"name": "f", "arguments": "{}"}
        return [
            {"role": "user", "content": [{"type": "text", "text": "hi", **part}]},
            {
                "role": "assistant",
                "tool_calls": [{"id": "a", "function": function, **call}],
                **message,
            },
            {"role": "tool", "tool_call_id": "a", "content": "done"},
        ]

    service = await reciting()
    labelled = conversation(
        part={"prompt_cache_breakpoint": {"mode": "explicit"}, "cache_control": {"type": "a"}},
        call={"index": 0, "provider_specific_fields": {}},
        message={"provider_specific_fields": {"refusal": None}, "annotations": [], "audio": None},
    )
    for body in (
        {"messages": conversation({}, {}, {})},
        {"messages": labelled, "user": "someone", "store": True, "verbosity": "low"},
    ):
        await service.http.post("/v1/chat/completions", json=body | {"seed": 1, "tools": [TOOL]})
    plain_job, labelled_job = service.engine.jobs
    assert plain_job == labelled_job


@pytest.mark.parametrize(
    ("fields", "param", "reason", "words"),
    [
        ({"best_of": 3}, "best_of", "unsupported", "3 is not supported"),
        ({"reasoning_effort": "some"}, "reasoning_effort", "invalid_request", "medium"),
        ({"temprature": 1}, "temprature", "invalid_request", "did you mean temperature"),
        ({"temperature": -1}, "temperature", "invalid_request", "from 0 to 100"),
        ({"max_tokens": 2**63}, "max_tokens", "invalid_request", "less than"),
        ({"max_tokens": True}, "max_tokens", "invalid_request", "an integer"),
        ({"max_tokens": 2**20}, "max_tokens", "context_length_exceeded", "context window"),
        ({"top_logprobs": 2}, "top_logprobs", "invalid_request", "needs logprobs"),
        ({"logit_bias": {"400": 1}}, "logit_bias", "invalid_request", "0 to 399"),
        ({"n": 0}, "n", "invalid_request", "n: "),
        ({"messages": []}, "messages", "invalid_request", "empty"),
        ({"messages": CHAT["messages"] * 3000}, "messages", "too_large", "2048"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages",
            "unsupported",
            "messages[0].content[0].type: 'image_url'",
        ),
        ({"tool_choice": "required"}, "tool_choice", "invalid_request", "no tools"),
        ({"tool_choice": "some"}, "tool_choice", "unsupported", "auto"),
        (
            {"guided_regex": "a", "guided_choice": ["a"]},
            "response_format",
            "invalid_request",
            "one",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_what_cannot_be_honoured_is_a_400_that_names_it(
    reciting, fields, param, reason, words
):
    service = await reciting()
    for stream in (False, True):
        body = CHAT | fields | {"stream": stream}
        response = await service.http.post("/v1/chat/completions", json=body)
        error = (await response.json())["error"]
        assert response.status == 400
        assert error["type"] == "invalid_request_error"
        assert error["param"] == param
        assert error["reason"] == reason
        assert words in error["message"]


async def test_the_models_and_their_versions_are_listed(fleet, reciting):
    client = fleet.openai((await reciting()).server)
    (model,) = (await client.models.list()).data
    assert model.id == "tiny"
    assert model.max_model_len == 2**17
    assert await client.models.retrieve("tiny") == model
    (version,) = model.versions
    pinned = f"tiny@{version['id']}"
    assert (await client.models.retrieve(pinned)).id == pinned
    assert (await client.completions.create(model=pinned, prompt="a")).model == pinned
    for unknown in ("none", "tiny@0000"):
        with pytest.raises(openai.NotFoundError):
            await client.models.retrieve(unknown)
        with pytest.raises(openai.NotFoundError):
            await client.completions.create(model=unknown, prompt="a")


async def test_tokenize_and_detokenize(reciting):
    async def post(path, body):
        return await (await service.http.post(path, json=body)).json()

    service = await reciting()
    for text in ("", "the fox", "안녕 the fox " * 8000):
        ids = ids_of(text)
        expected = {"count": len(ids), "max_model_len": 2**17, "tokens": ids}
        assert await post("/tokenize", {"prompt": text}) == expected
        assert await post("/detokenize", {"tokens": ids}) == {"prompt": text}
    assert await post("/detokenize", {"tokens": [float(ids_of("a")[0])]}) == {"prompt": "a"}
    assert (await post("/tokenize", CHAT))["tokens"] == await service.grpc.tokenize(
        CHAT["messages"]
    )


async def test_a_body_that_is_not_json_or_too_large_is_refused(reciting):
    service = await reciting()
    statuses = {b"{": 400, b"\xff": 400, b'{"prompt": NaN}': 400, b" " * 17 * 2**20: 413}
    for body, status in statuses.items():
        response = await service.http.post("/v1/completions", data=aiohttp.BytesPayload(body))
        assert response.status == status
        assert list(await response.json()) == ["error"]


async def test_a_router_without_workers_is_live_but_not_ready(reciting):
    service = await reciting()
    assert (await service.http.get("/ready")).status == 200
    assert (await service.http.get("/none")).status == 404
    await service.grpc.workers[0].kill()
    await until(lambda: not service.server.router.is_ready)
    assert (await service.http.get("/health")).status == 200
    assert (await service.http.get("/ready")).status == 503


async def test_a_failure_after_the_header_makes_the_client_raise(fleet):
    client = await fleet.serving(Scripted(hold_at=2), worker_wait_seconds=0)
    stream = await fleet.openai(client.server).chat.completions.create(**CHAT, stream=True)
    await anext(stream)
    await client.workers[0].kill()
    with pytest.raises(openai.APIError, match="no worker"):
        async for _ in stream:
            pass


async def test_comments_keep_a_waiting_stream_alive(fleet):
    client = await fleet.serving(Scripted(hold_at=0), heartbeat_seconds=0.25)
    http = await fleet.http(client.server)
    response = await http.post("/v1/chat/completions", json=CHAT | {"stream": True})
    assert await response.content.readline() == b": waiting\n"
    response.close()
    await until(lambda: is_at_baseline(client.server, *client.workers))


@pytest.mark.parametrize(
    ("answer", "options", "call_count", "content"),
    [
        (f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n{TAGGED_CALL}", {}, 2, "Sure."),
        (TAGGED_CALL * 2, {"parallel_tool_calls": False}, 1, None),
        (CALL.replace("arguments", "parameters"), {}, 1, None),
        (CALL, {"tool_choice": "none"}, 0, CALL),
    ],
    ids=["two", "only one", "bare", "none"],
)
async def test_tool_calls_are_parsed_streamed_and_not(
    fleet, reciting, answer, options, call_count, content
):
    api = fleet.openai((await reciting(answer)).server).chat.completions
    request = CHAT | options | {"extra_body": {"tools": [TOOL]}}
    async with api.stream(**request) as stream:
        streamed = await stream.get_final_completion()
    for completion in (streamed, await api.create(**request)):
        (choice,) = completion.choices
        functions = [call.function for call in choice.message.tool_calls or []]
        assert [each.name for each in functions] == ["f"] * call_count
        assert [each.arguments for each in functions] == ['{"x": 1}'] * call_count
        assert (choice.message.content or None) == content
        assert choice.finish_reason == ("tool_calls" if call_count else "stop")


async def test_a_forced_call_streams_its_arguments_and_no_empty_chunk(reciting):
    service = await reciting(TAGGED_CALL, pause=0.001)
    *chunks, _ = await chunks_of(service, CHAT | {"tools": [TOOL], "tool_choice": TOOL})
    first, *later = (chunk["choices"][0]["delta"]["tool_calls"][0] for chunk in chunks)
    assert first["function"]["name"] == "f"
    assert later
    for piece in later:
        assert piece.keys() == {"index", "function"}
        assert piece["function"]["arguments"]


async def test_allowed_tools_are_the_only_ones_in_the_grammar_but_not_in_the_prompt(reciting):
    service = await reciting(TAGGED_CALL)
    other = {"type": "function", "function": {"name": "forbidden"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOL]}}
    await chunks_of(service, CHAT | {"tools": [TOOL, other], "tool_choice": choice})
    grammar = service.engine.jobs[0].constraint.grammar
    assert grammar
    assert "forbidden" not in grammar
    assert json.dumps([TOOL, other]) in await service.prompt()


async def test_tools_are_refused_if_the_template_has_no_place_for_them(fleet, reciting):
    client = fleet.openai((await reciting(template="{{ messages }}")).server)
    with pytest.raises(openai.BadRequestError) as refusal:
        await client.chat.completions.create(**CHAT, tools=[TOOL])
    assert refusal.value.param == "tools"


@pytest.mark.parametrize(
    ("answer", "fields"),
    [
        ("<think>hm</think>\n\nYes", {"reasoning_effort": "none"}),
        ("hm</think>Yes", {"reasoning_effort": "high"}),
        ("hm</think>Yes", {"chat_template_kwargs": {"enable_thinking": True}}),
    ],
)
async def test_reasoning_comes_apart(fleet, reciting, answer, fields):
    client = fleet.openai((await reciting(answer)).server)
    completion = await client.chat.completions.create(**CHAT, extra_body=fields)
    message = completion.choices[0].message
    assert message.reasoning == message.reasoning_content == "hm"
    assert message.content == "Yes"
    assert completion.usage.completion_tokens_details.reasoning_tokens > 0

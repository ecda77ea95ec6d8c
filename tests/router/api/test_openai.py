import asyncio
import json

import aiohttp
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import checkpoints, engines
from tests.support.engines import Scripted, ids_of
from tests.support.fleet import Fleet, is_at_baseline, until
from tokenway_router.api.openai.completions import bodies

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "the fox and a very old owl"}]}
NO_END = {"extra_body": {"ignore_eos": True}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = '{"name": "f", "arguments": {"x": 1}}'


@pytest.fixture
async def served(fleet, tiny):
    grpc = await fleet.serving(engines.native(tiny))
    return grpc, fleet.openai(grpc.server)


async def scripted(fleet, *pieces, **settings):
    return fleet.openai((await fleet.serving(Scripted(ids_of(*pieces), **settings))).server)


async def test_grpc_streamed_and_plain_agree_through_both_clients(served):
    grpc, client = served
    options = {
        "seed": 3,
        "max_tokens": 40,
        "temperature": 0.9,
        "top_p": 0.9,
        "presence_penalty": 0.5,
    }
    extras = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 40}
    expected = await grpc.generate(CHAT["messages"], **options, **extras)
    plain = await client.chat.completions.create(**CHAT, **options, extra_body=extras)
    stream = await client.chat.completions.create(**CHAT, **options, extra_body=extras, stream=True)
    texts = [
        plain.choices[0].message.content,
        "".join([c.choices[0].delta.content async for c in stream]),
    ]

    def blocking():
        with openai.OpenAI(base_url=client.base_url, api_key="none") as other:
            prompt = {"model": "tiny", "prompt": grpc_ids, **options, "extra_body": extras}
            chunks = other.completions.create(**prompt, stream=True)
            return [
                other.completions.create(**prompt).choices[0].text,
                "".join(c.choices[0].text for c in chunks),
            ]

    grpc_ids = await grpc.tokenize(CHAT["messages"])
    assert texts + await asyncio.to_thread(blocking) == [expected.text] * 4
    assert plain.system_fingerprint == expected.fingerprint
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens) == (len(grpc_ids), 40)
    assert plain.usage.prompt_tokens_details.cached_tokens == (len(grpc_ids) - 1) // 16 * 16 > 0


async def test_the_order_of_a_stream_with_usage(fleet):
    client = await fleet.serving(Scripted(ids_of("a 안녕 🙂 END x"), pause=0.002))
    body = CHAT | {"stream": True, "stream_options": {"include_usage": True}, "stop": "END"}
    reply = await (await fleet.http(client.server)).post("/v1/chat/completions", json=body)
    *events, done, rest = (await reply.text()).split("\n\n")
    *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (
        len(chunks) - 1
    ) + ["stop"]
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "a 안녕 🙂 "
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert (usage["choices"], usage["usage"]["completion_tokens"] > 3) == ([], True)
    assert (done, rest) == ("data: [DONE]", "")


async def test_n_and_lists_of_prompts(served):
    _, client = served
    options = {"model": "tiny", "seed": 1, "max_tokens": 9, **NO_END}
    both = await client.completions.create(prompt=["the", "a fox"], n=3, **options)
    again = await client.completions.create(prompt="a fox", n=2, **options)
    alone = await client.completions.create(prompt=[ids_of("the")], **options)
    texts = [choice.text for choice in both.choices]
    assert [choice.index for choice in both.choices] == list(range(6))
    assert (len(set(texts)), texts[0], texts[3:5]) == (
        6,
        alone.choices[0].text,
        [c.text for c in again.choices],
    )
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (
        len(ids_of("the", "a fox")),
        54,
    )


async def test_logprobs_and_bias(served):
    (token,) = ids_of("q")
    options = {
        "max_tokens": 2,
        "logprobs": True,
        "top_logprobs": 3,
        "logit_bias": {str(token): 100},
    }
    (choice,) = (await served[1].chat.completions.create(**CHAT, **options)).choices
    assert choice.message.content == "qq"
    for entry in choice.logprobs.content:
        tops = [each.logprob for each in entry.top_logprobs]
        assert (entry.token, entry.bytes, len(tops)) == ("q", [113], 3)
        assert entry.logprob < tops[2] <= tops[1] <= tops[0] < 0


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_echo_scores_the_prompt_as_grpc_does(served, max_tokens):
    grpc, client = served
    prompt = "the quick fox"
    options = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens, **NO_END}
    (choice,) = (await client.completions.create(model="tiny", **options)).choices
    scored = (await grpc.generate(prompt, prompt_logprobs=1, max_tokens=0)).prompt_logprobs
    tokens, count = choice.logprobs.tokens, len(ids_of(prompt))
    assert (choice.text[: len(prompt)], len(tokens), choice.finish_reason) == (
        prompt,
        count + max_tokens,
        "length",
    )
    assert choice.logprobs.token_logprobs[:count] == [None] + [
        each.chosen.logprob for each in scored
    ]
    assert choice.logprobs.text_offset[:count] == [len("".join(tokens[:n])) for n in range(count)]


async def test_what_openai_clients_send_is_honoured(fleet):
    client = await fleet.serving(engine := Scripted())
    parts = [{"type": "text", "text": "the"}, {"type": "text", "text": "fox"}]
    nulls = dict.fromkeys(("temperature", "stop", "n", "tools", "max_tokens", "logit_bias"))
    reply = await fleet.openai(client.server).chat.completions.create(
        model="tiny",
        messages=[{"role": "developer", "content": parts}],
        max_completion_tokens=3,
        user="someone",
        extra_body=nulls | {"stop_token_ids": [399], "best_of": 1},
        extra_headers={"x-request-id": "mine"},
    )
    assert (reply.usage.completion_tokens, reply.id, reply._request_id) == (
        3,
        "chatcmpl-mine",
        "mine",
    )
    assert (await client.detokenize(engine.jobs[0].prompt_ids)).startswith(
        "<|im_start|>system\nthe\nfox<"
    )
    assert list(engine.jobs[0].stop_token_ids) == [checkpoints.END, 399]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"best_of": 3}, "best_of"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"temprature": 1}, "temprature: is not a known field; did you mean temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 2**63}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"400": 1}}, "logit_bias"),
        ({"n": 0}, "n: "),
        ({"messages": []}, "messages"),
        ({"messages": CHAT["messages"] * 10_000}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one constraint"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_what_cannot_be_honoured_is_a_400_that_names_it(fleet, fields, named, stream):
    client = await scripted(fleet)
    with pytest.raises(openai.BadRequestError) as refusal:
        await client.chat.completions.create(**CHAT, stream=stream, extra_body=fields)
    assert named in refusal.value.body["message"]
    assert refusal.value.type == "invalid_request_error"


async def test_other_routes_and_statuses(fleet):
    client = await fleet.serving(Scripted())
    official, http = fleet.openai(client.server), await fleet.http(client.server)
    assert [model.id async for model in official.models.list()] == ["tiny"]
    assert (await official.models.retrieve("tiny")).max_model_len == 2**17
    with pytest.raises(openai.NotFoundError, match="not served"):
        await official.completions.create(model="none", prompt="a")
    tokenized = await (await http.post("/tokenize", json={"prompt": "the fox"})).json()
    assert tokenized == {
        "count": len(ids_of("the fox")),
        "max_model_len": 2**17,
        "tokens": ids_of("the fox"),
    }
    assert (await (await http.post("/tokenize", json=CHAT)).json())[
        "tokens"
    ] == await client.tokenize(CHAT["messages"])
    assert await (await http.post("/detokenize", json={"tokens": ids_of("a fox")})).json() == {
        "prompt": "a fox"
    }
    for body, status in (
        (b"{", 400),
        (b"\xff", 400),
        (b'{"prompt": NaN}', 400),
        (b" " * 17 * 2**20, 413),
    ):
        reply = await http.post("/v1/completions", data=aiohttp.BytesPayload(body))
        assert (reply.status, list(await reply.json())) == (status, ["error"])
    assert [(await http.get(path)).status for path in ("/health", "/ready", "/none")] == [
        200,
        200,
        404,
    ]
    await client.workers[0].kill()
    await until(lambda: not client.server.router.pool.workers)
    assert [(await http.get(path)).status for path in ("/health", "/ready")] == [200, 503]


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
    reply = await (await fleet.http(client.server)).post(
        "/v1/chat/completions", json=CHAT | {"stream": True}
    )
    assert await reply.content.readline() == b": waiting\n"
    reply.close()
    await until(lambda: is_at_baseline(client.server, *client.workers))


@pytest.mark.parametrize(
    ("answer", "options", "calls", "content"),
    [
        (
            f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            {},
            2,
            "Sure.",
        ),
        (f"<tool_call>{CALL}</tool_call>" * 2, {"parallel_tool_calls": False}, 1, None),
        (CALL.replace("arguments", "parameters"), {}, 1, None),
        (CALL, {"tool_choice": "none"}, 0, CALL),
    ],
)
async def test_tool_calls_are_parsed_streamed_and_not(fleet, answer, options, calls, content):
    client = await scripted(fleet, answer)
    async with client.chat.completions.stream(
        **CHAT, tools=[TOOL | {"function": TOOL["function"] | {"strict": True}}], **options
    ) as stream:
        streamed = await stream.get_final_completion()
    for reply in (streamed, await client.chat.completions.create(**CHAT, tools=[TOOL], **options)):
        (choice,) = reply.choices
        made = [
            (call.function.name, call.function.arguments)
            for call in choice.message.tool_calls or []
        ]
        assert (made, choice.message.content or None) == ([("f", '{"x": 1}')] * calls, content)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")


async def test_tools_reach_the_template_or_are_refused(fleet):
    client = await fleet.serving(
        engine := Scripted([]), Scripted([], name="blind", template="{{ messages }}")
    )
    official = fleet.openai(client.server)
    await official.chat.completions.create(**CHAT, tools=[TOOL])
    assert json.dumps([TOOL]) in await client.detokenize(engine.jobs[0].prompt_ids, model="tiny")
    with pytest.raises(openai.BadRequestError, match="does not show tools"):
        await official.chat.completions.create(**CHAT | {"model": "blind"}, tools=[TOOL])


@pytest.mark.parametrize(
    ("answer", "thinking"), [("<think>hm</think>\n\nYes", False), ("hm</think>Yes", True)]
)
async def test_reasoning_comes_apart(fleet, answer, thinking):
    client = await scripted(fleet, answer)
    extra = {"chat_template_kwargs": {"enable_thinking": thinking}}
    message = (await client.chat.completions.create(**CHAT, extra_body=extra)).choices[0].message
    assert (message.reasoning, message.content) == ("hm", "Yes")


SCALARS = st.sampled_from(
    [
        None,
        True,
        False,
        -1,
        0,
        1,
        2,
        400,
        2**31,
        2**63,
        0.5,
        1e-40,
        1e308,
        "",
        "a",
        "(",
        "\ud800",
        "\0",
        "user",
    ]
)
KEYS = st.sampled_from(
    ["type", "role", "content", "function", "name", "json_schema", "schema", "json", "regex", "1"]
)
PLAUSIBLE = st.sampled_from(
    [[TOOL], TOOL, "required", CHAT["messages"], {"type": "json_object"}, [[1], "a"]]
)
VALUES = st.recursive(
    SCALARS | PLAUSIBLE,
    lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v, max_size=3),
    max_leaves=5,
)
ROUTES = {
    "/v1/chat/completions": (bodies.ChatBody, CHAT | {"max_tokens": 3}),
    "/v1/completions": (bodies.CompletionBody, {"prompt": "a", "max_tokens": 3}),
    "/tokenize": (bodies.TokenizeBody, {"prompt": "a"}),
    "/detokenize": (bodies.DetokenizeBody, {"tokens": [1]}),
}


@pytest.mark.parametrize("path", ROUTES)
def test_no_body_makes_a_500(tiny, path):
    kind, valid = ROUTES[path]
    statuses = set()

    @settings(max_examples=400)
    @given(st.dictionaries(st.sampled_from(sorted(kind.model_fields)), VALUES, max_size=2))
    def post(changes):
        reply = runner.run(http.post(path, json=valid | changes).__aenter__())
        text = runner.run(reply.text())
        statuses.add(reply.status)
        assert reply.status in (200, 400, 404), text
        assert "server_error" not in text

    with asyncio.Runner() as runner:
        fleet = Fleet()
        try:
            client = runner.run(fleet.serving(engines.native(tiny, max_model_len=400)))
            http = runner.run(fleet.http(client.server))
            post()
        finally:
            runner.run(fleet.aclose())
    assert {200, 400} <= statuses

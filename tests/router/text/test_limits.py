"""The work that a caller's input can cause is bounded."""

import dataclasses
import json
import threading

import pytest

from tests.support.answers import prepared, record, tools
from tests.support.engines import Scripted
from tests.support.fleet import until
from tests.support.formats import FORMATS
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link.grammar_syntax import as_lark
from tokenway_router.requests.transcript import Transcript
from tokenway_router.text.tokenizing.vocabulary import Vocabulary

HERMES = FORMATS["hermes"]
USER = {"role": "user", "content": "a"}


def too_large(text, **request):
    with pytest.raises(TokenwayError) as refusal:
        prepared(text, **request)
    assert refusal.value.reason == "too_large"
    return refusal.value


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": [USER | {"tool_calls": [{}] * 129}]}, "messages[0].tool_calls"),
        ({"tool_choice": {"allowed": ["f"] * 129}}, "tool_choice.allowed"),
        ({"constraint": {"choice": {"options": [""] * 16_385}}}, "constraint.choice"),
        ({"constraint": {"json_schema": " " * 2**18}}, "constraint"),
    ],
)
def test_lists_have_limits(fields, field):
    assert too_large(HERMES.text, **fields).field == field


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        (
            "{% for a in range(n or 0) %}{% for b in range(n) %}{% endfor %}{% endfor %}x",
            {"template_kwargs_json": '{"n": 3000}'},
            "loops too often",
        ),
        (
            "{% for m in messages %}{{ m.content }}{{ note }}{% endfor %}",
            {"messages": [USER] * 500, "template_kwargs_json": json.dumps({"note": "a" * 10_000})},
            "grows too long",
        ),
        (
            "{{ (note or 0) | tojson(indent=8) | length }}",
            {"template_kwargs_json": '{"note": ' + "[" * 60 + "0," * 5000 + "0" + "]" * 60 + "}"},
            "grows too long",
        ),
    ],
    ids=["loops", "repeats", "indents"],
)
def test_a_template_works_in_proportion_to_its_input(template, fields, cause):
    text = dataclasses.replace(HERMES, template=template).text
    assert cause in too_large(text, **fields).message


def test_a_grammar_cannot_multiply_a_schema():
    shared = {"enum": [f"value {number}" for number in range(3000)]}
    arguments = {f"a{n}": {"$ref": "#/$defs/shared", "maxLength": 20 + n} for n in range(3000)}
    schema = record(**arguments) | {"$defs": {"shared": shared}}
    assert too_large(FORMATS["pythonic"].text, tools=tools(strict=True, f=schema)).field == "tools"


@pytest.mark.timeout(60, method="signal")
def test_converting_gbnf_is_bounded():
    assert "start" in as_lark("\n" * 200_000 + 'root ::= "a"')
    chain = "".join(f'r{number} ::= "a" r{number + 1}\n' for number in range(2000))
    with pytest.raises(TokenwayError, match="write it in Lark"):
        as_lark(f'root ::= r0\n{chain}r2000 ::= "a"')


def test_prompt_logprobs_are_spelled_a_slice_at_a_time():
    request = prepared(HERMES.text)
    request.job.prompt_logprobs = 20
    transcript = Transcript(request)
    entry = pb.TokenLogprobs(chosen={"token_id": 70}, top=[{"token_id": 71}] * 20)
    transcript.add_prompt_logprobs(1, [entry] * 500)
    transcript.add(70)
    deltas = []
    has_more = True
    while has_more:
        events = pb.GenerateManyResponse().responses
        has_more = transcript.take(events, "")
        assert sum(len(event.delta.prompt_logprobs) for event in events) <= 100
        deltas += [event.delta for event in events]
    tokens = [each.top[19].token for delta in deltas for each in delta.prompt_logprobs]
    assert tokens == [b"e"] * 500
    assert deltas[-1].text == "d"


async def test_large_tokenize_calls_run_one_at_a_time_and_hold_up_no_small_one(fleet, monkeypatch):
    encode = Vocabulary.encode
    running = []
    may_end = threading.Event()

    def held_if_large(self, text, add_special_tokens):
        if len(text) > 2**20:
            running.append(text)
            assert may_end.wait(30)
        return encode(self, text[:10], add_special_tokens)

    monkeypatch.setattr(Vocabulary, "encode", held_if_large)
    client = await fleet.serving(Scripted([]))
    stub = fleet.stub(client.server)
    large = [stub.Tokenize(pb.TokenizeRequest(prompt="a" * 4_000_000)) for _ in range(4)]
    try:
        await until(lambda: running and client.server.router.services.quotas.total == 4)
        assert (await client.generate("hi", timeout=10)).finish_reason == "stop"
        assert len(running) == 1
    finally:
        may_end.set()
    for call in large:
        assert (await call).token_ids


async def test_template_arguments_that_are_not_json_are_refused(fleet):
    client = await fleet.serving(Scripted([]))
    request = pb.GenerateRequest(chat={"messages": [USER], "template_kwargs_json": '{"a": NaNx}'})
    call = fleet.stub(client.server).Generate(request, timeout=10)
    assert (await call.code()).name == "INVALID_ARGUMENT"
    assert "chat_template_kwargs" in await call.details()


def test_many_arguments_cannot_have_one_schema_rewritten_without_end():
    shared = {"enum": [f"value {number}" for number in range(3000)]}
    schema = record(**{f"a{n}": {"$ref": "#/$defs/shared"} for n in range(100)})
    schema["$defs"] = {"shared": shared}
    assert too_large(FORMATS["pythonic"].text, tools=tools(strict=True, f=schema)).field == "tools"

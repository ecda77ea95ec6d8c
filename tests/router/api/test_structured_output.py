"""Constraints and forced calls through the whole service, on real models."""

import asyncio
import json
import re
import threading

import jsonschema
import openai
import pydantic
import pytest

from tests.support import checkpoints, engines
from tests.support.answers import record
from tests.support.formats import FORMATS
from tokenway import AsyncClient, TokenwayError
from tokenway_worker.native.sampling.grammar import GrammarCompiler

WORD = {"type": "string", "maxLength": 12}
SCHEMAS = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": 10, "maximum": 99},
    {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 100},
    record(x={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    {"enum": ["red", "초록", 3, None]},
    {"const": {"a": [1, "b"]}},
    {"type": "string", "minLength": 3, "maxLength": 8},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, WORD], "items": False, "minItems": 2},
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(city=record(name=WORD, capital={"type": "boolean"})),
    record(note={"type": ["string", "null"], "maxLength": 5}),
    {"anyOf": [record(a=WORD), record(b={"type": "boolean"})]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    {
        "$defs": {"word": WORD},
        **record(first={"$ref": "#/$defs/word"}, last={"$ref": "#/$defs/word"}),
    },
    {
        "$defs": {"n": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/n"}]})},
        "$ref": "#/$defs/n",
    },
    {
        "type": "object",
        "properties": {"a": WORD, "b": WORD},
        "required": ["b"],
        "additionalProperties": False,
    },
]
CHAT = {
    "model": checkpoints.SMOL,
    "messages": [{"role": "user", "content": "Describe Paris in JSON."}],
}


@pytest.fixture
def official(smol):
    with openai.OpenAI(base_url=f"{smol.http}/v1", api_key="none") as client:
        yield client


async def test_smollm2_follows_twenty_schemas(smol):
    async with AsyncClient(smol.grpc) as client:
        asked = (
            client.generate(CHAT["messages"], json_schema=s, seed=1, max_tokens=100)
            for s in SCHEMAS
        )
        answers = await asyncio.gather(*asked)
    finished = [(a, s) for a, s in zip(answers, SCHEMAS, strict=True) if a.finish_reason == "stop"]
    assert len(finished) >= 18
    for answer, schema in finished:
        jsonschema.validate(
            json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker()
        )


def test_response_formats(official):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        is_capital: bool

    parsed = official.chat.completions.parse(**CHAT, response_format=City, temperature=0)
    assert isinstance(parsed.choices[0].message.parsed, City)
    options = {
        "response_format": {"type": "json_object"},
        "temperature": 0,
        "logit_bias": {"109": 12},
    }
    reply = official.chat.completions.create(**CHAT, **options, max_tokens=300)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"structured_outputs": {"regex": "[0-9]{3}-[a-z]{2}"}}, "[0-9]{3}-[a-z]{2}"),
        ({"guided_choice": ['say "yes"', "아니요\n"]}, 'say "yes"|아니요\n'),
        ({"guided_grammar": 'start: "(" ("a" | "b") ")"'}, r"\([ab]\)"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}, "min_tokens": 9}, "x[0-9]"),
    ],
)
def test_other_constraints(official, constraint, pattern):
    (choice,) = official.chat.completions.create(**CHAT, extra_body=constraint).choices
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_forced_tool_call_makes_a_round_trip(official, choice):
    schemas = {
        "clock": record(),
        "weather": {"$defs": {"w": WORD}, **record(city={"$ref": "#/$defs/w"})},
    }
    tools = [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()
    ]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"model": checkpoints.SMOL, "temperature": 0, "tools": tools, "max_tokens": 60}
    (first,) = official.chat.completions.create(
        messages=messages, tool_choice=choice, **options
    ).choices
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    assert choice == "required" or call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    replies = [
        official.chat.completions.create(
            messages=[*messages, first.message, result | change], **options
        )
        for change in ({}, {"content": ""})
    ]
    assert replies[0].choices[0].message.content
    assert replies[0].usage.prompt_tokens > replies[1].usage.prompt_tokens


async def test_a_bad_constraint_is_the_callers_error(fleet, tiny):
    client = await fleet.serving(engines.native(tiny))
    for constraint in (
        {"regex": "("},
        {"grammar": "start: missing"},
        {"choice": []},
        {"json_schema": "{"},
        {"json_schema": "[" * 100 + "]" * 100},
        {"json_schema": {"type": "nothing"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {"description": "x" * 2**18}},
        {"regex": "a", "ignore_eos": True},
    ):
        with pytest.raises(TokenwayError, match=r"INVALID_ARGUMENT.*constraint"):
            await client.generate("a", **constraint)


async def test_compiling_stalls_no_other_stream(fleet, tiny, monkeypatch):
    client = await fleet.serving(engines.native(tiny))
    began = threading.Event()
    may_end = threading.Event()
    compile_now = GrammarCompiler.compile

    def compile_when_let_go(compiler, job):
        began.set()
        may_end.wait(30)
        return compile_now(compiler, job)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_when_let_go)
    constrained = asyncio.create_task(client.generate("a", regex="abc"))
    await asyncio.to_thread(began.wait)
    assert (await client.generate("a", max_tokens=5)).finish_reason
    assert not constrained.done()
    may_end.set()
    assert (await constrained).text == "abc"


async def test_a_grammar_survives_preemption(fleet, tiny):
    client = await fleet.serving(engines.native(tiny, num_gpu_blocks_override=12))
    asked = [{"input": [5 + n] * 9, "regex": "([a-f][0-9]){60}", "seed": n} for n in range(6)]
    alone = [(await client.generate(**each)).text for each in asked]
    together = await asyncio.gather(*(client.generate(**each) for each in asked))
    assert [answer.text for answer in together] == alone
    assert client.workers[0].dispatcher.metrics.registry.get_sample_value(
        "tokenway_worker_preemptions_total"
    )


@pytest.mark.parametrize(
    "name",
    ["hermes", *(pytest.param(name, marks=pytest.mark.slow) for name in list(FORMATS)[1:])],
)
async def test_a_random_model_makes_valid_calls_and_failover_changes_nothing(
    fleet, tiny, tmp_path, name
):
    family = FORMATS[name]
    folder = checkpoints.copy(
        tiny, tmp_path / name, tokenizer_config={"chat_template": family.template}
    )
    family.tokenizer.save(str(folder / "tokenizer.json"))
    tripwire = engines.Tripwire()

    async def worker_that_closes_its_stream():
        engine = tripwire.around(engines.native(folder), lambda: worker.dispatcher.disconnect_all())
        worker = await fleet.worker(engine)
        return worker

    workers = [await worker_that_closes_its_stream() for _ in range(2)]
    client = fleet.client(await fleet.router(*workers))
    schema = record(city=WORD | {"minLength": 8}, days={"enum": [1, 2]})
    # A random model would think for ever, so it leans to ending its reasoning.
    closers = filter(None, map(family.tokenizer.token_to_id, ("</think>", "[/THINK]", "<|end|>")))
    options = {
        "tools": [{"name": "weather", "parameters": schema}],
        "tool_choice": "weather",
        "logit_bias": dict.fromkeys(closers, 20),
        "seed": 2,
        "max_tokens": 200,
    }
    if name == "olmo3":  # Its think tags are plain text, which no bias can spell.
        options["reasoning_effort"] = "none"
    whole = await client.generate(CHAT["messages"], **options)
    assert whole.finish_reason == "tool_calls"
    assert whole.text == ""
    (call,) = whole.tool_calls
    jsonschema.validate(json.loads(call.arguments_json), schema)

    tripwire.at = len(whole.token_ids) - 15
    moved = await client.generate(CHAT["messages"], **options)
    assert moved.migration_count == 1
    assert moved.token_ids == whole.token_ids
    assert moved.parts == whole.parts
    assert moved.tool_calls == whole.tool_calls

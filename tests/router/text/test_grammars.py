"""The grammars of the output formats, run by the worker's own llguidance matcher."""

import dataclasses
import functools
import json
import random

import jsonschema
import pytest

from tests.support import checkpoints
from tests.support.answers import prepared, read, record, tools
from tests.support.formats import FORMATS, VOCAB_SIZE
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_worker.native.sampling.grammar import GrammarCompiler

WORD = {"type": "string", "minLength": 1, "maxLength": 4}
SCHEMAS = {
    "find": {
        "type": "object",
        "$defs": {"place": record(city=WORD)},
        "properties": {
            "size": {"type": "integer", "minimum": 1, "maximum": 99},
            "word": WORD,
            "unit": {"enum": ["1", "true", "km"]},
            "note": {"anyOf": [WORD, {"type": "null"}]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "place": {"$ref": "#/$defs/place"},
        },
        "required": ["word"],
        "additionalProperties": False,
    },
    "find_all": record(),
}
FIND = ("find", {"size": 3, "word": "é\n", "unit": "1", "place": {"city": "Oslo"}})
FIND_ALL = ("find_all", {})
WRONG = ("find", {"size": 100, "word": "a"})
ANSWER = record(name={"type": "boolean"})
REQUIRED = {"mode": pb.TOOL_MODE_REQUIRED}
HERMES = FORMATS["hermes"]
WALKS = 4


@functools.cache
def variant(name, tags_are_tokens):
    return FORMATS[name] if tags_are_tokens else dataclasses.replace(FORMATS[name], tags="")


@pytest.fixture(
    params=[
        *(pytest.param((name, True), id=name) for name in FORMATS),
        *(pytest.param((n, False), id=f"{n} in text", marks=pytest.mark.slow) for n in FORMATS),
    ]
)
def family(request):
    return variant(*request.param)


@functools.cache
def compiler(family):
    return GrammarCompiler(family.assets(), VOCAB_SIZE)


def allowed_ids(grammar):
    bits = int.from_bytes(grammar.mask, "little")
    return [token_id for token_id in range(VOCAB_SIZE) if bits >> token_id & 1]


def accepts(family, request, written):
    job = link.Job(constraint=request.job.constraint, generated_ids=family.ids(written))
    try:
        return checkpoints.END in allowed_ids(compiler(family).compile(job))
    except TokenwayError as error:
        assert error.field == "resume.token_ids"
        return False


def random_walk(family, request, rng):
    """The answer of a model that knows nothing, but leans to its format's tags and to ending."""
    leanings = [[checkpoints.END], *map(family.ids, family.text.format.tags()), family.ids("{[")]
    grammar = compiler(family).compile(request.job)
    ids = []
    plan = []
    while len(ids) < 400:
        allowed = allowed_ids(grammar)
        if not plan and rng.random() < 0.5:
            plan = list(rng.choice(leanings))
        token_id = plan.pop(0) if plan else None
        if token_id not in allowed:
            plan = []
            token_id = rng.choice(allowed)
        if token_id == checkpoints.END:
            return read(request, ids)
        ids.append(token_id)
        grammar.advance(token_id)
    return None


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["required", "strict", "with a schema"])
def test_whatever_the_grammar_allows_is_parsed_into_valid_calls(family, mode):
    request = prepared(
        family.text,
        tools=tools(strict=mode != "required", **SCHEMAS),
        tool_choice=REQUIRED if mode == "required" else None,
        constraint={"json_schema": json.dumps(ANSWER)} if mode == "with a schema" else None,
    )
    rng = random.Random(0)
    answers = list(filter(None, (random_walk(family, request, rng) for _ in range(WALKS))))
    assert answers
    for answer in answers:
        assert len(answer.calls) == len(answer.call_ids)
        for name, arguments in answer.calls:
            jsonschema.validate(arguments, SCHEMAS[name])
        if mode == "required":
            assert answer.calls
        if mode == "with a schema" and not answer.calls:
            jsonschema.validate(json.loads(answer.text), ANSWER)


def test_required_allows_thinking_and_several_calls_and_nothing_else(family):
    request = prepared(family.text, tools=tools(**SCHEMAS), tool_choice=REQUIRED)
    assert accepts(family, request, family.written(calls=[FIND]))
    assert accepts(family, request, family.written("Hm." * family.thinks, "", [FIND_ALL, FIND]))
    assert not accepts(family, request, family.written(calls=[WRONG]))
    assert not accepts(family, request, family.written(text="No."))


def test_a_named_tool_is_called_once(family):
    request = prepared(family.text, tools=tools(**SCHEMAS), tool_choice=REQUIRED | {"name": "find"})
    assert accepts(family, request, family.written(calls=[FIND]))
    assert not accepts(family, request, family.written(calls=[FIND, FIND]))
    assert not accepts(family, request, family.written(calls=[FIND_ALL]))


def test_strict_binds_only_strict_tools_and_leaves_text_free(family):
    offered = tools(strict=True, **SCHEMAS) + tools(loose=record())
    request = prepared(family.text, tools=offered)
    reasoning = "Hm." * family.thinks
    text = "One moment." * family.talks_before_calls
    assert accepts(family, request, family.written(reasoning, 'No: {"name": 1} <b> [c]'))
    assert accepts(family, request, family.written(reasoning, text, [FIND, ("loose", {"a": "b"})]))
    assert not accepts(family, request, family.written(reasoning, text, [FIND, WRONG]))
    assert not accepts(family, request, family.written(calls=[WRONG]))
    assert not accepts(family, request, family.written(calls=[("other", {})]))


def test_only_allowed_tools_can_be_called(family):
    request = prepared(family.text, tools=tools(**SCHEMAS), tool_choice={"allowed": ["find"]})
    assert accepts(family, request, family.written(calls=[WRONG]))
    assert accepts(family, request, family.written(text="No."))
    assert not accepts(family, request, family.written(calls=[FIND_ALL]))


@pytest.mark.parametrize(
    ("schema", "text"), [(ANSWER, '{"name": true}'), ({"items": {"type": "null"}}, "[null]")]
)
def test_tools_with_a_response_schema_give_a_call_or_the_answer(family, schema, text):
    constraint = {"json_schema": json.dumps(schema | {"type": ["object", "array"]})}
    request = prepared(family.text, tools=tools(**SCHEMAS), constraint=constraint)
    reasoning = "Hm." * family.thinks
    assert accepts(family, request, family.written(reasoning, calls=[FIND]))
    assert accepts(family, request, family.written(reasoning, text))
    assert not accepts(family, request, family.written(reasoning, "No."))
    assert read(request, family.answer(reasoning, text)).text == text
    assert read(request, family.answer(reasoning, calls=[FIND])).calls == [FIND]


@pytest.mark.parametrize("name", ["hermes", "olmo3", "harmony"])
@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": '{"enum": [12]}'},
        {"regex": r"\d{2}|a/b"},
        {"choice": {"options": ["12", 'a"b']}},
        {"grammar": 'start: "1" TWO\nTWO: "2"'},
        {"grammar": 'root ::= "1" [0-9]'},
    ],
)
def test_a_model_may_think_before_any_constraint(name, constraint):
    family = FORMATS[name]
    request = prepared(family.text, constraint=constraint)
    assert accepts(family, request, family.written(text="12"))
    assert accepts(family, request, family.written("Hm.", "12"))
    assert not accepts(family, request, family.written("Hm.", "1x"))


def test_reasoning_that_the_prompt_opens_must_be_closed_before_the_answer():
    family = dataclasses.replace(HERMES, template=checkpoints.TEMPLATE)
    thinking = prepared(family.text, constraint={"regex": "12"}, reasoning_effort="low")
    assert accepts(family, thinking, "Hm.</think>\n\n12")
    assert not accepts(family, thinking, "12")
    assert prepared(family.text, constraint={"regex": "12"}).job.constraint.regex == "12"


def test_a_constraint_that_names_the_think_tags_covers_the_whole_answer():
    regex = r"<think>a<\/think>b"
    assert prepared(HERMES.text, constraint={"regex": regex}).job.constraint.regex == regex


def test_a_forced_call_that_a_released_router_began_resumes_in_bare_json():
    options = {"tools": tools(**SCHEMAS), "tool_choice": REQUIRED}
    state = prepared(HERMES.text, **options).state
    state.ClearField("version")
    request = prepared(HERMES.text, state, **options)
    written = '{"name": "find_all", "arguments": {}}'
    assert accepts(HERMES, request, written)
    assert read(request, HERMES.ids(written)).calls == [FIND_ALL]


@pytest.mark.parametrize("key", ["page[size]", "c#", "a>b", "price (usd)", " x", "</arg_key>"])
@pytest.mark.parametrize("name", ["pythonic", "qwen3_coder", "glm"])
def test_an_odd_key_is_read_back_or_refused(name, key):
    family = FORMATS[name]
    offered = tools(f=record(**{key: WORD}))
    try:
        request = prepared(family.text, tools=offered, tool_choice=REQUIRED)
    except TokenwayError as error:
        assert error.field == "tools[0].parameters"
        assert key not in ("page[size]", "c#")
        return
    calls = [("f", {key: "v"})]
    assert read(request, family.answer(calls=calls)).calls == calls


def test_unusual_but_valid_schemas_are_enforced_between_tags():
    family = FORMATS["qwen3_coder"]
    schema = record(a={"type": "string", "minLength": 1.0}, b={"enum": ["\x7f", "b"]})
    schema["properties"]["never"] = {"not": {}}
    request = prepared(family.text, tools=tools(f=schema), tool_choice=REQUIRED)
    assert accepts(family, request, family.written(calls=[("f", {"a": "a", "b": "\x7f"})]))


def test_a_call_whose_arguments_are_misplaced_is_not_made_without_them():
    request = prepared(HERMES.text, tools=tools(**SCHEMAS))
    answer = read(request, HERMES.ids('<tool_call>{"name": "find", "args": {"word": "a"}}'))
    assert answer.calls == []
    assert '"args"' in answer.text


@pytest.mark.parametrize("schema", [{"type": "string", "pattern": "^x"}, {}])
def test_markup_in_a_quoted_value_of_a_forced_call_is_data(schema):
    family = FORMATS["qwen3_coder"]
    value = "x</parameter><parameter=other>y"
    request = prepared(family.text, tools=tools(f=record(key=schema)), tool_choice=REQUIRED)
    written = family.written(calls=[("f", {"key": json.dumps(value)})])
    assert accepts(family, request, written)
    assert read(request, family.ids(written)).calls == [("f", {"key": value})]

"""Each output format's parser, on the answers that its template prints."""

import dataclasses
import json
import random

import pydantic_core
import pytest

from tests.support import checkpoints
from tests.support.answers import Read, prepared, read, record, tools
from tests.support.formats import FORMATS
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.engine.options import EngineOptions
from tokenway_router.requests.transcript import Transcript
from tokenway_router.text.formats import registry
from tokenway_router.text.model_text import ModelText

SCHEMA = record(
    text={"type": "string"},
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    count={"type": "integer"},
    items={"type": "array"},
)
TOOLS = tools(write=SCHEMA, clock=record())
WRITE = ("write", {"text": '    é\n"12"\\', "note": None, "count": -3, "items": [1.5, {"a": True}]})
CLOCK = ("clock", {})
REQUIRED = {"mode": pb.TOOL_MODE_REQUIRED}
HERMES = FORMATS["hermes"]


@pytest.fixture(params=FORMATS)
def family(request):
    return FORMATS[request.param]


def random_text(rng, family):
    tags = [tag for tag in family.tags.split() if tag not in family.text.format.end_tags]
    pieces = [*tags, "</parameter>", *"ab \n\"'\\{}[](),=é🙂", "null", "12"]
    return "".join(rng.choices(pieces, k=rng.randrange(6)))


def random_answer(rng, family):
    """Its reasoning, text and calls. The arguments are full of the format's own markup."""
    calls = []
    for _ in range(rng.randrange(4)):
        arguments = {
            "text": random_text(rng, family) + ".",
            "note": rng.choice([None, "nullable", "7"]),
            "count": rng.randrange(-99, 99),
            "items": [random_text(rng, family), {random_text(rng, family): [None, 0.5]}],
        }
        keys = rng.sample(sorted(arguments), rng.randrange(5))
        calls.append(("write", {key: arguments[key] for key in keys}))
    reasoning = rng.choice(["", "Let me think, a < b."]) if family.thinks else ""
    text = rng.choice(["", "Sure: [1] {é}."]) if family.talks_before_calls or not calls else ""
    return reasoning, text, calls


def is_ambiguous(arguments):
    """An unquoted value cannot hold its closer and the tag after that; no parser could tell."""
    text = "".join(arguments.get("text", "").split())
    return "</arg_value><arg_key>" in text or "</arg_value></tool_call>" in text


def random_tokens(rng, family, written):
    """Some tokenization of `written` in which the tags are still tokens."""
    ids = []
    for token_id in family.ids(written):
        spelling = family.tokenizer.id_to_token(token_id)
        if spelling in family.tags.split() or rng.random() < 0.5:
            ids.append(token_id)
        else:
            ids += map(family.tokenizer.token_to_id, spelling)
    return ids


@pytest.mark.parametrize("tags_are_tokens", [True, False])
def test_any_cut_of_the_tokens_joins_to_the_unstreamed_answer(family, tags_are_tokens):
    rng = random.Random(0)
    writer = family
    if not tags_are_tokens:
        family = dataclasses.replace(family, tags="")
    request = prepared(family.text, tools=TOOLS)
    for _ in range(25):
        reasoning, text, calls = random_answer(rng, writer)
        if any(is_ambiguous(arguments) for _, arguments in calls):
            continue
        written = family.written(reasoning, text, calls)
        whole = read(request, family.ids(written), streamed=False)
        assert whole.reasoning == reasoning
        assert whole.text == text
        assert whole.calls == calls
        assert [json.loads(part[1]) for part in whole.parts if part[0] == "arguments"] == [
            arguments for _, arguments in calls
        ]
        assert len(set(whole.call_ids)) == len(calls)
        assert read(request, random_tokens(rng, family, written)) == whole


def test_broken_answers_are_read_the_same_however_they_are_cut(family):
    rng = random.Random(1)
    request = prepared(family.text, tools=TOOLS)
    sound = family.written("Hm." * family.thinks, "", [WRITE, CLOCK])
    for _ in range(60):
        start = rng.randrange(len(sound))
        written = sound[:start] + random_text(rng, family) + sound[start + rng.randrange(9) :]
        whole = read(request, family.ids(written), streamed=False)
        assert read(request, random_tokens(rng, family, written)) == whole
        for kind, text in whole.parts:
            if kind == "arguments":
                assert isinstance(pydantic_core.from_json(text, allow_partial=True), dict)


def test_a_resume_at_any_token_continues_to_the_character(family):
    request = prepared(family.text, tools=TOOLS)
    ids = family.answer("Hm." * family.thinks, "So." * family.talks_before_calls, [WRITE, CLOCK])
    expected = read(request, ids)
    first = Transcript(request)
    before = Read()
    for count in range(0, len(ids), 3):
        for token_id in ids[len(first.token_ids) : count]:
            first.add(token_id)
        before.take(first)
        second = Transcript(request)
        second.replay(ids[:count])
        for token_id in [*ids[count:], checkpoints.END]:
            second.add(token_id)
        answer = Read(**dataclasses.asdict(before))
        answer.take(second)
        assert answer == expected


def test_arguments_stream_as_they_are_made(family):
    ids = family.answer(calls=[("write", {"text": "the quick brown fox " * 20})])
    transcript = Transcript(prepared(family.text, tools=TOOLS))
    answer = Read()
    for token_id in ids[: len(ids) // 2 + 20]:
        transcript.add(token_id)
    answer.take(transcript)
    assert answer.parts[0] == ["tool_call", "write"]
    assert answer.parts[1][1].startswith('{"text": "the quick brown fox the quick')
    assert answer.calls == []


def test_a_forced_call_that_is_cut_is_partial_and_never_text(family):
    whole = '{"count": 12, "items": ["a b", {"c": null}]}'
    ids = family.answer(calls=[("write", json.loads(whole))])
    choice = REQUIRED | {"name": "write"}
    for count in range(1, len(ids), 2):
        request = prepared(
            family.text, tools=TOOLS, tool_choice=choice, stopping={"max_tokens": count}
        )
        answer = read(request, ids)
        assert answer.finish_reason == pb.FINISH_REASON_LENGTH or answer.calls
        assert answer.text == ""
        assert answer.parts[0] == ["tool_call", "write"]
        arguments = "".join(text for _, text in answer.parts[1:])
        assert whole.startswith(arguments)


def test_a_tool_that_was_not_offered_is_still_called(family):
    calls = [("other", {"n": 1})]
    answer = read(prepared(family.text, tools=TOOLS), family.answer(calls=calls))
    assert answer.calls == calls
    assert answer.text == ""
    assert answer.finish_reason == pb.FINISH_REASON_TOOL_CALLS


def test_a_single_call_ends_the_answer(family):
    request = prepared(family.text, tools=TOOLS, tool_choice={"single_call": True})
    answer = read(request, family.answer(calls=[CLOCK, WRITE]))
    assert answer.calls == [CLOCK]
    assert answer.finish_reason == pb.FINISH_REASON_TOOL_CALLS


@pytest.mark.parametrize(
    "text",
    [' {"name": "Paris"} ', '{"city": "Oslo"}', "[1, 2]", "[see(this)] one", "a <tool", "<thin"],
)
def test_text_that_only_begins_like_a_call_stays_text(family, text):
    assert read(prepared(family.text, tools=TOOLS), family.answer(text=text)).parts == [
        ["text", text]
    ]


def test_a_tag_spelled_in_pieces_is_text_if_the_model_has_a_token_for_it():
    written = HERMES.written(text="Like so: ", calls=[CLOCK])
    ids = checkpoints.byte_level_tokenizer().encode(written).ids
    assert read(prepared(HERMES.text, tools=TOOLS), ids).parts == [["text", written]]


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "write"}', {"a": 1}),
        ("hermes", '<tool_call>{"name": "write", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ("hermes", '<tool_call>{"name": "write", "arguments": null}</tool_call>', {}),
        ("hermes", "<tool_call>{'name': 'write', 'arguments': {'a': [None,],}}", {"a": [None]}),
        ("hermes", ' {"name": "write", "parameters": {"a": "\\ud83d\\ude42\n"}}', {"a": "🙂\n"}),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"a": 1}', {"a": 1}),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "write"}', {}),
        ("granite", '<tool_call>[{"name": "write", "arguments": {}}]', {}),
        ("mistral_v11", '[TOOL_CALLS]write[ARGS]{"a": 1}', {"a": 1}),
        ("pythonic", "<|python_start|>[write(a=(True,), b='''x'y''')]", {"a": [True], "b": "x'y"}),
        ("qwen3_coder", "<function=write><parameter=x>True</parameter></function>", {"x": True}),
        (
            "glm",
            "<tool_call>write<arg_key>text</arg_key><arg_value></arg_value></tool_call>",
            {"text": ""},
        ),
        ("harmony", " to=functions.write<|channel|>commentary json<|message|>{}<|call|>more", {}),
    ],
)
def test_other_ways_in_which_models_write_a_call(name, written, arguments):
    family = FORMATS[name]
    answer = read(prepared(family.text, tools=TOOLS), family.ids(written))
    assert answer.calls == [("write", arguments)]
    assert answer.text == ""


@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        ("I will look.\n\n<function=clock>\n</function>\n</tool_call>", "I will look.", 1),
        ("<function=clock></function>\n<function=clock></function>", "", 2),
        ("Write <function=clock> for that.", None, 0),
        ("Like this:\n<function=unknown>\n</function>", None, 0),
    ],
)
def test_qwen3_coder_may_leave_out_the_opener_at_the_start_of_any_line(written, text, calls):
    family = FORMATS["qwen3_coder"]
    answer = read(prepared(family.text, tools=TOOLS), family.ids(written))
    assert answer.calls == [CLOCK] * calls
    assert answer.text == (written if text is None else text)


@pytest.mark.parametrize("length", [1, 254, 255, 600])
def test_a_value_of_no_known_type_is_read_whole(length):
    family = FORMATS["glm"]
    calls = [("other", {"a": [int("1" * length)]})]
    assert read(prepared(family.text, tools=TOOLS), family.answer(calls=calls)).calls == calls


def test_what_is_no_call_is_the_text_that_it_was():
    family = dataclasses.replace(HERMES, special=False)
    written = "a <tool_call>{broken</tool_call> b"
    assert read(prepared(family.text, tools=TOOLS), family.ids(written)).text == written


@pytest.mark.parametrize(
    ("opened", "written", "reasoning", "text"),
    [
        (False, "<think>\nhm </thin </think>\n\nYes", "hm </thin ", "Yes"),
        (True, "hm</think>Yes <think>", "hm", "Yes <think>"),
        (False, " No <think>x</think>", "", " No <think>x</think>"),
        (False, "<think>cut sh</th", "cut sh</th", ""),
    ],
)
def test_think_tags(opened, written, reasoning, text):
    family = dataclasses.replace(HERMES, template=checkpoints.TEMPLATE, tags="")
    request = prepared(family.text, template_kwargs_json=json.dumps({"enable_thinking": opened}))
    answer = read(request, family.ids(written))
    assert answer.reasoning == reasoning
    assert answer.text == text


@pytest.mark.parametrize("name", ["hermes", "olmo3", "harmony"])
def test_reasoning_tokens_are_counted_with_their_markup(name):
    family = FORMATS[name]
    transcript = Transcript(prepared(family.text))
    ids = family.answer("Let me think.", "Yes")
    transcript.replay(ids)
    counted = family.tokenizer.decode(ids[: transcript.reasoning_tokens], False)
    assert counted.endswith(("Let me think.</think>", "Let me think.<|end|>"))


@pytest.mark.parametrize("special", [True, False])
def test_a_stop_text_may_hold_a_tag(special):
    family = dataclasses.replace(HERMES, special=special)
    transcript = Transcript(prepared(family.text, stopping={"stop": [".</think>"]}))
    transcript.replay(family.ids("<think>Hm.</think>"))
    assert transcript.stop_text == ".</think>"
    assert transcript.finish_reason == pb.FINISH_REASON_STOP


def test_options_override_what_the_template_suggests():
    text = ModelText(HERMES.assets(tool_call_parser="pythonic", reasoning_parser="deepseek_r1"))
    answer = read(prepared(text, tools=TOOLS), HERMES.ids("Hm.</think>[clock()]"))
    assert answer.parts == [["reasoning", "Hm."], ["tool_call", "clock"], ["arguments", "{}"]]


def test_every_value_of_the_options_names_a_format():
    properties = EngineOptions.model_json_schema()["properties"]
    tool_parsers = {name for family in registry.FAMILIES for name in family.parser_names}
    reasoning_parsers = {*registry.THINK_TAGS, registry.HARMONY_REASONING}
    assert set(properties["tool_call_parser"]["anyOf"][0]["enum"]) == tool_parsers
    assert set(properties["reasoning_parser"]["anyOf"][0]["enum"]) == reasoning_parsers


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        (HERMES.template.replace("tool_call>", "invoke>"), {}, "tool_call_parser"),
        (HERMES.template, {"enable_auto_tool_choice": False}, "enable_auto_tool_choice"),
        ("{{ messages }}", {}, "does not show tools"),
    ],
)
def test_auto_is_refused_where_it_cannot_work_and_a_call_can_still_be_forced(
    template, options, cause
):
    text = ModelText(dataclasses.replace(HERMES, template=template).assets(**options))
    with pytest.raises(TokenwayError, match=cause) as refusal:
        prepared(text, tools=TOOLS)
    assert refusal.value.reason == "unsupported"
    assert prepared(text, tools=TOOLS, tool_choice=REQUIRED).job.constraint.grammar


def test_the_format_is_found_where_a_template_prints_empty_reasoning_before_plain_answers():
    template = HERMES.template.replace("{% if m.reasoning_content %}", "{% if not m.tool_calls %}")
    assert "hermes" in dataclasses.replace(HERMES, template=template).text.format.parser_names

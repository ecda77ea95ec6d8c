"""Schemas as pydantic and zod write them: accepted and enforced, or refused with a path."""

import enum
import functools
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from tests.support import checkpoints
from tests.support.answers import prepared, record, tools
from tests.support.formats import FORMATS, VOCAB_SIZE
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_worker.native.sampling.grammar import GrammarCompiler

FAMILY = FORMATS["granite"]
UUID4 = "123e4567-e89b-42d3-a456-426614174000"
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
    r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
INTEGER = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def zod_record(keys):
    return {"type": "object", "propertyNames": keys, "additionalProperties": INTEGER}


@functools.cache
def compiler():
    return GrammarCompiler(FAMILY.assets(), VOCAB_SIZE)


def allows(schema, value):
    constraint = prepared(
        FAMILY.text, constraint={"json_schema": json.dumps(schema)}
    ).job.constraint
    ids = [*FAMILY.ids(json.dumps(value)), checkpoints.END]
    try:
        compiler().compile(link.Job(constraint=constraint, generated_ids=ids))
    except TokenwayError as error:
        assert error.field == "resume.token_ids"
        return False
    return True


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(pathlib.Path), "/a", 1),
        (of(pydantic.SecretStr), "a", 1),
        (of(pydantic.Json[int]), "1", 1),
        (of(pydantic.UUID4), UUID4, UUID4.replace("-4", "-1")),
        ({"type": "string", "pattern": PYDANTIC_DECIMAL}, "-1.5", "."),
        (of(tuple[int, str]), [1, "a"], ["a", 1]),
        (of(dict[Color, int]), {"blue": 1}, {"green": 1}),
        (of(dict[uuid.UUID, int]), {UUID4: 1}, {"a": 1}),
        (of(dict[Annotated[str, pydantic.Field(max_length=2)], int]), {"ab": 1}, {"abc": 1}),
        (of(Annotated[set[int], pydantic.Field(max_length=1)]), [1], [1, 1]),
        (of(Branch), {"kind": "branch", "child": {"kind": "leaf"}}, {"child": {"kind": "x"}}),
        (zod_record({"type": "string"}), {"a": 1}, {"a": "b"}),
        (zod_record({"type": "string", "enum": ["a"]}) | {"required": ["a"]}, {"a": 1}, {}),
        (zod_record({"type": "string", "pattern": "^x"}), {"xy": 1}, {"y": 1}),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.org", "a..b@c.org"),
        ({"anyOf": [{"not": {}}, INTEGER]}, 1, "a"),
        ({"oneOf": [record(k={"const": 1}), record(k={"const": 2})]}, {"k": 2}, {"k": 3}),
        (record(a=INTEGER, b={"$ref": "#/properties/a"}), {"a": 1, "b": 2}, {"a": 1, "b": ""}),
        ({"$defs": {"n": {"$anchor": "n", **INTEGER}}, "$ref": "#n"}, 1, "a"),
        ({"type": "array", "uniqueItems": False, "deprecated": True, "if": {}}, [1, 1], 1),
        (record(format={"const": {"not": 1}}), {"format": {"not": 1}}, {}),
        (of(set[int]) | {"x-guidance": {"lenient": True}}, [1, 1], ["a"]),
    ],
)
def test_what_can_be_enforced_is(schema, good, bad):
    assert allows(schema, good)
    assert not allows(schema, bad)


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "pythonic"])
@pytest.mark.parametrize(
    ("schema", "path", "way_out"),
    [
        (of(set[int] | None), "anyOf/0/uniqueItems", "lenient"),
        ({"not": {"const": 1}}, "not", "lenient"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 5}]}, "oneOf", "use anyOf"),
        ({"type": "string", "pattern": "^(?=a)"}, "pattern", "no lookaround"),
    ],
)
def test_what_cannot_is_refused_with_its_path_unless_nothing_enforces_it(
    name, schema, path, way_out
):
    text = FORMATS[name].text
    with pytest.raises(TokenwayError, match=f"#/properties/a/{path} cannot.*{way_out}") as refusal:
        prepared(text, tools=tools(strict=True, f=record(), g=record(a=schema)))
    assert refusal.value.field == "tools[1].parameters"
    assert prepared(text, tools=tools(strict=True, f=record()) + tools(g=record(a=schema)))


def test_descriptions_do_not_count_against_the_size_of_a_grammar():
    schema = record(a={"type": "string", "description": "the fox " * 40_000})
    choice = {"mode": pb.TOOL_MODE_REQUIRED}
    job = prepared(FAMILY.text, tools=tools(f=schema), tool_choice=choice).job
    assert job.constraint.ByteSize() < 1000

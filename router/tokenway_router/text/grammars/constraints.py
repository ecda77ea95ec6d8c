"""A caller's own constraint: made enforceable, and as one rule of a larger grammar."""

import json

from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link.grammar_syntax import as_lark
from tokenway_router.text.grammars.lark import Lark, either, regex, string
from tokenway_router.text.grammars.schemas import enforceable
from tokenway_router.text.json_fields import json_object
from tokenway_router.text.plan import JsonObject


def enforceable_constraint(constraint: pb.Constraint) -> pb.Constraint:
    if constraint.HasField("json_schema"):
        schema = json.dumps(_schema(constraint), ensure_ascii=False, separators=(",", ":"))
        return pb.Constraint(json_schema=schema)
    return constraint


def constraint_rule(lark: Lark, constraint: pb.Constraint) -> str:
    match constraint.WhichOneof("kind"):
        case "json_schema":
            return lark.json(_schema(constraint))
        case "regex":
            return lark.terminal(regex(constraint.regex))
        case "choice":
            return lark.terminal(either(map(string, constraint.choice.options)))
        case _:
            return lark.rule(f"%lark {{\n{as_lark(constraint.grammar)}\n}}")


def _schema(constraint: pb.Constraint) -> JsonObject:
    field = "constraint.json_schema"
    schema = json_object(constraint.json_schema, field)
    return enforceable(schema, schema, field)

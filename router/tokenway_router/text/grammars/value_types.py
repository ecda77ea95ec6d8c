"""What a schema says about the type of one argument, for formats that write strings unquoted."""

from dataclasses import dataclass

from pydantic import JsonValue

from tokenway_router.text.grammars.schemas import constraining_keywords, resolve
from tokenway_router.text.plan import JsonObject, Tool

_MOST_BRANCHES = 64
_ALL_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_TEXT_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength"}
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


@dataclass(frozen=True, slots=True)
class ValueType:
    json_types: frozenset[str] = _ALL_TYPES
    """Integers count as "number"."""
    text_branches: tuple[JsonObject, ...] = ()
    """The alternatives for a string, if the value is one or null and no pattern binds it."""
    is_quoted: bool = False
    """Whether a grammar has the model write a string as JSON, in which tags are data."""

    @property
    def is_text(self) -> bool:
        return bool(self.text_branches)


def arguments_schema(tool: Tool) -> JsonObject:
    """The schema of the object of arguments, which may stand behind a reference."""
    root = tool.parameters or {}
    target = resolve(root.get("$ref"), root)
    if isinstance(target, dict):
        return target
    return root


def argument_type(tool: Tool | None, key: str) -> ValueType:
    if tool is None:
        return ValueType()
    schema = arguments_schema(tool)
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return value_type(properties[key], tool)
    return value_type(schema.get("additionalProperties"), tool)


def value_type(schema: JsonValue, tool: Tool) -> ValueType:
    branches = _branches(schema, tool.parameters or {})
    json_types = frozenset().union(*map(_json_types, branches))
    is_plain = all(constraining_keywords(branch) <= _TEXT_KEYWORDS for branch in branches)
    if is_plain and json_types <= {"string", "null"}:
        strings = [branch for branch in branches if "string" in _json_types(branch)]
        return ValueType(json_types, tuple(strings))
    return ValueType(json_types, is_quoted=tool.is_enforced)


def listed_values(schema: JsonObject) -> list[JsonValue] | None:
    """The only values that a schema allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def _branches(schema: JsonValue, root: JsonObject) -> list[JsonObject]:
    """The alternatives of a schema, with references and unions opened."""
    branches = []
    unopened = [schema]
    for _ in range(_MOST_BRANCHES):
        node = unopened.pop()
        if not isinstance(node, dict):
            node = {}
        match {keyword: node[keyword] for keyword in constraining_keywords(node)}:
            case {"$ref": reference, **others} if not others:
                unopened.append(resolve(reference, root))
            case {"anyOf": list(members), **others} if members and not others:
                unopened += members[:_MOST_BRANCHES]
            case {"allOf": [member], **others} if not others:
                unopened.append(member)
            case _:
                branches.append(node)
        if not unopened:
            return branches
    return [{}]


def _json_types(schema: JsonObject) -> frozenset[str]:
    types = _ALL_TYPES
    declared = schema.get("type")
    if declared:
        names = declared if isinstance(declared, list) else [declared]
        types &= {"number" if name == "integer" else str(name) for name in names}
    values = listed_values(schema)
    if values is not None:
        types &= {_TYPE_NAMES[type(value)] for value in values}
    return types

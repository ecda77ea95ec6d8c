"""From the client's keyword arguments to a `GenerateRequest`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from tokenway.enum_names import TOOL_MODES
from tokenway.errors import invalid
from tokenway.v1 import inference_pb2 as pb

Message = Mapping[str, Any]
Input = str | Sequence[int] | Sequence[Message]
"""Text to continue, token ids, or chat messages such as `{"role": "user", "content": "Hi"}`."""


class GenerateOptions(TypedDict, total=False):
    """protos/tokenway/v1/inference.proto gives each option's range and default."""

    model: str
    request_id: str
    priority: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    max_tokens: int
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: int
    prompt_logprobs: int
    json_schema: Mapping[str, Any] | str
    regex: str
    grammar: str
    choice: Sequence[str]
    tools: Sequence[Mapping[str, Any]]
    """Each has a `name`, and may have a `description` and `parameters`, a JSON Schema."""
    tool_choice: str
    """"auto", "none", "required", or the name of the tool to call."""
    template_kwargs: Mapping[str, Any]


_CHAT_OPTIONS = ("tools", "tool_choice", "template_kwargs")


def build_request(source: Input, options: GenerateOptions) -> pb.GenerateRequest:
    values: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if unknown := values.keys() - GenerateOptions.__optional_keys__:
        raise TypeError(f"unknown option: {', '.join(sorted(unknown))}")
    if len(constraints := values.keys() & pb.Constraint.DESCRIPTOR.fields_by_name.keys()) > 1:
        raise invalid(f"only one constraint can be given, not {' and '.join(sorted(constraints))}")
    request = _with_input(source, {key: values.pop(key) for key in _CHAT_OPTIONS if key in values})
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    if not isinstance(values.get("json_schema", ""), str):
        values["json_schema"] = json.dumps(values["json_schema"])
    if "choice" in values:
        values["choice"] = pb.Choice(options=values["choice"])
    for name, value in values.items():
        fields: dict[str, Any] = {name: value}
        for part in ("sampling", "stopping", "constraint"):
            if name in getattr(request, part).DESCRIPTOR.fields_by_name:
                fields = {part: fields}
        try:
            request.MergeFrom(pb.GenerateRequest(**fields))
        except (TypeError, ValueError) as error:
            raise invalid(f"{name}: {error}", field=name) from None
    return request


def build_tokenize_request(source: str | Sequence[Message], model: str) -> pb.TokenizeRequest:
    if isinstance(source, str):
        return pb.TokenizeRequest(model=model, prompt=source)
    return pb.TokenizeRequest(model=model, chat=_chat(source, {}))


def _with_input(source: Any, chat_options: dict[str, Any]) -> pb.GenerateRequest:
    if not isinstance(source, str) and len(source) and isinstance(source[0], Mapping):
        return pb.GenerateRequest(chat=_chat(source, chat_options))
    if chat_options:
        raise invalid(f"{', '.join(chat_options)} needs chat messages as the input")
    if isinstance(source, str):
        return pb.GenerateRequest(prompt=source)
    try:
        return pb.GenerateRequest(token_ids=pb.TokenIds(ids=source))
    except (TypeError, ValueError) as error:
        raise invalid(f"token_ids: {error}", field="token_ids") from None


def _chat(messages: Sequence[Message], options: dict[str, Any]) -> pb.Chat:
    chat = pb.Chat(messages=[pb.ChatMessage(**message) for message in messages])
    for tool in options.get("tools", ()):
        fields = dict(tool)
        if "parameters" in fields:
            fields["parameters_json"] = json.dumps(fields.pop("parameters"))
        chat.tools.add(**fields)
    choice = options.get("tool_choice", "auto")
    chat.tool_choice.mode = TOOL_MODES.get(choice, pb.TOOL_MODE_REQUIRED)
    if choice not in TOOL_MODES:
        chat.tool_choice.name = choice
    if "template_kwargs" in options:
        chat.template_kwargs_json = json.dumps(options["template_kwargs"])
    return chat

"""From HTTP bodies to the requests of the gRPC API."""

import hashlib
import json
from typing import Any

from tokenway.enum_names import TOOL_MODES
from tokenway.errors import invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import limits
from tokenway_common.link.job_rules import SAMPLING_SETTINGS
from tokenway_router.api.openai import bodies

_COMPLETION_TOKENS = 16  # OpenAI's default.


def chat_requests(body: bodies.ChatBody) -> list[pb.GenerateRequest]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs needs logprobs to be true", field="top_logprobs")
    max_tokens = (
        body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    )
    request = _request(body, max_tokens, body.top_logprobs if body.logprobs else None)
    request.chat.CopyFrom(_chat(body))
    return _choices(body, [request])


def completion_requests(body: bodies.CompletionBody) -> list[pb.GenerateRequest]:
    max_tokens = body.max_tokens
    if max_tokens is None:
        max_tokens = max(_COMPLETION_TOKENS, body.min_tokens)
    requests = []
    for prompt in body.prompt:
        requests.append(request := _request(body, max_tokens, body.logprobs))
        if isinstance(prompt, str):
            request.prompt = prompt
        else:
            request.token_ids.CopyFrom(pb.TokenIds(ids=prompt))
        if body.echo and (body.logprobs is not None or max_tokens == 0):
            request.prompt_logprobs = body.logprobs or 0
    return _choices(body, requests)


def tokenize_request(body: bodies.TokenizeBody) -> pb.TokenizeRequest:
    if (body.prompt is None) == (not body.messages):
        raise invalid("give either prompt or messages")
    source: dict[str, Any] = {"chat": _chat(body)} if body.messages else {"prompt": body.prompt}
    source["add_special_tokens"] = body.add_special_tokens
    return pb.TokenizeRequest(model=body.model, **source)


def _choice_seed(seed: int, choice: int) -> int:
    """The first choice has the request's own seed, so it equals the answer without `n`."""
    digest = hashlib.sha256(f"{seed} {choice}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 11 if choice else seed


def _request(
    body: bodies.Generating, max_tokens: int | None, top: int | None
) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        model=body.model,
        priority=body.priority,
        sampling=pb.Sampling(
            **{name: getattr(body, name) for name in SAMPLING_SETTINGS},
            logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        ),
        stopping=pb.Stopping(
            max_tokens=max_tokens,
            min_tokens=body.min_tokens,
            stop=body.stop,
            stop_token_ids=body.stop_token_ids,
            ignore_eos=body.ignore_eos,
        ),
        logprobs=top,
        constraint=_constraint(body),
    )


def _choices(
    body: bodies.Generating, prompts: list[pb.GenerateRequest]
) -> list[pb.GenerateRequest]:
    if len(prompts) * body.n > bodies.MAX_CHOICES:
        raise invalid(
            f"n times the number of prompts must not exceed {bodies.MAX_CHOICES}", field="n"
        )
    if body.n > 1 and body.n * sum(p.ByteSize() for p in prompts) > 4 * limits.MESSAGE_BYTES:
        raise invalid(
            f"n times the request's size must not exceed {4 * limits.MESSAGE_BYTES} bytes",
            field="n",
        )
    requests = []
    for prompt in prompts:
        for choice in range(body.n):
            requests.append(request := pb.GenerateRequest())
            request.CopyFrom(prompt)
            if body.seed is not None:
                request.sampling.seed = _choice_seed(body.seed, choice)
    return requests


def _constraint(body: bodies.Generating) -> pb.Constraint | None:
    wanted, form = body.structured_outputs, body.response_format
    any_object = {"type": "object"}
    given: list[tuple[str, Any]] = [
        ("json_schema", form.json_schema.definition if form and form.json_schema else None),
        ("json_schema", any_object if form and form.type == "json_object" else None),
        ("json_schema", any_object if wanted.json_object else None),
        *(("json_schema", each) for each in (wanted.json_schema, body.guided_json)),
        *(("regex", each) for each in (wanted.regex, body.guided_regex)),
        *(("grammar", each) for each in (wanted.grammar, body.guided_grammar)),
        *(("choice", each) for each in (wanted.choice, body.guided_choice)),
    ]
    given = [(kind, value) for kind, value in given if value is not None]
    if len(given) > 1:
        raise invalid(
            "response_format, structured_outputs and guided_* may set only one constraint",
            field="response_format",
        )
    if not given:
        return None
    kind, value = given[0]
    if kind == "choice":
        value = pb.Choice(options=value)
    elif isinstance(value, dict):
        value = _json(value)
    return pb.Constraint(**{kind: value})


def _chat(body: bodies.Conversation) -> pb.Chat:
    chat = pb.Chat(
        messages=map(_message, body.messages),
        add_generation_prompt=body.add_generation_prompt,
        template_kwargs_json=_json(body.chat_template_kwargs) if body.chat_template_kwargs else "",
    )
    for function in (tool.function for tool in body.tools):
        parameters = "" if function.parameters is None else _json(function.parameters)
        chat.tools.add(
            name=function.name, description=function.description, parameters_json=parameters
        )
    chat.tool_choice.single_call = not body.parallel_tool_calls
    if isinstance(body.tool_choice, str):
        chat.tool_choice.mode = TOOL_MODES[body.tool_choice]
    else:
        chat.tool_choice.mode = pb.TOOL_MODE_REQUIRED
        chat.tool_choice.name = body.tool_choice.function.name
    return chat


def _message(message: bodies.Message) -> pb.ChatMessage:
    return pb.ChatMessage(
        role=message.role,
        content="\n".join(part.text for part in message.content),
        name=message.name,
        tool_call_id=message.tool_call_id,
        reasoning=message.reasoning or message.reasoning_content,
        tool_calls=[
            pb.ToolCall(id=call.id, name=call.function.name, arguments_json=call.function.arguments)
            for call in message.tool_calls
        ],
    )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

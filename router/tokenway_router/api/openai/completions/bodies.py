"""The JSON bodies of OpenAI's API, with vLLM's additions. Ranges are checked further in."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from tokenway.errors import invalid, quoted
from tokenway_common.config.reading.fields import Integer, StrictModel, listed
from tokenway_common.config.reading.suggestions import describe, nearest
from tokenway_common.link import limits

MAX_CHOICES = 128
Int32 = Annotated[Integer, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[Integer, Field(ge=-(2**63), lt=2**63)]
JsonObject = dict[str, Any]

# These label or bill a request, and do not change its answer.
_WITHOUT_EFFECT = frozenset(
    """user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention
    prediction include_obfuscation cache_control prompt_cache_options""".split()
)
# These would change it, so only the value that asks for nothing is accepted.
_ONLY_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "use_beam_search": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "include_stop_str_in_output": False,
    "continue_final_message": False,
    "return_token_strs": False,
    "bad_words": [],
    "annotations": [],
    "refusal": "",
    **dict.fromkeys(
        """audio functions function_call reasoning_effort verbosity web_search_options
        truncate_prompt_tokens allowed_token_ids chat_template documents cache_salt
        prompt_embeds""".split()
    ),
}


class Body(StrictModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if value is not None and key not in _WITHOUT_EFFECT and _ONLY_NEUTRAL.get(key) != value
        }


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    is_ids = isinstance(value, list) and (not value or not isinstance(value[0], str | list))
    return [value] if is_ids or isinstance(value, str) else value


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: str
    arguments: str = ""
    parsed_arguments: Any = None  # The official client echoes this of its own.


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0


class Message(Body):
    role: str
    content: Annotated[list[TextPart], BeforeValidator(_as_parts)] = []
    name: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    parsed: Any = None  # As `parsed_arguments`.


class Function(Body):
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    definition: Annotated[JsonObject, Field(alias="schema")]
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given with the type json_schema, and only then")
        return self


class StructuredOutputs(Body):
    json_schema: Annotated[JsonObject | str | None, Field(alias="json")] = None
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generating(Body):
    model: str = ""
    request_id: str = ""
    priority: Int32 = 0
    n: Annotated[Integer, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,9}$")], float] = {}
    max_tokens: Int32 | None = None
    min_tokens: Int32 = 0
    stop: Annotated[list[str], BeforeValidator(listed)] = []
    stop_token_ids: list[Int32] = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: list[str] | None = None


class Conversation(Body):
    messages: Annotated[list[Message], Field(max_length=limits.CHAT_MESSAGES, fail_fast=True)] = []
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool = True


class ChatBody(Generating, Conversation):
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Int32 = 0


TokenIds = Annotated[list[Int32], Field(max_length=limits.TOKEN_IDS, fail_fast=True)]


class CompletionBody(Generating):
    prompt: Annotated[
        list[str | TokenIds], Field(max_length=MAX_CHOICES), BeforeValidator(_as_prompts)
    ]
    logprobs: Int32 | None = None
    echo: bool = False


class TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    model: str = ""
    tokens: TokenIds


SomeBody = TypeVar("SomeBody", bound=Body)


def validate(kind: type[SomeBody], given: object) -> SomeBody:
    if not isinstance(given, dict):
        raise invalid("the body must be a JSON object")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        detail = error.errors()[0]
    # pydantic puts the names of a union's members into the path.
    path = [str(part)[:80] for part in detail["loc"] if "[" not in str(part) and part != "str"]
    cause = describe(detail)
    if detail["type"] == "extra_forbidden":
        cause = f"is not a known field{nearest(path[-1], kind.model_fields)}"
        if path[-1] in _ONLY_NEUTRAL:
            cause = f"{quoted(detail['input'])} is not supported"
    raise invalid(f"{'.'.join(path)}: {cause}", field=".".join(path))

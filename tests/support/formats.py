"""A tokenizer and a chat template for each output format, and the answers that a model would give.

An answer is what its family's template prints for it, so parsers are held to the templates.
"""

import functools
import json
from dataclasses import dataclass

from tokenizers import Tokenizer

from tests.support import checkpoints
from tests.support.engines import Scripted
from tokenway_common.link import worker_pb2 as link
from tokenway_router.text.model_text import ModelText

VOCAB_SIZE = checkpoints.VOCAB_SIZE
END = "<|im_end|>"

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}</think>\n\n{% endif %}"
_BRACKETED_THINK = "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_UNQUOTED = "{{ value if value is string else value | tojson }}"
_CHECK_ID = (
    "{% if call.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
)


def _template(assistant):
    return (
        _TOOLS
        + "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
        + ("{% if m.role == 'assistant' %}" + assistant + "{% else %}{{ m.content }}{% endif %}")
        + "<|im_end|>{% endfor %}"
        + _PROMPT
    )


def _each_call(body, separator=""):
    return (
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
        + ("{% if not loop.first %}{{ " + json.dumps(separator) + " }}{% endif %}")
        + body
        + "{% endfor %}"
    )


def _each_argument(body):
    return "{% for key, value in f.arguments.items() %}" + body + "{% endfor %}"


def _if_calls(calls, otherwise=""):
    return "{% if m.tool_calls %}" + calls + "{% else %}" + otherwise + "{% endif %}"


_PYTHON_CALL = (
    "{{ f.name }}("
    + _each_argument("{{ ', ' if not loop.first }}{{ key }}={{ value | tojson }}")
    + ")"
)
_HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}"
    "{% if m.content or not m.tool_calls %}"
    "<|start|>assistant<|channel|>{{ 'commentary' if m.tool_calls else 'final' }}<|message|>"
    "{{ m.content }}<|end|>{% endif %}"
    + _each_call(
        "<|start|>assistant<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json"
        "<|message|>{{ f.arguments | tojson }}<|end|>"
    )
    + "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


@dataclass(frozen=True)
class Family:
    template: str
    tags: str
    """Those that are tokens of their own, with spaces between them."""
    special: bool = True
    """Whether the tokenizer marks those as special."""
    thinks: bool = False
    talks_before_calls: bool = True
    end: str = END

    @functools.cached_property
    def tokenizer(self):
        tokenizer = Tokenizer.from_str(checkpoints.byte_level_tokenizer().to_str())
        add = tokenizer.add_special_tokens if self.special else tokenizer.add_tokens
        add(self.tags.split())
        assert tokenizer.get_vocab_size() <= VOCAB_SIZE
        return tokenizer

    def assets(self, **options):
        return link.TextAssets(
            tokenizer_json=self.tokenizer.to_str(),
            chat_templates={"default": self.template},
            eos_token_ids=[checkpoints.END],
            **options,
        )

    @functools.cached_property
    def text(self):
        return ModelText(self.assets())

    def engine(self, script=None, **settings):
        """A `Scripted` engine with this family's tokenizer and template."""
        engine = Scripted(script, **settings)
        engine.describe()[1].CopyFrom(self.assets())
        return engine

    def ids(self, text):
        return self.tokenizer.encode(text).ids

    def written(self, reasoning="", text="", calls=()):
        """What the model writes for this answer. `calls` are pairs of a name and arguments."""
        message = {"role": "assistant", "content": text}
        if reasoning:
            message |= {"reasoning_content": reasoning, "thinking": reasoning}
        if calls:
            message["tool_calls"] = [
                {"id": "abcdefghi", "function": {"name": name, "arguments": arguments}}
                for name, arguments in calls
            ]
        question = {"role": "user", "content": "?"}
        prompt = self.rendered([question])
        whole = self.rendered([question, message], add_generation_prompt=False)
        return whole.removeprefix(prompt).removesuffix(self.end)

    def answer(self, reasoning="", text="", calls=()):
        """The ids of that answer, without the end token."""
        return self.ids(self.written(reasoning, text, calls))

    def rendered(self, messages, tools=None, add_generation_prompt=True):
        """The prompt by transformers. Calls' arguments may be JSON text, as in OpenAI's API."""
        from transformers.utils.chat_template_utils import render_jinja_template

        prompts, _ = render_jinja_template(
            [[_with_parsed_arguments(message) for message in messages]],
            tools=tools,
            chat_template=self.template,
            add_generation_prompt=add_generation_prompt,
        )
        return prompts[0]

    def oracle(self, messages, tools=None):
        """The ids of that prompt."""
        return self.ids(self.rendered(messages, tools))


def _with_parsed_arguments(message):
    calls = []
    for call in message.get("tool_calls") or ():
        function = dict(call["function"])
        if isinstance(function["arguments"], str):
            function["arguments"] = json.loads(function["arguments"])
        calls.append(call | {"function": function})
    return (
        message
        | {"content": message.get("content") or ""}
        | ({"tool_calls": calls} if calls else {})
    )


FORMATS = {
    "hermes": Family(
        _template(
            _THINK
            + "{{ m.content }}"
            + _each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n")
        ),
        "<tool_call> </tool_call> <think> </think>",
        thinks=True,
    ),
    "qwen3_coder": Family(
        _template(
            _THINK
            + "{{ m.content }}"
            + _each_call(
                "<tool_call>\n<function={{ f.name }}>\n"
                + _each_argument("<parameter={{ key }}>\n" + _UNQUOTED + "\n</parameter>\n")
                + "</function>\n</tool_call>",
                "\n",
            )
        ),
        "<tool_call> </tool_call> <think> </think>",
        special=False,
        thinks=True,
    ),
    "llama3_json": Family(
        _template(
            _if_calls(
                _each_call("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}", "; "),
                "{{ m.content }}",
            )
        ),
        "<|python_tag|> <|eom_id|>",
        talks_before_calls=False,
    ),
    "mistral": Family(
        _template(
            "{{ m.content }}"
            + _if_calls(
                "[TOOL_CALLS]["
                + _each_call(_CHECK_ID + "{{ dict(f, id=call.id) | tojson }}", ", ")
                + "]"
            )
        ),
        "[TOOL_CALLS]",
    ),
    "mistral_v11": Family(
        _template(
            _BRACKETED_THINK
            + "{{ m.content }}"
            + _each_call(
                _CHECK_ID
                + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"
            )
        ),
        "[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK]",
        thinks=True,
    ),
    "pythonic": Family(
        _template(_if_calls("[" + _each_call(_PYTHON_CALL, ", ") + "]", "{{ m.content }}")),
        "<|python_start|> <|python_end|>",
        talks_before_calls=False,
    ),
    "olmo3": Family(
        _template(
            _THINK
            + "{{ m.content }}"
            + _if_calls("<function_calls>" + _each_call(_PYTHON_CALL, "\n") + "</function_calls>")
        ),
        "<function_calls> </function_calls>",
        thinks=True,
    ),
    "granite": Family(
        _template(
            "{{ m.content }}"
            + _if_calls("<|tool_call|>[" + _each_call("{{ f | tojson }}", ", ") + "]")
        ),
        "<|tool_call|>",
    ),
    "glm": Family(
        _template(
            _THINK
            + "{{ m.content }}"
            + _each_call(
                "<tool_call>{{ f.name }}\n"
                + _each_argument(
                    "<arg_key>{{ key }}</arg_key>\n<arg_value>" + _UNQUOTED + "</arg_value>\n"
                )
                + "</tool_call>",
                "\n",
            )
        ),
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <think> </think>",
        special=False,
        thinks=True,
    ),
    "harmony": Family(
        _HARMONY,
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>",
        thinks=True,
        end="<|end|>",
    ),
}

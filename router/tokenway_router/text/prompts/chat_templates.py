"""Writing out a chat with the model's templates."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tokenway.errors import ConfigError, invalid, unsupported
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_router.text.formats.registry import Evidence, choose_format
from tokenway_router.text.json_fields import json_object
from tokenway_router.text.plan import Thinking
from tokenway_router.text.prompts.conversation import (
    EFFORTS,
    Conversation,
    read_conversation,
    wants_generation_prompt,
)
from tokenway_router.text.prompts.fitting import Fitter
from tokenway_router.text.prompts.repairs import USER, developer_as_system, sample
from tokenway_router.text.prompts.template import Template

_RESERVED = {"messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_END_OF_CONTINUED_TEXT = "7031599999999"


@dataclass(frozen=True, slots=True)
class _Usable:
    template: Template
    fitter: Fitter
    efforts: Sequence[str]


class ChatTemplates:
    """A model's templates for chats with and without tools, and the output format they imply."""

    def __init__(self, assets: link.TextAssets) -> None:
        templates: dict[str, Template] = {}
        self._problems: dict[str, str] = {}
        for name in sorted({"default", "tool_use"}.intersection(assets.chat_templates)):
            try:
                templates[name] = Template(assets.chat_templates[name], assets.special_tokens)
            except ConfigError as error:
                self._problems[name] = f" ({error})"  # Completions still work.

        for_tools = templates.get("tool_use") or templates.get("default")
        evidence = Evidence(
            source="".join(template.source for template in templates.values()),
            printed_call=for_tools.printed_call() if for_tools else "",
        )
        self.format = choose_format(evidence, assets.tool_call_parser, assets.reasoning_parser)
        self.shows_tools = bool(for_tools and for_tools.shows_tools())
        self.opens_reasoning = any(map(self._opens_reasoning, templates.values()))
        """Whether a model that is to think finds its reasoning opened by the prompt."""
        self._usable = {name: self._usable_form(each) for name, each in templates.items()}

    def render(self, chat: pb.Chat, now: int, defaults: Mapping[str, object] | None = None) -> str:
        usable = self._choose(chat)
        variables = {**(defaults or {}), **_variables(chat, usable.efforts)}
        render = functools.partial(
            usable.template.render, variables=variables, now=now, input_bytes=chat.ByteSize()
        )
        conversation = read_conversation(chat)
        if "developer" not in usable.template.source:
            conversation = _without_developer(conversation)
        if chat.continue_final_message:
            return _cut_after_text(render(usable.fitter.fit(_with_end_mark(conversation), render)))
        prompt = render(usable.fitter.fit(conversation, render))
        if chat.reasoning_effort == "none" and not variables["enable_thinking"]:
            return self._with_reasoning_closed(prompt)
        return prompt

    def _choose(self, chat: pb.Chat) -> _Usable:
        name = "default"
        if chat.tools and ("tool_use" in self._usable or "tool_use" in self._problems):
            name = "tool_use"
        if name not in self._usable:
            raise unsupported(
                f"this model has no usable chat template{self._problems.get(name, '')}; "
                "send a prompt, or give its worker the chat_template option",
                field="messages",
            )
        return self._usable[name]

    def _usable_form(self, template: Template) -> _Usable:
        fitter = Fitter(template.render, self.format.write_calls)
        return _Usable(template, fitter, self.format.efforts or template.accepted_efforts())

    def _opens_reasoning(self, template: Template) -> bool:
        prompt = template.try_on(sample(USER), **dict.fromkeys(_THINKING_SWITCHES, True))
        return self.format.thinking_after(prompt) is Thinking.OPEN

    def _with_reasoning_closed(self, prompt: str) -> str:
        """Close the reasoning, for a template that opens it and has no switch against it."""
        tags = self.format.think_tags
        if tags and prompt.rstrip().endswith(tags.opener):
            return f"{prompt}\n{tags.closer}\n\n"
        return prompt


def _variables(chat: pb.Chat, efforts: Sequence[str]) -> dict[str, object]:
    variables: dict[str, object] = {"add_generation_prompt": wants_generation_prompt(chat)}
    if chat.reasoning_effort:
        variables |= dict.fromkeys(_THINKING_SWITCHES, chat.reasoning_effort != "none")
        variables["reasoning_effort"] = _nearest_effort(chat.reasoning_effort, efforts)
    if chat.template_kwargs_json:
        field = "chat_template_kwargs"
        given = json_object(chat.template_kwargs_json, field)
        if reserved := given.keys() & _RESERVED:
            raise invalid(f"{field} cannot set {min(reserved)}", field=field)
        variables |= given
    return variables


def _nearest_effort(wanted: str, known: Sequence[str]) -> str:
    """The known effort that is closest to the wanted one. A wish to think never gives "none"."""
    if wanted in known:
        return wanted
    thinking = [effort for effort in known if effort != "none"] or known
    return min(thinking, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)))


def _without_developer(conversation: Conversation) -> Conversation:
    """Make developer turns system turns, for a template that does not name that role.

    A template that prints any role as it is would show the model one that it has never seen.
    """
    return replace(conversation, turns=developer_as_system(conversation.turns))


def _with_end_mark(conversation: Conversation) -> Conversation:
    *earlier, last = conversation.turns
    marked = replace(last, content=f"{last.content}{_END_OF_CONTINUED_TEXT} ")
    return replace(conversation, turns=[*earlier, marked])


def _cut_after_text(prompt: str) -> str:
    before, mark, after = prompt.rpartition(_END_OF_CONTINUED_TEXT)
    if not mark:
        raise unsupported(
            "continue_final_message: this model's chat template does not print that message",
            field="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()  # The template trims messages.

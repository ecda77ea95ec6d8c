"""Writing out a chat with ray-llm's `prompt_format`."""

from tokenway.errors import invalid, unsupported
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.deployment.model_config import PromptFormat
from tokenway_router.text.prompts.conversation import SYSTEM_ROLES, wants_generation_prompt


def render_prompt_format(style: PromptFormat, chat: pb.Chat) -> str:
    _check_fits(chat)
    systems = [message.content for message in chat.messages if message.role in SYSTEM_ROLES]
    if len(systems) > 1:
        raise invalid(
            "messages: this model's prompt_format allows one system message", field="messages"
        )
    system_text = systems[0] if systems else style.default_system_message
    has_system = bool(system_text) or style.add_system_tags_even_if_message_is_empty

    def clean(text: str) -> str:
        return text.strip() if style.strip_whitespace else text

    parts = []
    system_for_user = ""
    if style.system_in_user:
        if has_system or systems:
            system_for_user = style.system.format(instruction=system_text)
    elif has_system:
        parts.append(style.system.format(instruction=clean(system_text)))
    for message in chat.messages:
        content = clean(message.content)
        if message.role == "user":
            parts.append(style.user.format(instruction=content, system=system_for_user))
            system_for_user = ""
        elif message.role == "assistant":
            parts.append(style.assistant.format(instruction=content))
    if wants_generation_prompt(chat):
        parts.append(style.trailing_assistant)
    return "".join(parts)


def _check_fits(chat: pb.Chat) -> None:
    has_calls = any(message.role == "tool" or message.tool_calls for message in chat.messages)
    if chat.tools or has_calls or chat.template_kwargs_json:
        raise unsupported(
            "this model's prompt_format has no place for tools or template variables", field="tools"
        )
    if chat.continue_final_message:
        raise unsupported(
            "this model's prompt_format cannot continue a message", field="continue_final_message"
        )

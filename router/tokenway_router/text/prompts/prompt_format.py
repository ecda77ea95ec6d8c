"""Writing out a chat with ray-llm's `prompt_format`."""

from tokenway.errors import invalid, unsupported
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.deployment.model_config import PromptFormat
from tokenway_router.text.prompts.chat import wants_generation_prompt


def render_prompt_format(style: PromptFormat, chat: pb.Chat) -> str:
    has_tools = chat.tools or any(m.role == "tool" or m.tool_calls for m in chat.messages)
    if has_tools or chat.template_kwargs_json:
        raise unsupported(
            "this model's prompt_format has no place for tools or template variables", field="tools"
        )
    systems = [m.content for m in chat.messages if m.role in ("system", "developer")]
    if len(systems) > 1:
        raise invalid(
            "messages: this model's prompt_format allows one system message", field="messages"
        )
    system_text = systems[0] if systems else style.default_system_message
    always = style.add_system_tags_even_if_message_is_empty

    def clean(text: str) -> str:
        return text.strip() if style.strip_whitespace else text

    parts, for_first_user = [], ""
    if style.system_in_user:
        if systems or system_text or always:
            for_first_user = style.system.format(instruction=system_text)
    elif system_text or always:
        parts.append(style.system.format(instruction=clean(system_text)))
    for message in chat.messages:
        if message.role == "user":
            parts.append(
                style.user.format(instruction=clean(message.content), system=for_first_user)
            )
            for_first_user = ""
        elif message.role == "assistant":
            parts.append(style.assistant.format(instruction=clean(message.content)))
    if wants_generation_prompt(chat):
        parts.append(style.trailing_assistant)
    return "".join(parts)

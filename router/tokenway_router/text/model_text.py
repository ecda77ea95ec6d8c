"""All that a router knows of one model's text."""

from tokenway.errors import context_exceeded
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.deployment.model_config import PromptFormat
from tokenway_common.link import worker_pb2 as link
from tokenway_router.text.prompts.chat import ChatTemplates, check_chat
from tokenway_router.text.prompts.prompt_format import render_prompt_format
from tokenway_router.text.tokenizing.vocabulary import Vocabulary


class ModelText:
    """Building one, and encoding with it, take time: do both off the event loop."""

    def __init__(self, assets: link.TextAssets) -> None:
        self.vocabulary = Vocabulary(assets.tokenizer_json)
        self.templates = ChatTemplates(assets.chat_templates, assets.special_tokens)
        self.eos_token_ids = frozenset(assets.eos_token_ids)
        self.default_sampling = pb.Sampling.FromString(assets.default_sampling.SerializeToString())
        self.default_max_tokens = assets.default_max_tokens or None
        self._bos_id = self.vocabulary.special_ids.get(assets.special_tokens.get("bos_token", ""))

    def render(self, chat: pb.Chat, style: PromptFormat | None, now: int) -> str:
        check_chat(chat)
        return render_prompt_format(style, chat) if style else self.templates.render(chat, now)

    def encode(self, text: str, add_special_tokens: bool, context: int | None = None) -> list[int]:
        if context and len(text) > context * max(16, self.vocabulary.longest_token):
            raise context_exceeded(
                f"prompt has {len(text)} characters, more than the model's context of {context} "
                "tokens (max_model_len) can hold",
                field="prompt",
            )
        return self.vocabulary.encode(text, add_special_tokens)

    def encode_chat(self, text: str, style: PromptFormat | None, context: int | None) -> list[int]:
        """A template writes its own special tokens. A `prompt_format` may or may not."""
        ids = self.encode(text, add_special_tokens=style is not None, context=context)
        return ids[1:] if style and ids[:2] == [self._bos_id] * 2 else ids

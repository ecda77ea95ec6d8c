"""One compiled chat template, and what trying it on samples has shown about it."""

import datetime
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from tokenway.errors import Reason, TokenwayError, invalid
from tokenway_common.link import limits
from tokenway_common.link.chat_template import (
    Budget,
    OverBudget,
    compile_template,
    render_template,
)
from tokenway_router.text.prompts.conversation import EFFORTS, Conversation
from tokenway_router.text.prompts.repairs import (
    ASSISTANT,
    CALLING,
    RESULT,
    SAMPLE_TOOL,
    USER,
    sample,
)

_MOST_ITERATIONS = 2**23
_MOST_CHARACTERS = 2 * limits.INPUT_BYTES
_SAMPLE_VALUE = "value of the sample"
_UNFINISHED_TAG = re.compile(r"[<\[][\w|]*\Z")


class Template:
    """A compiled chat template. Raises `ConfigError` if the source does not compile."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._compiled = compile_template(source)
        self._defaults = {**special_tokens, "documents": None, "add_generation_prompt": True}

    def render(
        self,
        conversation: Conversation,
        variables: Mapping[str, object] | None = None,
        now: int = 0,
        input_bytes: int = 0,
    ) -> str:
        """Write out the conversation, with work in proportion to `input_bytes` and its turns."""
        all_variables = {
            **self._defaults,
            **(variables or {}),
            **conversation.variables(),
            "strftime_now": datetime.datetime.fromtimestamp(now, datetime.UTC).strftime,
        }
        # Some templates look through all the turns for each of them.
        turns = len(conversation.turns)
        budget = Budget(
            iterations=min(_MOST_ITERATIONS, 50_000 + 4 * turns**2 + 4 * input_bytes),
            characters=min(_MOST_CHARACTERS, 2**18 + 1024 * turns + 16 * input_bytes),
        )
        try:
            return render_template(self._compiled, all_variables, budget)
        except OverBudget as error:
            raise invalid(
                f"the chat template cannot write out these messages: {error}",
                field="messages",
                reason=Reason.TOO_LARGE,
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise invalid(
                f"the chat template refused the messages: {str(error)[:500]}", field="messages"
            ) from None

    def try_on(self, conversation: Conversation, **variables: object) -> str:
        """What the template makes of a sample, or "" if it refuses."""
        try:
            return self.render(conversation, variables)
        except TokenwayError:
            return ""

    def shows_tools(self) -> bool:
        with_tool = Conversation([USER], [SAMPLE_TOOL])
        prompt = self.try_on(with_tool) or self.try_on(replace(with_tool, has_content_parts=True))
        if not prompt:
            return "tools" in self.source
        return SAMPLE_TOOL.name in prompt

    def printed_call(self) -> str:
        """An assistant's turn with a call, from its first character on; "" if none is printed."""
        call = replace(CALLING.calls[0], arguments={"key": _SAMPLE_VALUE})
        calling = sample(USER, replace(CALLING, calls=(call,)), RESULT)
        prompt = self.try_on(calling) or self.try_on(replace(calling, has_text_arguments=True))
        if _SAMPLE_VALUE not in prompt:
            return ""
        answering = self.try_on(replace(calling, turns=[USER, ASSISTANT]))
        shared = os.path.commonprefix([prompt, answering])  # noqa: RUF071
        # The two may part in the middle of a tag, as `<think>` and `<tool_call>` do.
        return prompt.removeprefix(_UNFINISHED_TAG.sub("", shared))

    def accepted_efforts(self) -> tuple[str, ...]:
        """The values of `reasoning_effort` that the template does not refuse."""
        tried = (each for each in EFFORTS if self.try_on(sample(USER), reasoning_effort=each))
        return tuple(tried) or EFFORTS

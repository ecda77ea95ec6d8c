"""Fitting a conversation to a template, so that every turn reaches the prompt.

What a template prints is found by trying it on a stand-in of the conversation, in which each text
and each call's arguments are a label.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace

from tokenway.errors import Reason, TokenwayError, unsupported
from tokenway_router.text.prompts.conversation import Conversation
from tokenway_router.text.prompts.repairs import (
    ASSISTANT,
    SAMPLE_TOOL,
    SYSTEM,
    SYSTEMS_AS_USER,
    USER,
    CallWriter,
    Repair,
    all_repairs,
    sample,
)

Render = Callable[[Conversation], str]
"""Raises `TokenwayError` if the template refuses."""

# Digits pass through any filter that a template may apply to a text.
_LABEL = "70315{:07d}"
_LABELS = re.compile("70315[0-9]{7}")
_REFUSED = 100  # As a loss, worse than that of all of a sample's turns.


class Fitter:
    """Knows the repairs that one template needs."""

    def __init__(self, render: Render, write_calls: CallWriter) -> None:
        self._repairs = all_repairs(write_calls)
        self._needed: set[Repair] = set()
        # One repair can show the need for another.
        while self._find_needed_repairs(render):
            pass
        self._prints_turns = self._loss(render, [sample(USER)], self._needed) == 0
        plain_chats = [sample(SYSTEM, USER), sample(SYSTEM, USER, ASSISTANT, USER)]
        self._prints_plain_chats = self._loss(render, plain_chats, self._needed) == 0

    def fit(self, conversation: Conversation, render: Render) -> Conversation:
        """The conversation as the template can print it. Raises if a turn would be lost."""
        if not self._prints_turns or (self._prints_plain_chats and _is_plain_chat(conversation)):
            return self._repaired(conversation, self._needed)
        last_resorts = {repair for repair in self._repairs if repair.is_last_resort}
        lost: list[int] | None = None
        for extra in (set(), {SYSTEMS_AS_USER}, last_resorts):
            repairs = self._needed | extra
            lost_now = self._lost_turns(render, conversation, repairs)
            if lost_now == []:
                return self._repaired(conversation, repairs)
            lost = lost or lost_now
        if not lost:  # The template refuses, and its own words will say why.
            return self._repaired(conversation, self._needed)
        field = f"messages[{lost[0]}]"
        raise unsupported(
            f"{field}: this model's chat template would leave this "
            f"{conversation.turns[lost[0]].role} message out of the prompt",
            field=field,
        )

    def _find_needed_repairs(self, render: Render) -> bool:
        """Take each repair that lets more of its samples through. Returns whether any did."""
        count = len(self._needed)
        for repair in self._repairs:
            loss = self._loss(render, repair.samples, self._needed)
            if loss and self._loss(render, repair.samples, self._needed | {repair}) < loss:
                self._needed.add(repair)
        return len(self._needed) > count

    def _loss(self, render: Render, samples: Collection[Conversation], repairs: set[Repair]) -> int:
        loss = 0
        for conversation in samples:
            try:
                lost = self._lost_turns(render, conversation, repairs)
            except TokenwayError:
                lost = None
            loss += _REFUSED if lost is None else len(lost)
        return loss

    def _lost_turns(
        self, render: Render, conversation: Conversation, repairs: set[Repair]
    ) -> list[int] | None:
        """The turn's index for each text or call that is lost; None if the template refuses."""
        stand_in, labels = _labelled(conversation)
        try:
            prompt = render(self._repaired(stand_in, repairs))
        except TokenwayError as error:
            if error.reason is Reason.TOO_LARGE:
                raise
            return None
        printed = {match[0] for match in _LABELS.finditer(prompt)}
        return [index for label, index in labels.items() if label not in printed]

    def _repaired(self, conversation: Conversation, repairs: set[Repair]) -> Conversation:
        for repair in self._repairs:
            if repair in repairs:
                conversation = repair.rewrite(conversation)
        return conversation


def _labelled(conversation: Conversation) -> tuple[Conversation, dict[str, int]]:
    """A stand-in for the conversation, and the index of each label's turn."""
    labels: dict[str, int] = {}

    def label(index: int) -> str:
        text = _LABEL.format(len(labels))
        labels[text] = index
        return text

    turns = []
    for index, turn in enumerate(conversation.turns):
        content = label(index) if turn.content.strip() else turn.content[:1]
        calls = tuple(replace(call, arguments={"key": label(index)}) for call in turn.calls)
        turns.append(replace(turn, content=content, calls=calls, reasoning=turn.reasoning[:1]))
    tools = [tool if tool.parameters is None else SAMPLE_TOOL for tool in conversation.tools[:1]]
    return Conversation(turns, tools), labels


def _is_plain_chat(conversation: Conversation) -> bool:
    """Whether the user and the assistant only take turns at talking, and the user spoke last."""
    turns = conversation.turns
    if conversation.tools or any(turn.calls for turn in turns):
        return False
    roles = [turn.role for turn in turns]
    if roles[0] == "system":
        del roles[0]
    return roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]

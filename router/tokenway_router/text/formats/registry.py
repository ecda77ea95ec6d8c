"""Choosing a model's output format, from its chat template or its worker's options."""

import re
from dataclasses import dataclass

from tokenway_router.text.formats.glm import Glm
from tokenway_router.text.formats.granite import Granite
from tokenway_router.text.formats.harmony import Harmony
from tokenway_router.text.formats.hermes import Hermes
from tokenway_router.text.formats.llama3_json import Llama3Json
from tokenway_router.text.formats.mistral import Mistral, MistralV11
from tokenway_router.text.formats.output_format import OutputFormat
from tokenway_router.text.formats.plain_json import PlainJson
from tokenway_router.text.formats.pythonic import Olmo3, Pythonic
from tokenway_router.text.formats.qwen3_coder import Qwen3Coder
from tokenway_router.text.formats.think_tags import IMPLIED_THINK, MISTRAL_THINK, THINK, ThinkTags

# Where two could match, the one with the more particular mention comes first.
FAMILIES: tuple[type[OutputFormat], ...] = (
    Harmony,
    Qwen3Coder,
    Glm,
    Granite,
    Hermes,
    MistralV11,
    Mistral,
    Olmo3,
    Pythonic,
    Llama3Json,
)
THINK_TAGS = {
    "qwen3": THINK,
    "glm45": THINK,
    "deepseek_r1": IMPLIED_THINK,
    "olmo3": IMPLIED_THINK,
    "mistral": MISTRAL_THINK,
}
HARMONY_REASONING = "openai_gptoss"


@dataclass(frozen=True, slots=True)
class Evidence:
    """What a chat template shows of the model's format."""

    source: str = ""
    printed_call: str = ""
    """An assistant's turn with a call, as the template prints it; "" if it prints no calls."""


def choose_format(evidence: Evidence, tool_call_parser: str, reasoning_parser: str) -> OutputFormat:
    """The format that the options name, or else the one that the template suggests."""
    if reasoning_parser == HARMONY_REASONING:
        return Harmony()
    think_tags = THINK_TAGS.get(reasoning_parser) or _suggested_think_tags(evidence.source)
    if tool_call_parser:
        named = [family for family in FAMILIES if tool_call_parser in family.parser_names]
        family = _suggested_family(evidence, named) or (named or [PlainJson])[-1]
    else:
        family = _suggested_family(evidence, list(FAMILIES)) or PlainJson
    if family is Harmony and reasoning_parser:
        family = PlainJson
    return family(think_tags)


def _suggested_family(
    evidence: Evidence, families: list[type[OutputFormat]]
) -> type[OutputFormat] | None:
    for family in families:
        if evidence.printed_call:
            if re.search(family.signature, evidence.printed_call):
                return family
        elif family.mention in evidence.source:
            return family
    return None


def _suggested_think_tags(source: str) -> ThinkTags | None:
    for tags in (THINK, MISTRAL_THINK):
        if tags.opener in source or tags.closer in source:
            return tags
    return None

"""Tool calls: forcing one with a grammar, and finding them in an answer."""

import hashlib
import json
import re
from collections.abc import Collection, Sequence

from tokenway.errors import invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.reading.strict_json import parse_json
from tokenway_common.link.job_rules import JSON_LAYOUT
from tokenway_router.text.scanner import Scanner

_OPEN_TAG, _CLOSE_TAG = "<tool_call>", "</tool_call>"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_SEPARATOR = re.compile(r"[\s;]*")


def forcing_grammar(tools: Sequence[pb.Tool]) -> str:
    """One call, as bare JSON. Each schema stays its own document, so its `$ref`s resolve."""
    rules: list[str] = []
    for tool in tools:
        schema = parse_json(tool.parameters_json or "{}") or _NO_ARGUMENTS
        opening = json.dumps(f'{{"name": "{tool.name}", "arguments": ')
        arguments = json.dumps({"type": "object", **schema, "x-guidance": JSON_LAYOUT})
        rules.append(f'call_{len(rules)}: {opening} %json {arguments} "}}"')
    return "\n".join([f"start: {' | '.join(f'call_{n}' for n in range(len(rules)))}", *rules])


def check_tools(chat: pb.Chat) -> None:
    names = [tool.name for tool in chat.tools]
    for index, name in enumerate(names):
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name) or name in names[:index]:
            raise invalid(
                f"tools[{index}].name must be unique, and 1 to 128 of A-Z a-z 0-9 _ . -",
                field=f"tools[{index}].name",
            )
    choice = chat.tool_choice
    if choice.mode not in pb.ToolMode.values():
        raise invalid(f"tool_choice.mode {choice.mode} is unknown", field="tool_choice")
    if choice.mode == pb.TOOL_MODE_REQUIRED and not names:
        raise invalid("tool_choice requires a call, but there are no tools", field="tool_choice")
    if choice.name and (choice.name not in names or choice.mode != pb.TOOL_MODE_REQUIRED):
        raise invalid(
            "tool_choice must name one of the tools, with the mode that requires a call",
            field="tool_choice",
        )


class ToolCallParser:
    """Reads Hermes and Qwen's `<tool_call>` tags, and Llama 3's answers that are bare JSON.

    A call is delivered whole. What turns out not to be one is delivered as the text that it was.
    """

    def __init__(self, names: Collection[str], id_seed: bytes, single_call: bool) -> None:
        self.call_count = 0
        self._names, self._id_seed, self._single_call = names, id_seed, single_call
        self._opener, self._closer = Scanner([_OPEN_TAG]), Scanner([_CLOSE_TAG])
        self._state = "start"  # Then "json", or "text" and "tag" in turns.
        self._held: list[str] = []
        self._spacing = ""

    @property
    def is_complete(self) -> bool:
        return self._single_call and self.call_count > 0

    def feed(self, text: str, final: bool) -> tuple[str, list[pb.ToolCall]]:
        if self._state == "start" and text.strip():
            self._state = "json" if text.lstrip().startswith("{") else "text"
        if self._state == "json":
            self._held.append(text)
            return self._take_held("", "") if final else ("", [])
        shown, calls = "", list[pb.ToolCall]()
        rest: str | None = text
        while rest is not None and not self.is_complete:
            if self._state == "tag":
                inside, rest = self._closer.feed(rest)
                self._held.append(inside + (self._closer.flush() if final else ""))
                if rest is not None or final:
                    self._state = "text"
                    plain, found = self._take_held(_OPEN_TAG, "" if rest is None else _CLOSE_TAG)
                    shown, calls = shown + plain, calls + found
            else:
                before, rest = self._opener.feed(rest)
                shown += self._hold_spacing(before + (self._opener.flush() if final else ""))
                self._state = self._state if rest is None else "tag"
        return shown + (self._spacing if final and not self.call_count else ""), calls

    def _hold_spacing(self, text: str) -> str:
        """White space next to a call is markup, so it waits for the text that follows it."""
        if not (words := text.rstrip()):
            self._spacing += text
            return ""
        shown, self._spacing = self._spacing + words, text[len(words) :]
        return shown

    def _take_held(self, opening: str, closing: str) -> tuple[str, list[pb.ToolCall]]:
        text, self._held = "".join(self._held), []
        spacing, self._spacing = self._spacing, ""
        found = self._read_calls(text)[: 1 if self._single_call else None]
        if not found:
            return spacing + opening + text + closing, []
        for call in found:
            # Derived, not random, so that a resumed answer gives the same id.
            digest = hashlib.sha256(self._id_seed + str(self.call_count).encode()).hexdigest()
            call.id = f"call_{digest[:24]}"
            self.call_count += 1
        return "", found

    def _read_calls(self, text: str) -> list[pb.ToolCall]:
        calls, at = [], 0
        while (gap := _SEPARATOR.match(text, at)) and gap.end() < len(text):
            try:
                _, at = json.JSONDecoder().raw_decode(text, gap.end())
                call = parse_json(text[gap.end() : at])
            except (ValueError, RecursionError):
                return []
            if not isinstance(call, dict) or str(call.get("name")) not in self._names:
                return []
            arguments = call.get("arguments", call.get("parameters", {}))
            if not isinstance(arguments, dict):
                return []
            encoded = json.dumps(arguments, ensure_ascii=False)
            calls.append(pb.ToolCall(name=str(call["name"]), arguments_json=encoded))
        return calls

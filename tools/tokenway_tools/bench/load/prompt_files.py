"""Reading prompts from a ShareGPT file or from JSON Lines."""

import io
import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenway.errors import ConfigError, printable, quoted
from tokenway_common.config.reading.files import read_json, read_text

_DATA_BYTES = 2**31
# vLLM's rule for which ShareGPT conversations count, in tokens.
_SHORTEST_TURN = 4
_LONGEST_PROMPT = 1024
_LONGEST_EXCHANGE = 2048


@dataclass(frozen=True)
class StoredPrompt:
    text: str
    output_tokens: int


def read_sharegpt(
    path: Path, tokenizer: Tokenizer, *, count: int, seed: int, output_tokens: int | None
) -> list[StoredPrompt]:
    """Up to `count` first turns. Without `output_tokens`, each answer's own length is asked for."""
    conversations = read_json(path, _DATA_BYTES, lenient=True)
    if not isinstance(conversations, list):
        raise ConfigError(f"{printable(path)}: ShareGPT data is a JSON list of conversations")
    numbered = list(enumerate(conversations, 1))
    random.Random(seed).shuffle(numbered)
    prompts = (
        _first_turn(entry, f"{printable(path)}: entry {number}", tokenizer, output_tokens)
        for number, entry in numbered
    )
    return list(itertools.islice(filter(None, prompts), count))


def read_json_lines(
    path: Path, *, count: int, seed: int, output_tokens: int | None, default_output_tokens: int
) -> list[StoredPrompt]:
    """Up to `count` prompts. `output_tokens` beats each line's own, which beats the default."""
    prompts = []
    for number, line in enumerate(io.StringIO(read_text(path, _DATA_BYTES), newline=None), 1):
        if not line.strip():
            continue
        place = f"{printable(path)}: line {number}"
        entry = _parse_line(line.rstrip("\n"), place)
        length = output_tokens or entry.get("output_tokens")
        if length is None:
            length = default_output_tokens
        if type(length) not in (int, float) or not length >= 1 or length % 1 != 0:
            cause = f"output_tokens must be a whole number above 0, not {quoted(length)}"
            raise ConfigError(f"{place}: {cause}")
        prompts.append(StoredPrompt(printable(entry["prompt"]), int(length)))
    random.Random(seed).shuffle(prompts)
    return prompts[:count]


def _parse_line(line: str, place: str) -> dict[str, Any]:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place}: not one JSON object: {error}") from None
    if not (isinstance(entry, dict) and isinstance(entry.get("prompt"), str)):
        raise ConfigError(f'{place}: needs the text field "prompt"')
    return entry


def _first_turn(
    entry: Any, place: str, tokenizer: Tokenizer, output_tokens: int | None
) -> StoredPrompt | None:
    """A conversation's first turn as a prompt, or None if the conversation does not count."""
    try:
        values = [turn["value"] for turn in entry["conversations"][:2]]
    except (TypeError, KeyError):
        values = [None]
    if not all(isinstance(value, str) for value in values):
        raise ConfigError(f'{place}: needs "conversations", a list of turns with a "value"')
    if len(values) < 2:
        return None
    prompt, answer = map(printable, values)
    if output_tokens is None:
        output_tokens = len(tokenizer.encode(answer).ids)
        if output_tokens < _SHORTEST_TURN:
            return None
    longest = min(_LONGEST_PROMPT, _LONGEST_EXCHANGE - output_tokens)
    if not _SHORTEST_TURN <= len(tokenizer.encode(prompt).ids) <= longest:
        return None
    return StoredPrompt(prompt, output_tokens)

"""The prompts of a run."""

import argparse
import json
import random
import secrets
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenway.errors import ConfigError, printable, quoted
from tokenway_common.config.reading.files import read_json, read_text

_DATA_BYTES = 2**31
# vLLM's rule for which ShareGPT conversations count.
_SHORTEST, _LONGEST_PROMPT, _LONGEST_EXCHANGE = 4, 1024, 2048
_IDS_IN_ANY_VOCABULARY = range(100, 256)


@dataclass(frozen=True)
class Prompt:
    content: str | list[int]
    output_tokens: int


class Dataset:
    """`--seed` fixes the lengths and the choice of data. Each draw starts differently all the same,
    unless `--reuse-prompts` is set, so that no run finds an earlier one's prompts in a cache."""

    def __init__(
        self, args: argparse.Namespace, tokenizer: Tokenizer | None, as_text: bool
    ) -> None:
        self.name = args.dataset_name or ("sharegpt" if args.dataset_path else "random")
        self.is_made_up = self.name in ("random", "prefix_repetition")
        self._args, self._tokenizer, self._as_text = args, tokenizer, as_text
        if self.is_made_up == bool(args.dataset_path):
            raise ConfigError(
                "--dataset-path goes with the data sets sharegpt and custom, and they with it"
            )
        if tokenizer is None and (self.name == "sharegpt" or (as_text and self.is_made_up)):
            raise ConfigError(
                f"the data set {self.name} needs a tokenizer here; name one with --tokenizer"
            )
        self._ids: list[int] = list(_IDS_IN_ANY_VOCABULARY)
        if tokenizer:
            added = tokenizer.get_added_tokens_decoder()
            self._ids = [i for i in range(tokenizer.get_vocab_size()) if i not in added]
        self._stored = [] if self.is_made_up else self._read(args.dataset_path)

    def draw(self, count: int) -> list[Prompt]:
        args = self._args
        shapes = random.Random(args.seed)
        contents = random.Random(args.seed if args.reuse_prompts else secrets.randbits(64))
        if self.name == "random":
            prefix = contents.choices(self._ids, k=args.random_prefix_len)
            lengths = (
                args.input_len or args.random_input_len,
                args.output_len or args.random_output_len,
            )
            sizes = [
                [_varied(n, args.random_range_ratio, shapes) for n in lengths] for _ in range(count)
            ]
            return [
                self._made_up(prefix + contents.choices(self._ids, k=n), out) for n, out in sizes
            ]
        if self.name == "prefix_repetition":
            half = args.input_len and args.input_len // 2
            shared = half or args.prefix_repetition_prefix_len
            own = args.input_len - shared if half else args.prefix_repetition_suffix_len
            prefixes = [
                contents.choices(self._ids, k=shared)
                for _ in range(args.prefix_repetition_num_prefixes)
            ]
            order = shapes.sample(range(count), count)
            output = args.output_len or args.prefix_repetition_output_len
            return [
                self._made_up(
                    prefixes[n % len(prefixes)] + contents.choices(self._ids, k=own), output
                )
                for n in order
            ]
        prompts = []
        for index in range(count):
            if index % len(self._stored) == 0:  # Each pass over the data gets a mark of its own.
                mark = (
                    ""
                    if args.reuse_prompts
                    else "".join(contents.choices(string.ascii_lowercase, k=5)) + "\n"
                )
            stored = self._stored[index % len(self._stored)]
            prompts.append(Prompt(mark + str(stored.content), stored.output_tokens))
        return prompts

    def _made_up(self, ids: list[int], output_tokens: int) -> Prompt:
        if not (self._as_text and self._tokenizer):
            return Prompt(ids, output_tokens)
        # Random ids decode to text that encodes to more ids, so cut until the length holds.
        length = len(ids)
        for _ in range(10):
            text = self._tokenizer.decode(ids[:length])
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids
            if len(ids) == length:
                break
            ids += ids[: max(0, length - len(ids))]
        return Prompt(text, output_tokens)

    def _read(self, path: Path) -> list[Prompt]:
        is_sharegpt = self.name == "sharegpt"
        entries = (
            read_json(path, _DATA_BYTES, lenient=True) if is_sharegpt else list(self._lines(path))
        )
        if not isinstance(entries, list):
            raise ConfigError(f"{printable(path)}: ShareGPT data is a JSON list of conversations")
        numbered, prompts = list(enumerate(entries, 1)), list[Prompt]()
        random.Random(self._args.seed).shuffle(numbered)
        for number, entry in numbered:
            if len(prompts) == self._args.num_prompts:
                break
            if (
                prompt := self._conversation(entry, f"{printable(path)}: entry {number}")
                if is_sharegpt
                else entry
            ):
                prompts.append(prompt)
        if not prompts:
            raise ConfigError(f"{printable(path)}: holds no usable prompt")
        return prompts

    def _lines(self, path: Path) -> Iterator[Prompt]:
        text = read_text(path, _DATA_BYTES)
        for number, line in enumerate(
            text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1
        ):
            if not line.strip():
                continue
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ConfigError(
                    f"{printable(path)}: line {number}: not one JSON object: {error}"
                ) from None
            if not (isinstance(entry, dict) and isinstance(entry.get("prompt"), str)):
                raise ConfigError(
                    f'{printable(path)}: line {number}: needs the text field "prompt"'
                )
            output = self._args.output_len or entry.get("output_tokens")
            output = self._args.custom_output_len if output is None else output
            if type(output) not in (int, float) or not output >= 1 or output % 1 != 0:
                cause = f"output_tokens must be a whole number above 0, not {quoted(output)}"
                raise ConfigError(f"{printable(path)}: line {number}: {cause}")
            yield Prompt(printable(entry["prompt"]), int(output))

    def _conversation(self, entry: Any, place: str) -> Prompt | None:
        assert self._tokenizer
        try:
            texts = [printable(turn["value"] + "") for turn in entry["conversations"][:2]]
        except (TypeError, KeyError):
            raise ConfigError(
                f'{place}: needs "conversations", a list of turns with a "value"'
            ) from None
        if len(texts) < 2:
            return None
        prompt, answer = (len(self._tokenizer.encode(text).ids) for text in texts)
        fixed = self._args.output_len or self._args.sharegpt_output_len
        fits = (
            _SHORTEST <= prompt <= _LONGEST_PROMPT
            and prompt + (fixed or answer) <= _LONGEST_EXCHANGE
        )
        return (
            Prompt(texts[0], fixed or answer) if fits and (fixed or answer >= _SHORTEST) else None
        )


def _varied(length: int, ratio: float, shapes: random.Random) -> int:
    return max(1, shapes.randint(int(length * (1 - ratio)), -int(-length * (1 + ratio) // 1)))

"""A model's tokenizer, and the bytes that each token stands for."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = sorted(set(range(256)) - printable)
    return {b: b for b in printable} | {0x100 + n: byte for n, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_str(tokenizer_json)
        # A tokenizer file may ask for these, and a prompt must never be changed silently.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = {token.content: i for i, token in added.items() if token.special}
        self.is_byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        spellings = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
        self._bytes = [self._to_bytes(spellings.get(i, "")) for i in range(max(spellings) + 1)]
        self.visible_bytes = list(self._bytes)
        """By id, with nothing for special tokens."""
        for token_id in self.special_ids.values():
            self.visible_bytes[token_id] = b""
        self.byte_token_ids = frozenset(
            i for i, token in spellings.items() if _BYTE_TOKEN.fullmatch(token)
        )
        self.longest_token = max(map(len, self._bytes))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch call releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if len(token_ids) > 1000:
            return str(self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens)[0])
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        """A model's vocabulary may be padded beyond its tokenizer's. Those ids are empty."""
        return self._bytes[token_id] if token_id < len(self._bytes) else b""

    def _to_bytes(self, token: str) -> bytes:
        if self.is_byte_level:
            try:
                return bytes([_ALPHABET[ord(character)] for character in token])
            except KeyError:
                return token.encode()
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace("▁", " ").encode()

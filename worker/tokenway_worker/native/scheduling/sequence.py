"""One request, as the scheduler sees it."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    tokens: list[int]
    """The prompt, then the answer so far."""
    max_length: int
    """It needs no further step once this many tokens are known."""
    priority: int = 0
    tenant: str = ""
    cache_salt: bytes = b""
    reads_cache: bool = True

    computed: int = 0
    """Tokens whose keys and values a launched step has written."""
    pending_row: int | None = None
    """While a token is sampled but not yet read back: its row in that sampling."""
    block_tables: "list[array[int]]" = field(default_factory=lambda: [array("i")])
    """The blocks of its positions, for each table of the KV layout. All have one length."""
    hashes: list[bytes] = field(default_factory=list)
    stored_blocks: int = 0
    """Leading blocks that came from the cache or have been offered to it."""
    was_scheduled: bool = False
    ended: bool = False


@dataclass(slots=True)
class Span:
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int


def placed_sequence(tokens: list[int], block_tables: Iterable[Iterable[int]]) -> Sequence:
    """A sequence with blocks of the caller's choice, for a step that no scheduler plans."""
    tables = [array("i", blocks) for blocks in block_tables]
    return Sequence(0, tokens, len(tokens), block_tables=tables)

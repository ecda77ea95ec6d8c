"""One request, as the scheduler sees it."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

NO_ADAPTER = -1


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    tokens: "array[int]"
    """The prompt, then the answer so far. A list's int objects would push the sequences apart in
    memory, which slows every loop over them, and the garbage collector would visit each one."""
    max_length: int
    """It needs no further step once this many tokens are known."""
    priority: int = 0
    tenant: str = ""
    cache_salt: bytes = b""
    reads_cache: bool = True
    adapter_slot: int = NO_ADAPTER
    """Where the backend holds its LoRA adapter."""
    prompt_length: int = 0

    computed: int = 0
    """Tokens whose keys and values a launched step has written."""
    pending_row: int | None = None
    """While a token is sampled but not yet read back: its row in that sampling."""
    block_tables: "list[array[int]]" = field(default_factory=list)
    """The blocks of its positions, for each table of the KV layout. All have one length."""
    capacity: int = 0
    """The tokens that its tables have room for."""
    hashes: list[bytes] = field(default_factory=list)
    filled_blocks: int = 0
    """Leading blocks that came from the cache, or that a completed step has filled."""
    was_scheduled: bool = False
    ended: bool = False


@dataclass(slots=True)
class Span:
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()
    """Guesses at the tokens from `end` on. The step has a row for each, after the span's own."""


@dataclass(slots=True)
class Decoding:
    """The spans of a step that are just their sequence's last token, which most are.

    They are columns, because an object for each would not stay in the processor's cache.
    """

    sequences: list[Sequence] = field(default_factory=list)
    positions: "array[int]" = field(default_factory=lambda: array("i"))


def placed_sequence(tokens: Iterable[int], block_tables: Iterable[Iterable[int]]) -> Sequence:
    """A sequence with blocks of the caller's choice, for a step that no scheduler plans."""
    tables = [array("i", blocks) for blocks in block_tables]
    ids = array("i", tokens)
    return Sequence(0, ids, len(ids), block_tables=tables)

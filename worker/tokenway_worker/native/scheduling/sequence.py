"""One request, as the scheduler sees it."""

from array import array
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
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    hashes: list[bytes] = field(default_factory=list)
    stored_blocks: int = 0
    """Leading blocks that came from the cache or have been offered to it."""
    was_scheduled: bool = False
    ended: bool = False

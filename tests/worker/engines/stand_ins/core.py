"""The model and scheduler behind both stand-ins. The model counts: token n is followed by n + 1."""

import asyncio
from dataclasses import dataclass

VOCAB_SIZE = 400
CONTEXT = 4096
CACHED_TOKENS = 1


@dataclass
class Submitted:
    """A request as the engine received it."""

    name: str
    input_ids: list
    sampling: object
    priority: int | None
    cache_salt: str | None


def logprob_of(token_id):
    return -token_id / 1024


def alternatives(count):
    """The likeliest tokens at any position, in order."""
    return [(token_id, logprob_of(token_id)) for token_id in range(count)]


class Core:
    """What a test watches and steers."""

    def __init__(self, arguments):
        self.arguments = arguments
        self.submitted = []
        self.aborted = []
        self.is_full = False
        self.is_shut_down = False
        self.hold_after = None
        """Answers stop, until they are aborted, once they have this many tokens."""
        self.failure = None
        """Raised in place of the next request's first token."""

    async def count(self, input_ids, max_tokens, stop_ids):
        """Yields each token with its finish reason."""
        failure, self.failure = self.failure, None
        if failure:
            raise failure
        token_id = input_ids[-1]
        for length in range(1, max_tokens + 1):
            await asyncio.sleep(0)
            token_id = (token_id + 1) % VOCAB_SIZE
            if token_id in stop_ids:
                yield token_id, "stop"
                return
            yield token_id, "length" if length == max_tokens else None
            if length == self.hold_after:
                await asyncio.Event().wait()

"""What a worker has yet to tell one router."""

import asyncio

from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link

# Far below the message limit, so that one more step's events always fit.
_FULL_WEIGHT = 2**20
_MAX_BACKLOG = 64
_HASH_WEIGHT, _LOGPROB_WEIGHT, _EVENT_WEIGHT = 20, 16, 16


class Outbox:
    """Events gather in one message until the stream's writer takes it. None waits for a timer."""

    def __init__(self) -> None:
        self.closed = False
        self._sealed: list[link.RunResponse] = []
        self._message = link.RunResponse()
        self._weight = 0
        self._ready = asyncio.Event()

    def message(self, weight: int = _EVENT_WEIGHT) -> link.RunResponse:
        """The message to add an event of about `weight` bytes to."""
        if self._weight > _FULL_WEIGHT:
            self._sealed.append(self._message)
            self._message, self._weight = link.RunResponse(), 0
            # The router has stopped reading. It will resume its requests elsewhere.
            self.closed |= len(self._sealed) > _MAX_BACKLOG
        self._weight += weight
        self._ready.set()
        return self._message

    def add_tokens(self, rows: list[tuple[int, int, int, pb.TokenLogprobs | None]]) -> None:
        ids, token_ids, positions, logprobs = zip(*rows, strict=True)
        scored = [(index, entry) for index, entry in enumerate(logprobs) if entry is not None]
        weight = _EVENT_WEIGHT * len(rows) + sum(_weigh(entry) for _, entry in scored)
        tokens = self.message(weight).tokens
        for index, entry in scored:
            tokens.logprobs[len(tokens.ids) + index].CopyFrom(entry)
        tokens.ids.extend(ids)
        tokens.token_ids.extend(token_ids)
        tokens.positions.extend(positions)

    def add_prompt_logprobs(self, id: int, position: int, entries: list[pb.TokenLogprobs]) -> None:
        for start in range(0, len(entries), 256):
            part = entries[start : start + 256]
            message = self.message(sum(map(_weigh, part)))
            message.prompt_logprobs.add(id=id, position=position + start, logprobs=part)

    def add_cache_changes(self, stored: bool, hashes: list[bytes]) -> None:
        for start in range(0, len(hashes), 8192):
            part = hashes[start : start + 8192]
            self.message(_HASH_WEIGHT * len(part)).cache_changes.add(stored=stored, hashes=part)

    def close(self) -> None:
        self.closed = True
        self._ready.set()

    async def take(self) -> list[link.RunResponse]:
        await self._ready.wait()
        self._ready.clear()
        messages = [*self._sealed, self._message]
        self._sealed, self._message, self._weight = [], link.RunResponse(), 0
        return messages


def _weigh(entry: pb.TokenLogprobs) -> int:
    return _LOGPROB_WEIGHT * (1 + len(entry.top))

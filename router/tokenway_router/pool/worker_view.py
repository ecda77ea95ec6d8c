"""One connection to a worker: the attempts that run over it, and what it says of itself."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenway.errors import TokenwayError
from tokenway.v1 import fleet_pb2
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import limits
from tokenway_common.link import worker_pb2 as link
from tokenway_router.text.model_text import ModelText


class Listener(Protocol):
    def on_accepted(self) -> None: ...

    def on_scheduled(self, cached_tokens: int) -> None: ...

    def on_prompt_logprobs(self, position: int, entries: list[pb.TokenLogprobs]) -> None: ...

    def on_token(self, token_id: int, position: int, logprobs: pb.TokenLogprobs | None) -> None: ...

    def on_ending(self, outcome: pb.FinishReason | TokenwayError) -> None: ...

    def on_lost(self) -> None: ...

    def consider_moving(self) -> None:
        """The worker is draining."""


@dataclass(slots=True)
class Prefill:
    """The work that an attempt needs before its first token, as the router estimates it."""

    tokens: int
    uncached_tokens: int
    new_hashes: Sequence[bytes] = ()


class WorkerView:
    def __init__(
        self, description: link.Description, text: ModelText, on_change: Callable[[], None]
    ) -> None:
        self.description, self.text = description, text
        self.boot_id, self.fingerprint = description.boot_id, description.fingerprint
        self.load = fleet_pb2.Load()
        self.draining = False
        self.cached: set[bytes] = set()
        self.coming: Counter[bytes] = Counter()
        """Blocks that our own attempts are about to compute."""
        self.listeners: dict[int, Listener] = {}
        self.last_chosen = 0
        self._on_change = on_change
        self._ids = itertools.count(1)
        self._prefills: dict[int, Prefill] = {}
        self._unacknowledged: set[int] = set()
        self._own_tokens = self._own_uncached = 0
        self._abandoned = 0
        self._starts: dict[int, link.Start] = {}
        self._cancels: list[int] = []
        self._has_commands = asyncio.Event()

    @property
    def requests(self) -> int:
        """The worker's last report, corrected by what this router has done since."""
        reported = self.load.running + self.load.waiting - self._abandoned
        return max(len(self.listeners), reported + len(self._unacknowledged))

    @property
    def pending_tokens(self) -> int:
        """Other routers' prompts count in full, since what they will find cached is unknown."""
        return self._own_uncached + max(0, self.load.pending_tokens - self._own_tokens)

    def start(self, listener: Listener, start: link.Start, prefill: Prefill) -> int:
        start.id = attempt = next(self._ids)
        self.listeners[attempt], self._starts[attempt] = listener, start
        self._unacknowledged.add(attempt)
        self._prefills[attempt] = prefill
        self._own_tokens += prefill.tokens
        self._own_uncached += prefill.uncached_tokens
        self.coming.update(prefill.new_hashes)
        self._has_commands.set()
        return attempt

    def abandon(self, attempt: int, cancel: bool) -> None:
        """Hear no more of an attempt. Without `cancel`, the worker is ending it by itself."""
        if self._forget(attempt) and self._starts.pop(attempt, None) is None and cancel:
            self._abandoned += 1
            self._cancels.append(attempt)
            self._has_commands.set()

    async def take_commands(self) -> link.RunRequest:
        await self._has_commands.wait()
        commands, size = link.RunRequest(cancels=self._cancels), 0
        self._cancels = []
        for attempt, start in list(self._starts.items()):
            size += start.ByteSize()
            if commands.starts and size > limits.MESSAGE_BYTES // 4:
                return commands
            commands.starts.append(self._starts.pop(attempt))
        self._has_commands.clear()
        return commands

    def receive(self, message: link.RunResponse) -> None:
        self.load, self._abandoned = message.load, 0
        for change in message.cache_changes:
            (self.cached.update if change.stored else self.cached.difference_update)(change.hashes)
        began_draining = message.draining and not self.draining
        self.draining |= message.draining
        listeners = self.listeners
        for attempt in message.accepted:
            self._unacknowledged.discard(attempt)
            if listener := listeners.get(attempt):
                listener.on_accepted()
        for scheduled in message.scheduled:
            if listener := listeners.get(scheduled.id):
                listener.on_scheduled(scheduled.cached_tokens)
        for scored in message.prompt_logprobs:
            if listener := listeners.get(scored.id):
                listener.on_prompt_logprobs(scored.position, list(scored.logprobs))
        self._receive_tokens(message.tokens)
        for ending in message.endings:
            if listener := self._forget(ending.id):
                failed = ending.HasField("failed")
                listener.on_ending(
                    TokenwayError.from_proto(ending.failed) if failed else ending.reason
                )
        if began_draining:
            self._on_change()

    def lose(self) -> None:
        for attempt in list(self.listeners):
            if listener := self._forget(attempt):
                listener.on_lost()

    def _receive_tokens(self, tokens: link.Tokens) -> None:
        listeners, prefills, logprobs = self.listeners, self._prefills, dict(tokens.logprobs)
        columns = zip(tokens.ids[:], tokens.token_ids[:], tokens.positions[:], strict=True)
        for index, (attempt, token_id, position) in enumerate(columns):
            if attempt in prefills:
                self._end_prefill(attempt)
            if listener := listeners.get(attempt):
                listener.on_token(token_id, position, logprobs.get(index))

    def _forget(self, attempt: int) -> Listener | None:
        self._unacknowledged.discard(attempt)
        if attempt in self._prefills:
            self._end_prefill(attempt)
        return self.listeners.pop(attempt, None)

    def _end_prefill(self, attempt: int) -> None:
        prefill = self._prefills.pop(attempt)
        self._own_tokens -= prefill.tokens
        self._own_uncached -= prefill.uncached_tokens
        for block_hash in prefill.new_hashes:
            self.coming[block_hash] -= 1
            if not self.coming[block_hash]:
                del self.coming[block_hash]

"""One request, as the sampler sees it, and the sampler's input for a set of them."""

import functools
from array import array
from collections.abc import Sequence as SequenceOf

import numpy as np
from numpy.typing import NDArray

from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import GREEDY_BELOW
from tokenway_worker.native.arrays import Ints
from tokenway_worker.native.sampling.grammar import Grammar
from tokenway_worker.native.sampling.interface import (
    NO_MASK,
    NOT_FORCED,
    ROW,
    SampleBatch,
    noise_keys,
)
from tokenway_worker.native.sampling.penalties import Penalties
from tokenway_worker.native.scheduling.sequence import Sequence

_SMALLEST_TOP_P = 1e-30  # Still above zero in float32.
_NO_IDS = np.empty(0, np.int32)
_NO_FLOATS = np.empty(0, np.float32)


class Request(Sequence):
    """A sequence, with all that decides its next token. One object, so that a step touches few."""

    __slots__ = (
        "grammar",
        "is_greedy",
        "is_plain",
        "logprobs",
        "max_tokens",
        "min_length",
        "penalties",
        "prompt_length",
        "prompt_logprobs",
        "row",
        "stop_ids",
        "unscored",
    )

    def __init__(self, request_id: int, job: link.Job, grammar: Grammar | None = None) -> None:
        self.prompt_length = len(job.prompt_ids)
        self.unscored = 1 if job.HasField("prompt_logprobs") else self.prompt_length
        """The first prompt position whose logprobs are still owed."""
        super().__init__(
            request_id,
            array("i", [*job.prompt_ids, *job.generated_ids]),
            max_length=self.prompt_length + max(1, job.max_tokens),
            priority=job.priority,
            tenant=job.tenant,
            cache_salt=job.cache_salt,
            reads_cache=self.unscored == self.prompt_length,
        )
        self.max_tokens = job.max_tokens
        self.min_length = self.prompt_length + job.min_tokens
        self.stop_ids = _shared_set(tuple(job.stop_token_ids))
        self.logprobs = job.logprobs if job.HasField("logprobs") else -1
        self.prompt_logprobs = job.prompt_logprobs
        self.grammar = grammar
        self.penalties = Penalties(job) if Penalties.apply_to(job) else None
        self.is_plain = not (grammar or self.penalties or job.min_tokens)
        """Whether it needs no edits and no mask."""
        self.is_greedy = job.sampling.temperature < GREEDY_BELOW
        self.row = _row(job.sampling, self.logprobs)

    def append(self, token_id: int) -> pb.FinishReason | None:
        """Take a sampled token, and say if it ends the answer."""
        self.tokens.append(token_id)
        if token_id in self.stop_ids:
            return pb.FINISH_REASON_STOP
        if len(self.tokens) >= self.max_length:
            return pb.FINISH_REASON_LENGTH
        if self.penalties:
            self.penalties.count(token_id)
        if self.grammar:
            self.grammar.advance(token_id)
        return None

    def mask(self, vocab_size: int) -> Ints | None:
        """The tokens that may come next, or None if all may."""
        allowed = None
        if self.grammar:
            # llguidance's mask may have one more word.
            allowed = np.frombuffer(self.grammar.mask, np.int32, _mask_words(vocab_size))
        if len(self.tokens) >= self.min_length:
            return allowed
        going_on = _all_but(self.stop_ids, vocab_size)
        if allowed is not None:
            going_on &= allowed
        # A completed grammar allows nothing but the end.
        return going_on if going_on.any() else allowed


def sample_batch(requests: SequenceOf[Request], vocab_size: int) -> SampleBatch:
    settings = bytearray()
    positions: list[int] = []
    special = []
    needs_noise = False
    for request in requests:
        if not request.is_plain:
            special.append(len(positions))
        if not request.is_greedy:
            needs_noise = True
        settings += request.row
        positions.append(len(request.tokens))
    rows = np.frombuffer(settings, ROW)
    if needs_noise:
        seeds = rows["key_low"] | rows["key_high"].astype(np.uint64) << np.uint64(32)
        keys = noise_keys(seeds, np.array(positions, np.uint64))
        rows["key_low"] = keys & np.uint64(2**32 - 1)
        rows["key_high"] = keys >> np.uint64(32)
    if not special:
        return _without_edits(rows, vocab_size)
    ids = array("i")
    scales = array("f")
    offsets = array("f")
    masks: list[Ints] = []
    for index in special:
        request = requests[index]
        if request.penalties:
            rows["edit_start"][index] = len(ids)
            ids += request.penalties.ids
            scales += request.penalties.scales
            offsets += request.penalties.offsets
            rows["edit_end"][index] = len(ids)
        mask = request.mask(vocab_size)
        if mask is not None:
            rows["mask"][index] = len(masks)
            masks.append(mask)
    return SampleBatch(
        rows,
        np.frombuffer(ids, np.int32),
        np.frombuffer(scales, np.float32),
        np.frombuffer(offsets, np.float32),
        np.array(masks, np.int32).reshape(len(masks), _mask_words(vocab_size)),
    )


def scoring_batch(token_ids: SequenceOf[int], alternatives: int, vocab_size: int) -> SampleBatch:
    """Asks for the logprobs of known tokens."""
    rows = np.zeros(len(token_ids), ROW)
    rows["forced"] = token_ids
    rows["logprobs"] = alternatives
    rows["mask"] = NO_MASK
    return _without_edits(rows, vocab_size)


def _without_edits(rows: NDArray[np.void], vocab_size: int) -> SampleBatch:
    no_masks = np.empty((0, _mask_words(vocab_size)), np.int32)
    return SampleBatch(rows, _NO_IDS, _NO_FLOATS, _NO_FLOATS, no_masks)


@functools.lru_cache(maxsize=16)
def _shared_set(token_ids: tuple[int, ...]) -> frozenset[int]:
    """Most requests stop at the same tokens, and one set stays in the processor's cache."""
    return frozenset(token_ids)


def _row(sampling: pb.Sampling, logprobs: int) -> bytes:
    """What stays the same from token to token. Its key is the seed, until a position joins it."""
    row = np.zeros(1, ROW)
    row["temperature"] = 0 if sampling.temperature < GREEDY_BELOW else sampling.temperature
    row["top_p"] = max(sampling.top_p, _SMALLEST_TOP_P)
    row["min_p"] = sampling.min_p
    row["top_k"] = max(sampling.top_k, 0)
    row["logprobs"] = logprobs
    row["forced"] = NOT_FORCED
    row["mask"] = NO_MASK
    row["key_high"], row["key_low"] = divmod(sampling.seed % 2**64, 2**32)
    return row.tobytes()


def _all_but(token_ids: frozenset[int], vocab_size: int) -> Ints:
    bits = np.zeros(32 * _mask_words(vocab_size), np.uint8)
    bits[:vocab_size] = 1
    bits[list(token_ids)] = 0
    return np.packbits(bits, bitorder="little").view(np.int32)


def _mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)

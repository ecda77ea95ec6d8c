"""One request, as the sampler sees it, and the sampler's input for a set of them."""

from collections.abc import Sequence as SequenceOf

import numpy as np

from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import GREEDY_BELOW
from tokenway_worker.native.arrays import Ints
from tokenway_worker.native.sampling.grammar import Grammar
from tokenway_worker.native.sampling.interface import ROW, SampleBatch, noise_keys
from tokenway_worker.native.sampling.penalties import Penalties
from tokenway_worker.native.scheduling.sequence import Sequence

_SMALLEST_TOP_P = 1e-30  # Still above zero in float32.


class Request:
    def __init__(self, request_id: int, job: link.Job, grammar: Grammar | None = None) -> None:
        self.prompt_length = len(job.prompt_ids)
        self.max_tokens = job.max_tokens
        self.min_length = self.prompt_length + job.min_tokens
        self.stop_ids = frozenset(job.stop_token_ids)
        self.logprobs = job.logprobs if job.HasField("logprobs") else -1
        self.prompt_logprobs = job.prompt_logprobs
        self.unscored = 1 if job.HasField("prompt_logprobs") else self.prompt_length
        """The first prompt position whose logprobs are still owed."""
        self.grammar = grammar
        self.penalties = Penalties(job) if Penalties.apply_to(job) else None
        self.sequence = Sequence(
            request_id,
            [*job.prompt_ids, *job.generated_ids],
            max_length=self.prompt_length + max(1, job.max_tokens),
            priority=job.priority,
            tenant=job.tenant,
            cache_salt=job.cache_salt,
            reads_cache=self.unscored == self.prompt_length,
        )
        sampling = job.sampling
        self.seed = sampling.seed % 2**64
        self.is_greedy = sampling.temperature < GREEDY_BELOW
        self.is_plain = not (grammar or self.penalties or job.min_tokens)
        temperature = 0 if self.is_greedy else sampling.temperature
        settings = (temperature, max(sampling.top_p, _SMALLEST_TOP_P), sampling.min_p)
        row = (*settings, max(sampling.top_k, 0), self.logprobs, -1, -1, 0, 0, 0, 0)
        self.row = np.array(row, ROW).tobytes()

    def append(self, token_id: int) -> pb.FinishReason | None:
        """Take a sampled token, and say if it ends the answer."""
        tokens = self.sequence.tokens
        tokens.append(token_id)
        if token_id in self.stop_ids:
            return pb.FINISH_REASON_STOP
        if len(tokens) >= self.sequence.max_length:
            return pb.FINISH_REASON_LENGTH
        if self.penalties:
            self.penalties.count(token_id)
        if self.grammar:
            self.grammar.advance(token_id)
        return None

    def mask(self, vocab_size: int) -> Ints | None:
        too_short = len(self.sequence.tokens) < self.min_length
        words = _mask_words(vocab_size)  # llguidance's mask may have one more.
        allowed = np.frombuffer(self.grammar.mask, np.int32, words) if self.grammar else None
        if not too_short:
            return allowed
        bits = np.ones(words * 32, np.uint8)
        bits[vocab_size:] = 0
        bits[list(self.stop_ids)] = 0
        going_on = np.packbits(bits, bitorder="little").view(np.int32)
        if allowed is None:
            return going_on if going_on.any() else None
        # A completed grammar allows nothing but the end.
        return both if (both := going_on & allowed).any() else allowed


def sample_batch(requests: SequenceOf[Request], vocab_size: int) -> SampleBatch:
    rows = np.frombuffer(bytearray().join([request.row for request in requests]), ROW)
    if not all(request.is_greedy for request in requests):
        keys = noise_keys(
            np.array([request.seed for request in requests], np.uint64),
            np.array([len(request.sequence.tokens) for request in requests], np.uint64),
        )
        rows["key_low"], rows["key_high"] = keys & np.uint64(2**32 - 1), keys >> np.uint64(32)
    ids, scales, offsets, masks = bytearray(), bytearray(), bytearray(), bytearray()
    words = _mask_words(vocab_size)
    for index, request in enumerate(requests):
        if request.is_plain:
            continue
        if penalties := request.penalties:
            rows["edit_start"][index] = len(ids) // 4
            ids += penalties.ids
            scales += penalties.scales
            offsets += penalties.offsets
            rows["edit_end"][index] = len(ids) // 4
        if (mask := request.mask(vocab_size)) is not None:
            rows["mask"][index] = len(masks) // (4 * words)
            masks += mask.data
    return SampleBatch(
        rows,
        np.frombuffer(ids, np.int32),
        np.frombuffer(scales, np.float32),
        np.frombuffer(offsets, np.float32),
        np.frombuffer(masks, np.int32).reshape(-1, words),
    )


def scoring_batch(token_ids: SequenceOf[int], alternatives: int, vocab_size: int) -> SampleBatch:
    """Asks for the logprobs of known tokens."""
    rows = np.zeros(len(token_ids), ROW)
    rows["forced"], rows["logprobs"], rows["mask"] = token_ids, alternatives, -1
    no_floats = np.empty(0, np.float32)
    no_masks = np.empty((0, _mask_words(vocab_size)), np.int32)
    return SampleBatch(rows, np.empty(0, np.int32), no_floats, no_floats, no_masks)


def _mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)

"""One request, as the sampler sees it, and the sampler's input for a set of them."""

import functools
from array import array
from collections.abc import Sequence as SequenceOf

import numpy as np

from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.block_hash import cache_salt_of
from tokenway_common.link.job_rules import GREEDY_BELOW
from tokenway_worker.native.sampling.grammar import Grammar
from tokenway_worker.native.sampling.interface import NO_MASK, NOT_FORCED, ROW, SampleBatch
from tokenway_worker.native.sampling.rows import SampleRows
from tokenway_worker.native.sampling.rules import Rules
from tokenway_worker.native.scheduling.sequence import Sequence

_SMALLEST_TOP_P = 1e-30  # Still above zero in float32.


class Request(Sequence):
    """A sequence, with all that decides its next token. One object, so that a step touches few."""

    __slots__ = (
        "adapter",
        "is_greedy",
        "is_plain",
        "logprobs",
        "max_tokens",
        "prediction",
        "prompt_logprobs",
        "prompt_ranks",
        "row",
        "rules",
        "stop_ids",
        "unscored",
    )

    def __init__(self, request_id: int, job: link.Job, grammar: Grammar | None = None) -> None:
        prompt_length = len(job.prompt_ids)
        self.unscored = 1 if job.HasField("prompt_logprobs") else prompt_length
        """The first prompt position whose logprobs are still owed."""
        super().__init__(
            request_id,
            array("i", [*job.prompt_ids, *job.generated_ids]),
            max_length=prompt_length + max(1, job.max_tokens),
            priority=job.priority,
            tenant=job.tenant,
            cache_salt=cache_salt_of(job),
            reads_cache=self.unscored == prompt_length,
            prompt_length=prompt_length,
        )
        self.adapter = job.adapter.digest
        self.max_tokens = job.max_tokens
        self.stop_ids = _shared_set(tuple(job.stop_token_ids))
        self.logprobs = job.logprobs if job.HasField("logprobs") else -1
        self.prompt_logprobs = job.prompt_logprobs
        self.prompt_ranks = job.prompt_ranks
        self.prediction = array("i", job.prediction_ids) if job.prediction_ids else None
        self.rules = Rules(job, grammar) if grammar or Rules.apply_to(job) else None
        self.is_greedy = job.sampling.temperature < GREEDY_BELOW
        self.row = _row(job.sampling, self.logprobs)
        self.is_plain = self.rules is None and self.logprobs < 0
        """Whether a token that does not end the answer needs only to be appended."""

    def append(self, token_id: int) -> pb.FinishReason | None:
        """Take a sampled token, and say if it ends the answer."""
        self.tokens.append(token_id)
        if token_id in self.stop_ids:
            return pb.FINISH_REASON_STOP
        if len(self.tokens) >= self.max_length:
            return pb.FINISH_REASON_LENGTH
        if self.rules:
            self.rules.advance(token_id)
        return None

    def add_rows(self, rows: SampleRows, draft: SequenceOf[int]) -> None:
        """Ask for its next token, and for the one after each token of a draft.

        The rows end at a drafted token that the rules cannot go past.
        """
        position = len(self.tokens)
        rules = self.rules
        rows.add(self.row, self.is_greedy, position, rules)
        if rules and draft:
            rules = rules.copy()
        for count, token_id in enumerate(draft, 1):
            if rules and not rules.try_advance(token_id):
                return
            rows.add(self.row, self.is_greedy, position + count, rules)


def sample_batch(requests: SequenceOf[Request], vocab_size: int) -> SampleBatch:
    """Asks for the next token of each request."""
    rows = SampleRows(vocab_size)
    for request in requests:
        request.add_rows(rows, draft=())
    return rows.batch()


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

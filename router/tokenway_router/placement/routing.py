"""Choosing a worker."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.block_hash import extend_block_hashes
from tokenway_router.pool.worker_view import Prefill, WorkerView

# Costs are in prompt tokens. Computing a prefix a second time also delays whoever comes next and
# evicts other blocks, so it weighs more than waiting for the first computation. That keeps a burst
# with one new prefix together.
_UNCACHED_WEIGHT = 2
_COST_PER_REQUEST = 32
_COST_PER_REQUEST_WITHOUT_A_PLACE = 512
# Waiting prompts are soon done, but uneven batches stay slow for whole answers. So a request weighs
# this much more among workers that cost no cache hit.
_COST_OF_IMBALANCE = 96


class _Option(NamedTuple):
    worker: WorkerView
    cost: int
    uncached: int
    block_size: int
    known_blocks: int

    def rank(self, more_per_request: int = 0) -> tuple[int, float, int]:
        worker = self.worker
        # Among equals, a new prefix goes where it evicts least.
        fullness = len(worker.cached) / max(1, worker.load.total_blocks)
        return self.cost + more_per_request * worker.requests, fullness, worker.last_chosen


class Routing:
    def __init__(self, policy: str) -> None:
        self._policy = policy
        self._choices = itertools.count(1)

    def choose(self, workers: Sequence[WorkerView], job: link.Job) -> tuple[WorkerView, Prefill]:
        length = len(job.prompt_ids) + len(job.generated_ids)
        prefill = Prefill(length, length)
        if self._policy == "round-robin" or len(workers) == 1:
            worker = min(workers, key=lambda each: each.last_chosen)
        elif self._policy == "least-loaded":
            worker = min(workers, key=lambda each: (each.requests, each.last_chosen))
        else:
            worker, prefill = _soonest_first_token(workers, job)
        worker.last_chosen = next(self._choices)
        return worker, prefill


def _soonest_first_token(
    workers: Sequence[WorkerView], job: link.Job
) -> tuple[WorkerView, Prefill]:
    tokens = [*job.prompt_ids, *job.generated_ids]
    hashes: dict[int, list[bytes]] = {0: []}
    options = []
    for worker in workers:
        size = 0 if job.HasField("prompt_logprobs") else worker.description.block_size
        if size not in hashes:
            hashes[size] = []
            extend_block_hashes(hashes[size], tokens, size, job.cache_salt)
        blocks = _known_blocks(worker, hashes[size])
        uncached, requests = len(tokens) - blocks * size, worker.requests
        cost = _UNCACHED_WEIGHT * uncached + worker.pending_tokens + _COST_PER_REQUEST * requests
        queued = max(0, requests + 1 - worker.description.max_running)
        cost += _COST_PER_REQUEST_WITHOUT_A_PLACE * queued
        options.append(_Option(worker, cost, uncached, size, blocks))
    soonest = min(options, key=_Option.rank)
    as_warm = (option for option in options if option.uncached <= soonest.uncached)
    best = min(as_warm, key=lambda option: option.rank(_COST_OF_IMBALANCE))
    new_hashes = hashes[best.block_size][best.known_blocks :]
    return best.worker, Prefill(len(tokens), best.uncached, new_hashes)


def _known_blocks(worker: WorkerView, hashes: list[bytes]) -> int:
    """Chains are evicted from the tail, so bisection finds where a worker's copy ends."""
    low, high = 0, len(hashes)
    while low < high:
        middle = (low + high) // 2
        if hashes[middle] in worker.cached or hashes[middle] in worker.coming:
            low = middle + 1
        else:
            high = middle
    return low

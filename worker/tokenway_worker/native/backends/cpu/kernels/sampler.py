"""Sampling in a few passes over the vocabulary, with no sort. `sampling.py` defines the result."""

import numpy as np
from numpy.typing import NDArray

from tokenway_worker.native.backends.cpu.kernels.records import Record
from tokenway_worker.native.backends.cpu.kernels.work_sharing import Counters, claim, finish_phase
from tokenway_worker.native.backends.cpu.simd.target import LANES, entry_point, kernel
from tokenway_worker.native.backends.cpu.simd.vectors import (
    LOG2_E,
    exp2,
    exponential_noise,
    first_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    read,
    splat,
    store,
    where_at_least,
)
from tokenway_worker.native.runner.batch import Ints
from tokenway_worker.native.sampling.interface import NOT_FINITE, Floats

Edits = tuple[Ints, Floats, Floats]
_SMALLEST_WEIGHT = np.float32(1e-30)
_RUN = 16 * LANES


@entry_point
def run_sampler(
    thread: int,
    counters: Counters,
    logits: tuple[int, int, int],
    rows: NDArray[np.void],
    edits: Edits,
    masks: Ints,
    scratch: Floats,
    results: tuple[Ints, Floats, Ints],
) -> None:
    """`logits` is an address, a stride and the vocabulary's size."""
    address, stride, size = logits
    tokens, logprobs, logprob_ids = results
    work = np.int64(scratch.ctypes.data) + thread * scratch.strides[0]
    done = tried = np.int64(0)
    while True:
        index, tried = claim(counters, 0, len(rows), thread, tried)
        if index < 0:
            break
        done += 1
        row: Record = rows[index]
        raw = address + index * stride
        if not _copy_if_finite(raw, work, size):
            tokens[index] = NOT_FINITE
            continue
        if row.forced >= 0:
            tokens[index] = row.forced
        else:
            _edit(work, size, row, edits, masks)
            tokens[index] = _choose(work, work + scratch.strides[1], size, row)
        if row.logprobs >= 0:
            logprob_ids[index, 0] = tokens[index]
            _report(raw, work, size, row.logprobs, logprob_ids[index], logprobs[index])
    finish_phase(counters, thread, 0, len(rows), done, 0)


@kernel
def _copy_if_finite(source: int, target: int, size: int) -> bool:
    """Pads the copy to whole vectors with tokens that cannot be chosen."""
    zeros = splat(0)
    for at in range(0, size, LANES):
        x = load(source, at)
        zeros = multiply_add(first_lanes(x, size - at, 0), splat(0), zeros)
        store(target, at, first_lanes(x, size - at, -np.inf))
    return bool(lane_sum(zeros) == 0)


@kernel
def _edit(logits: int, size: int, row: Record, edits: Edits, masks: Ints) -> None:
    ids, scales, offsets = edits
    for edit in range(row.edit_start, row.edit_end):
        logit = read(logits, ids[edit])
        logit = logit / scales[edit] if logit > 0 else logit * scales[edit]
        store(logits, ids[edit], logit + offsets[edit])
    if row.mask >= 0:
        for token in range(size):
            if not masks[row.mask, token >> 5] >> (token & 31) & 1:
                store(logits, token, -np.inf)


@kernel
def _argmax(values: int, size: int) -> int:
    """The lowest index of the greatest value."""
    best, best_run = np.float32(-np.inf), 0
    for run in range(0, size, _RUN):
        peaks = splat(-np.inf)
        for at in range(run, min(size, run + _RUN), LANES):
            peaks = maximum(peaks, load(values, at))
        if lane_max(peaks) > best:
            best, best_run = lane_max(peaks), run
    for index in range(best_run, size):
        if read(values, index) == best:
            return index
    return 0


@kernel
def _tally(weights: int, size: int, floor: np.float32) -> tuple[float, float]:
    """The sum and the number of the weights that reach `floor`."""
    mass, count, zero = splat(0), splat(0), splat(0)
    for at in range(0, size, LANES):
        x = load(weights, at)
        mass = mass + where_at_least(x, splat(floor), x, zero)
        count = count + where_at_least(x, splat(floor), splat(1), zero)
    return lane_sum(mass), lane_sum(count)


@kernel
def _top_k_floor(weights: int, size: int, k: int) -> np.float32:
    """A floor that just the k greatest weights reach, with their ties. Bisects a float's bits."""
    low = np.int64(np.float32(_SMALLEST_WEIGHT).view(np.int32))
    high = np.int64(np.float32(1).view(np.int32)) + 1
    while high - low > 1:
        middle = (low + high) // 2
        count = _tally(weights, size, np.int32(middle).view(np.float32))[1]
        if count >= k:
            low = middle
        if count <= k:
            high = middle
    return np.int32(low).view(np.float32)


@kernel
def _choose(logits: int, scores: int, size: int, row: Record) -> int:
    likeliest: int = _argmax(logits, size)
    if row.temperature == 0:
        return likeliest
    peak, scale = splat(read(logits, likeliest)), splat(LOG2_E / row.temperature)
    weights, sums = logits, splat(0)
    for at in range(0, size, LANES):
        x = exp2((load(logits, at) - peak) * scale)
        # Weights this small never win, and arithmetic on subnormal numbers is slow.
        x = where_at_least(x, splat(_SMALLEST_WEIGHT), x, splat(0))
        sums = sums + x
        store(weights, at, x)
        store(scores, at, x / exponential_noise(at, row.key_low, row.key_high))
    floor, total = np.float32(0), lane_sum(sums)
    if 0 < row.top_k < size:
        floor = _top_k_floor(weights, size, row.top_k)
        total = _tally(weights, size, floor)[0]
    floor = max(floor, row.min_p)
    # If the winner lies outside the nucleus, so does every token that is no likelier. Striking
    # those and looking again finds the winner within the nucleus, nearly always at once.
    while True:
        if floor > 0:
            for at in range(0, size, LANES):
                kept = where_at_least(load(weights, at), splat(floor), load(scores, at), splat(0))
                store(scores, at, kept)
        winner: int = _argmax(scores, size)
        floor = np.nextafter(read(weights, winner), np.float32(2))
        if row.top_p >= 1 or _tally(weights, size, floor)[0] < row.top_p * total:
            return winner


@kernel
def _report(raw: int, work: int, size: int, count: int, ids: Ints, logprobs: Floats) -> None:
    _copy_if_finite(raw, work, size)
    peak, sums = read(work, _argmax(work, size)), splat(0)
    for at in range(0, size, LANES):
        sums = sums + exp2((load(work, at) - splat(peak)) * splat(LOG2_E))
    log_total = np.log(np.float64(lane_sum(sums)))
    for rank in range(1, count + 1):
        ids[rank] = _argmax(work, size)
        store(work, ids[rank], -np.inf)
    for rank in range(count + 1):
        logprobs[rank] = read(raw, ids[rank]) - peak - log_total

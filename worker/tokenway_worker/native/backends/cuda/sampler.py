"""Sampling on the device, one program a row. `sampling.py` defines the result."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenway_worker.native.backends.cuda.launch import launch, to_device
from tokenway_worker.native.sampling import interface as sampling
from tokenway_worker.native.sampling.interface import MIX_ROUNDS, SampleBatch

_CHUNK = 8192
_ROW_WORDS = tl.constexpr(sampling.ROW.itemsize // 4)
(
    _TEMPERATURE,
    _TOP_P,
    _MIN_P,
    _TOP_K,
    _LOGPROBS,
    _FORCED,
    _MASK,
    _EDIT_START,
    _EDIT_END,
    _KEY_LOW,
    _KEY_HIGH,
) = (tl.constexpr(word) for word in range(sampling.ROW.itemsize // 4))
_SHIFT_1, _FACTOR_1, _SHIFT_2, _FACTOR_2 = (tl.constexpr(n) for pair in MIX_ROUNDS for n in pair)
_NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)
_INFINITY = tl.constexpr(float("inf"))
_HASH_UNIT = tl.constexpr(2.0**-32)
_BITS_OF_ONE = tl.constexpr(0x3F800000)


@triton.jit
def _edit_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    row = rows + tl.program_id(0) * _ROW_WORDS
    own, end = logits + tl.program_id(0).to(tl.int64) * SIZE, tl.load(row + _EDIT_END)
    for start in range(tl.load(row + _EDIT_START), end, 256):
        edit = start + tl.arange(0, 256)
        target, scale = (
            own + tl.load(ids + edit, edit < end, 0),
            tl.load(scales + edit, edit < end, 1),
        )
        logit = tl.load(target, edit < end, 0.0)
        scaled = tl.where(logit > 0, logit / scale, logit * scale)
        tl.store(target, scaled + tl.load(offsets + edit, edit < end, 0.0), edit < end)


@triton.jit
def _allowed(source: tl.tensor, token: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The logits of `token`, with minus infinity for those that cannot be chosen."""
    logits, mask, masked_tokens = source
    bits = tl.load(mask + token // 32, token < masked_tokens, -1)
    return tl.load(logits + token, (token < SIZE) & ((bits >> (token % 32)) & 1 == 1), -_INFINITY)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> _SHIFT_1)) * tl.full((), _FACTOR_1, tl.uint32)
    x = (x ^ (x >> _SHIFT_2)) * tl.full((), _FACTOR_2, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _noise(token: tl.tensor, row: tl.tensor) -> tl.tensor:
    low = tl.load(row + _KEY_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(row + _KEY_HIGH).to(tl.uint32, bitcast=True)
    hashed = _mix(_mix(token.to(tl.uint32) ^ low) + high)
    u = (hashed.to(tl.float32) + 0.5) * _HASH_UNIT
    rest = ((hashed ^ tl.full((), 0xFFFFFFFF, tl.uint32)).to(tl.float32) + 0.5) * _HASH_UNIT
    # Small noise decides the winner, so it comes from u itself, not from the rounded 1 - u.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return tl.where(u < 1 / 16, series, -tl.log(rest))


@triton.jit
def _best(values: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The greatest of the lanes' values, and the lowest token that has it."""
    peak = tl.max(values, 0)
    return peak, tl.min(tl.where(values == peak, tokens, SIZE), 0)


@triton.jit
def _tally(
    source: tl.tensor,
    peak: tl.tensor,
    heat: tl.tensor,
    floor: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The sum and the number of the weights whose bits reach `floor`."""
    mass, count = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.int32)
    for start in range(0, SIZE, CHUNK):
        weight = tl.exp((_allowed(source, start + tl.arange(0, CHUNK), SIZE) - peak) / heat)
        kept = weight.to(tl.int32, bitcast=True) >= floor
        mass += tl.where(kept, weight, 0.0)
        count += kept.to(tl.int32)
    return tl.sum(mass, 0), tl.sum(count, 0)


@triton.jit
def _draw(
    source: tl.tensor,
    row: tl.tensor,
    peak: tl.tensor,
    heat: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Floors are the bits of a weight, which order as the weights do."""
    top_k, top_p = tl.load(row + _TOP_K), tl.load(row + _TOP_P).to(tl.float32, bitcast=True)
    floor = tl.full((), 1, tl.int32)
    ceiling = tl.where((top_k > 0) & (top_k < SIZE), _BITS_OF_ONE + 1, floor)
    while ceiling - floor > 1:
        middle = floor + (ceiling - floor) // 2
        count = _tally(source, peak, heat, middle, SIZE, CHUNK)[1]
        floor = tl.where(count >= top_k, middle, floor)
        ceiling = tl.where(count <= top_k, middle, ceiling)
    nucleus = tl.zeros((), tl.float32)
    if top_p < 1:
        nucleus = top_p * _tally(source, peak, heat, floor, SIZE, CHUNK)[0]
    floor = tl.maximum(floor, tl.load(row + _MIN_P))
    winner, searching = tl.zeros((), tl.int32), tl.full((), 1, tl.int32)
    # If the winner lies outside the nucleus, so does every token that is no likelier.
    while searching > 0:
        scores, tokens = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.int32)
        weights = tl.zeros((CHUNK,), tl.int32)
        for start in range(0, SIZE, CHUNK):
            token = start + tl.arange(0, CHUNK)
            weight = tl.exp((_allowed(source, token, SIZE) - peak) / heat)
            score, bits = weight / _noise(token, row), weight.to(tl.int32, bitcast=True)
            better = (bits >= floor) & (score > scores)
            scores, tokens = tl.where(better, score, scores), tl.where(better, token, tokens)
            weights = tl.where(better, bits, weights)
        winner = _best(scores, tokens, SIZE)[1]
        floor = tl.max(tl.where(tokens == winner, weights, 0), 0) + 1
        searching = tl.zeros((), tl.int32)
        if top_p < 1:
            above = _tally(source, peak, heat, floor, SIZE, CHUNK)[0]
            searching = (above >= nucleus).to(tl.int32)
    return winner


@triton.jit
def _sample_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    chosen: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, own = rows + tl.program_id(0) * _ROW_WORDS, logits + tl.program_id(0).to(tl.int64) * SIZE
    mask = tl.load(row + _MASK)
    source = (own, masks + tl.maximum(mask, 0) * tl.cdiv(SIZE, 32), tl.where(mask < 0, 0, SIZE))
    peaks, tokens = tl.full((CHUNK,), -_INFINITY, tl.float32), tl.zeros((CHUNK,), tl.int32)
    faults = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, SIZE, CHUNK):
        token = start + tl.arange(0, CHUNK)
        faults |= tl.where(tl.abs(tl.load(own + token, token < SIZE, 0.0)) < _INFINITY, 0, 1)
        logit = _allowed(source, token, SIZE)
        peaks, tokens = tl.maximum(peaks, logit), tl.where(logit > peaks, token, tokens)
    peak, winner = _best(peaks, tokens, SIZE)
    heat = tl.load(row + _TEMPERATURE).to(tl.float32, bitcast=True)
    if tl.max(faults, 0) > 0:
        winner = tl.full((), _NOT_FINITE, tl.int32)
    elif tl.load(row + _FORCED) >= 0:
        winner = tl.load(row + _FORCED)
    elif (heat > 0) & (peak > -_INFINITY):
        winner = _draw(source, row, peak, heat, SIZE, CHUNK)
    tl.store(chosen + tl.program_id(0), winner)


@triton.jit(do_not_specialize=["width"])
def _logprob_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    chosen: tl.tensor,
    logprobs: tl.tensor,
    ids: tl.tensor,
    width: int,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    own, winner = logits + index.to(tl.int64) * SIZE, tl.load(chosen + index)
    alternatives = tl.load(rows + index * _ROW_WORDS + _LOGPROBS)
    if (alternatives >= 0) & (winner >= 0):
        logit, token = _next_best(own, _INFINITY, -1, SIZE, CHUNK)
        peak, mass = logit, tl.zeros((CHUNK,), tl.float32)
        for start in range(0, SIZE, CHUNK):
            lanes = start + tl.arange(0, CHUNK)
            mass += tl.exp(tl.load(own + lanes, lanes < SIZE, -_INFINITY) - peak)
        log_total = tl.log(tl.sum(mass, 0))
        tl.store(ids + index * width, winner)
        tl.store(logprobs + index * width, tl.load(own + winner) - peak - log_total)
        for rank in range(1, alternatives + 1):
            tl.store(ids + index * width + rank, token)
            tl.store(logprobs + index * width + rank, logit - peak - log_total)
            logit, token = _next_best(own, logit, token, SIZE, CHUNK)


@triton.jit
def _next_best(
    logits: tl.tensor,
    last: tl.tensor,
    last_token: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    peaks, tokens = tl.full((CHUNK,), -_INFINITY, tl.float32), tl.zeros((CHUNK,), tl.int32)
    for start in range(0, SIZE, CHUNK):
        token = start + tl.arange(0, CHUNK)
        logit = tl.load(logits + token, token < SIZE, -_INFINITY)
        better = ((logit < last) | ((logit == last) & (token > last_token))) & (logit > peaks)
        peaks, tokens = tl.where(better, logit, peaks), tl.where(better, token, tokens)
    return _best(peaks, tokens, SIZE)


def sample(logits: Tensor, batch: SampleBatch, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Write the tokens to `chosen`, and return the logprobs and their ids."""
    count, size = logits.shape
    sizes = {"SIZE": size, "CHUNK": min(_CHUNK, triton.next_power_of_2(size)), "num_warps": 16}
    rows = to_device(torch.from_numpy(batch.rows.view(np.int32)))
    masks = to_device(torch.from_numpy(batch.masks)) if len(batch.masks) else rows
    edited = logits
    if len(batch.edit_ids):
        edited = logits.clone() if batch.logprob_width else logits
        edits = (batch.edit_ids, batch.edit_scales, batch.edit_offsets)
        on_device = [to_device(torch.from_numpy(part)) for part in edits]
        launch(_edit_kernel, (count,), edited, rows, *on_device, SIZE=size)
    launch(_sample_kernel, (count,), edited, rows, masks, chosen, **sizes)
    logprobs = logits.new_zeros(count, batch.logprob_width)
    ids = chosen.new_zeros(count, batch.logprob_width)
    if batch.logprob_width:
        arguments = (logits, rows, chosen, logprobs, ids, batch.logprob_width)
        launch(_logprob_kernel, (count,), *arguments, **sizes)
    return logprobs, ids

"""The native engine's real steps, with scheduling and sampling, on random weights."""

import functools
import random
import time
from pathlib import Path

import structlog
from structlog.typing import EventDict, WrappedLogger

from benchmarks.gpu.plan import Decode, Plan, Prefill
from benchmarks.gpu.results import INVARIANT, NOT_INVARIANT, editing, record
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_worker.native.backends.cuda.runner import CudaRunner
from tokenway_worker.native.models.decoder import Decoder
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.runner.stepper import Stepper, calm_garbage_collector
from tokenway_worker.native.sampling.request import Request
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.scheduling.scheduler import Scheduler
from tokenway_worker.native.startup.self_check import check_kernels
from tokenway_worker.native.weights.sources import RandomWeights

BLOCK_SIZE = 16
_SPARE_TOKENS = 16
"""What a sequence decodes beside the timed steps, while the others' prompts are computed."""
_PREFILL_REPEATS = 3


def measure_engine(plan: Plan, path: Path, invariant: bool) -> None:
    structlog.configure(processors=[functools.partial(_keep_log, path)])
    stepper = _start(plan, invariant)
    contender = INVARIANT if invariant else NOT_INVARIANT
    for decode in plan.decodes:
        record(path, decode, contender, _decode_seconds(stepper, decode, plan.steps))
    for prefill in plan.prefills:
        times = [_prefill_seconds(stepper, prefill) for _ in range(_PREFILL_REPEATS)]
        record(path, prefill, contender, min(times))
    if invariant:
        crowd = max(plan.decodes)
        if _first_answer(stepper, crowd) != _first_answer(stepper, crowd._replace(sequences=1)):
            raise RuntimeError(f"a request's logprobs alone differ from those in {crowd}")


def _keep_log(path: Path, _logger: WrappedLogger, level: str, event: EventDict) -> str:
    with editing(path) as results:
        results.log.append({"level": level, **event})
    if level == "debug":
        raise structlog.DropEvent
    return ", ".join(map(str, event.values()))


def _start(plan: Plan, invariant: bool) -> Stepper:
    """As a worker starts, with its check of the kernels."""
    extra = plan.steps + _SPARE_TOKENS
    longest = max(decode.context for decode in plan.decodes)
    longest = max(longest, *(prefill.tokens for prefill in plan.prefills)) + extra
    sequences = max(plan.decodes).sequences
    layout = Layout(plan.spec, plan.dtype, BLOCK_SIZE, longest, plan.max_tokens, sequences)
    make_runner = functools.partial(CudaRunner, invariant=invariant)
    check_kernels(make_runner, layout, plan.device)
    runner = make_runner(layout)
    runner.load(functools.partial(Decoder, layout, RandomWeights(plan.device)))
    needs = [each.sequences * layout.blocks_for(each.context + extra) for each in plan.decodes]
    blocks = max(layout.blocks_for(longest), *needs)
    runner.allocate(blocks)
    calm_garbage_collector()
    limits = SchedulerLimits(sequences, plan.max_tokens, BLOCK_SIZE, prefix_caching=False)
    return Stepper(Scheduler(BlockPool(blocks), limits), runner, overlap=True)


def add_requests(
    stepper: Stepper, decode: Decode, tokens: int, logprobs: int | None = None
) -> None:
    """Random prompts, sampled at temperature 1. Request 0 is the same in any number of them."""
    vocabulary = range(stepper.runner.layout.spec.vocab_size)
    for number in range(decode.sequences):
        ids = random.Random(number).choices(vocabulary, k=decode.context)
        job = link.Job(
            prompt_ids=ids, max_tokens=tokens, sampling=NEUTRAL_SAMPLING, logprobs=logprobs
        )
        job.sampling.seed = number
        stepper.add(Request(number, job))


def _finish(stepper: Stepper) -> None:
    while stepper.has_work:
        stepper.step()


def _decode_seconds(stepper: Stepper, decode: Decode, steps: int) -> float:
    add_requests(stepper, decode, steps + _SPARE_TOKENS)
    while len(stepper.step().tokens) < decode.sequences:
        if not stepper.has_work:
            raise RuntimeError(f"the sequences of {decode} never decoded together")
    # Each call returns when the step before its own has ended, so the card's pace is measured.
    began = time.perf_counter()
    tokens = sum(len(stepper.step().tokens) for _ in range(steps))
    seconds = time.perf_counter() - began
    if tokens != steps * decode.sequences:
        raise RuntimeError(f"some sequences of {decode} ended early")
    for number in range(decode.sequences):
        stepper.cancel(number)
    _finish(stepper)
    return seconds / steps


def _prefill_seconds(stepper: Stepper, prefill: Prefill) -> float:
    add_requests(stepper, Decode(1, prefill.tokens), tokens=1)
    began = time.perf_counter()
    _finish(stepper)
    return time.perf_counter() - began


def _first_answer(stepper: Stepper, decode: Decode) -> list[object]:
    add_requests(stepper, decode, tokens=4, logprobs=2)
    answer: list[object] = []
    while stepper.has_work:
        tokens = stepper.step().tokens
        answer += [
            tokens.logprobs[row] for row, number in enumerate(tokens.request_ids) if number == 0
        ]
    return answer

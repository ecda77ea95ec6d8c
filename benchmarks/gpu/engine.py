"""The native engine's real steps, with scheduling and sampling, on random weights."""

import functools
import random
import time
from pathlib import Path

import structlog
from structlog.typing import EventDict, WrappedLogger

from benchmarks.gpu.plan import Decode, Plan, Prefill, Setting
from benchmarks.gpu.results import editing, record
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_common.service.garbage_collector import calm_garbage_collector
from tokenway_worker.native.adapters.weights import random_weights
from tokenway_worker.native.backends.cuda.runner import CudaRunner
from tokenway_worker.native.backends.interface import Runner
from tokenway_worker.native.models.decoder import DecoderBuilder
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.runner.stepper import Stepper
from tokenway_worker.native.sampling.request import Request
from tokenway_worker.native.scheduling.hybrid_scheduler import make_scheduler
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.startup.self_check import check_kernels
from tokenway_worker.native.weights.sources import RandomWeights

BLOCK_SIZE = 16
_SPARE_TOKENS = 16
"""What a sequence decodes beside the timed steps, while the others' prompts are computed."""
_PREFILL_REPEATS = 3


def measure_engine(plan: Plan, path: Path, setting: Setting) -> None:
    structlog.configure(processors=[functools.partial(_keep_log, path)])
    stepper = _start(plan, setting)
    slots = setting.adapters.slots if setting.adapters else 0
    for decode in plan.decodes:
        record(path, decode, setting.name, _decode_seconds(stepper, decode, plan.steps, slots))
    for prefill in plan.prefills:
        times = [_prefill_seconds(stepper, prefill, slots) for _ in range(_PREFILL_REPEATS)]
        record(path, prefill, setting.name, min(times))
    if setting.invariant:
        crowd = max(plan.decodes)
        alone = crowd._replace(sequences=1)
        if first_answer(stepper, crowd, slots) != first_answer(stepper, alone, slots):
            raise RuntimeError(f"a request's logprobs alone differ from those in {crowd}")


def _keep_log(path: Path, _logger: WrappedLogger, level: str, event: EventDict) -> str:
    with editing(path) as results:
        results.log.append({"level": level, **event})
    if level == "debug":
        raise structlog.DropEvent
    return ", ".join(map(str, event.values()))


def _start(plan: Plan, setting: Setting) -> Stepper:
    """Load the model as a worker does, after its check of the kernels."""
    layout = layout_for(plan, setting)
    make_runner = functools.partial(CudaRunner, invariant=setting.invariant)
    check_kernels(make_runner, layout, plan.device, setting.adapters)
    runner = make_runner(layout)
    builder = load(runner, plan, setting)
    if setting.adapters:
        adapter = random_weights(layout.spec, setting.adapters.max_rank, layout.dtype)
        for slot in range(setting.adapters.slots):
            builder.write_adapter(slot, adapter)
    calm_garbage_collector()
    return stepper_for(runner, plan)


def layout_for(plan: Plan, setting: Setting) -> Layout:
    spec = setting.applied_to(plan.spec)
    prompts = [each.context for each in plan.decodes] + [each.tokens for each in plan.prefills]
    longest = max(prompts) + plan.steps + _SPARE_TOKENS
    sequences = max(plan.decodes).sequences
    return Layout(
        spec, plan.dtype, BLOCK_SIZE, longest, plan.max_tokens, sequences, setting.has_fp8_kv
    )


def load(runner: Runner, plan: Plan, setting: Setting) -> DecoderBuilder:
    builder = DecoderBuilder(runner.layout, RandomWeights(plan.device), setting.adapters)
    runner.load(builder)
    runner.allocate(_pool_blocks(runner.layout, plan))
    return builder


def stepper_for(runner: Runner, plan: Plan) -> Stepper:
    layout = runner.layout
    blocks = _pool_blocks(layout, plan)
    limits = SchedulerLimits(
        layout.max_sequences,
        plan.max_tokens,
        BLOCK_SIZE,
        prefix_caching=False,
        state_slots=_state_slots(layout, blocks),
    )
    return Stepper(make_scheduler(blocks, limits), runner, overlap=True)


def _pool_blocks(layout: Layout, plan: Plan) -> int:
    """Enough for each workload, and for a recurrent state for every sequence."""
    extra = plan.steps + _SPARE_TOKENS
    needs = [each.sequences * layout.blocks_for(each.context + extra) for each in plan.decodes]
    blocks = max(layout.blocks_for(layout.max_length), *needs)
    # The pool of states grows with the KV pool.
    while 0 < _state_slots(layout, blocks) < layout.max_sequences:
        blocks += layout.max_sequences
    return blocks


def _state_slots(layout: Layout, blocks: int) -> int:
    return layout.state_pool_shape(blocks)[0]


def add_requests(
    stepper: Stepper, decode: Decode, tokens: int, slots: int = 0, logprobs: int | None = None
) -> None:
    """Add random prompts, sampled at temperature 1. Request 0 is the same in any number of them.

    They take the first `slots` adapters in turn.
    """
    vocabulary = range(stepper.runner.layout.spec.vocab_size)
    for number in range(decode.sequences):
        ids = random.Random(number).choices(vocabulary, k=decode.context)
        job = link.Job(
            prompt_ids=ids, max_tokens=tokens, sampling=NEUTRAL_SAMPLING, logprobs=logprobs
        )
        job.sampling.seed = number
        request = Request(number, job)
        if slots:
            request.adapter_slot = number % slots
        stepper.add(request)


def _finish(stepper: Stepper) -> None:
    while stepper.has_work:
        stepper.step()


def _decode_seconds(stepper: Stepper, decode: Decode, steps: int, slots: int) -> float:
    add_requests(stepper, decode, steps + _SPARE_TOKENS, slots)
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


def _prefill_seconds(stepper: Stepper, prefill: Prefill, slots: int) -> float:
    add_requests(stepper, Decode(1, prefill.tokens), tokens=1, slots=slots)
    began = time.perf_counter()
    _finish(stepper)
    return time.perf_counter() - began


def first_answer(stepper: Stepper, decode: Decode, slots: int = 0) -> list[object]:
    """The logprobs of request 0."""
    add_requests(stepper, decode, tokens=4, slots=slots, logprobs=2)
    answer: list[object] = []
    while stepper.has_work:
        tokens = stepper.step().tokens
        answer += [
            tokens.logprobs[row] for row, number in enumerate(tokens.request_ids) if number == 0
        ]
    return answer

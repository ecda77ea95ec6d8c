"""What a step of the native engine costs beside the model."""

import gc
import random
import statistics
import time
from collections.abc import Callable
from typing import cast

import numpy as np
import torch

from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_common.service.garbage_collector import calm_garbage_collector
from tokenway_tools.tables import print_table
from tokenway_worker.native.arrays import Ints
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.backends.interface import Runner
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.spec import ModelSpec
from tokenway_worker.native.runner.stepper import Stepper
from tokenway_worker.native.sampling.interface import SampleBatch, Sampled
from tokenway_worker.native.sampling.request import Request
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.scheduling.scheduler import Scheduler
from tokenway_worker.native.speculation.settings import draft_rows
from tokenway_worker.native.startup.speculation import make_speculator

_VOCAB_SIZE = 49152
_BLOCK_SIZE = 16
_ANSWER_TOKENS = 200
_SIZES = ((256, 500), (256, 5000), (2560, 500))


class _NoDevice:
    """Computes nothing, so that the time of a step is all the engine's own."""

    layout = Layout(
        ModelSpec(_VOCAB_SIZE, 2, heads=1, kv_heads=1, head_dim=2, max_positions=2**17, layers=()),
        torch.float32,
        _BLOCK_SIZE,
        max_length=2**17,
        max_tokens=2**22,
        max_sequences=2560,
    )

    def forward(self, batch: Batch) -> None:
        """Building the batch is the last of the engine's part."""

    def logits(self, rows: Ints) -> Ints:
        return rows

    def sample(self, rows: Ints, batch: SampleBatch) -> Callable[[], Sampled]:
        return lambda: Sampled(rows % _VOCAB_SIZE, np.zeros(0, np.float32), rows)


def step_milliseconds(sequences: int, prompt: int) -> list[float]:
    """Of planning, building the batch and the sampler's input, and committing, by default."""
    options = EngineOptions()
    max_tokens = _NoDevice.layout.max_tokens
    limits = SchedulerLimits(
        sequences, max_tokens, _BLOCK_SIZE, draft_rows=draft_rows(options, "cuda")
    )
    pool = BlockPool(sequences * limits.most_blocks(prompt + _BLOCK_SIZE + _ANSWER_TOKENS))
    scheduler = Scheduler(pool, limits)
    speculator = make_speculator(options.speculative_config, scheduler)
    stepper = Stepper(scheduler, cast(Runner, _NoDevice()), overlap=True, speculator=speculator)
    gc.freeze()  # As a worker does after loading.
    calm_garbage_collector()
    for number in range(sequences):
        # Lengths differ, so that the sequences do not all fill a block in the same step.
        ids = random.choices(range(_VOCAB_SIZE), k=prompt + number % _BLOCK_SIZE)
        job = link.Job(prompt_ids=ids, max_tokens=_ANSWER_TOKENS, sampling=NEUTRAL_SAMPLING)
        stepper.add(Request(number, job))
    times = []
    while stepper.has_work:
        began = time.perf_counter()
        stepper.step()
        times.append(1000 * (time.perf_counter() - began))
    return times[2:-_BLOCK_SIZE]  # Without the prompts and the endings.


def main() -> None:
    rows = []
    for sequences, prompt in _SIZES:
        times = step_milliseconds(sequences, prompt)
        median = statistics.median(times)
        rows.append((sequences, prompt, f"{median:.2f}", f"{statistics.mean(times):.2f}"))
    print_table(("Sequences", "Prompt tokens", "Median ms a step", "Mean"), rows)


if __name__ == "__main__":
    main()

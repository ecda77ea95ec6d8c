"""What a step of the native engine costs beside the model."""

import gc
import random
import statistics
import time
from typing import Any

import numpy as np
import torch

from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_tools.tables import print_table
from tokenway_worker.native.arrays import Ints
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.spec import ModelSpec
from tokenway_worker.native.runner.stepper import Stepper
from tokenway_worker.native.sampling.interface import SampleBatch, Sampled
from tokenway_worker.native.sampling.request import Request
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.scheduler import Scheduler, SchedulerLimits


class _NoBackend:
    layout = Layout(ModelSpec(49152, 1, 1, 1, 2, 1, ()), torch.float32, 16, 2**17, 2**20, 2560)

    def forward(self, _batch: object) -> None:
        """The time of a step is then all the engine's own."""

    def logits(self, rows: Ints) -> Ints:
        return rows

    def sample(self, rows: Ints, _batch: SampleBatch) -> Any:
        return lambda: Sampled(rows % 49152, np.zeros(0, np.float32), rows)


def _step_ms(sequences: int, prompt: int) -> float:
    """Planning, building the batch and the sampler's input, and committing."""
    scheduler = Scheduler(
        BlockPool(sequences * (prompt // 16 + 20)), SchedulerLimits(sequences, 2**22, 16)
    )
    stepper, times = Stepper(scheduler, _NoBackend(), overlap=True), []  # type: ignore[arg-type]
    for number in range(sequences):
        ids = random.choices(range(49152), k=prompt + number % 16)
        stepper.add(
            Request(number, link.Job(prompt_ids=ids, max_tokens=200, sampling=NEUTRAL_SAMPLING))
        )
    gc.freeze()  # As a worker does after loading.
    while stepper.has_work:
        began = time.perf_counter()
        stepper.step()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    sizes = ((256, 500), (256, 5000), (2560, 500))
    rows = [(*size, f"{_step_ms(*size):.2f}") for size in sizes]
    print_table(("Sequences", "Prompt tokens", "Milliseconds a step"), rows)

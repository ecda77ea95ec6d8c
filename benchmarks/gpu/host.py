"""The host's work for a step on a GPU, and how long a card would wait for it. It needs no GPU.

The real scheduler and the real CUDA runner drive a scripted card, on which each step takes 5 ms.
The driver's own time, for three graph launches and four copies, is not included.
"""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks.gpu.engine import BLOCK_SIZE, add_requests
from benchmarks.gpu.plan import SHAPES, Decode
from tokenway_common.service.garbage_collector import calm_garbage_collector
from tokenway_tools.tables import print_table
from tokenway_worker.native.backends.cuda.cards.interface import Card, Work
from tokenway_worker.native.backends.cuda.runner import CudaRunner
from tokenway_worker.native.backends.cuda.tuning.forms import FixedForms
from tokenway_worker.native.models.decoder import Decoder
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.runner.stepper import Stepper
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.scheduling.scheduler import Scheduler
from tokenway_worker.native.weights.sources import RandomWeights

_WORKLOADS = (Decode(1, 500), Decode(256, 500), Decode(256, 4000))
_STEPS = 160
_STAGE_SECONDS = (0.0045, 0.0004, 0.0001)
"""Of the layers, the head and the sampler, which are captured in that order."""


class _ScriptedCard(Card):
    """Computes nothing, and keeps the clock of a card that runs its queue in order."""

    device = torch.device("cpu")
    multiprocessors = 132

    def __init__(self) -> None:
        self._stage_seconds = iter(_STAGE_SECONDS)
        self._busy_until = 0.0
        self.idle_seconds = 0.0
        self.awaited_seconds = 0.0

    def launch(self, *arguments: object, **constants: object) -> None:
        """Only prompts are launched outside a graph, and they are not timed."""

    def capture(self, works: Sequence[Work]) -> list[Work]:
        return [functools.partial(self._queue, next(self._stage_seconds))] * len(works)

    def seconds(self, work: Work) -> float:
        raise NotImplementedError

    def fence(self) -> Callable[[], None]:
        return functools.partial(self._wait_until, self._busy_until)

    def _queue(self, seconds: float) -> None:
        now = time.perf_counter()
        self.idle_seconds += max(0, now - self._busy_until)
        self._busy_until = max(now, self._busy_until) + seconds

    def _wait_until(self, moment: float) -> None:
        began = time.perf_counter()
        while time.perf_counter() < moment:  # CUDA's wait for an event spins too.
            pass
        self.awaited_seconds += time.perf_counter() - began


def _start(card: Card, decode: Decode) -> Stepper:
    length = decode.context + 2 * _STEPS
    layout = Layout(SHAPES["toy"], torch.bfloat16, BLOCK_SIZE, length, 8192, decode.sequences)
    runner = CudaRunner(layout, forms=FixedForms(card, graphs=True))
    runner.load(functools.partial(Decoder, layout, RandomWeights()))
    blocks = decode.sequences * layout.blocks_for(length)
    runner.allocate(blocks)
    limits = SchedulerLimits(decode.sequences, layout.max_tokens, BLOCK_SIZE)
    return Stepper(Scheduler(BlockPool(blocks), limits), runner, overlap=True)


def measure(decode: Decode, steps: int = _STEPS) -> tuple[list[float], float]:
    """The host's milliseconds for each step, and the share of the time that the card was idle."""
    card = _ScriptedCard()
    stepper = _start(card, decode)
    add_requests(stepper, decode, tokens=2 * _STEPS)
    while len(stepper.step().tokens) < decode.sequences:
        pass
    card.idle_seconds = 0.0
    first = time.perf_counter()
    times = []
    for _ in range(steps):
        card.awaited_seconds = 0.0
        began = time.perf_counter()
        tokens = stepper.step().tokens
        times.append(1000 * (time.perf_counter() - began - card.awaited_seconds))
        assert len(tokens) == decode.sequences
    return times, card.idle_seconds / (time.perf_counter() - first)


def main() -> None:
    torch.set_num_threads(1)  # The copies stand for transfers, which would take no core at all.
    gc.freeze()  # As a worker does after loading.
    calm_garbage_collector()
    rows = []
    for decode in _WORKLOADS:
        times, idle_share = measure(decode)
        figures = [f"{figure(times):.2f}" for figure in (statistics.median, statistics.mean, max)]
        rows.append((decode.sequences, decode.context, *figures, f"{idle_share:.1%}"))
    gc.unfreeze()  # Triton would report its frozen objects as leaks at exit.
    headers = ("Sequences", "Prompt tokens", "Host's median ms a step", "Mean", "Most", "Card idle")
    print_table(headers, rows)


if __name__ == "__main__":
    main()

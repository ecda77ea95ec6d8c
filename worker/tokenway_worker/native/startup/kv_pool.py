"""Warming a backend up, and giving it as large a KV pool as the options allow."""

import numpy as np
import torch

from tokenway.errors import ConfigError
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.service import machine
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.backends.interface import Runner
from tokenway_worker.native.sampling.request import sample_batch
from tokenway_worker.native.scheduling.sequence import Span, placed_sequence
from tokenway_worker.native.startup.self_check import varied_requests

_CPU_POOL_BYTES = 2**30


def prepare_pool(runner: Runner, options: EngineOptions, device: str) -> int:
    """Returns the number of blocks."""
    layout = runner.layout
    if device == "cuda":
        room = _measure_gpu_room(runner, options.gpu_memory_utilization)
        default_bytes, most_bytes = room, torch.cuda.mem_get_info()[0]
    else:
        most_bytes = machine.memory_limit()
        default_bytes = min(_CPU_POOL_BYTES, most_bytes // 4)
    pool_bytes = options.kv_cache_memory_bytes or default_bytes
    blocks = options.num_gpu_blocks_override or pool_bytes // layout.block_bytes
    if blocks < 1:
        name = (
            "kv_cache_memory_bytes" if options.kv_cache_memory_bytes else "gpu_memory_utilization"
        )
        raise ConfigError(f"{name} leaves no room for one KV block of {layout.block_bytes} bytes")
    if blocks * layout.block_bytes > most_bytes:
        raise ConfigError(
            f"a KV pool of {blocks * layout.block_bytes} bytes does not fit in the {most_bytes} "
            "available; lower kv_cache_memory_bytes or num_gpu_blocks_override"
        )
    runner.allocate(blocks)
    # On a CPU one step touches every weight. On a GPU each size may select other kernels.
    _exercise(runner, layout.max_tokens if device == "cuda" else 1)
    return blocks


def _measure_gpu_room(runner: Runner, share: float) -> int:
    """The bytes that remain of our share after the largest step, the graphs and the weights."""
    runner.allocate(1)
    torch.cuda.empty_cache()
    _exercise(runner, runner.layout.max_tokens)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    margin = 2**29  # The CUDA context and loaded kernels, which torch does not count.
    room = min(int(total * share) - torch.cuda.memory_reserved(), free) - margin
    torch.cuda.empty_cache()
    return room


def _exercise(runner: Runner, max_rows: int) -> None:
    """Run steps of every size class. They all use block 0, and their results mean nothing."""
    layout = runner.layout
    table = [0] * layout.blocks_for(layout.max_length)
    sequence = placed_sequence([0] * layout.max_length, [table] * len(layout.kv.windows))
    rows = max_rows
    while rows:
        lengths = [min(layout.max_length, rows - at) for at in range(0, rows, layout.max_length)]
        runner.forward(Batch.of([Span(sequence, 0, length) for length in lengths]))
        count = min(rows, layout.max_sequences)
        batch = sample_batch(varied_requests(count), layout.spec.vocab_size)
        runner.sample(runner.logits(np.arange(count, dtype=np.int32)), batch)()
        rows //= 2

"""Refusing a model that cannot fit, and sizing the KV pool from the room that is left."""

import contextlib
import ctypes

import torch
from rich.filesize import decimal

from tokenway.errors import ConfigError
from tokenway_common.service import machine
from tokenway_worker.native.backends.interface import Runner
from tokenway_worker.native.parallel.collective import Collective, gather_numbers
from tokenway_worker.native.startup.devices import Backend
from tokenway_worker.native.startup.plan import ServingPlan
from tokenway_worker.native.startup.warm_up import warm_up

_UNCOUNTED_GPU_BYTES = 2**29
"""The CUDA context and the loaded kernels, which torch does not count."""


def require_room(plan: ServingPlan, backend: Backend) -> None:
    device = backend.torch_device
    weights = plan.weight_bytes
    if plan.dtype == "bfloat16":
        weights -= round(plan.float_weight_bytes * (1 - backend.bfloat16_share))
    weights *= plan.ranks_per_device
    pool = plan.ranks_per_device * (plan.pool_bytes or plan.bytes_for(1))
    working = plan.ranks_per_device * plan.working_bytes
    room = _room(plan, device)
    if weights + working + pool <= room:
        return
    raise ConfigError(
        f"the model needs {decimal(weights + working + pool)} of memory, but "
        f"{decimal(room)} is available on {device}: {decimal(weights)} of weights, "
        f"{decimal(pool)} of KV pool and {decimal(working)} to work in. "
        + _advice(plan, weights_fit=weights < room)
    )


def allocate_pool(
    runner: Runner, plan: ServingPlan, device: str, collective: Collective | None = None
) -> int:
    """Make and warm the KV pool. Returns its number of blocks, which is the same on all ranks."""
    pool_bytes = plan.pool_bytes or _measure_gpu_room(runner, plan)
    blocks = plan.blocks_in(pool_bytes)
    if collective:
        blocks = min(gather_numbers(collective, blocks))
    plan.limits_for(blocks)  # Refuses a pool that is too small.
    runner.allocate(blocks)
    # On a CPU one step touches every weight. On a GPU each size may select other kernels.
    warm_up(runner, plan.limits.max_tokens if device == "cuda" else 1, plan.options.enable_lora)
    return blocks


def return_freed_memory() -> None:
    """Give the buffers that loading has freed back to the system. glibc would keep them."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _room(plan: ServingPlan, device: str) -> int:
    if device == "cpu":
        return machine.available_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    if plan.pool_bytes:
        return free
    return min(free, int(total * plan.options.gpu_memory_utilization))


def _advice(plan: ServingPlan, weights_fit: bool) -> str:
    if weights_fit:
        verb = "Lower" if plan.pool_bytes else "Raise"
        return f"{verb} {plan.pool_option}, or lower max_num_batched_tokens or max_model_len"
    remedies = []
    if plan.spec.quantization is None:
        if plan.dtype == "float32":
            remedies.append("set dtype to bfloat16, which halves the weights")
        remedies.append("set quantization to int8 or int4")
    if plan.device == "cuda":
        remedies.append("raise tensor_parallel_size")
    remedies.append("choose a smaller model")
    return ", or ".join(remedies).capitalize()


def _measure_gpu_room(runner: Runner, plan: ServingPlan) -> int:
    """The bytes that remain of our share after the largest step, the graphs and the weights."""
    share = plan.options.gpu_memory_utilization
    runner.allocate(1)
    torch.cuda.empty_cache()
    warm_up(runner, runner.layout.max_tokens, plan.options.enable_lora)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    room = min(int(total * share) - torch.cuda.memory_reserved(), free) - _UNCOUNTED_GPU_BYTES
    torch.cuda.empty_cache()
    return room

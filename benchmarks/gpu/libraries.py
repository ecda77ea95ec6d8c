"""The yardsticks: the card's ceilings, and a step's products and attention in torch's libraries.

The norms, RoPE, the gate and sampling are left out, and keys lie in one piece. So this is less work
than any engine that is built on cuBLAS and FlashAttention has to do.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.ceilings import Ceilings
from benchmarks.gpu.plan import Plan
from benchmarks.gpu.results import LIBRARIES, LIMIT, editing, record

_REPEATS = 5


def measure_ceilings(plan: Plan, path: Path) -> None:
    ceilings = Ceilings.measure(plan.device)
    with editing(path) as results:
        results.ceilings = ceilings
    for decode in plan.decodes:
        seconds = ceilings.step_seconds(plan.spec, decode.sequences, plan.mean_context(decode))
        record(path, decode, LIMIT, seconds)
    for prefill in plan.prefills:
        # A request for one token is its prompt and, by this reckoning, one decode step.
        request = 1 / ceilings.tokens_per_second(plan.spec, 1, prefill.tokens, output=1)
        decode_step = ceilings.step_seconds(plan.spec, 1, prefill.tokens)
        record(path, prefill, LIMIT, max(request - decode_step, decode_step))


def measure_libraries(plan: Plan, path: Path) -> None:
    model = _Model(plan)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for decode in plan.decodes:
            step = model.step(decode.sequences, 1, plan.mean_context(decode))
            record(path, decode, LIBRARIES, _seconds(step, plan.device))
        for prefill in plan.prefills:
            step = model.step(1, prefill.tokens, prefill.tokens)
            record(path, prefill, LIBRARIES, _seconds(step, plan.device))


class _Model:
    def __init__(self, plan: Plan) -> None:
        spec = plan.spec
        self._spec = spec
        self._random: Callable[..., Tensor] = functools.partial(
            torch.randn, dtype=plan.dtype, device=plan.device
        )
        width = spec.layers[0].mlp.width
        sizes = [
            (spec.qkv_width, spec.hidden_size),
            (spec.hidden_size, spec.query_width),
            (2 * width, spec.hidden_size),
            (spec.hidden_size, width),
        ]
        self._layers = [[self._random(size) for size in sizes] for _ in spec.layers]
        self._head = self._random(spec.vocab_size, spec.hidden_size)

    def step(self, sequences: int, rows_each: int, context: int) -> Callable[[], None]:
        spec = self._spec
        depths = {weight.shape[1] for weight in self._layers[0]}
        inputs = {depth: self._random(sequences * rows_each, depth) for depth in depths}
        q = self._random(sequences, rows_each, spec.heads, spec.head_dim).transpose(1, 2)
        cache = self._random(len(spec.layers), 2, sequences, spec.kv_heads, context, spec.head_dim)
        is_prefill = rows_each > 1

        def run() -> None:
            for weights, (k, v) in zip(self._layers, cache, strict=True):
                for weight in weights:
                    functional.linear(inputs[weight.shape[1]], weight)
                functional.scaled_dot_product_attention(
                    q, k, v, is_causal=is_prefill, enable_gqa=True
                )
            functional.linear(inputs[spec.hidden_size][:sequences], self._head)

        return run


def _seconds(step: Callable[[], None], device: str) -> float:
    """The best of a few runs. On a card they replay a graph, so the host's time does not count."""
    step()
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    synchronize = torch.get_device_module(device).synchronize
    times = []
    for _ in range(_REPEATS):
        synchronize()
        began = time.perf_counter()
        step()
        synchronize()
        times.append(time.perf_counter() - began)
    return min(times)

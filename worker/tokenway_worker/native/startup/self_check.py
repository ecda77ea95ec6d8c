"""Before serving, show on this very device that the kernels compute what the reference does."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch

from tokenway.errors import ServiceError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.backends.interface import Runner
from tokenway_worker.native.backends.reference import sampler
from tokenway_worker.native.backends.reference.runner import ReferenceRunner
from tokenway_worker.native.models.decoder import Decoder
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.sampling.request import Request, sample_batch
from tokenway_worker.native.scheduling.sequence import Span, placed_sequence
from tokenway_worker.native.weights.sources import RandomWeights

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}
_ROWS = 4
_AVOID = 'set "kernels": "reference" to serve without them'


def check_kernels(make_backend: Callable[[Layout], Runner], served: Layout, device: str) -> None:
    """Runs one layer with random weights: in one prefill, and then its last tokens one by one."""
    shape = dataclasses.replace(served.spec, layers=served.spec.layers[:1], vocab_size=500)
    length = 600
    if device == "cpu":
        # These kernels are the same code at any width, and start-up time matters.
        layer = shape.layers[0]
        layer = dataclasses.replace(layer, mlp=dataclasses.replace(layer.mlp, width=112))
        shape = dataclasses.replace(shape, hidden_size=80, layers=(layer,))
        length = 70
    layout = Layout(shape, served.dtype, served.block_size, length, length, _ROWS)
    backend = make_backend(layout)
    oracle = ReferenceRunner(dataclasses.replace(layout, dtype=torch.float32), device)
    for each in (backend, oracle):
        each.load(functools.partial(Decoder, each.layout, RandomWeights(device)))
        each.allocate(layout.blocks_for(length))
    tokens = [7 * n % shape.vocab_size for n in range(length)]
    sequence = placed_sequence(tokens, [reversed(range(layout.blocks_for(length)))])

    def last_logits(on: Runner, start: int, end: int, rows: int) -> torch.Tensor:
        on.forward(Batch.of([Span(sequence, start, end)]))
        return on.logits(np.arange(end - start - rows, end - start, dtype=np.int32))

    try:
        expected = last_logits(oracle, 0, length, _ROWS)
        prefilled = last_logits(backend, 0, length, _ROWS).clone()
        positions = range(length - _ROWS, length)
        decoded = torch.cat([last_logits(backend, at, at + 1, 1).clone() for at in positions])
        for logits in (prefilled, decoded):
            error = float((logits - expected).norm() / expected.norm())
            if not error < _TOLERANCES[served.dtype]:
                raise ServiceError(f"the kernels are {error:.1%} off on this device; {_AVOID}")
        if backend.is_invariant and not torch.equal(prefilled, decoded):
            raise ServiceError(
                "the kernels are not batch-invariant on this device; set batch_invariant to false"
            )
        _check_sampler(backend, last_logits(backend, 0, length, _ROWS))
    finally:
        backend.close()


def varied_requests(count: int) -> list[Request]:
    """Requests that between them take every path of a sampler."""
    settings = (
        pb.Sampling(temperature=0),
        pb.Sampling(top_p=0.5, presence_penalty=1),
        pb.Sampling(top_k=5, min_p=0.1, repetition_penalty=2),
        pb.Sampling(temperature=2, logit_bias={0: 1}),
    )
    requests = []
    for index in range(count):
        job = link.Job(prompt_ids=[0], max_tokens=2, min_tokens=index % 2, logprobs=1)
        job.sampling.MergeFrom(NEUTRAL_SAMPLING)
        job.sampling.MergeFrom(settings[index % len(settings)])
        requests.append(Request(index, job))
    return requests


def _check_sampler(backend: Runner, logits: torch.Tensor) -> None:
    batch = sample_batch(varied_requests(len(logits)), logits.shape[1])
    expected = sampler.sample(logits.cpu().clone(), batch)
    sampled = backend.sample(logits, batch)()
    same_ids = np.array_equal(sampled.logprob_ids, expected.logprob_ids)
    if not (same_ids and np.allclose(sampled.logprobs, expected.logprobs, atol=1e-3)):
        raise ServiceError(f"the sampling kernels give wrong tokens on this device; {_AVOID}")

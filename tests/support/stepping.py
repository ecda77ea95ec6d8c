"""Driving the native engine step by step, with no service around it."""

import dataclasses
import os
import random

import numpy as np
import pytest
import torch

from tests.support.checkpoints import VOCAB_SIZE
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import NEUTRAL_SAMPLING
from tokenway_worker.checkpoint.files import read_model_config
from tokenway_worker.native.backends.interface import Layout
from tokenway_worker.native.backends.reference import ReferenceBackend
from tokenway_worker.native.models.architecture import read_architecture
from tokenway_worker.native.models.decoder import Transformer
from tokenway_worker.native.runner.batch import Batch
from tokenway_worker.native.runner.stepper import Stepper
from tokenway_worker.native.sampling.request import Request
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.scheduler import Scheduler, SchedulerLimits
from tokenway_worker.native.scheduling.sequence import Sequence
from tokenway_worker.native.weights.sources import SafetensorsWeights

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter is slow, so it gets short splits, and its bfloat16 products are wrong.
SPLIT = 32 if INTERPRETED else 256
CUDA_DTYPES = ["float32", "float16"] + ([] if INTERPRETED else ["bfloat16"])


def load_backend(folder, kernels, dtype="float32", *, threads=1, blocks=256, cuda=None, **layout):
    sizes = {"block_size": 16, "max_length": 2048, "max_tokens": 2048, "max_sequences": 32} | layout
    architecture = read_architecture(read_model_config(folder, {}))
    layout = Layout(architecture, getattr(torch, dtype), **sizes)
    if kernels == "cpu":
        from tokenway_worker.native.backends.cpu.runtime.backend import CpuBackend

        backend = CpuBackend(layout, threads)
    elif kernels == "cuda":
        pytest.importorskip("triton")
        from tokenway_worker.native.backends.cuda.backend import CudaBackend

        backend = CudaBackend(layout, split=SPLIT, **(cuda or {}))
    else:
        backend = ReferenceBackend(layout)
    weights = SafetensorsWeights(folder, lambda *_: None)
    backend.prepare(Transformer(architecture, weights, backend), blocks)
    return backend


def last_logits(backend, tokens, count):
    sequence = Sequence(0, list(tokens), len(tokens))
    sequence.blocks.extend(range(backend.layout.blocks_for(len(tokens))))
    backend.forward(Batch.of([(sequence, 0, len(tokens))]))
    rows = np.arange(len(tokens) - count, len(tokens), dtype=np.int32)
    return backend.logits(rows).cpu().clone()


def random_ids(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, VOCAB_SIZE - 10) for _ in range(count)]


def job(prompt, max_tokens=8, sampling=None, **fields):
    made = link.Job(prompt_ids=prompt, max_tokens=max_tokens, sampling=NEUTRAL_SAMPLING, **fields)
    made.sampling.MergeFrom(pb.Sampling(**sampling or {}))
    return made


@dataclasses.dataclass
class Result:
    tokens: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list)
    prompt_logprobs: list = dataclasses.field(default_factory=list)
    outcome: object = None
    cached: int = dataclasses.field(default=0, compare=False)


class Driver:
    def __init__(self, backend, *, blocks=256, budget=2048, overlap=False, **limits):
        layout = backend.layout
        limits = SchedulerLimits(layout.max_sequences, budget, layout.block_size, **limits)
        self.scheduler = Scheduler(BlockPool(blocks), limits)
        self.stepper = Stepper(self.scheduler, backend, overlap)
        self.preemptions = 0

    def run(self, *jobs):
        results = [Result() for _ in jobs]
        for index, each in enumerate(jobs):
            self.stepper.add(Request(index, each))
        while self.stepper.has_work:
            updates = self.stepper.step()
            self.scheduler.pool.check(b for s in self.scheduler.running for b in s.blocks)
            self.preemptions += updates.preemptions
            for index, cached in updates.scheduled:
                results[index].cached = cached
            for index, position, entries in updates.prompt_logprobs:
                assert position == len(results[index].prompt_logprobs) + 1
                results[index].prompt_logprobs += entries
            for index, token, _, logprobs in updates.tokens:
                results[index].tokens.append(token)
                results[index].logprobs.append(logprobs)
            for index, outcome in updates.endings:
                results[index].outcome = outcome
        assert self.scheduler.pool.available == self.scheduler.pool.size
        return results

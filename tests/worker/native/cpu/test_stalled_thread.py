"""A kernel thread that loses its core in the middle of an item holds up nobody."""

import threading

import numpy as np
import pytest
import torch

from tests.support.stepping import last_logits, load_backend, random_ids
from tokenway_worker.native.backends.cpu.kernels import records, work_sharing
from tokenway_worker.native.backends.cpu.runtime import threads
from tokenway_worker.native.backends.cpu.simd.target import TILE_ROWS


@pytest.mark.parametrize("kind", ["NORM", "ADD_LINEAR", "GATED_LINEAR", "ATTEND"])
def test_its_neighbour_does_the_item(tiny, monkeypatch, kind):
    tokens = random_ids(8)
    expected = last_logits(load_backend(tiny, "cpu", "bfloat16"), tokens, 8)
    monkeypatch.setattr(threads, "_help", lambda *_: None)
    backend = load_backend(tiny, "cpu", "bfloat16", threads=2)
    program = backend._forward_program
    phase = int(np.flatnonzero(program["kind"] == getattr(records, kind))[-1])
    heads = backend.layout.architecture.kv_heads
    counts = {"NORM": len(tokens), "ATTEND": heads * len(tokens) // TILE_ROWS}
    items = counts.get(kind, int(program["panels"][phase]))
    made = []

    def with_a_lease_of_thread_one(phases, size):
        made.append(counters := work_sharing.new_counters(phases, size))
        if phases == len(program):
            counters[1, phase] = 1
            counters[1, -8] = work_sharing.ticket.py_func(phase, items // 2, 1)
        return counters

    monkeypatch.setattr(threads, "new_counters", with_a_lease_of_thread_one)
    results = []
    step = threading.Thread(
        target=lambda: results.append(last_logits(backend, tokens, 8)), daemon=True
    )
    step.start()
    step.join(60)
    assert results, "the step still waits for the stalled thread"
    assert torch.equal(results[0], expected)
    assert made[0][1, -8] == 0, "the stalled thread could still settle, and write again"

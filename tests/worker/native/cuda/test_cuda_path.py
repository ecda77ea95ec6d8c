"""What can be shown of the CUDA path beyond its numbers."""

import json
import sys

import numpy as np
import pytest
import torch

from tests.support.checkpoints import END
from tests.support.programs import ROOT, run
from tests.support.stepping import Driver, job, last_logits, load_backend, random_ids
from tokenway.errors import ServiceError
from tokenway_worker.native.backends.cuda import step_inputs
from tokenway_worker.native.backends.cuda.graphs import bucket_sizes
from tokenway_worker.native.backends.reference import ReferenceBackend
from tokenway_worker.native.runner.batch import Batch
from tokenway_worker.native.scheduling.sequence import Sequence
from tokenway_worker.native.startup.self_check import check_kernels


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    pytest.importorskip("triton")
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = run(sys.executable, "-m", "tests.support.compile_kernels", env=env, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    for capability in (80, 90):
        compiled = [each for each in report["compiled"] if each["capability"] == capability]
        assert {each["kernel"] for each in compiled} == set(report["defined"])
        for each in compiled:
            assert each["shared"] <= 99 * 1024, each
            uses_tensor_cores = each["kernel"] in ("_matmul_kernel", "_attend_kernel")
            assert each["mma"] == uses_tensor_cores * ["wgmma" if capability == 90 else "mma.sync"]


def test_buckets_cover_every_batch_size():
    assert bucket_sizes(1) == [1]
    assert bucket_sizes(50) == [1, 2, 4, 8, 16, 32, 48, 50]


def test_padding_rows_touch_only_the_spare_block():
    sequences = [Sequence(n, [5] * 20, 99) for n in range(3)]
    for n, sequence in enumerate(sequences):
        sequence.blocks.extend([2 * n, 2 * n + 1])
    padded = step_inputs.pad_batch(Batch.of([(s, 19, 20) for s in sequences]), 8, spare_block=40)
    packed = torch.from_numpy(step_inputs.pack(padded, padded.row_starts, 16))
    inputs = step_inputs.unpack(packed, 8, 8)
    assert inputs.slots.tolist() == [19, 51, 83] + [640] * 5
    assert inputs.blocks[inputs.tables[3:].long()].tolist() == [40] * 5
    assert inputs.tiles.tolist() == list(range(9))
    assert all(part.data_ptr() % 16 == 0 for part in inputs)


def test_graphs_give_what_eager_steps_give(tiny):
    jobs = [job(random_ids(3 + n, n), 2 + n, {"seed": n}, logprobs=1) for n in range(3)]
    results = [
        Driver(
            load_backend(tiny, "cuda", max_length=32, cuda={"graphs": graphs}), overlap=graphs
        ).run(*jobs)
        for graphs in (False, True)
    ]
    assert results[0] == results[1]


def test_giving_up_invariance_keeps_the_logits_close(tiny):
    fast = load_backend(tiny, "cuda", max_length=32, cuda={"invariant": False})
    expected = last_logits(load_backend(tiny, "reference"), random_ids(9), 2)
    torch.testing.assert_close(last_logits(fast, random_ids(9), 2), expected, atol=1e-4, rtol=0)
    assert not fast.is_invariant


def test_a_step_is_launched_before_the_last_one_is_read(tiny):
    backend, calls = load_backend(tiny, "reference"), []
    forward, sample = backend.forward, backend.sample

    def recording_forward(batch):
        calls.append(("forward", batch.token_ids[-1] < 0))
        forward(batch)

    def recording_sample(logits, batch):
        result = sample(logits, batch)
        return lambda: calls.append("read") or result()

    backend.forward, backend.sample = recording_forward, recording_sample
    Driver(backend, overlap=True).run(job([4, 5], 3))
    assert calls == [
        ("forward", False),
        ("forward", True),
        "read",
        ("forward", True),
        "read",
        "read",
    ]


def test_overlap_changes_no_answer_when_ends_are_seen_a_step_late(tiny):
    backend = load_backend(tiny, "cpu")
    jobs = [
        job(random_ids(5 + 7 * n, n), 40, {"seed": n, "logit_bias": {END: 4}}, stop_token_ids=[END])
        for n in range(12)
    ]
    plain = Driver(backend, blocks=9, budget=20).run(*jobs)
    overlapped = Driver(backend, blocks=9, budget=20, overlap=True)
    assert overlapped.run(*jobs) == plain
    assert len({len(result.tokens) for result in plain}) > 3
    assert overlapped.preemptions > 0


@pytest.mark.parametrize(
    ("fault", "advice"),
    [("gated_linear", "kernels"), ("rows", "batch_invariant"), ("sample", "kernels")],
)
def test_wrong_numbers_are_refused_at_warm_up(tiny, fault, advice):
    class Faulty(ReferenceBackend):
        is_invariant = fault == "rows"

        def gated_linear(self, x, matrix):
            error = {"gated_linear": 1.1, "rows": 1 + 1e-5 * (len(x) == 1)}.get(fault, 1)
            return super().gated_linear(x, matrix) * error

        def sample(self, logits, batch):
            batch.rows["temperature"] *= np.float32(fault != "sample")
            return super().sample(logits, batch)

    with pytest.raises(ServiceError, match=advice):
        check_kernels(Faulty, load_backend(tiny, "reference").layout, "cpu")

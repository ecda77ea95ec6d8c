"""On a card, a step stays in flight while the host prepares the next."""

from tests.support.checkpoints import END
from tests.support.stepping import Driver, job, load_backend, random_ids


def test_a_step_is_launched_before_the_last_one_is_read(tiny):
    backend = load_backend(tiny, "reference")
    forward = backend.forward
    sample = backend.sample
    calls = []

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

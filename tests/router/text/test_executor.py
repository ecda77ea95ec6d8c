import asyncio
import threading

import pytest

from tokenway_router.text.executor import TextExecutor

LARGE = 4 * 2**20


class Gate:
    """A job that runs until it is let go."""

    def __init__(self):
        self.began = threading.Event()
        self.may_end = threading.Event()

    def __call__(self):
        self.began.set()
        assert self.may_end.wait(30)


@pytest.fixture
def executor():
    executor = TextExecutor()
    yield executor
    executor.close()


@pytest.fixture
async def gate(executor):
    """Holds the lane of large jobs."""
    gate = Gate()
    gate.task = asyncio.create_task(executor.run(LARGE, gate))
    await asyncio.to_thread(gate.began.wait)
    yield gate
    gate.may_end.set()


async def test_a_small_job_passes_large_ones_which_run_one_at_a_time(executor, gate):
    done = []
    large = [asyncio.create_task(executor.run(LARGE, done.append, "large")) for _ in range(4)]
    await asyncio.sleep(0)
    await executor.run(2, done.append, "small")
    assert done == ["small"]
    gate.may_end.set()
    await asyncio.gather(*large)
    assert len(done) == 5


async def test_tenants_take_turns(executor, gate):
    done = []
    jobs = [asyncio.create_task(executor.run(LARGE, done.append, t, tenant=t)) for t in "aaabc"]
    await asyncio.sleep(0)
    gate.may_end.set()
    await asyncio.gather(*jobs)
    assert "".join(done) == "abcaa"


async def test_a_cancelled_job_is_dropped_and_frees_its_place(executor, gate):
    done = []
    dropped = asyncio.create_task(executor.run(LARGE, done.append, "dropped"))
    kept = asyncio.create_task(executor.run(LARGE, done.append, "kept"))
    await asyncio.sleep(0)
    dropped.cancel()
    gate.task.cancel()
    gate.may_end.set()
    await kept
    assert done == ["kept"]


async def test_an_error_reaches_the_caller_and_the_lane_goes_on(executor):
    with pytest.raises(ValueError, match="nine"):
        await executor.run(LARGE, int, "nine")
    assert await executor.run(LARGE, int, "9") == 9


async def test_a_stray_stop_iteration_does_not_hang_its_caller(executor):
    with pytest.raises(RuntimeError, match="StopIteration"):
        await asyncio.wait_for(executor.run(LARGE, next, iter(())), 30)

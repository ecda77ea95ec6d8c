import asyncio

import openai
import pytest

from tests.support.engines import Scripted
from tests.support.fleet import is_at_baseline, until
from tokenway import TokenwayError
from tokenway.probe import is_serving
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_worker.service.admission import QueueLimits


async def flood(client, count, prompt="a", **options):
    """Sends at once, and returns the tasks."""
    return [
        asyncio.create_task(client.generate(prompt, max_tokens=2, **options)) for _ in range(count)
    ]


def refusals(tasks):
    return [task.exception() for task in tasks if task.done() and task.exception()]


async def test_five_times_capacity_is_refused_at_once_and_counts_against_nobody(fleet):
    client = await fleet.serving(*(pair := [Scripted(hold_at=0, max_running=2) for _ in range(2)]))
    tasks = await flood(client, 100)
    await until(lambda: len(refusals(tasks)) == 80)
    assert {(e.code.name, e.retry_after, e.retryable) for e in refusals(tasks)} == {
        ("RESOURCE_EXHAUSTED", 1, True)
    }
    with pytest.raises(openai.RateLimitError) as refusal:
        await fleet.openai(client.server).completions.create(model="tiny", prompt="a", stream=True)
    assert refusal.value.response.headers["retry-after"] == "1"
    for address in (client.server.grpc_address, client.workers[0].address):
        assert await asyncio.to_thread(is_serving, address)
    for engine in pair:
        engine.release()
    await asyncio.wait(tasks)
    assert (len(refusals(tasks)), [len(engine.jobs) for engine in pair]) == (80, [10, 10])
    await until(lambda: is_at_baseline(client.server, *client.workers))


@pytest.mark.parametrize(
    ("queue", "router", "cause", "refused"),
    [
        ({"tokens": 250}, {}, "queue is full", 2),
        ({"seconds": 0.1}, {}, "waited too long", 4),
        ({}, {"max_requests": 2}, "router holds", 3),
        (
            {},
            {"models": [ModelConfig(model="tiny", max_ongoing_requests=1, max_queued_requests=3)]},
            "already wait",
            1,
        ),
    ],
)
async def test_each_limit(fleet, queue, router, cause, refused):
    worker = await fleet.worker(
        engine := Scripted(hold_at=0, max_running=1), queue=QueueLimits(**queue)
    )
    client = fleet.client(await fleet.router(worker, **router))
    tasks = await flood(client, 1)
    await until(lambda: worker.dispatcher.load().running == 1)
    tasks += await flood(client, 4, [5] * 100)
    await until(lambda: len(refusals(tasks)) == refused)
    assert all(cause in error.message and error.retry_after for error in refusals(tasks))
    assert "models" not in router or len(engine.jobs) == 1
    engine.release()
    await asyncio.wait(tasks)
    assert len(refusals(tasks)) == refused


async def test_declared_text_settings_apply_and_the_router_is_ready_without_a_worker(fleet):
    style = dict.fromkeys(("system", "user", "assistant"), "[{instruction}]") | {
        "trailing_assistant": "!"
    }
    sampling = {"temperature": 0.25, "top_k": 7, "max_new_tokens": 30}
    models = [ModelConfig(model="tiny", prompt_format=style, stop=["fox"], sampling=sampling)]
    empty = await fleet.router("127.0.0.1:1", joined=0, models=models)
    assert (await (await fleet.http(empty)).get("/ready")).status == 200
    client = await fleet.serving(engine := Scripted(), models=models)
    answer = await client.generate([{"role": "user", "content": "q"}], top_k=2, stop="dog")
    (job,) = engine.jobs
    assert (await client.detokenize(job.prompt_ids), answer.text) == ("[q]!", "the quick brown ")
    assert (job.sampling.temperature, job.sampling.top_k, job.max_tokens) == (0.25, 2, 30)
    with pytest.raises(TokenwayError, match="NOT_FOUND"):
        await client.generate("a", model="other")

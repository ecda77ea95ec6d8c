"""The settings that a deployment file declares for a model."""

import pytest

from tests.support.engines import Scripted
from tokenway import TokenwayError
from tokenway_common.config.deployment.model_config import ModelConfig

TURN = "[{instruction}]"
MODEL = ModelConfig(
    model="tiny",
    prompt_format={"system": TURN, "user": TURN, "assistant": TURN, "trailing_assistant": "!"},
    stop=["fox"],
    sampling={"temperature": 0.25, "top_k": 7, "max_new_tokens": 30},
)


async def test_a_router_with_declared_models_is_ready_without_a_worker(fleet):
    http = await fleet.http(await fleet.router(joined=0, models=[MODEL]))
    assert (await http.get("/ready")).status == 200


async def test_declared_settings_apply_under_the_requests_own(fleet):
    engine = Scripted()
    client = await fleet.serving(engine, models=[MODEL])
    answer = await client.generate([{"role": "user", "content": "q"}], top_k=2, stop="dog")
    (job,) = engine.jobs
    assert await client.detokenize(job.prompt_ids) == "[q]!"
    assert answer.text == "the quick brown "
    assert job.sampling.temperature == 0.25
    assert job.sampling.top_k == 2
    assert job.max_tokens == 30
    with pytest.raises(TokenwayError, match="NOT_FOUND"):
        await client.generate("a", model="other")

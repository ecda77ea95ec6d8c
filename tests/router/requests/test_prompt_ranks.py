"""Which workers get a job that asks for the ranks of its prompt's tokens."""

import grpc
import pytest

from tests.support.engines import Scripted
from tests.support.fleet import choose_next, events
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link

WITHOUT_RANKS = [link.FEATURE_PROMPT_LOGPROBS]
REQUEST = pb.GenerateRequest(
    prompt="the fox", stopping={"max_tokens": 4}, prompt_logprobs=0, prompt_ranks=True
)


async def test_it_passes_over_a_worker_that_would_overlook_the_field(fleet):
    client = await fleet.serving(Scripted(features=WITHOUT_RANKS), Scripted())
    older, newer = client.workers
    choose_next(client.server, older)
    await events(fleet.stub(client.server), REQUEST)
    assert not older.engine.jobs
    assert newer.engine.jobs[0].prompt_ranks


async def test_ranks_without_the_logprobs_that_hold_them_are_refused(fleet):
    client = await fleet.serving(Scripted([]))
    with pytest.raises(grpc.aio.AioRpcError, match="prompt_ranks needs prompt_logprobs"):
        await events(fleet.stub(client.server), pb.GenerateRequest(prompt="a", prompt_ranks=True))


async def test_it_runs_without_ranks_where_no_worker_has_them(fleet):
    engine = Scripted(features=WITHOUT_RANKS)
    client = await fleet.serving(engine)
    await events(fleet.stub(client.server), REQUEST)
    assert engine.jobs[0].HasField("prompt_logprobs")
    assert not engine.jobs[0].prompt_ranks


async def test_any_worker_continues_it_once_the_prompt_is_scored(fleet):
    client = await fleet.serving(Scripted(features=WITHOUT_RANKS), Scripted(hold_at=2))
    call = fleet.stub(client.server).Generate(REQUEST)
    async for event in call:
        if event.delta.token_ids:
            break
    await client.workers[1].kill()
    *_, last = [event async for event in call]
    assert last.finished.migration_count == 1

"""A request's limits are those of the workers that could run it."""

import pytest

from tests.support.engines import WORDS, Scripted
from tests.support.fleet import choose_next, read_tokens, rest_of, until
from tokenway import TokenwayError
from tokenway_common.link import worker_pb2 as link

SHORT = {"max_model_len": 512, "max_request_tokens": 512}
LONG = {"max_model_len": 2048, "max_request_tokens": 2048}


@pytest.mark.parametrize("version_of_lesser", ["weights", "newer weights"])
@pytest.mark.parametrize(
    ("lesser", "options"),
    [
        (SHORT, {}),
        ({"max_request_tokens": 512}, {}),
        ({"max_logprobs": 1}, {"logprobs": 5}),
        ({"features": []}, {"min_p": 0.1}),
    ],
)
async def test_a_request_is_served_by_the_worker_that_can(
    fleet, lesser, options, version_of_lesser
):
    able = Scripted(**LONG)
    client = await fleet.serving(able, Scripted(weights_digest=version_of_lesser, **lesser))
    for _ in range(4):
        await client.generate([5] * 600, max_tokens=2, **options)
    assert len(able.jobs) == 4


async def test_what_no_single_worker_can_run_is_refused_at_once(fleet):
    client = await fleet.serving(Scripted(**SHORT), Scripted(features=[], **LONG))
    assert (await client.list_models())[0].max_model_len == 2048
    with pytest.raises(TokenwayError, match="context of 2048"):
        await client.generate([5] * 2048)
    with pytest.raises(TokenwayError, match="both the context length and the features"):
        await client.generate([5] * 600, min_p=0.1)


async def test_without_max_tokens_an_answer_starts_anywhere_and_outgrows_a_small_worker(fleet):
    small = Scripted(max_model_len=20, max_request_tokens=20)
    client = await fleet.serving(small, Scripted(max_model_len=40, max_request_tokens=40))
    answers = []
    for worker in client.workers:
        choose_next(client.server, worker)
        answers.append(await client.generate([5] * 10))
    assert [answer.migration_count for answer in answers] == [1, 0]
    assert answers[0].token_ids == answers[1].token_ids
    assert len(answers[0].token_ids) == 30
    assert answers[0].reproducible


async def test_an_answer_ends_at_its_workers_context_if_no_larger_worker_is_left(fleet):
    small = Scripted(hold_at=2, max_model_len=14, max_request_tokens=14)
    client = await fleet.serving(small, Scripted())
    choose_next(client.server, client.workers[0])
    stream = await read_tokens(client.stream([5] * 10), 2)
    await client.workers[1].kill()
    await until(lambda: len(client.server.router.pool.workers) == 1)
    small.release()
    answer = await rest_of(stream)
    assert answer.token_ids == WORDS[:4]
    assert answer.finish_reason == "length"


async def test_a_constrained_answer_that_cannot_move_starts_on_the_largest_worker(fleet):
    features = [link.FEATURE_CONSTRAINT]
    large = Scripted([], features=features, **LONG)
    client = await fleet.serving(Scripted([], features=features, **SHORT), large)
    for _ in range(2):
        await client.generate("a", regex=".*")
    assert len(large.jobs) == 2

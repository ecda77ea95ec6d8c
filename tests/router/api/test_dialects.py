"""What holds in chat completions, Responses and Messages alike."""

import pytest

from tests.router.api.dialects import DIALECTS, QUESTION, SYSTEM, WEATHER, Said
from tests.support import engines
from tests.support.engines import Scripted

OPENING = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]


@pytest.mark.slow
async def test_one_seed_gives_one_text_in_every_dialect(fleet, tiny):
    grpc = await fleet.serving(engines.native(tiny))
    options = {"seed": 3, "max_tokens": 40, "temperature": 0.9, "top_k": 50, "ignore_eos": True}
    expected = (await grpc.generate(OPENING, **options)).text
    assert expected != (await grpc.generate(OPENING, **options | {"seed": 4})).text
    for dialect in DIALECTS:
        for stream in (False, True):
            assert await dialect(fleet, grpc.server).ask(stream, **options) == Said(expected)


async def test_the_same_request_is_the_same_job_in_every_dialect(fleet):
    engine = Scripted()
    server = (await fleet.serving(engine)).server
    options = {"seed": 3, "max_tokens": 5, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1}
    for dialect in DIALECTS:
        await dialect(fleet, server, [WEATHER]).ask(stream=False, **options)
    chat, responses, messages = engine.jobs
    assert chat == responses == messages
    assert chat.sampling.min_p == 0.1

"""Every bound of a request, just inside and just outside, as inference.proto states it."""

import asyncio
import math

import pytest

from tests.support import checkpoints, engines
from tests.support.engines import Scripted
from tokenway import TokenwayError

CONTEXT = 1024
LAST_ID = checkpoints.VOCAB_SIZE - 1
INT32 = 2**31 - 1
MESSAGE = {"role": "user", "content": ""}


def real(name, lowest, highest):
    below = math.nextafter(lowest, -math.inf)
    above = math.nextafter(highest, math.inf)
    return name, [lowest, highest], [below, above, math.nan, math.inf]


def whole(name, lowest, highest):
    return name, [lowest, highest], [lowest - 1, highest + 1]


def biases(count, value=1):
    return dict.fromkeys(range(count), value)


def tools(count):
    return [{"name": f"f{number}"} for number in range(count)]


# The field, the values that it takes, and those that it refuses. The prompt has one token.
VALUES = [
    real("temperature", 0, 100),
    real("top_p", 0, 1),
    real("min_p", 0, 1),
    real("repetition_penalty", 0.01, 100),
    real("presence_penalty", -2, 2),
    real("frequency_penalty", -2, 2),
    ("temperature", [1e-40, 1e-5], []),
    ("min_p", [1e-40], []),
    ("top_p", [math.ulp(0)], []),
    whole("top_k", -1, INT32),
    whole("seed", -(2**63), 2**63 - 1),
    whole("priority", -INT32 - 1, INT32),
    whole("max_tokens", 1, CONTEXT - 1),
    whole("min_tokens", 0, 2),
    whole("logprobs", 0, 20),
    whole("prompt_logprobs", 0, 20),
    ("stop_token_ids", [[0], [LAST_ID]], [[-1], [LAST_ID + 1]]),
    ("token_ids", [[0], [LAST_ID]], [[-1], [LAST_ID + 1], [2**63]]),
    ("logit_bias", [{0: -100}, {LAST_ID: 100}], [{-1: 1}, {LAST_ID + 1: 1}]),
    ("logit_bias", [], [{0: -100.001}, {0: 100.001}, {0: math.nan}]),
    ("prompt", [[5] * (CONTEXT - 1)], [[5] * CONTEXT, [], ""]),
]
SIZES = [
    ("stop", [["x"] * 32, ["x" * 256]], [["x"] * 33, ["x" * 257], [""]]),
    ("stop_token_ids", [[1] * 256], [[1] * 257]),
    ("logit_bias", [biases(1024)], [biases(1025)]),
    ("request_id", ["é" * 64], ["é" * 64 + "x"]),
    ("messages", [[MESSAGE] * 2048], [[MESSAGE] * 2049, [{"role": "robot"}]]),
    ("tools", [tools(128)], [tools(129)]),
]


def request_with(field, value):
    if field in ("token_ids", "prompt", "messages"):
        return {"input": value, "max_tokens": 1}
    if field == "tools":
        return {"input": [MESSAGE], "max_tokens": 1, "tools": value, "tool_choice": "none"}
    return {"input": [5], "max_tokens": 2, field: value}


async def check_bounds(client, field, accepted, refused):
    for value in accepted:
        assert (await client.generate(**request_with(field, value))).finish_reason
    for value in refused:
        with pytest.raises(TokenwayError, match="INVALID_ARGUMENT") as refusal:
            await client.generate(**request_with(field, value))
        assert refusal.value.field.startswith(field), value


async def test_hostile_values_are_named_or_handled_beside_a_healthy_stream(fleet, tiny):
    client = await fleet.serving(engines.native(tiny, max_model_len=CONTEXT))
    healthy = {"seed": 1, "max_tokens": 300, "ignore_eos": True, "logprobs": 0}
    alone = await client.generate("the", **healthy)
    beside = asyncio.create_task(client.generate("the", **healthy))
    await asyncio.gather(*(check_bounds(client, *bounds) for bounds in VALUES))
    assert (await beside).logprobs == alone.logprobs


@pytest.mark.parametrize(("field", "accepted", "refused"), SIZES, ids=[size[0] for size in SIZES])
async def test_sizes(fleet, field, accepted, refused):
    client = await fleet.serving(Scripted(vocab_size=2000))
    await check_bounds(client, field, accepted, refused)

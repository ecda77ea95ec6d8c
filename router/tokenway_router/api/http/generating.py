"""The fields that every dialect's generating requests share, vLLM's additions among them."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults.)

import json
from typing import Annotated

from pydantic import BeforeValidator, Field

from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.reading.fields import listed
from tokenway_common.link import limits
from tokenway_router.api.http.bodies import AtMost, Body, Int32, Int64

TokenIdKey = Annotated[str, Field(pattern=r"^-?[0-9]{1,9}$")]
StopText = Annotated[str, Field(max_length=limits.STOP_TEXT_LENGTH)]
StopTexts = Annotated[list[StopText], AtMost(limits.STOP_TEXTS), BeforeValidator(listed)]


def _whole_numbers(given: object) -> object:
    """What `Int32` does for each number, without a million calls for a list of integers."""
    if isinstance(given, list) and float in set(map(type, given)):
        return [int(n) if isinstance(n, float) and n.is_integer() else n for n in given]
    return given


TokenIds = Annotated[
    list[Annotated[int, Field(ge=-(2**31), lt=2**31)]],
    AtMost(limits.TOKEN_IDS),
    BeforeValidator(_whole_numbers),
]


class GeneratingBody(Body):
    """Ranges are checked further in, as they are for gRPC."""

    model: str = ""
    request_id: Annotated[str, Field(max_length=limits.REQUEST_ID_BYTES)] = ""
    priority: Int32 = 0
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[TokenIdKey, float], AtMost(limits.LOGIT_BIASES)] = {}
    min_tokens: Int32 = 0
    stop_token_ids: Annotated[list[Int32], AtMost(limits.STOP_TOKEN_IDS)] = []
    ignore_eos: bool = False


def new_request(body: GeneratingBody, max_tokens: int | None) -> pb.GenerateRequest:
    """A request with the shared fields, to which a dialect adds the input and the rest."""
    sampling = pb.Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        min_p=body.min_p,
        seed=body.seed,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
    )
    stopping = pb.Stopping(
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
    )
    return pb.GenerateRequest(
        model=body.model, priority=body.priority, sampling=sampling, stopping=stopping
    )


def json_text(value: object) -> str:
    """What a `_json` field of the protocol holds for this value: nothing for None."""
    return "" if value is None else json.dumps(value, ensure_ascii=False)

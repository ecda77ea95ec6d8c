"""Preparing a chat and reading its answer as a router does, without any server."""

import json
from dataclasses import dataclass, field

from tests.support import checkpoints
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.link import worker_pb2 as link
from tokenway_router.access.tenants import ANONYMOUS
from tokenway_router.models.version import ModelVersion
from tokenway_router.requests.preparation import check_sizes, prepare
from tokenway_router.requests.transcript import Transcript

QUESTION = [{"role": "user", "content": "?"}]


def record(**properties):
    """The schema of an object with exactly these properties."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def tools(strict=False, **schemas):
    return [
        pb.Tool(name=name, parameters_json=json.dumps(schema), strict=strict)
        for name, schema in schemas.items()
    ]


def version(text, vocab_size=checkpoints.VOCAB_SIZE):
    limits = link.Description(
        weights_digest="weights",
        vocab_size=vocab_size,
        max_model_len=2**20,
        max_request_tokens=2**20,
        max_logprobs=20,
        features=link.Feature.values()[1:],
    )
    return ModelVersion("tiny", limits, text, ModelConfig(model="tiny"))


def prepared(text, state=None, constraint=None, stopping=None, messages=QUESTION, **chat):
    request = pb.GenerateRequest(
        chat=pb.Chat(messages=messages, **chat),
        sampling={"seed": 1},
        constraint=constraint,
        stopping=stopping,
    )
    check_sizes(request)
    return prepare(request, version(text), ANONYMOUS, state)


@dataclass
class Read:
    """All that a client has got. `parts` are lists of a kind and a text, neighbours joined."""

    parts: list = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    """The whole ones, as pairs of a name and parsed arguments."""
    call_ids: list = field(default_factory=list)
    finish_reason: int | None = None

    def take(self, transcript):
        events = pb.GenerateManyResponse().responses
        transcript.take(events, "")
        self.finish_reason = transcript.finish_reason
        for event in events:
            self._add(event.delta)

    def _add(self, delta):
        assert delta.parts or not (delta.reasoning or delta.tool_calls)
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.calls += [(call.name, json.loads(call.arguments_json)) for call in delta.tool_calls]
        for part in delta.parts or [pb.Part(text=delta.text)][: len(delta.text)]:
            kind = part.WhichOneof("kind")
            if kind == "tool_call":
                self.parts.append([kind, part.tool_call.name])
                self.call_ids.append(part.tool_call.id)
                continue
            assert getattr(part, kind)
            if not self.parts or self.parts[-1][0] != kind:
                self.parts.append([kind, ""])
            self.parts[-1][1] += getattr(part, kind)


def read(request, ids, streamed=True):
    """What a client gets of a model that writes `ids` and then the end token."""
    transcript = Transcript(request)
    answer = Read()
    for token_id in [*ids, checkpoints.END]:
        if not transcript.finish_reason:
            transcript.add(token_id)
        if streamed:
            answer.take(transcript)
    answer.take(transcript)
    return answer

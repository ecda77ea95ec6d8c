"""The words that stand for the protocol's enums in Python, HTTP, logs and metrics."""

from tokenway.errors import invalid
from tokenway.v1 import inference_pb2 as pb

TOOL_MODES = {
    "auto": pb.TOOL_MODE_UNSPECIFIED,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}
TASK_NAMES = {pb.TASK_UNSPECIFIED: "generate", pb.TASK_EMBED: "embed", pb.TASK_RERANK: "rerank"}
_TRUNCATION_SIDES = {"left": pb.TRUNCATION_SIDE_LEFT, "right": pb.TRUNCATION_SIDE_RIGHT}
_AS_MANY_AS_FIT = -1


def truncation_of(tokens: int | None, side: str | None) -> pb.Truncation | None:
    """What the options `truncate_prompt_tokens` and `truncation_side` ask for."""
    if tokens is None:
        if side is not None:
            raise invalid("truncation_side needs truncate_prompt_tokens", field="truncation_side")
        return None
    truncation = pb.Truncation()
    if tokens != _AS_MANY_AS_FIT:
        truncation.max_tokens = tokens
    if side is not None:
        truncation.side = _TRUNCATION_SIDES[side]
    return truncation


def finish_reason_name(reason: int) -> str:
    return str(pb.FinishReason.Name(reason)).removeprefix("FINISH_REASON_").lower()

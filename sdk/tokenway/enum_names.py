"""The words that stand for the protocol's enums in Python, HTTP, logs and metrics."""

from tokenway.v1 import inference_pb2 as pb

TOOL_MODES = {
    "auto": pb.TOOL_MODE_UNSPECIFIED,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}


def finish_reason_name(reason: int) -> str:
    return str(pb.FinishReason.Name(reason)).removeprefix("FINISH_REASON_").lower()

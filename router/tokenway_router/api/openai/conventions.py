"""What means the same in completions and in Responses."""

from tokenway.enum_names import TOOL_MODES
from tokenway.errors import invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.http import vllm_fields

ANY_OBJECT = '{"type": "object"}'
"""The schema of the format `json_object`."""

LABELS = frozenset(
    {
        # For billing, abuse reports and storage.
        "metadata",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
        # The prefix cache needs no hints.
        "cache_control",
        "prompt_cache_breakpoint",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        # Other hints.
        "include_obfuscation",
        "verbosity",
        # What clients add to an answer before they send it back.
        "annotations",
        "parsed",
        "parsed_arguments",
        "provider_specific_fields",
        *vllm_fields.GENERATION.without_effect,
    }
)
"""The fields that do not change an answer."""


def allowed_tools_choice(names: list[str], mode: str) -> pb.ToolChoice:
    """The choice of the type `allowed_tools`."""
    if names:
        return pb.ToolChoice(mode=TOOL_MODES[mode], allowed=names)
    if mode == "required":
        raise invalid("tool_choice requires a call, but allows no tool", field="tool_choice")
    return pb.ToolChoice(mode=pb.TOOL_MODE_NONE)


def has_lost_its_fingerprint(finished: pb.Finished) -> bool:
    """Whether a move may have changed the answer, which these APIs have no other way to say."""
    return finished.migration_count > 0 and not finished.reproducible

"""The reply of the Responses API: a response with output items, as events or as one object."""

import itertools
import time

from pydantic_core import to_json

from tokenway.errors import Reason, TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.http.blocks import Block, BlockKind, BlockReply
from tokenway_router.api.http.bodies import Body, JsonObject
from tokenway_router.api.http.history import pack_reasoning
from tokenway_router.api.http.reply import speculation_usage
from tokenway_router.api.openai.conventions import has_lost_its_fingerprint
from tokenway_router.api.openai.responses import bodies, tools
from tokenway_router.api.openai.responses.errors import stream_failure
from tokenway_router.requests.generation import Generation


class ResponseReply(BlockReply):
    def __init__(self, body: bodies.ResponsesBody, answer_id: str) -> None:
        super().__init__(body.stream)
        self._answer_id = answer_id
        self._offers = tools.offers(body)
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._sequence_numbers = itertools.count()
        self._is_announced = False
        self._output: list[JsonObject] = []
        self._response: JsonObject = {
            "id": f"resp_{answer_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            **_echo(body),
        }

    async def start(self, index: int, started: pb.Started, generation: Generation) -> None:
        self._response["model"] = self._response["model"] or started.model
        self._response["system_fingerprint"] = started.fingerprint
        self._announce()

    def refuses_in_stream(self, error: TokenwayError) -> bool:
        # Codex knows an overflow only as a failed response, which is how OpenAI streams it.
        return error.reason is Reason.CONTEXT_LENGTH_EXCEEDED

    def last_events(self, error: TokenwayError | None) -> bytes:
        if error:
            self._announce()
            failure = stream_failure(error)
            # The event's type has these fields at the top, and the official clients raise only
            # if they find them under `error`.
            at_top = {name: failure[name] for name in ("code", "message", "param")}
            self._emit("error", {**at_top, "error": failure})
            self._response.update(status="failed", error=failure)
        self._emit(f"response.{self._response['status']}", {"response": self._response})
        return self.take_events()

    def whole(self) -> list[bytes]:
        return [to_json(self._response)]

    def _emit(self, name: str, fields: JsonObject) -> None:
        super()._emit(name, {"sequence_number": next(self._sequence_numbers), **fields})

    def _announce(self) -> None:
        if not self._is_announced:
            self._is_announced = True
            self._emit("response.created", {"response": self._response})
            self._emit("response.in_progress", {"response": self._response})

    def _on_open(self, block: Block) -> None:
        item = self._item(block, "in_progress")
        self._emit("response.output_item.added", {"output_index": block.index, "item": item})
        if block.kind is not BlockKind.CALL:
            self._emit_about(block, "content_part.added", part=_content_part(block))

    def _on_piece(self, block: Block, piece: str) -> None:
        if block.kind is BlockKind.TEXT:
            self._emit_about(block, "output_text.delta", delta=piece, logprobs=[])
        elif block.kind is BlockKind.REASONING:
            self._emit_about(block, "reasoning_text.delta", delta=piece)
        elif not self._offer(block).is_custom:
            self._emit_about(block, "function_call_arguments.delta", delta=piece)

    def _on_close(self, block: Block, is_cut: bool) -> None:
        item = self._item(block, "incomplete" if is_cut else "completed")
        if block.kind is BlockKind.TEXT:
            self._emit_about(block, "output_text.done", text=block.text, logprobs=[])
        elif block.kind is BlockKind.REASONING:
            self._emit_about(block, "reasoning_text.done", text=block.text)
        elif self._offer(block).is_custom:
            self._emit_about(block, "custom_tool_call_input.delta", delta=item["input"])
            self._emit_about(block, "custom_tool_call_input.done", input=item["input"])
        else:
            self._emit_about(block, "function_call_arguments.done", arguments=block.text)
        if block.kind is not BlockKind.CALL:
            self._emit_about(block, "content_part.done", part=_content_part(block))
        self._output.append(item)
        self._emit("response.output_item.done", {"output_index": block.index, "item": item})

    def _on_finish(self, finished: pb.Finished) -> None:
        if has_lost_its_fingerprint(finished):
            self._response["system_fingerprint"] = None
        self._response.update(status="completed", usage=_usage(finished.usage))
        if finished.reason == pb.FINISH_REASON_LENGTH:
            details = {"reason": "max_output_tokens"}
            self._response.update(status="incomplete", incomplete_details=details)

    def _emit_about(self, block: Block, name: str, **fields: object) -> None:
        place: JsonObject = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind is not BlockKind.CALL:
            place["content_index"] = 0
        self._emit(f"response.{name}", {**place, **fields})

    def _item(self, block: Block, status: str) -> JsonObject:
        item: JsonObject = {"id": self._item_id(block), "status": status}
        if block.kind is BlockKind.CALL:
            return item | self._call_fields(block)
        item["content"] = [_content_part(block)] if block.pieces else []
        if block.kind is BlockKind.TEXT:
            return item | {"type": "message", "role": "assistant"}
        if self._packs_reasoning and block.pieces:
            item["encrypted_content"] = pack_reasoning(block.text)
        return item | {"type": "reasoning", "summary": []}

    def _call_fields(self, block: Block) -> JsonObject:
        offer = self._offer(block)
        fields: JsonObject = {"call_id": block.call_id, "name": offer.name}
        if offer.namespace:
            fields["namespace"] = offer.namespace
        if offer.is_custom:
            text = block.arguments().get(tools.CUSTOM_PARAMETER, "")
            return fields | {"type": "custom_tool_call", "input": text}
        return fields | {"type": "function_call", "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        """An item's id, with the prefix by which some clients tell its type."""
        if block.kind is BlockKind.CALL:
            prefix = "ctc" if self._offer(block).is_custom else "fc"
        else:
            prefix = "msg" if block.kind is BlockKind.TEXT else "rs"
        return f"{prefix}_{self._answer_id}_{block.index}"

    def _offer(self, block: Block) -> tools.Offer:
        """The tool that a block calls. If it was not offered, the client can correct the model."""
        return self._offers.get(block.name) or tools.Offer(block.name)


def _content_part(block: Block) -> JsonObject:
    if block.kind is BlockKind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _echo(body: bodies.ResponsesBody) -> JsonObject:
    """The request's settings, which a response repeats."""
    choice = body.tool_choice
    return {
        "model": body.model,
        "instructions": body.instructions or None,
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "reasoning": {"effort": body.reasoning.effort or None, "summary": None},
        "text": {"format": _as_given(body.text.format)},
        "tools": [
            _as_given(tool) for tool in body.tools if not isinstance(tool, bodies.OfflineSearch)
        ],
        "tool_choice": choice.type if isinstance(choice, bodies.ToolMode) else _as_given(choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "store": False,
        "truncation": "disabled",
    }


def _as_given(value: Body) -> JsonObject:
    return value.model_dump(by_alias=True, exclude_unset=True)


def _usage(usage: pb.Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            **speculation_usage(usage.drafted_tokens, usage.accepted_tokens),
        },
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

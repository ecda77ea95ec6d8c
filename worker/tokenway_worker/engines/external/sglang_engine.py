"""SGLang behind the `Engine` interface."""

import os

# Otherwise SGLang takes logprobs after the temperature, and looks for an outward address.
os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"
os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")

import dataclasses
import json
import re
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import sglang
from grpc import StatusCode
from sglang.srt.server_args import ServerArgs

from tokenway.errors import ConfigError, ServiceError, TokenwayError, invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.engine.peer_options import SGLANG_NAMES
from tokenway_common.config.engine.sidecar import Layer
from tokenway_common.link import limits
from tokenway_common.link import worker_pb2 as link
from tokenway_worker.engines.external import per_request
from tokenway_worker.engines.external.arguments import (
    MODEL_IN_SIDECAR,
    ONE_MACHINE,
    ONLY_GENERATION,
    Arguments,
    Dialect,
    check_against,
)
from tokenway_worker.engines.external.per_request import Output, PerRequestEngine

_FROM_VLLM_NAMES = {ours: theirs for theirs, ours in SGLANG_NAMES.items()}
_NO_SERVER = "the router is the server; use its flags"
_UNKNOWN_CAPACITY = 256
_CONTEXT_KEPT_BACK = 2  # SGLang's scheduler shortens an answer that would reach the last positions.


def _rename(name: str, value: Any) -> tuple[str, Any]:
    """So that the common flags, which have vLLM's names, work here too."""
    if name == "enable_prefix_caching" and isinstance(value, bool):
        value = not value
    return _FROM_VLLM_NAMES.get(name, name), value


_DIALECT = Dialect(
    ServerArgs,
    objections={
        "model_path": MODEL_IN_SIDECAR,
        **dict.fromkeys(("host", "port", "api_key"), (lambda value: True, _NO_SERVER)),
        "use_ray": (bool, ONE_MACHINE),
        "disaggregation_mode": (lambda value: value != "null", "a worker runs whole requests"),
        "is_embedding": (bool, ONLY_GENERATION),
        "incremental_streaming_output": (
            lambda value: not value,
            "a worker streams only what is new",
        ),
        "allow_auto_truncate": (bool, "a prompt is never cut silently"),
        "preferred_sampling_params": (bool, "use override_generation_config"),
    },
    rename=_rename,
    shared_names={"tokenizer_path": "tokenizer"},
    inactive=dict.fromkeys(
        ("sampling_defaults", "tool_call_parser"), "the router does this itself"
    ),
)


def check_arguments(layers: Sequence[Layer]) -> Arguments:
    arguments = check_against(_DIALECT, layers)
    given = arguments.for_engine | {"incremental_streaming_output": True}
    if overrides := arguments.shared.hf_overrides:
        given["json_model_override_args"] = json.dumps(overrides)
    if given.get("device") == "auto":
        del given["device"]
    return dataclasses.replace(arguments, for_engine=given)


class SglangEngine(PerRequestEngine):
    def __init__(self, model: str, arguments: Arguments) -> None:
        super().__init__(model, arguments)
        given = arguments.for_engine
        try:
            self._engine = sglang.Engine(model_path=model, **given)
        except (ValueError, TypeError, AssertionError) as error:
            raise ConfigError(f"SGLang refuses its arguments: {error}") from None
        except RuntimeError as error:
            raise ServiceError(
                f"SGLang could not start, and its log has the cause: {error}"
            ) from None
        manager = self._engine.tokenizer_manager
        self._pids = list(self._engine.get_all_child_pids())
        self._lower_runs_first = given.get("schedule_low_priority_values_first", False)
        features = [link.FEATURE_PROMPT_LOGPROBS, link.FEATURE_CONSTRAINT]
        features += [link.FEATURE_LOGIT_BIAS, link.FEATURE_MIN_P]
        if given.get("enable_priority_scheduling"):
            features.append(link.FEATURE_PRIORITY)
        dtype = str(manager.model_config.dtype).removeprefix("torch.")
        self.complete_description(
            link.Description(
                engine=f"SGLang {sglang.__version__}, {dtype}",
                vocab_size=manager.model_config.vocab_size,
                max_model_len=manager.context_len,
                max_request_tokens=min(
                    manager.context_len - _CONTEXT_KEPT_BACK, manager.max_req_input_len
                ),
                max_logprobs=limits.LOGPROBS,
                max_running=given.get("max_running_requests", _UNKNOWN_CAPACITY),
                features=features,
            )
        )

    async def open_stream(self, name: str, job: link.Job) -> AsyncGenerator[Output, None]:
        scores_prompt = job.HasField("prompt_logprobs")
        results = await self._engine.async_generate(
            input_ids=[*job.prompt_ids, *job.generated_ids],
            sampling_params=sampling_parameters(job, self._assets.eos_token_ids),
            return_logprob=scores_prompt or job.HasField("logprobs"),
            logprob_start_len=0 if scores_prompt else -1,
            top_logprobs_num=max(job.logprobs, job.prompt_logprobs),
            stream=True,
            rid=name,
            priority=(job.priority if self._lower_runs_first else -job.priority) or None,
            cache_salt=job.cache_salt.hex() or None,
        )

        async def outputs() -> AsyncGenerator[Output, None]:
            is_first = True
            async for result in results:
                yield _translate(result, job, is_first)
                is_first = False

        return outputs()

    async def abort(self, name: str) -> None:
        self._engine.tokenizer_manager.abort_request(name)

    def check_health(self) -> None:
        import psutil

        for pid in self._pids:
            if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                raise ServiceError("a process of SGLang has died, and its log has the cause")

    def shut_down(self) -> None:
        self._engine.shutdown()


load = SglangEngine.load


def sampling_parameters(job: link.Job, end_ids: Sequence[int]) -> dict[str, Any]:
    least, most = per_request.remaining(job)
    parameters = per_request.shared_sampling(job) | {
        "sampling_seed": job.sampling.seed,
        "min_new_tokens": least,
        "max_new_tokens": most,
        "ignore_eos": not set(end_ids) <= set(job.stop_token_ids),
        "logit_bias": {str(token): bias for token, bias in job.sampling.logit_bias.items()} or None,
    }
    constraint = job.constraint
    match constraint.WhichOneof("kind"):
        case "choice":
            # Not `re.escape`, whose escaped white space some regex dialects refuse.
            options = (
                re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", each)
                for each in constraint.choice.options
            )
            parameters["regex"] = f"({'|'.join(options)})"
        case "grammar":
            parameters["ebnf"] = constraint.grammar
        case str(kind):
            parameters[kind] = getattr(constraint, kind)
    return parameters


def _translate(result: dict[str, Any], job: link.Job, is_first: bool) -> Output:
    meta = result["meta_info"]
    output = Output(list(result["output_ids"]), cached_tokens=meta.get("cached_tokens") or 0)
    if job.HasField("logprobs"):
        output.logprobs = _logprobs(meta, "output", job.logprobs, skip=0)
    if is_first and job.HasField("prompt_logprobs"):
        output.prompt_logprobs = _logprobs(meta, "input", job.prompt_logprobs, skip=1)
    if reason := meta.get("finish_reason"):
        if reason["type"] == "abort":
            message = f"SGLang ended the request: {reason.get('message')}"
            is_callers = reason.get("status_code") == 400
            output.outcome = (
                invalid(message) if is_callers else TokenwayError(StatusCode.INTERNAL, message)
            )
        else:
            is_stop = reason["type"] == "stop" and job.max_tokens
            output.outcome = pb.FINISH_REASON_STOP if is_stop else pb.FINISH_REASON_LENGTH
    return output


def _logprobs(
    meta: dict[str, Any], side: str, alternatives: int, skip: int
) -> list[pb.TokenLogprobs]:
    def entry(logprob: float, token_id: int, *_text: object) -> pb.Logprob:
        return pb.Logprob(token_id=token_id, logprob=per_request.finite(logprob))

    chosen = meta.get(f"{side}_token_logprobs") or []
    tops = meta.get(f"{side}_top_logprobs") or [None] * len(chosen)
    return [
        pb.TokenLogprobs(
            chosen=entry(*token), top=[entry(*each) for each in (top or ())[:alternatives]]
        )
        for token, top in zip(chosen[skip:], tops[skip:], strict=True)
    ]

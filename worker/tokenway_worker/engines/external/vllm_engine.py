"""vLLM behind the `Engine` interface."""

import os

# vLLM reads these when it is imported. The worker's threads would not survive a fork.
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")

from collections.abc import AsyncGenerator, Sequence
from typing import Any

import vllm
import vllm.config
from grpc import StatusCode
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from tokenway.errors import ConfigError, ServiceError, TokenwayError, invalid
from tokenway.v1 import fleet_pb2
from tokenway.v1 import inference_pb2 as pb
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

_DIALECT = Dialect(
    AsyncEngineArgs,
    objections={
        "model": MODEL_IN_SIDECAR,
        **dict.fromkeys(
            ("distributed_executor_backend", "data_parallel_backend"),
            (lambda value: value in ("ray", "external_launcher"), ONE_MACHINE),
        ),
        **dict.fromkeys(
            ("data_parallel_external_lb", "data_parallel_hybrid_lb"),
            (bool, ONE_MACHINE),
        ),
        "runner": (lambda value: value not in ("auto", "generate"), ONLY_GENERATION),
        "convert": (lambda value: value not in ("auto", "none"), ONLY_GENERATION),
        "tokens_only": (bool, "constraints need the tokenizer"),
        "logprobs_mode": (
            lambda value: value != "raw_logprobs",
            "logprobs are promised before penalties",
        ),
    },
    nested_classes={"speculative_config": vllm.config.SpeculativeConfig},
)
_NO_DEVICE = (
    "this build of vLLM finds no device to run on; the one on PyPI needs a GPU, and "
    "docs/engines.md names one for a CPU"
)
_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


def check_arguments(layers: Sequence[Layer]) -> Arguments:
    arguments = check_against(_DIALECT, layers)
    device, found = arguments.shared.device, current_platform.device_type
    if found and device not in ("auto", found):
        raise ConfigError(f"device is {device}, but this build of vLLM runs on {found}")
    return arguments


class VllmEngine(PerRequestEngine):
    def __init__(self, model: str, arguments: Arguments) -> None:
        super().__init__(model, arguments)
        if not current_platform.device_type:
            raise ConfigError(_NO_DEVICE)
        try:
            # Its periodic statistics lines are off unless asked for.
            given = AsyncEngineArgs(
                **{"disable_log_stats": True} | arguments.for_engine, model=model
            )
            self._llm = AsyncLLM.from_engine_args(given, stat_loggers=[self._load_reporter()])
        except (ValueError, TypeError) as error:
            raise ConfigError(f"vLLM refuses its arguments: {error}") from None
        except RuntimeError as error:
            raise ServiceError(
                f"vLLM could not start, and its log has the cause: {error}"
            ) from None
        config = self._llm.vllm_config
        served, most = config.model_config, config.model_config.max_logprobs
        features = [link.FEATURE_PROMPT_LOGPROBS, link.FEATURE_CONSTRAINT]
        if config.scheduler_config.policy == "priority":
            features.append(link.FEATURE_PRIORITY)
        if config.speculative_config is None:
            features += [link.FEATURE_LOGIT_BIAS, link.FEATURE_MIN_P]
        dtype = str(served.dtype).removeprefix("torch.")
        self.complete_description(
            link.Description(
                engine=f"vLLM {vllm.__version__}, {dtype}, {current_platform.device_type}",
                vocab_size=served.get_vocab_size(),
                max_model_len=served.max_model_len,
                max_request_tokens=served.max_model_len,
                max_logprobs=limits.LOGPROBS if most < 0 else min(most, limits.LOGPROBS),
                max_running=config.scheduler_config.max_num_seqs,
                features=features,
            )
        )

    async def open_stream(self, name: str, job: link.Job) -> AsyncGenerator[Output, None]:
        prompt = {"prompt_token_ids": [*job.prompt_ids, *job.generated_ids]}
        if job.cache_salt:
            prompt["cache_salt"] = job.cache_salt.hex()  # type: ignore[assignment]
        # Not `generate`, which would report a refusal only after the request had been accepted.
        collector = await self._llm.add_request(name, prompt, _sampling(job), priority=job.priority)

        async def outputs() -> AsyncGenerator[Output, None]:
            while True:
                result = await collector.get()
                yield _translate(result, job)
                if result.finished:
                    return

        return outputs()

    async def abort(self, name: str) -> None:
        if not self._llm.errored:
            await self._llm.abort(name)

    def as_failure(self, error: Exception) -> TokenwayError:
        is_callers = isinstance(error, getattr(vllm.exceptions, "VLLMClientError", ValueError))
        return invalid(str(error)[:500]) if is_callers else super().as_failure(error)

    def check_health(self) -> None:
        if self._llm.errored:
            raise ServiceError("vLLM's engine has died, and its log has the cause")

    def shut_down(self) -> None:
        self._llm.shutdown()

    def _load_reporter(self) -> type:
        engine = self

        class LoadReporter(StatLoggerBase):  # type: ignore[misc]
            def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
                self._cache = vllm_config.cache_config

            def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
                if scheduler_stats is not None:
                    blocks = self._cache.num_gpu_blocks or 0
                    used = round(scheduler_stats.kv_cache_usage * blocks)
                    engine.note_progress(fleet_pb2.Load(used_blocks=used, total_blocks=blocks))

            def log_engine_initialized(self) -> None:
                """The worker announces that itself."""

        return LoadReporter


load = VllmEngine.load


def _sampling(job: link.Job) -> SamplingParams:
    least, most = per_request.remaining(job)
    structured = None
    if kind := job.constraint.WhichOneof("kind"):
        value = (
            list(job.constraint.choice.options)
            if kind == "choice"
            else getattr(job.constraint, kind)
        )
        structured = StructuredOutputsParams(**{kind.removesuffix("_schema"): value})
    return SamplingParams(
        **per_request.shared_sampling(job),
        seed=job.sampling.seed,
        min_tokens=least,
        max_tokens=most,
        ignore_eos=structured is None,  # The end tokens that count are among the stop ids.
        logit_bias=dict(job.sampling.logit_bias) or None,
        logprobs=job.logprobs if job.HasField("logprobs") else None,
        prompt_logprobs=job.prompt_logprobs if job.HasField("prompt_logprobs") else None,
        structured_outputs=structured,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _translate(result: Any, job: link.Job) -> Output:
    (new,) = result.outputs
    output = Output(list(new.token_ids), cached_tokens=result.num_cached_tokens or 0)
    if new.logprobs:
        output.logprobs = [
            _logprobs(*pair, job.logprobs) for pair in zip(new.token_ids, new.logprobs, strict=True)
        ]
    if result.prompt_logprobs:
        pairs = zip(job.prompt_ids[1:], result.prompt_logprobs[1:], strict=True)
        output.prompt_logprobs = [_logprobs(*pair, job.prompt_logprobs) for pair in pairs]
    if result.finished:
        unusual = TokenwayError(
            StatusCode.INTERNAL, f"vLLM ended the request with {new.finish_reason!r}"
        )
        output.outcome = (
            _REASONS.get(new.finish_reason, unusual) if job.max_tokens else pb.FINISH_REASON_LENGTH
        )
    return output


def _logprobs(token_id: int, entries: dict[int, Any], alternatives: int) -> pb.TokenLogprobs:
    listed = {
        i: pb.Logprob(token_id=i, logprob=per_request.finite(e.logprob)) for i, e in entries.items()
    }
    top = sorted(listed.values(), key=lambda entry: -entry.logprob)[:alternatives]
    return pb.TokenLogprobs(chosen=listed[token_id], top=top)

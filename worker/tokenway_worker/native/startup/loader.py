"""From a model's name and options to a native engine that is ready to serve."""

import contextlib
import ctypes
import functools
import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import structlog
import torch
from rich.console import Console
from rich.progress import Progress

from tokenway.errors import ConfigError, printable
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.config.engine.sidecar import ResolvedOptions
from tokenway_common.link import worker_pb2 as link
from tokenway_common.service import machine
from tokenway_worker.checkpoint import files as checkpoint
from tokenway_worker.checkpoint.text_assets import load_text_assets
from tokenway_worker.native.backends.interface import Runner
from tokenway_worker.native.backends.reference.runner import ReferenceRunner
from tokenway_worker.native.engine import NativeEngine
from tokenway_worker.native.models.decoder import Decoder
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.registry import context_length, limit_context, read_spec
from tokenway_worker.native.runner.stepper import Stepper, calm_garbage_collector
from tokenway_worker.native.sampling.grammar import GrammarCompiler
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.scheduling.scheduler import Scheduler
from tokenway_worker.native.startup.kv_pool import prepare_pool
from tokenway_worker.native.startup.self_check import check_kernels
from tokenway_worker.native.weights.sources import RandomWeights, SafetensorsWeights, Weights

log = structlog.get_logger()

_DEFAULT_SEQUENCES = {"cpu": 64, "cuda": 256}
_DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 8192}


def load_engine(model: str, resolved: ResolvedOptions) -> NativeEngine:
    options = resolved.options
    device = options.device_given(torch.cuda.is_available())
    for name, reason in resolved.inactive(device).items():
        log.warning("option has no effect", option=name, reason=reason)
    if Path(model).is_dir() and (options.revision or options.download_dir):
        log.warning("option has no effect", option="revision, download_dir", reason="local model")
    folder = checkpoint.locate(model, checkpoint.TEXT_FILES, options.revision, options.download_dir)
    config = checkpoint.read_model_config(folder, options.hf_overrides)
    layout = _layout(config, options, device)  # Refuses what it must before the large download.
    _check_overrides(config, folder, options)
    assets = load_text_assets(folder, config, options)
    vocab_size = layout.spec.vocab_size
    assets.eos_token_ids[:] = [each for each in assets.eos_token_ids if each < vocab_size]
    if options.load_format != "dummy":
        checkpoint.locate(model, checkpoint.WEIGHT_FILES, options.revision, options.download_dir)
    with ThreadPoolExecutor(1) as beside:
        grammars = beside.submit(_grammar_compiler, assets, vocab_size)
        digest = beside.submit(
            checkpoint.weights_digest, folder, config, options.load_format == "dummy"
        )
        stepper = _load_stepper(folder, layout, options, device)
    description = _describe(stepper, digest.result(), options)
    description.model_names.extend(map(printable, options.served_model_name or [model]))
    if grammars.result():
        description.features.extend([link.FEATURE_CONSTRAINT, link.FEATURE_CONSTRAINT_RESUME])
    _return_freed_memory()
    calm_garbage_collector()
    return NativeEngine(stepper, description, assets, grammars.result())


def _load_stepper(folder: Path, layout: Layout, options: EngineOptions, device: str) -> Stepper:
    overlap = device == "cuda"
    threads = options.num_threads or machine.core_count()
    torch.set_num_threads(threads)
    make_backend, device = _backend_factory(options, device, threads)
    if options.kernels != "reference":
        check_kernels(make_backend, layout, device)
    backend = make_backend(layout)
    try:
        with _progress_bar() as on_progress:
            weights: Weights = RandomWeights(device)
            if options.load_format != "dummy":
                weights = SafetensorsWeights(folder, on_progress)
            backend.load(functools.partial(Decoder, layout, weights))
        blocks = prepare_pool(backend, options, device)
    except torch.OutOfMemoryError:
        raise ConfigError(
            "the model does not fit in the GPU's memory; try a smaller dtype or "
            "max_num_batched_tokens, or --engine vllm for quantized or parallel weights"
        ) from None
    limits = SchedulerLimits(
        layout.max_sequences,
        layout.max_tokens,
        layout.block_size,
        options.enable_chunked_prefill,
        options.enable_prefix_caching,
        layout.kv.windows,
    )
    return Stepper(Scheduler(BlockPool(blocks), limits), backend, overlap)


def _layout(config: dict[str, Any], options: EngineOptions, device: str) -> Layout:
    spec = read_spec(config)
    max_length = context_length(spec, options.max_model_len)
    max_tokens = options.max_num_batched_tokens or _DEFAULT_STEP_TOKENS[device]
    if conflict := options.step_budget_conflict(max_length):
        raise ConfigError(conflict)
    if not options.enable_chunked_prefill:
        max_tokens = max(max_tokens, max_length)
    dtype: str = options.dtype
    if dtype == "auto":
        dtype = str(config.get("dtype") or config.get("torch_dtype") or "float32")
    if dtype not in ("half", "float16", "bfloat16", "float", "float32"):
        raise ConfigError(f"the checkpoint's dtype {dtype!r} is not supported; set dtype")
    sequences = options.max_num_seqs or _DEFAULT_SEQUENCES[device]
    return Layout(
        limit_context(spec, max_length),
        getattr(torch, dtype),
        options.block_size,
        max_length,
        max_tokens,
        sequences,
    )


def _check_overrides(config: dict[str, Any], folder: Path, options: EngineOptions) -> None:
    """A key that is neither in `config.json` nor changes the model is a mistake."""
    original = checkpoint.read_model_config(folder, {})
    for key in options.hf_overrides.keys() - original.keys():
        without = {name: value for name, value in config.items() if name != key}
        with contextlib.suppress(ConfigError):
            if key != "eos_token_id" and read_spec(without) == read_spec(config):
                log.warning("option has no effect", option=f"hf_overrides.{key}", reason="unused")


def _backend_factory(
    options: EngineOptions, device: str, threads: int
) -> tuple[Callable[[Layout], Runner], str]:
    """Also returns torch's device, which under Triton's interpreter is the CPU."""
    if device == "cuda":
        from tokenway_worker.native.backends.cuda.launch import is_interpreted

        if not (is_interpreted() or torch.cuda.is_available()):
            raise ConfigError("device is cuda, but torch finds no GPU; use --device cpu")
    if options.kernels == "reference":
        return lambda layout: ReferenceRunner(layout, device), device
    if device == "cpu":
        from tokenway_worker.native.backends.cpu.runtime.runner import CpuRunner

        return lambda layout: CpuRunner(layout, threads), device
    from tokenway_worker.native.backends.cuda.runner import CudaRunner

    settings = {"invariant": options.batch_invariant, "graphs": not options.enforce_eager}
    return lambda layout: CudaRunner(layout, **settings), "cpu" if is_interpreted() else device


def _describe(stepper: Stepper, weights_digest: str, options: EngineOptions) -> link.Description:
    layout, arithmetic = stepper.runner.layout, stepper.runner.arithmetic()
    pool_tokens = stepper.scheduler.pool.size * layout.block_size
    if pool_tokens < layout.max_length:
        log.warning(
            "the KV pool is smaller than max_model_len, so longer requests are refused",
            pool_tokens=pool_tokens,
            max_model_len=layout.max_length,
        )
    dtype = str(layout.dtype).removeprefix("torch.")
    release = importlib.metadata.version("tokenway")
    features = [link.FEATURE_PROMPT_LOGPROBS, link.FEATURE_LOGIT_BIAS, link.FEATURE_MIN_P]
    if options.scheduling_policy == "priority":
        features.append(link.FEATURE_PRIORITY)
    return link.Description(
        engine=f"native, {dtype}, {arithmetic}",
        weights_digest=weights_digest,
        fingerprint=checkpoint.digest_of(
            weights_digest, dtype, layout.block_size, arithmetic, release
        ),
        vocab_size=layout.spec.vocab_size,
        max_model_len=layout.max_length,
        max_request_tokens=min(layout.max_length, pool_tokens),
        max_logprobs=min(options.max_logprobs, layout.spec.vocab_size),
        block_size=layout.block_size if options.enable_prefix_caching else 0,
        max_running=layout.max_sequences,
        batch_invariant=stepper.runner.is_invariant,
        features=features,
    )


def _grammar_compiler(assets: link.TextAssets, vocab_size: int) -> GrammarCompiler | None:
    try:
        return GrammarCompiler(assets, vocab_size)
    except ValueError as error:
        log.warning("constraints are refused for this tokenizer", cause=str(error))
        return None


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Loading weights", total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def _return_freed_memory() -> None:
    """glibc keeps the buffers that loading has freed, unless it is asked."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)

"""From a model's name and options to a native engine that is ready to serve."""

import contextlib
import ctypes
import functools
import gc
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import structlog
import torch
from rich.console import Console
from rich.progress import Progress

from tokenway.errors import ConfigError, printable
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.config.engine.sidecar import ResolvedOptions
from tokenway_common.link import worker_pb2 as link
from tokenway_worker.checkpoint import files
from tokenway_worker.checkpoint.text_assets import load_text_assets
from tokenway_worker.native.engine import NativeEngine
from tokenway_worker.native.models.decoder import Decoder
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.registry import read_spec
from tokenway_worker.native.runner.stepper import Stepper, calm_garbage_collector
from tokenway_worker.native.sampling.grammar import GrammarCompiler
from tokenway_worker.native.scheduling.block_pool import BlockPool
from tokenway_worker.native.scheduling.scheduler import Scheduler
from tokenway_worker.native.startup.description import describe
from tokenway_worker.native.startup.devices import Backend, choose_backend, choose_device
from tokenway_worker.native.startup.memory import allocate_pool, require_room
from tokenway_worker.native.startup.plan import ServingPlan, plan_serving
from tokenway_worker.native.startup.self_check import check_kernels, check_sampler
from tokenway_worker.native.weights.sources import RandomWeights, SafetensorsWeights, Weights

log = structlog.get_logger()


def load_engine(model: str, resolved: ResolvedOptions) -> NativeEngine:
    options = resolved.options
    device = choose_device(options)
    _warn_of_inactive_options(model, resolved, device)
    folder = files.locate(model, files.TEXT_FILES, options.revision, options.download_dir)
    versions = files.file_versions(folder)
    config = files.read_model_config(folder, options.hf_overrides)
    # Whatever can be refused is refused before the large download.
    plan = plan_serving(config, options, device)
    backend = choose_backend(options, device)
    require_room(plan, backend)
    _warn_of_unused_overrides(config, folder, options)
    assets = load_text_assets(folder, config, options)
    vocab_size = plan.spec.vocab_size
    assets.eos_token_ids[:] = [each for each in assets.eos_token_ids if each < vocab_size]
    is_dummy = options.load_format == "dummy"
    if not is_dummy:
        files.locate(model, files.WEIGHT_FILES, options.revision, options.download_dir)
    with ThreadPoolExecutor(1) as beside:
        grammars = beside.submit(_grammar_compiler, assets, vocab_size)
        digest = beside.submit(files.weights_digest, folder, config, is_dummy)
        stepper = _load_stepper(folder, plan, backend)
    files.require_unchanged(folder, versions)
    description = describe(stepper, plan, digest.result())
    description.model_names.extend(map(printable, options.served_model_name or [model]))
    if grammars.result():
        description.features.extend([link.FEATURE_CONSTRAINT, link.FEATURE_CONSTRAINT_RESUME])
    _return_freed_memory()
    calm_garbage_collector()
    return NativeEngine(stepper, description, assets, grammars.result())


def _load_stepper(folder: Path, plan: ServingPlan, backend: Backend) -> Stepper:
    limits = plan.limits
    device = backend.torch_device
    layout = Layout(
        plan.spec,
        getattr(torch, plan.dtype),
        limits.block_size,
        plan.max_length,
        limits.max_tokens,
        limits.max_sequences,
    )
    try:
        if plan.options.kernels != "reference":
            check_kernels(backend.make_runner, layout, device)
        if device == "cuda":
            gc.collect()  # The check's model lies in a cycle, and would shrink the KV pool.
        runner = backend.make_runner(layout)
        with _weights(folder, plan, device) as weights:
            runner.load(functools.partial(Decoder, layout, weights))
        blocks = allocate_pool(runner, plan, device)
        if plan.options.kernels != "reference":
            check_sampler(runner, device)
    except torch.OutOfMemoryError:
        raise ConfigError(
            "the model does not fit in the GPU's memory; try a smaller dtype, KV pool or "
            "max_num_batched_tokens, or --engine vllm for quantized or parallel weights"
        ) from None
    return Stepper(Scheduler(BlockPool(blocks), limits), runner, overlap=plan.device == "cuda")


@contextlib.contextmanager
def _weights(folder: Path, plan: ServingPlan, device: str) -> Iterator[Weights]:
    """On a terminal, a bar shows how many have been taken."""
    if plan.options.load_format == "dummy":
        yield RandomWeights(device)
        return
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Loading weights", total=None)

        def show(done: int, total: int) -> None:
            progress.update(task, completed=done, total=total)

        names = plan.spec.names
        yield SafetensorsWeights(folder, show, dict(names.renamed), names.unused)


def _warn_of_inactive_options(model: str, resolved: ResolvedOptions, device: str) -> None:
    for name, reason in resolved.inactive(device).items():
        log.warning("option has no effect", option=name, reason=reason)
    if Path(model).is_dir() and (resolved.options.revision or resolved.options.download_dir):
        log.warning("option has no effect", option="revision, download_dir", reason="local model")


def _warn_of_unused_overrides(
    config: Mapping[str, object], folder: Path, options: EngineOptions
) -> None:
    """A key that is neither in `config.json` nor changes the model is a mistake."""
    known = files.read_model_config(folder, {}).keys() | {"eos_token_id"}
    known.discard("architectures")  # It chooses the family only without a known model_type.
    for key in options.hf_overrides.keys() - known:
        without = {name: value for name, value in config.items() if name != key}
        with contextlib.suppress(ConfigError):
            if read_spec(without) == read_spec(config):
                log.warning("option has no effect", option=f"hf_overrides.{key}", reason="unused")


def _grammar_compiler(assets: link.TextAssets, vocab_size: int) -> GrammarCompiler | None:
    try:
        return GrammarCompiler(assets, vocab_size)
    except ValueError as error:
        log.warning("constraints are refused for this tokenizer", cause=str(error))
        return None


def _return_freed_memory() -> None:
    """glibc keeps the buffers that loading has freed, unless it is asked."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)

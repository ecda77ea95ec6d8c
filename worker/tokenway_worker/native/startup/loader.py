"""From a model's name and options to a native engine that is ready to serve."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import structlog
import torch

from tokenway.errors import printable
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.config.engine.sidecar import ResolvedOptions
from tokenway_common.link import worker_pb2 as link
from tokenway_common.service.garbage_collector import calm_garbage_collector
from tokenway_worker.checkpoint import files
from tokenway_worker.checkpoint.text_assets import load_text_assets
from tokenway_worker.engines.interface import Engine
from tokenway_worker.native.adapters.engine import NativeAdapterEngine
from tokenway_worker.native.adapters.library import AdapterLibrary
from tokenway_worker.native.adapters.stepper import AdapterStepper, DeviceSlots
from tokenway_worker.native.engine import NativeEngine
from tokenway_worker.native.models.registry import read_spec
from tokenway_worker.native.pooling.checkpoint import is_pooling_model, read_pooling_model
from tokenway_worker.native.runner.stepper import Stepper
from tokenway_worker.native.sampling.grammar import GrammarCompiler
from tokenway_worker.native.scheduling.hybrid_scheduler import make_scheduler
from tokenway_worker.native.startup.description import describe
from tokenway_worker.native.startup.devices import choose_backend, choose_device
from tokenway_worker.native.startup.memory import require_room, return_freed_memory
from tokenway_worker.native.startup.overrides import warn_of_mistaken_overrides
from tokenway_worker.native.startup.plan import plan_serving
from tokenway_worker.native.startup.pooling.loader import load_pooling_engine
from tokenway_worker.native.startup.ranks import load_on_ranks
from tokenway_worker.native.startup.speculation import load_draft_model, make_speculator

log = structlog.get_logger()


def load_engine(model: str, resolved: ResolvedOptions) -> Engine:
    options = resolved.options
    device = choose_device(options)
    _warn_of_inactive_options(model, resolved, device)
    folder = files.locate(model, files.TEXT_FILES, options.revision, options.download_dir)
    versions = files.file_versions(folder)
    stored = files.read_model_config(folder, {})
    config = files.with_overrides(stored, options.hf_overrides)
    engine: Engine
    if is_pooling_model(folder, config, options):
        read_model = functools.partial(read_pooling_model, folder, options=options)
        warn_of_mistaken_overrides(stored, config, read_model)
        engine = load_pooling_engine(model, folder, config, options, device)
    else:
        warn_of_mistaken_overrides(stored, config, read_spec)
        engine = _load_generating_engine(model, folder, config, options, device)
    files.require_unchanged(folder, versions)
    return_freed_memory()
    calm_garbage_collector()
    return engine


def _load_generating_engine(
    model: str, folder: Path, config: dict[str, object], options: EngineOptions, device: str
) -> NativeEngine:
    # Whatever can be refused is refused before the large download.
    plan = plan_serving(config, options, device)
    backend = choose_backend(options, device)
    require_room(plan, backend)
    assets = load_text_assets(folder, config, options)
    vocab_size = plan.spec.vocab_size
    assets.eos_token_ids[:] = [each for each in assets.eos_token_ids if each < vocab_size]
    library = None
    if options.enable_lora:
        library = AdapterLibrary(plan.spec, getattr(torch, plan.dtype), options)
    draft_model = load_draft_model(plan, backend)
    if draft_model:
        require_room(plan, backend)
    is_dummy = options.load_format == "dummy"
    if not is_dummy:
        files.download_weights(model, options.revision, options.download_dir)
    with ThreadPoolExecutor(1) as beside:
        grammars = beside.submit(_grammar_compiler, assets, vocab_size)
        digest = beside.submit(files.weights_digest, folder, config, is_dummy)
        loaded = load_on_ranks(folder, plan, backend)
    limits = plan.limits_for(loaded.blocks)
    if plan.limits.draft_rows and not limits.draft_rows:
        log.warning(
            "speculation is off, for lack of recurrent states", option_to_raise=plan.pool_option
        )
    scheduler = make_scheduler(loaded.blocks, limits)
    speculator = make_speculator(options.speculative_config, scheduler, draft_model)
    description = describe(loaded, plan, digest.result(), drafts=speculator is not None)
    description.model_names.extend(map(printable, options.served_model_name or [model]))
    if grammars.result():
        description.features.extend([link.FEATURE_CONSTRAINT, link.FEATURE_CONSTRAINT_RESUME])

    overlap = device == "cuda"
    if library is None:
        stepper = Stepper(scheduler, loaded.runner, overlap, speculator)
        engine = NativeEngine(stepper, description, assets, grammars.result())
    else:
        slots = DeviceSlots(options.max_loras, loaded.write_adapter, library.loaded)
        stepper = AdapterStepper(scheduler, loaded.runner, overlap, speculator, slots)
        engine = NativeAdapterEngine(stepper, description, assets, grammars.result(), library)
    if loaded.failure:
        loaded.failure.add_done_callback(lambda failure: engine.fail(failure.result()))
    return engine


def _warn_of_inactive_options(model: str, resolved: ResolvedOptions, device: str) -> None:
    for name, reason in resolved.inactive(device).items():
        log.warning("option has no effect", option=name, reason=reason)
    if Path(model).is_dir() and (resolved.options.revision or resolved.options.download_dir):
        log.warning("option has no effect", option="revision, download_dir", reason="local model")


def _grammar_compiler(assets: link.TextAssets, vocab_size: int) -> GrammarCompiler | None:
    try:
        return GrammarCompiler(assets, vocab_size)
    except ValueError as error:
        log.warning("constraints are refused for this tokenizer", cause=str(error))
        return None

"""From a pooling model's name and options to an engine that is ready to serve."""

import functools
import importlib.metadata
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal

from tokenway.errors import ConfigError, printable
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.link import worker_pb2 as link
from tokenway_common.service import machine
from tokenway_worker.checkpoint import files
from tokenway_worker.native.backends.encoder_interface import EncoderRunner
from tokenway_worker.native.backends.reference.encoder import ReferenceEncoderRunner
from tokenway_worker.native.models.encoder import Encoder
from tokenway_worker.native.models.encoder_ops import EncoderLayout
from tokenway_worker.native.models.encoder_spec import EncoderSpec
from tokenway_worker.native.models.layout import Layout
from tokenway_worker.native.models.spec import ModelSpec
from tokenway_worker.native.pooling.backbones import (
    Backbone,
    DecoderBackbone,
    EncoderBackbone,
    HeadlessDecoder,
    Piece,
)
from tokenway_worker.native.pooling.engine import PoolingEngine
from tokenway_worker.native.pooling.head import Head
from tokenway_worker.native.pooling.scheduler import PoolingScheduler
from tokenway_worker.native.pooling.text import load_pooling_assets
from tokenway_worker.native.startup.devices import Backend, choose_backend
from tokenway_worker.native.startup.pooling.plan import BLOCK_SIZE, PoolingPlan, plan_pooling
from tokenway_worker.native.startup.pooling.self_check import check_encoder_kernels
from tokenway_worker.native.startup.pooling.weights import PoolingWeights
from tokenway_worker.native.startup.self_check import check_kernels
from tokenway_worker.native.weights.sources import Weights

_ADVICE = "Lower max_model_len or max_num_batched_tokens, or choose a smaller dtype or model"


def load_pooling_engine(
    model: str, folder: Path, config: dict[str, object], options: EngineOptions, device: str
) -> PoolingEngine:
    """Load a model whose text files are in `folder`, and whose `config` is read already."""
    # Whatever can be refused is refused before the large download.
    plan = plan_pooling(folder, config, options, device)
    backend = choose_backend(options, device)
    _require_room(plan, backend.torch_device)
    assets = load_pooling_assets(folder, config, plan.model, options)
    if options.load_format != "dummy":
        files.download_weights(model, options.revision, options.download_dir)
    weights = PoolingWeights(folder, plan, assets.tokenizer_json)
    head = Head(plan.model.recipe, weights)
    try:
        backbone = _load_backbone(plan, weights.transformer(backend.torch_device), backend, device)
    except torch.OutOfMemoryError:
        raise ConfigError(f"the model does not fit in the GPU's memory. {_ADVICE}") from None
    description = _describe(plan, backbone, weights.digest(config))
    description.model_names.extend(map(printable, options.served_model_name or [model]))
    scheduler = PoolingScheduler(head, plan.max_tokens, plan.max_inputs)
    return PoolingEngine(scheduler, backbone, head, description, assets)


def _require_room(plan: PoolingPlan, device: str) -> None:
    room = machine.available_memory()
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        room = min(free, int(total * plan.options.gpu_memory_utilization))
    needed = plan.weight_bytes + plan.working_bytes + plan.pool_bytes
    if needed > room:
        raise ConfigError(
            f"the model needs {decimal(needed)} of memory, of which {decimal(plan.weight_bytes)} "
            f"are weights, but {decimal(room)} is available on {device}. {_ADVICE}"
        )


def _load_backbone(plan: PoolingPlan, weights: Weights, backend: Backend, device: str) -> Backbone:
    spec = plan.model.spec
    backbone: Backbone
    if isinstance(spec, EncoderSpec):
        backbone = _load_encoder(plan, spec, weights, backend, device)
    else:
        backbone = _load_decoder(plan, spec, weights, backend)
    # One step touches every weight, and compiles what the check has not.
    backbone.hidden_states([Piece(np.zeros(1, np.int32), 1, range(1), range(1))])
    return backbone


def _load_encoder(
    plan: PoolingPlan, spec: EncoderSpec, weights: Weights, backend: Backend, device: str
) -> EncoderBackbone:
    layout = EncoderLayout(spec, getattr(torch, plan.dtype), plan.max_length, plan.max_tokens)
    make_runner = _encoder_runner(plan.options, device)
    if plan.options.kernels != "reference":
        check_encoder_kernels(make_runner, layout, backend.torch_device)
    runner = make_runner(layout)
    runner.load(functools.partial(Encoder, layout, weights))
    return EncoderBackbone(runner)


def _encoder_runner(
    options: EngineOptions, device: str
) -> Callable[[EncoderLayout], EncoderRunner]:
    if options.kernels == "reference":
        return functools.partial(ReferenceEncoderRunner, device=device)
    if device == "cuda":
        from tokenway_worker.native.backends.cuda.encoder import CudaEncoderRunner

        return functools.partial(
            CudaEncoderRunner, invariant=options.batch_invariant, graphs=not options.enforce_eager
        )
    from tokenway_worker.native.backends.cpu.runtime.encoder import CpuEncoderRunner

    return functools.partial(CpuEncoderRunner, threads=options.num_threads or machine.core_count())


def _load_decoder(
    plan: PoolingPlan, spec: ModelSpec, weights: Weights, backend: Backend
) -> DecoderBackbone:
    dtype = getattr(torch, plan.dtype)
    layout = Layout(spec, dtype, BLOCK_SIZE, plan.max_length, plan.max_tokens, plan.max_inputs)
    if plan.options.kernels != "reference":
        check_kernels(backend.make_runner, layout, backend.torch_device)
    runner = backend.make_runner(HeadlessDecoder.runner_layout(layout))
    runner.load(functools.partial(HeadlessDecoder, layout, weights))
    return DecoderBackbone(runner, plan.pool_blocks(spec))


def _describe(plan: PoolingPlan, backbone: Backbone, weights_digest: str) -> link.Description:
    arithmetic = backbone.runner.arithmetic()
    release = importlib.metadata.version("tokenway")
    has_priority = plan.options.scheduling_policy == "priority"
    return link.Description(
        engine=f"native, {plan.dtype}, {arithmetic}",
        task=pb.TASK_RERANK if plan.model.recipe.is_reranker else pb.TASK_EMBED,
        dimensions=plan.dimensions,
        weights_digest=weights_digest,
        fingerprint=files.digest_of(weights_digest, plan.dtype, arithmetic, release),
        vocab_size=plan.model.spec.vocab_size,
        max_model_len=plan.max_length,
        max_request_tokens=plan.max_length,
        max_running=plan.max_inputs,
        batch_invariant=backbone.runner.is_invariant,
        features=[link.FEATURE_PRIORITY] if has_priority else [],
    )

"""What `serve`, `check` and `render` share: a model or a file, with the flags laid over it."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from tokenway.errors import ConfigError
from tokenway_common.config.deployment.draft import LoadedModel
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.config.engine.sidecar import Layer, Setting, merge_layers, resolve_options
from tokenway_common.config.loading import SUFFIXES, LoadedDeployment
from tokenway_common.config.reading.document import Node
from tokenway_common.config.reading.suggestions import describe
from tokenway_router.access.tenants import Tenants
from tokenway_tools.cli import flags
from tokenway_tools.cli.engine_flags import command_line_layers
from tokenway_tools.supervisor.plan import ModelPlan
from tokenway_worker.engines.registry import check_native_options


def names_a_deployment(source: str) -> bool:
    """A directory with a `config.json` is a model, and any other a set of deployment files."""
    if os.path.isdir(source):
        return not Path(source, "config.json").exists()
    return os.path.exists(source) or source.lower().endswith(SUFFIXES)


def single_model(model: str) -> LoadedDeployment:
    try:
        return LoadedDeployment(
            [LoadedModel(ModelConfig(model=model), [], Node(model, Path(model)))]
        )
    except ValidationError as error:
        raise ConfigError(f"the model's name {describe(error.errors()[0])}") from None


def plan_models(loaded: LoadedDeployment, args: argparse.Namespace) -> list[ModelPlan]:
    """Validates native options. Another engine's can only be checked in its own environment."""
    above, plans, problems = command_line_layers(args), [], list[str]()
    overrides = {name: getattr(args, name, None) for name in ("engine", "python", "replicas")}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if "replicas" in overrides:
        overrides["autoscaling"] = None
    for model in loaded.models:
        try:
            plans.append(
                _plan(
                    model.config.model_copy(update=overrides),
                    [model.layer, *above],
                    model.node.origin,
                )
            )
        except ConfigError as error:
            problems += error.problems
    if len({plan.name for plan in plans}) < len(plans):
        problems.append("served_model_name would give several models the same name")
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    return plans


def check_before_start(plans: Sequence[ModelPlan], args: argparse.Namespace) -> None:
    """The files that flags and options name, so that no process starts only to fail."""
    flags.server_tls(args)
    if args.api_keys:
        Tenants(args.api_keys)
    for plan in plans:
        if plan.config.engine == "native":
            check_native_options(plan.layers)


def _plan(config: ModelConfig, layers: list[Layer], place: str) -> ModelPlan:
    if config.name:
        own = config.engine_args.get("served_model_name") or []
        names = dict.fromkeys([config.name, *(own if isinstance(own, list) else [str(own)])])
        layers.insert(1, [Setting("served_model_name", list(names), place)])
    if config.engine == "native":
        resolve_options(layers)
    values, _ = merge_layers(layers, [])
    named = config.model_copy(update={"engine_args": values, "name": None})
    return ModelPlan(named.model_copy(update={"name": named.served_name}), layers)

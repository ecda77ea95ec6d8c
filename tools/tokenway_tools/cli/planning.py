"""What `serve`, `check`, `render` and `batch` share: a model or a file, under the flags."""

import argparse
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from tokenway.errors import ConfigError
from tokenway_common.config.deployment.draft import LoadedModel
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.config.engine import peer_options
from tokenway_common.config.engine.sidecar import Layer, ResolvedOptions, Setting, merge
from tokenway_common.config.loading import SUFFIXES, LoadedDeployment, load_deployment
from tokenway_common.config.reading.document import Node
from tokenway_common.config.reading.fields import listed
from tokenway_common.config.reading.problems import collecting
from tokenway_common.config.reading.suggestions import describe
from tokenway_common.service import machine
from tokenway_router.access.tenants import Tenants
from tokenway_tools.cli import credentials, flags
from tokenway_tools.cli.engine_flags import command_line_layers
from tokenway_tools.supervisor.checkpoints import inspect_native, is_path
from tokenway_tools.supervisor.plan import FleetPlan, ModelPlan
from tokenway_worker.engines.registry import check_native_options

Validate = Callable[[Sequence[Layer]], ResolvedOptions]
MODEL_FLAGS = {
    "engine": "engine",
    "python": "python",
    "replicas": "replicas",
    "seed": "seed",
    "chat_template_kwargs": "default_chat_template_kwargs",
}
"""The fields of a model that flags replace, each with its flag."""


def names_a_deployment(source: str) -> bool:
    """Tells deployment files from a model, which is a Hub name or a folder with `config.json`."""
    if os.path.isdir(source):
        return not Path(source, "config.json").exists()
    return os.path.exists(source) or source.lower().endswith(SUFFIXES)


def single_model(model: str) -> LoadedDeployment:
    """The deployment of one model, with nothing but its name given."""
    try:
        config = ModelConfig(model=model)
    except ValidationError as error:
        raise ConfigError(f"the model's name {describe(error.errors()[0])}") from None
    return LoadedDeployment([LoadedModel(config, [], Node(model, Path(model)))])


def load_model_or_file(source: str) -> LoadedDeployment:
    return load_deployment(source) if names_a_deployment(source) else single_model(source)


def plan_fleet(loaded: LoadedDeployment, args: argparse.Namespace) -> FleetPlan:
    """A deployment on this machine, with the keys and the listener that the flags give it."""
    problems = list(args.line.problems)
    with collecting(problems):
        local = plan_on_this_machine(loaded, args)
    with collecting(problems):
        credentials.server_tls(args)
    with collecting(problems):
        tenants = Tenants.of_keys(args.api_key) if args.api_key else credentials.tenants(args)
    if problems:
        raise ConfigError(*problems)
    http_options = flags.http_options(args, loaded.http_options)
    return FleetPlan(local.models, tenants, http_options, [*local.notices, *args.line.notices])


def plan_on_this_machine(loaded: LoadedDeployment, args: argparse.Namespace) -> FleetPlan:
    """Merges a deployment with the flags, and validates it.

    It also reads local configs and the other named files, so that nothing starts only to fail.
    """
    models = plan_models(loaded, args, check_native_options)
    has_gpus = bool(machine.visible_gpus())
    problems: list[str] = []
    for plan in models:
        if plan.native and is_path(plan.config.model):
            with collecting(problems):
                inspect_native(plan, has_gpus)
    if problems:
        raise ConfigError(*problems)
    notices = [notice for plan in models for notice in plan.local_notices(has_gpus)]
    return FleetPlan(models, None, loaded.http_options, [*loaded.notices, *notices])


def begin(args: argparse.Namespace) -> str:
    """The model or file that a command line names. Its token is in force from here on."""
    if args.source is None:
        raise ConfigError(*args.line.problems)
    if args.hf_token:  # Workers inherit it, so it stands in no file and in no child's arguments.
        os.environ["HF_TOKEN"] = args.hf_token
    return str(args.source)


def plan_models(
    loaded: LoadedDeployment, args: argparse.Namespace, validate: Validate
) -> list[ModelPlan]:
    """Lays the flags over each model, and validates the native engine's options.

    Another engine's can be checked only in its own environment.
    """
    flag_layers = command_line_layers(args)
    overrides = _model_flags(args)
    plans = []
    problems: list[str] = []
    for model in loaded.models:
        config = model.config.model_copy(update=overrides)
        layers = [model.layer, _name_layer(model), *flag_layers]
        if config.seed is not None and config.engine != "native":
            # Such an engine draws the noise of unseeded requests itself.
            layers.insert(0, [Setting("seed", config.seed, model.origin("seed"))])
        with collecting(problems):
            plans.append(_plan(config, layers, validate))
    if len({plan.name for plan in plans}) < len(plans):
        problems.append("served_model_name would give several models the same name")
    problems += _adapter_name_clashes(plans)
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    return plans


def _adapter_name_clashes(plans: Sequence[ModelPlan]) -> Iterator[str]:
    owners: dict[str, str] = {}
    for plan in plans:
        aliases = listed(plan.config.engine_args.get("served_model_name"))
        names = aliases if isinstance(aliases, list) else []
        owners |= {str(name): "a model" for name in (plan.name, *names)}
    for plan in plans:
        for name in plan.config.adapter_names:
            if name in owners:
                yield f"{plan.name}: the adapter {name!r} has the name of {owners[name]}"
            owners[name] = f"an adapter of {plan.name}"


def _model_flags(args: argparse.Namespace) -> dict[str, object]:
    """The fields of every model that flags replace. Not each command has all of these flags."""
    values = {field: getattr(args, flag, None) for field, flag in MODEL_FLAGS.items()}
    overrides = {name: value for name, value in values.items() if value is not None}
    if "replicas" in overrides:
        overrides["autoscaling"] = None
    return overrides


def _name_layer(model: LoadedModel) -> Layer:
    """Puts the model's `name` before the names that its own options give."""
    if not model.config.name:
        return []
    aliases = model.config.engine_args.get("served_model_name") or []
    if not isinstance(aliases, list):
        aliases = [str(aliases)]
    names = [model.config.name, *(alias for alias in aliases if alias != model.config.name)]
    return [Setting("served_model_name", names, model.node.origin)]


def _plan(config: ModelConfig, layers: list[Layer], validate: Validate) -> ModelPlan:
    native = validate(layers) if config.engine == "native" else None
    options = merge(layers, peer_options.translate) if native else merge(layers)
    merged = config.model_copy(update={"engine_args": options.values, "name": None})
    plan = ModelPlan(merged.model_copy(update={"name": merged.served_name}), layers, native)
    gpus = plan.gpus(machine_has_some=True)
    ranks = plan.needs.ranks
    if 0 < gpus < ranks:
        raise ConfigError(
            f"{plan.name}: its {ranks} ranks need a GPU each, but resources.gpus is {gpus}"
        )
    return plan

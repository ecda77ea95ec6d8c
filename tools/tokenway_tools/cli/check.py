"""`tokenway check`"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tokenway.errors import ConfigError, printable
from tokenway_common.config.deployment.draft import LoadedModel
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.config.engine.sidecar import FLAGS, merge_layers, sidecar_layer
from tokenway_common.config.loading import (
    LoadedDeployment,
    is_deployment,
    load_deployment,
)
from tokenway_common.config.reading.document import Node
from tokenway_common.config.reading.files import read_json
from tokenway_common.service import machine
from tokenway_tools.cli.planning import (
    check_before_start,
    names_a_deployment,
    plan_models,
    single_model,
)
from tokenway_tools.redaction import HIDDEN, redacted
from tokenway_tools.supervisor.layers_file import write_layers
from tokenway_tools.supervisor.plan import ModelPlan
from tokenway_tools.tables import print_table
from tokenway_worker.engines.registry import check_adapter_arguments, check_native_options

_HEADERS = ("Option", "Value", "Origin", "Note")


def run(args: argparse.Namespace) -> None:
    loaded, is_sidecar = _load(args)
    plans = plan_models(loaded, args)
    check_before_start(plans, args)
    for model, plan in zip(loaded.models, plans, strict=True):
        if plan.config.engine != "native" and plan.config.python:
            _check_in_own_environment(plan)
            continue
        rows = _native_rows(plan) if plan.config.engine == "native" else _adapter_rows(plan)
        if not is_sidecar:
            rows = _deployment_rows(model, plan) + rows
        print_table(_HEADERS, rows, title="" if is_sidecar else plan.name)
    for name, value in loaded.http_options.model_dump(exclude_none=True).items():
        flag = args.host if name == "host" else args.http_port
        print(f"http_options.{name}: {value if flag is None else f'{flag} ({FLAGS})'}")
    for notice in loaded.notices:
        print(f"No effect: {notice}")
    if not args.layers:
        print("The configuration is valid.")


def _load(args: argparse.Namespace) -> tuple[LoadedDeployment, bool]:
    """The file as a deployment, and whether it is a sidecar."""
    path = Path(args.source)
    if args.layers or (os.path.isdir(path) and not names_a_deployment(args.source)):
        return single_model(args.source), True
    if os.path.isdir(path) or path.suffix.lower() in (".yaml", ".yml"):
        return load_deployment(path), False
    if is_deployment(content := read_json(path)):
        return load_deployment(path), False
    layer = sidecar_layer(content, path)
    return LoadedDeployment(
        [LoadedModel(ModelConfig(model="any"), layer, Node(content, path))]
    ), True


def _native_rows(plan: ModelPlan) -> list[tuple[str, ...]]:
    resolved = check_native_options(plan.layers)
    device = resolved.options.device_given(plan.gpus(bool(machine.visible_gpus())) > 0)
    notes = {name: f"inactive: {why}" for name, why in resolved.inactive(device).items()}
    values = resolved.options.model_dump()
    values["override_generation_config"] = resolved.options.override_generation_config.model_dump(
        exclude_none=True
    )
    values |= {name: setting.value for name, setting in resolved.neutral.items()}
    origins = resolved.origins | {name: each.origin for name, each in resolved.neutral.items()}
    return [
        (name, _shown(name, value), origins.get(name, "default"), notes.get(name, ""))
        for name, value in values.items()
    ]


def _adapter_rows(plan: ModelPlan) -> list[tuple[str, ...]]:
    inactive = check_adapter_arguments(plan.config.engine, plan.layers).inactive
    values, sources = merge_layers(plan.layers, [])
    notes = {name: f"inactive: {why}" for name, why in inactive.items()}
    return [
        (n, _shown(n, value), sources[n].origin, notes.get(n, "")) for n, value in values.items()
    ]


def _deployment_rows(model: LoadedModel, plan: ModelPlan) -> list[tuple[str, ...]]:
    in_file = model.config.model_dump(exclude={"engine_args"})
    effective = plan.config.model_dump(exclude={"engine_args"})
    effective["env"] = dict.fromkeys(plan.config.env, HIDDEN)
    rows: list[tuple[str, ...]] = []
    for name, value in effective.items():
        is_flag = name in ("engine", "python", "replicas", "autoscaling") and value != in_file[name]
        parts = (
            {(name, k): v for k, v in value.items()}
            if isinstance(value, dict)
            else {(name,): value}
        )
        rows += [
            (".".join(path), _shown(path[-1], each), FLAGS if is_flag else model.origin(*path), "")
            for path, each in parts.items()
            if each not in (None, [])
        ]
    return rows


def _shown(name: str, value: Any) -> str:
    return json.dumps(redacted(value, name), ensure_ascii=False)


def _check_in_own_environment(plan: ModelPlan) -> None:
    with tempfile.TemporaryDirectory() as folder:
        layers = write_layers(plan.layers, Path(folder, "layers.json"))
        command = [*plan.command("check"), f"--engine={plan.config.engine}", layers, "any"]
        try:
            status = subprocess.call(command, env=os.environ | plan.config.env)
        except OSError as error:
            raise ConfigError(f"cannot run {printable(command[0])}: {error.strerror}") from None
    if status:
        raise ConfigError(
            f"the arguments were not accepted by {plan.config.engine} in {command[0]}"
        )

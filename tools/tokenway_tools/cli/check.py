"""`tokenway check` validates a configuration, and shows each value with where it came from."""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tokenway.errors import ConfigError, printable
from tokenway_common.config.deployment.draft import LoadedModel
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.config.engine.sidecar import FLAGS, ResolvedOptions, sidecar_layer
from tokenway_common.config.loading import LoadedDeployment, is_deployment, load_deployment
from tokenway_common.config.reading.document import Node
from tokenway_common.config.reading.files import read_json
from tokenway_common.service import machine
from tokenway_tools.cli.planning import names_a_deployment, plan_fleet, single_model
from tokenway_tools.redaction import HIDDEN, redacted
from tokenway_tools.supervisor.layers_file import write_layers
from tokenway_tools.supervisor.plan import ModelPlan
from tokenway_tools.tables import print_table
from tokenway_worker.engines.registry import check_adapter_arguments

_HEADERS = ("Option", "Value", "Origin", "Note")
_FIELDS_WITH_FLAGS = ("engine", "python", "replicas", "autoscaling")


class Row(NamedTuple):
    option: str
    value: str
    origin: str
    note: str = ""


class Subject(NamedTuple):
    """What is checked, as a deployment."""

    loaded: LoadedDeployment
    is_deployment: bool


def run(args: argparse.Namespace) -> None:
    subject = _load(args)
    fleet = plan_fleet(subject.loaded, args)
    for model, plan in zip(subject.loaded.models, fleet.models, strict=True):
        if plan.native:
            rows = _native_rows(plan, plan.native)
        elif plan.config.python:
            _check_in_own_environment(plan)
            continue
        else:
            rows = _adapter_rows(plan)
        if subject.is_deployment:
            print_table(_HEADERS, [*_deployment_rows(model, plan), *rows], title=plan.name)
        else:
            print_table(_HEADERS, rows)
    for name, in_file in subject.loaded.http_options.model_dump(exclude_none=True).items():
        value = getattr(fleet.http_options, name)
        print(f"http_options.{name}: {value}" + ("" if value == in_file else f" ({FLAGS})"))
    for notice in fleet.notices:
        print(f"No effect: {notice}")
    if not args.layers:
        print("The configuration is valid.")


def _load(args: argparse.Namespace) -> Subject:
    path = Path(args.source)
    if args.layers or (os.path.isdir(path) and not names_a_deployment(args.source)):
        return Subject(single_model(args.source), is_deployment=False)
    if os.path.isdir(path) or path.suffix.lower() in (".yaml", ".yml"):
        return Subject(load_deployment(path), is_deployment=True)
    content = read_json(path)
    if is_deployment(content):
        return Subject(load_deployment(path), is_deployment=True)
    model = LoadedModel(ModelConfig(model="any"), sidecar_layer(content, path), Node(content, path))
    return Subject(LoadedDeployment([model]), is_deployment=False)


def _native_rows(plan: ModelPlan, resolved: ResolvedOptions) -> list[Row]:
    options = resolved.options
    device = options.device_given(has_gpu=plan.gpus(bool(machine.visible_gpus())) > 0)
    values = options.model_dump()
    values["override_generation_config"] = options.override_generation_config.model_dump(
        exclude_none=True
    )
    origins = dict(resolved.origins)
    for name, setting in resolved.neutral.items():
        values[name] = setting.value
        origins[name] = setting.origin
    notes = _notes(resolved.inactive(device))
    return [
        Row(name, _shown(name, value), origins.get(name, "default"), notes.get(name, ""))
        for name, value in values.items()
    ]


def _adapter_rows(plan: ModelPlan) -> list[Row]:
    arguments = check_adapter_arguments(plan.config.engine, plan.layers)
    merged = arguments.merged
    notes = _notes(arguments.inactive)
    return [
        Row(name, _shown(name, value), merged.sources[name].origin, notes.get(name, ""))
        for name, value in merged.values.items()
    ]


def _deployment_rows(model: LoadedModel, plan: ModelPlan) -> Iterator[Row]:
    in_file = model.config.model_dump(exclude={"engine_args"})
    effective = plan.config.model_dump(exclude={"engine_args"})
    effective["env"] = dict.fromkeys(plan.config.env, HIDDEN)
    for name, whole in effective.items():
        is_flag = name in _FIELDS_WITH_FLAGS and whole != in_file[name]
        for path, value in _parts(name, whole).items():
            if value not in (None, []):
                origin = FLAGS if is_flag else model.origin(*path)
                yield Row(".".join(path), _shown(path[-1], value), origin)


def _parts(name: str, value: object) -> dict[tuple[str, ...], object]:
    """A field's values by their paths: one for each entry of a mapping."""
    if isinstance(value, dict):
        return {(name, key): entry for key, entry in value.items()}
    return {(name,): value}


def _notes(inactive: Mapping[str, str]) -> dict[str, str]:
    return {name: f"inactive: {why}" for name, why in inactive.items()}


def _shown(name: str, value: object) -> str:
    return json.dumps(redacted(value, name), ensure_ascii=False)


def _check_in_own_environment(plan: ModelPlan) -> None:
    """Runs `check` with the interpreter that has the engine."""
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

"""`tokenway check` validates a configuration, and shows each value with where it came from."""

import argparse
import enum
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tokenway.errors import ConfigError, printable
from tokenway_common.config.deployment.draft import LoadedModel
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.config.engine.sidecar import FLAGS, ResolvedOptions, sidecar_layer
from tokenway_common.config.loading import LoadedDeployment, is_deployment, load_deployment
from tokenway_common.config.reading.document import Node
from tokenway_common.config.reading.files import read_json
from tokenway_common.service import machine
from tokenway_tools.cli.planning import (
    MODEL_FLAGS,
    begin,
    names_a_deployment,
    plan_fleet,
    single_model,
)
from tokenway_tools.redaction import HIDDEN, redacted
from tokenway_tools.supervisor.checkpoints import inspect_native, is_path
from tokenway_tools.supervisor.layers_file import write_layers
from tokenway_tools.supervisor.plan import ModelPlan
from tokenway_tools.tables import print_table
from tokenway_worker.engines.registry import check_adapter_arguments

if TYPE_CHECKING:
    from tokenway_worker.native.startup.inspection import ModelReport

_HEADERS = ("Option", "Value", "Origin", "Note")
_FIELDS_WITH_FLAGS = (*MODEL_FLAGS, "autoscaling")


class Row(NamedTuple):
    option: str
    value: str
    origin: str
    note: str = ""


class Kind(enum.Enum):
    MODEL = enum.auto()
    SIDECAR = enum.auto()
    DEPLOYMENT = enum.auto()


class Subject(NamedTuple):
    """What is checked, and the deployment that stands for it."""

    kind: Kind
    loaded: LoadedDeployment


def run(args: argparse.Namespace) -> None:
    subject = _load(args)
    fleet = plan_fleet(subject.loaded, args)
    for model, plan in zip(subject.loaded.models, fleet.models, strict=True):
        _check_model(subject.kind, model, plan)
    for name, in_file in subject.loaded.http_options.model_dump(exclude_none=True).items():
        value = getattr(fleet.http_options, name)
        print(f"http_options.{name}: {value}" + ("" if value == in_file else f" ({FLAGS})"))
    for notice in fleet.notices:
        print(f"No effect: {notice}")
    if not args.layers:
        print("The configuration is valid.")


def _load(args: argparse.Namespace) -> Subject:
    source = begin(args)
    path = Path(source)
    if args.layers:
        return Subject(Kind.SIDECAR, single_model(source))
    if not names_a_deployment(source) and (os.path.isdir(path) or not is_path(source)):
        return Subject(Kind.MODEL, single_model(source))
    if os.path.isdir(path) or path.suffix.lower() in (".yaml", ".yml"):
        return Subject(Kind.DEPLOYMENT, load_deployment(path))
    content = read_json(path)
    if is_deployment(content):
        return Subject(Kind.DEPLOYMENT, load_deployment(path))
    layer = sidecar_layer(content, path)
    model = LoadedModel(ModelConfig(model="any/model"), layer, Node(content, path))
    return Subject(Kind.SIDECAR, LoadedDeployment([model]))


def _check_model(kind: Kind, model: LoadedModel, plan: ModelPlan) -> None:
    if plan.config.python and not plan.native:
        _check_in_own_environment(plan)
        return
    has_gpus = bool(machine.visible_gpus())
    report = None
    # A file's Hub models are not looked up, so that it can be checked without network or token.
    if plan.native and (kind is Kind.MODEL or is_path(plan.config.model)):
        report = inspect_native(plan, has_gpus)
    if plan.native:
        rows = _native_rows(plan.native, plan.native_device(has_gpus))
    else:
        rows = _adapter_rows(plan)
    if kind is Kind.DEPLOYMENT:
        print_table(_HEADERS, [*_deployment_rows(model, plan), *rows], title=plan.name)
    else:
        print_table(_HEADERS, rows)
    if report:
        _print_report(report, plan.native_device(has_gpus))


def _print_report(report: "ModelReport", device: str) -> None:
    size = f"{report.parameters / 1e9:.1f} billion"
    if report.parameters < 1e9:
        size = f"{report.parameters / 1e6:.3g} million"
    print(f"The native engine runs it: {report.family}; {size} parameters in {report.dtype}.\n")
    sizes = {"Weights": report.weight_bytes}
    if report.kv_pool_bytes:  # An encoder has none.
        one_request = f"KV pool for one request of {report.max_model_len:,} tokens"
        sizes[one_request] = report.kv_bytes_per_request
        sizes["KV pool" if device == "cpu" else "KV pool, at least"] = report.kv_pool_bytes
    sizes["One worker in all, estimated"] = report.memory_bytes
    available = machine.available_memory()
    if device == "cpu":
        sizes["Available on this machine"] = available
    heading = "Main memory" if device == "cpu" else "GPU memory"
    print_table((heading, "GiB"), [(name, f"{size / 2**30:.2f}") for name, size in sizes.items()])
    if device == "cpu" and report.memory_bytes > available:
        print("A worker needs more memory than this machine has available.\n")
    if report.longest_request < report.max_model_len:
        print(
            f"This KV pool serves requests of up to {report.longest_request:,} tokens. "
            "For longer ones, raise kv_cache_memory_bytes.\n"
        )
    if report.recurrent_states:
        print(
            f"The pool holds {report.recurrent_states:,} recurrent states, for the running "
            "requests and the prefix cache.\n"
        )
    for option, reason in report.unused_options.items():
        print(f"No effect: {printable(option)}: {reason}")


def _native_rows(resolved: ResolvedOptions, device: str) -> list[Row]:
    options = resolved.options
    values = options.model_dump()
    values |= options.model_dump(exclude_none=True)  # Nested objects show only what is set.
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

"""Choosing an engine. Its options are validated at once, and it is imported only to be loaded."""

import functools
import gc
import importlib
import importlib.util
from collections.abc import Awaitable, Callable, Sequence
from types import ModuleType

from tokenway.errors import ConfigError
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.config.engine.sidecar import Layer, ResolvedOptions, resolve_options
from tokenway_common.link.chat_template import read_template_option
from tokenway_worker.engines.external.arguments import Arguments
from tokenway_worker.engines.interface import Engine
from tokenway_worker.engines.loading_thread import on_daemon_thread

_INSTALL = {
    "native": ("torch", "pip install 'tokenway[worker]'"),
    "vllm": ("vllm", "pip install vllm tokenway, in an environment of its own (see --python)"),
    "sglang": (
        "sglang",
        "pip install sglang tokenway, in an environment of its own (see --python)",
    ),
}


def engine_loader(
    engine: str, model: str, layers: Sequence[Layer]
) -> Callable[[], Awaitable[Engine]]:
    if engine != "native":
        arguments = check_adapter_arguments(engine, layers)
        return functools.partial(_adapter(engine).load, model, arguments)
    resolved = check_native_options(layers)
    _require(engine, "numba", "safetensors")

    def load() -> Engine:
        gc.disable()  # Importing torch makes many objects, and searching them takes half a second.
        try:
            from tokenway_worker.native.startup.loader import load_engine
        finally:
            gc.freeze()
            gc.enable()
        return load_engine(model, resolved)

    return lambda: on_daemon_thread(load)


def check_native_options(layers: Sequence[Layer]) -> ResolvedOptions:
    resolved = resolve_options(layers)
    _check_named_files(resolved.options)
    return resolved


def _check_named_files(options: EngineOptions) -> None:
    from tokenway_worker.checkpoint.text_assets import read_generation_config

    if options.chat_template:
        read_template_option(options.chat_template)
    if options.generation_config not in ("auto", "vllm"):
        read_generation_config(options.generation_config)


def check_adapter_arguments(engine: str, layers: Sequence[Layer]) -> Arguments:
    _require(engine)
    arguments: Arguments = _adapter(engine).check_arguments(layers)
    _check_named_files(arguments.shared)
    return arguments


def _adapter(engine: str) -> ModuleType:
    return importlib.import_module(f"tokenway_worker.engines.external.{engine}_engine")


def _require(engine: str, *more_packages: str) -> None:
    package, command = _INSTALL[engine]
    for name in (package, *more_packages):
        if importlib.util.find_spec(name) is None:
            raise ConfigError(
                f"the {engine} engine needs {name}, which is not installed: {command}"
            )

"""Choosing an engine. Its options are validated at once, and it is imported only to be loaded."""

import asyncio
import concurrent.futures
import functools
import importlib
import importlib.util
import threading
from collections.abc import Awaitable, Callable, Sequence
from types import ModuleType
from typing import Any

from tokenway.chat_template import read_template_option
from tokenway.config.engine_options import EngineOptions
from tokenway.config.sidecar import Layer, ResolvedOptions, resolve_options
from tokenway.errors import ConfigError
from tokenway_worker.engine import Engine

_INSTALL = {
    "native": ("torch", "pip install 'tokenway[worker]'"),
    "vllm": ("vllm", "pip install vllm tokenway, in an environment of its own (see --python)"),
    "sglang": ("sglang", "pip install sglang tokenway, in an environment of its own (see --python)"),
}


def engine_loader(engine: str, model: str, layers: Sequence[Layer]) -> Callable[[], Awaitable[Engine]]:
    if engine != "native":
        arguments = check_adapter_arguments(engine, layers)
        return functools.partial(_adapter(engine).load, model, arguments)
    resolved = check_native_options(layers)
    _require(engine, "numba", "safetensors")

    def load() -> Engine:
        from tokenway_worker.native.loader import load_engine

        return load_engine(model, resolved)

    return lambda: on_daemon_thread(load)


def check_native_options(layers: Sequence[Layer]) -> ResolvedOptions:
    resolved = resolve_options(layers)
    check_named_files(resolved.options)
    return resolved


def check_named_files(options: EngineOptions) -> None:
    from tokenway_worker.text_assets import read_generation_config

    if options.chat_template:
        read_template_option(options.chat_template)
    if options.generation_config not in ("auto", "vllm"):
        read_generation_config(options.generation_config)


def check_adapter_arguments(engine: str, layers: Sequence[Layer]) -> Any:
    """Returns the adapter's `Arguments`."""
    _require(engine)
    return _adapter(engine).check_arguments(layers)


async def on_daemon_thread(work: Callable[[], Any]) -> Any:
    """Unlike the loop's own threads, it does not hold up a process that is asked to stop."""
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        result.set_running_or_notify_cancel()
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="loader", daemon=True).start()
    return await asyncio.wrap_future(result)


def _adapter(engine: str) -> ModuleType:
    return importlib.import_module(f"tokenway_worker.adapters.{engine}_engine")


def _require(engine: str, *more_packages: str) -> None:
    package, command = _INSTALL[engine]
    for name in (package, *more_packages):
        if importlib.util.find_spec(name) is None:
            raise ConfigError(f"the {engine} engine needs {name}, which is not installed: {command}")

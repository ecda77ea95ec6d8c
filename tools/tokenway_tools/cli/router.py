"""`tokenway router` runs one router, from its own files or under a supervisor."""

import argparse
import asyncio
import gc
import os
from collections.abc import Sequence
from typing import Protocol

import uvloop

from tokenway_common.service.garbage_collector import calm_garbage_collector
from tokenway_common.service.lifecycle import termination_event
from tokenway_common.service.logs import configure_logging
from tokenway_router.app import RouterServer
from tokenway_router.pool.discovery import dns_name
from tokenway_router.settings import RouterSettings
from tokenway_tools.cli import credentials, flags
from tokenway_tools.cli.hangup import on_hangup
from tokenway_tools.cli.open_files import raise_open_file_limit
from tokenway_tools.cli.router_from_files import RouterFromFiles
from tokenway_tools.cli.router_under_supervisor import RouterUnderSupervisor


class Configuration(Protocol):
    """Where the settings come from that can change while a router runs."""

    async def complete(self, settings: RouterSettings) -> RouterSettings:
        """The settings to start with, given those that flags decide."""

    def attach(self, server: RouterServer) -> None:
        """Names the router that later changes apply to."""

    def reload(self) -> asyncio.Future[Sequence[str]]:
        """Begins a reload. Its result is what changed, or a `ConfigError`."""


def run(args: argparse.Namespace) -> None:
    configure_logging("router", args.log_level or "info")
    for entry in args.worker:
        dns_name(entry)  # Refuses a malformed one.
    settings = RouterSettings(
        workers=args.worker or ["127.0.0.1:50061"],
        tls=credentials.server_tls(args),
        worker_tls=credentials.client_tls(args, "worker_tls"),
        **flags.settings_from(args, flags.ROUTER_PROCESS),
    )
    # Each request is one text, so a pool of threads inside the tokenizer would only spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    raise_open_file_limit()
    uvloop.run(_serve(settings, args))


async def _serve(settings: RouterSettings, args: argparse.Namespace) -> None:
    stop = termination_event()
    configuration: Configuration
    configuration = RouterUnderSupervisor() if args.supervised else RouterFromFiles(args)
    settings = await configuration.complete(settings)
    async with RouterServer(settings, reload=configuration.reload) as server:
        configuration.attach(server)
        on_hangup(lambda: configuration.reload().add_done_callback(_already_logged))
        gc.freeze()  # Later collections need not walk all that was imported.
        calm_garbage_collector()
        await stop.wait()
        await server.drain()


def _already_logged(reload: asyncio.Future[Sequence[str]]) -> None:
    """Keeps asyncio from reporting a refusal that nobody waits for as a forgotten exception."""
    if not reload.cancelled():
        reload.exception()

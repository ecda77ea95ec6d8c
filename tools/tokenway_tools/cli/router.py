"""`tokenway router`"""

import argparse
import asyncio
import gc
import json
import os
from typing import Any

import uvloop

from tokenway.v1 import fleet_pb2
from tokenway_common.config.loading import LoadedDeployment, load_deployment
from tokenway_common.service.lifecycle import termination_event
from tokenway_common.service.logs import configure_logging
from tokenway_router.access.tenants import Tenants
from tokenway_router.app import RouterServer
from tokenway_router.pool.discovery import dns_name
from tokenway_router.settings import RouterSettings
from tokenway_tools.cli import flags
from tokenway_tools.cli.lifeline import die_with_supervisor
from tokenway_tools.cli.open_files import raise_open_file_limit
from tokenway_tools.supervisor.messages import RouterReport


def run(args: argparse.Namespace) -> None:
    if args.supervised:
        die_with_supervisor()
    configure_logging("router", args.log_level or "info")
    loaded = load_deployment(args.config) if args.config else LoadedDeployment()
    for entry in args.worker:
        dns_name(entry)  # Refuses a malformed one.
    in_file = {"host": loaded.http_options.host, "http_port": loaded.http_options.port}
    chosen: dict[str, Any] = {name: value for name, value in in_file.items() if value is not None}
    chosen |= flags.settings_from(args, (flags.HOST, *flags.ROUTER, *flags.PROCESS))
    settings = RouterSettings(
        workers=args.worker or ["127.0.0.1:50061"],
        models=[model.config for model in loaded.models],
        tls=flags.server_tls(args),
        worker_tls=flags.client_tls(args, "worker_tls"),
        tenants=Tenants(args.api_keys) if args.api_keys else None,
        **chosen,
    )
    # Each request is one text, so a pool of threads inside the tokenizer would only spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    raise_open_file_limit()
    uvloop.run(_serve(settings, args.supervised))


async def _serve(settings: RouterSettings, supervised: bool) -> None:
    stop = termination_event()
    async with RouterServer(settings) as server:
        gc.freeze()  # Later collections need not walk all that was imported.
        reporter = asyncio.create_task(_report(server)) if supervised else None
        await stop.wait()
        await server.drain()
        if reporter:
            reporter.cancel()


async def _report(server: RouterServer) -> None:
    last = None
    while True:
        workers = server.router.pool.describe()
        ready = [w.address for w in workers if w.state == fleet_pb2.WORKER_STATE_READY]
        ongoing = dict(server.router.catalog.ongoing)
        report = RouterReport(server.grpc_address, server.http_address, ready, ongoing)
        if report != last:
            print(json.dumps(vars(last := report)), flush=True)
        await asyncio.sleep(0.1)

"""`tokenway worker`"""

import argparse
import gc

import uvloop

from tokenway_common.service.lifecycle import termination_event
from tokenway_common.service.logs import configure_logging
from tokenway_tools.cli import flags
from tokenway_tools.cli.engine_flags import command_line_layers
from tokenway_tools.cli.lifeline import die_with_supervisor
from tokenway_worker.engines.interface import Engine
from tokenway_worker.engines.registry import engine_loader
from tokenway_worker.service.admission import QueueLimits
from tokenway_worker.service.app import Worker, WorkerSettings


def run(args: argparse.Namespace) -> None:
    if args.supervised:
        die_with_supervisor()
    configure_logging("worker", args.log_level or "info")
    queue = {
        "requests": args.max_queued_requests,
        "tokens": args.max_queued_tokens,
        "seconds": args.max_queue_time,
    }
    settings = WorkerSettings(
        port=args.port,
        socket=args.socket,
        metrics_port=args.metrics_port,
        tls=flags.server_tls(args),
        queue=QueueLimits(**{name: value for name, value in queue.items() if value is not None}),
        **flags.settings_from(args, (flags.HOST, *flags.WORKER, *flags.PROCESS)),
    )
    load = engine_loader(args.engine or "native", args.model, command_line_layers(args))

    async def load_for_good() -> Engine:
        engine = await load()
        gc.freeze()  # A full collection of all that torch has imported would pause every stream.
        return engine

    async def serve() -> None:
        stop, worker = termination_event(), Worker(settings)
        await worker.listen()
        await worker.serve(load_for_good, stop)

    uvloop.run(serve())

"""`tokenway batch` opens the two files, finds a fleet, and says how the job ended."""

import argparse
import asyncio
import contextlib
import hashlib
import signal
import sys

import uvloop

from tokenway.errors import ConfigError, ServiceError, printable
from tokenway_tools.batch.answer_settings import answer_settings
from tokenway_tools.batch.fleets import on_own_fleet, on_running_fleet
from tokenway_tools.batch.input_file import InputFile
from tokenway_tools.batch.job import Job
from tokenway_tools.batch.output_file import OutputFile
from tokenway_tools.batch.sending import Sender
from tokenway_tools.batch.window import Window
from tokenway_tools.cli import credentials
from tokenway_tools.cli.engine_flags import command_line_layers
from tokenway_tools.cli.http_client import HttpClient, ListedModel
from tokenway_tools.cli.open_files import raise_open_file_limit
from tokenway_tools.cli.planning import load_model_or_file, plan_on_this_machine
from tokenway_tools.cli.progress import progress_bar_or_lines
from tokenway_tools.supervisor.plan import FleetPlan


def run(args: argparse.Namespace) -> None:
    _refuse_idle_flags(args)
    raise_open_file_limit()
    plan = plan_on_this_machine(load_model_or_file(args.model), args) if args.model else None
    settings = answer_settings(plan.models if plan else ())
    with InputFile(args.input_file) as requests:
        job_digest = hashlib.sha256(requests.digest + settings).digest()
        with OutputFile(args.output_file, job_digest) as results:
            if 0 < results.count < requests.count:
                print(f"Carrying on after {results.count:,} results.", file=sys.stderr)
            try:
                if results.count < requests.count:
                    uvloop.run(_answer_until_stopped(args, plan, requests, results))
            finally:
                print(_summary(args, requests, results), file=sys.stderr)
    if results.count < requests.count:
        raise KeyboardInterrupt
    if results.failed:
        raise ServiceError(f"the first failure was in {results.first_failure}")


def _refuse_idle_flags(args: argparse.Namespace) -> None:
    if args.model:
        if args.api_key or credentials.client_tls(args):
            raise ConfigError("--api-key and the TLS flags are for --target, and not for --model")
    elif args.engine or args.python or args.replicas or any(command_line_layers(args)):
        raise ConfigError("the engine's flags need --model; a running fleet has its own settings")


async def _answer_until_stopped(
    args: argparse.Namespace, plan: FleetPlan | None, requests: InputFile, results: OutputFile
) -> None:
    async def answer(client: HttpClient, models: list[ListedModel]) -> None:
        sender = Sender(client, _priority(args), args.retry_timeout)
        window = Window(args.max_concurrency)
        window.set_models(models)
        with progress_bar_or_lines(requests.count, "Answering", results.count) as advance:
            await Job(requests, results, window, advance).run(client, sender)

    on_fleet = on_own_fleet(plan, answer) if plan else on_running_fleet(args, answer)
    answering = asyncio.create_task(on_fleet)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, answering.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await answering


def _priority(args: argparse.Namespace) -> int:
    if args.priority is not None:
        return int(args.priority)
    return 0 if args.model else 1  # A fleet of its own has no other callers to yield to.


def _summary(args: argparse.Namespace, requests: InputFile, results: OutputFile) -> str:
    summary = (
        f"{printable(args.output_file)} has {results.count:,} of {requests.count:,} results, "
        f"and {results.failed:,} of them are failures."
    )
    if results.count < requests.count:
        return f"{summary} The same command carries on."
    return summary

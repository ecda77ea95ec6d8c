"""`tokenway serve`"""

import argparse
import asyncio
import shlex
import shutil
import sys
from collections.abc import Sequence

import structlog

from tokenway import AsyncClient
from tokenway.errors import ConfigError
from tokenway_common.config.loading import LoadedDeployment, Source, load_deployment
from tokenway_common.service.lifecycle import first_of, termination_event
from tokenway_common.service.logs import configure_logging
from tokenway_tools.cli import flags
from tokenway_tools.cli.chat import print_answer
from tokenway_tools.cli.planning import (
    check_before_start,
    names_a_deployment,
    plan_models,
    single_model,
)
from tokenway_tools.supervisor.messages import RouterReport
from tokenway_tools.supervisor.plan import ModelPlan
from tokenway_tools.supervisor.supervisor import Supervisor

log = structlog.get_logger()


def run(args: argparse.Namespace) -> None:
    if names_a_deployment(args.source):
        serve_deployment(args.source, args)
    else:
        _serve(single_model(args.source), args)


def serve_deployment(source: Source, args: argparse.Namespace) -> None:
    _serve(load_deployment(source), args)


def _serve(loaded: LoadedDeployment, args: argparse.Namespace) -> None:
    plans = plan_models(loaded, args)
    check_before_start(plans, args)
    if args.prompt is not None and (args.api_keys or args.tls_cert):
        raise ConfigError("--prompt cannot be combined with --api-keys or TLS")
    configure_logging("serve", args.log_level or "info")
    for notice in loaded.notices:
        log.info("field has no effect", field=notice)
    args.host = args.host or loaded.http_options.host
    if args.http_port is None:
        args.http_port = loaded.http_options.port
    if args.prompt is not None:  # Nobody else needs to find it, and the usual ports may be taken.
        args.grpc_port, args.http_port = args.grpc_port or 0, args.http_port or 0
    supervisor = Supervisor(
        plans,
        flags.pass_on(args, (flags.HOST, *flags.ROUTER, *flags.PROCESS, *flags.TLS)),
        flags.pass_on(args, (*flags.WORKER, *flags.PROCESS)),
        drain_seconds=30 if args.drain_timeout is None else args.drain_timeout,
    )
    asyncio.run(_supervise(supervisor, plans, args))


async def _supervise(
    supervisor: Supervisor, plans: Sequence[ModelPlan], args: argparse.Namespace
) -> None:
    async def serve() -> None:
        await supervisor.wait_until_ready()
        report = supervisor.report
        log.info(
            "serving", models=[plan.name for plan in plans], grpc=report.grpc, http=report.http
        )
        if args.prompt is not None:
            await first_of(supervisor.keep_running(), _answer(report, plans[0].name, args.prompt))
        else:
            print(_welcome(report, plans, args), flush=True)
            await supervisor.keep_running()

    async def kill_at_second_signal() -> None:
        stop.clear()
        await stop.wait()
        supervisor.kill()

    stop = termination_event()
    async with supervisor:
        await first_of(serve(), stop.wait())
        impatience = asyncio.create_task(kill_at_second_signal())
    impatience.cancel()


async def _answer(report: RouterReport, model: str, prompt: str) -> None:
    async with AsyncClient(_dialable(report.grpc)) as client:
        await print_answer(client, [{"role": "user", "content": prompt}], {"model": model})


def _dialable(address: str) -> str:
    return address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")


def _welcome(report: RouterReport, plans: Sequence[ModelPlan], args: argparse.Namespace) -> str:
    program = (
        [sys.argv[0]]
        if sys.argv[0].endswith("tokenway")
        else [sys.executable, "-m", "tokenway_tools"]
    )
    if shutil.which("tokenway") == program[0]:
        program = ["tokenway"]
    command = [*program, "chat", "What is the capital of France?"]
    if (target := _dialable(report.grpc)) != "127.0.0.1:50051":
        command += ["--target", target]
    if len(plans) > 1:
        command += ["--model", plans[0].name]
    base_url = f"{'https' if args.tls_cert else 'http'}://{_dialable(report.http)}/v1"
    return (
        f"Tokenway is ready: gRPC at {target}, OpenAI API at {base_url}\n"
        f"Try, in another terminal:\n\n    {shlex.join(command)}\n"
    )

"""The `tokenway` command. Each subcommand's module is imported only when it runs."""

import argparse
import importlib
import importlib.metadata
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tokenway.errors import ConfigError, ServiceError, TokenwayError, printable
from tokenway_common.config.deployment.model_config import MAX_REPLICAS
from tokenway_tools.cli import flags
from tokenway_tools.cli.bench_flags import add_bench_commands
from tokenway_tools.cli.engine_flags import add_engine_flags

USAGE_ERROR, FAILURE, INTERRUPTED = 2, 1, 130


def main(argv: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a locale that is not UTF-8.
    args = build_parser().parse_args(argv)
    module, _, function = args.run.partition(":")
    status = 0
    try:
        getattr(importlib.import_module(f"tokenway_tools.{module}"), function)(args)
    except ConfigError as error:
        status = _report(USAGE_ERROR, *error.problems)
    except (ServiceError, TokenwayError) as error:
        status = _report(FAILURE, str(error))
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = FAILURE
    except Exception as error:
        if getattr(args, "log_level", None) == "debug":
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        status = _report(FAILURE, f"unexpected {type(error).__name__} at {place}: {error}")
    if args.run.startswith("cli.worker"):
        # A thread that is loading a model, or hangs in a kernel, would block a normal exit.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tokenway", description="Serves language models.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("tokenway")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, run: str, summary: str, under: Any = commands
    ) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = under.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        added.set_defaults(run=run)
        return added

    serve = command("serve", "cli.serve:run", "Start a router and its workers.")
    serve.add_argument("source", metavar="MODEL_OR_FILE", help="a model, or a deployment file")
    _add_serve_flags(serve)

    worker = command("worker", "cli.worker:run", "Start one worker.")
    worker.add_argument("model", metavar="MODEL", help="a folder, or a model on the Hub")
    worker.add_argument("--port", type=flags.PORT, default=50061, help="gRPC port (50061)")
    worker.add_argument("--metrics-port", type=flags.PORT, metavar="PORT", help="default: none")
    worker.add_argument("--socket", help=argparse.SUPPRESS)
    flags.add_flags(worker, "worker", (flags.HOST, *flags.WORKER, *flags.PROCESS, *flags.TLS))
    add_engine_flags(worker)

    router = command("router", "cli.router:run", "Start one router.")
    router.add_argument(
        "--worker",
        action="extend",
        nargs="+",
        default=[],
        metavar="HOST:PORT",
        help="a worker, or a DNS name of many (127.0.0.1:50061)",
    )
    router.add_argument("--config", type=Path, metavar="FILE", help="deployment file of its models")
    flags.add_flags(router, "router", (flags.HOST, *flags.ROUTER, *flags.PROCESS, *flags.TLS))
    flags.add_client_tls_flags(router.add_argument_group("TLS to workers"), "worker-tls")
    for service in (worker, router):
        service.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)

    chat = command("chat", "cli.chat:run", "Stream one answer, or chat interactively.")
    chat.add_argument("prompt", nargs="?", metavar="PROMPT")
    chat.add_argument("--model", default="", metavar="NAME", help="needed if several are served")
    chat.add_argument("--system", metavar="TEXT", help="a system message")
    chat.add_argument("--max-tokens", type=int, metavar="N")
    chat.add_argument("--temperature", type=float)
    chat.add_argument("--seed", type=int)
    status = command("status", "cli.status:run", "Show models, workers, load and cache use.")
    status.add_argument("--json", action="store_true")
    for client in (chat, status):
        client.add_argument("--target", default="127.0.0.1:50051", metavar="HOST:PORT")
        flags.add_credential_flags(client)

    check = command("check", "cli.check:run", "Validate a sidecar or deployment file.")
    check.add_argument("source", metavar="FILE")
    _add_serve_flags(check)

    add_bench_commands(commands, command)

    render = commands.add_parser("render", help="Write manifests for a deployment file.")
    kinds = render.add_subparsers(required=True, metavar="KIND")
    kubernetes = command("kubernetes", "cli.render:run", "Write Kubernetes manifests.", kinds)
    kubernetes.add_argument("source", metavar="FILE")
    kubernetes.add_argument("--image", required=True, metavar="REF", help="the workers' image")
    kubernetes.add_argument("--router-image", metavar="REF", help="default: the same")
    kubernetes.add_argument("--name", default="tokenway", help="prefix of the objects' names")
    kubernetes.add_argument("--namespace", default="default")
    kubernetes.add_argument("--routers", type=flags.COUNT, default=2, metavar="N")
    kubernetes.add_argument("--istio", action="store_true", help="add Istio's resources")
    kubernetes.add_argument(
        "--prometheus",
        default="http://prometheus-operated.monitoring:9090",
        metavar="URL",
        help="where KEDA reads the routers' metrics (%(default)s)",
    )
    add_engine_flags(kubernetes)
    return parser


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--replicas", type=flags.number(int, 1, MAX_REPLICAS), metavar="N", help="workers (1)"
    )
    parser.add_argument("--prompt", metavar="TEXT", help="stream the answer to this, and exit")
    parser.add_argument("--python", metavar="PATH", help="interpreter of the engine's environment")
    flags.add_flags(parser, "router", (flags.HOST, *flags.ROUTER, *flags.PROCESS, *flags.TLS))
    flags.add_flags(parser, "workers", flags.WORKER)
    add_engine_flags(parser)


def _report(status: int, *problems: str) -> int:
    for problem in problems:
        print(f"tokenway: {printable(problem)}", file=sys.stderr, flush=True)
    return status

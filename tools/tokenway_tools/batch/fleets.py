"""The fleet that answers a batch: one that is running, or one of its own."""

import argparse
import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import grpc

from tokenway import ClientTls
from tokenway.client.routers import Routers
from tokenway.errors import ServiceError
from tokenway.transport import error_from_rpc, open_async_channel
from tokenway.v1 import inference_pb2
from tokenway_common.service.addresses import join_address, split_address
from tokenway_common.service.lifecycle import first_of
from tokenway_common.service.logs import configure_logging
from tokenway_tools.cli import credentials
from tokenway_tools.cli.http_client import HttpClient, ListedModel
from tokenway_tools.supervisor.plan import FleetPlan
from tokenway_tools.supervisor.supervisor import Supervisor

Work = Callable[[HttpClient, list[ListedModel]], Awaitable[None]]
"""Answers the batch, given a connection to the fleet and the models that it lists."""

_LOOKUP_SECONDS = 10
_QUIET = "--log-level=warning"
_PRIVATE_ROUTER = ("--host=127.0.0.1", "--grpc-port=0", "--http-port=0", _QUIET)


class _Found(NamedTuple):
    url: str
    models: list[ListedModel]


async def on_running_fleet(args: argparse.Namespace, work: Work) -> None:
    key = credentials.api_key(args)
    tls = credentials.client_tls(args)
    found = await _find_fleet(args.target, key, tls)
    async with contextlib.aclosing(HttpClient(found.url, key, tls)) as client:
        await work(client, found.models)


async def on_own_fleet(plan: FleetPlan, work: Work) -> None:
    def read_plan() -> FleetPlan:
        return plan  # The job's digest stands for this one, so a reload may not bring another.

    for notice in plan.notices:  # The supervisor logs them below a batch's level.
        print(f"No effect: {notice}", file=sys.stderr)
    configure_logging("batch", "warning")
    async with Supervisor(plan, read_plan, _PRIVATE_ROUTER, [_QUIET], drain_seconds=0) as fleet:
        await fleet.wait_until_ready()
        client = HttpClient(f"http://{fleet.report.http}", api_key=None, tls=None)
        async with contextlib.aclosing(client):
            models = await client.models()
            await first_of(work(client, models), fleet.keep_running())


async def _find_fleet(target: str, key: str | None, tls: ClientTls | None) -> _Found:
    """Takes a URL, an HTTP address, or a router's gRPC address, as other commands do.

    It raises at once if nothing answers, since a wrong address or key is no outage to wait for.
    """
    if "://" in target:
        return await _look_at(target, key, tls)
    host, _ = split_address(target)
    scheme = "https" if tls else "http"
    try:
        return await _look_at(f"{scheme}://{target}", key, tls)
    except ServiceError:
        port = await _ask_for_http_port(target, key, tls)
        if port is None:
            raise
    return await _look_at(f"{scheme}://{join_address(host, port)}", key, tls)


async def _look_at(url: str, key: str | None, tls: ClientTls | None) -> _Found:
    async with contextlib.aclosing(HttpClient(url, key, tls)) as client:
        return _Found(url, await client.models())


async def _ask_for_http_port(target: str, key: str | None, tls: ClientTls | None) -> int | None:
    """The HTTP port of the router whose gRPC address is `target`, or None if there is none."""
    routers = Routers(target, open_async_channel, key, tls)
    list_models = routers.stubs[0].inference.ListModels
    request = inference_pb2.ListModelsRequest()
    async with routers.channels[0]:
        try:
            reply = await list_models(request, metadata=routers.metadata(), timeout=_LOOKUP_SECONDS)
        except grpc.RpcError as error:
            failure = error_from_rpc(error)
            if failure.code is grpc.StatusCode.UNAUTHENTICATED:
                raise failure from None
            return None
    if not reply.http_port:
        raise ServiceError(f"the router at {target} names no HTTP port; give its URL as --target")
    return int(reply.http_port)

"""Running a router and its workers on this machine."""

import asyncio
import contextlib
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import structlog

from tokenway.errors import ConfigError, ServiceError
from tokenway_common.service import machine
from tokenway_tools.supervisor.child import Child
from tokenway_tools.supervisor.hardware import Hardware
from tokenway_tools.supervisor.messages import RouterReport
from tokenway_tools.supervisor.plan import ModelPlan, router_config
from tokenway_tools.supervisor.replicas import Backoff, Replicas

log = structlog.get_logger()

_LONGEST_SOCKET_FOLDER = 60  # A Unix socket's whole path must fit in about 100 bytes.


class Supervisor:
    """Leaving its `async with` block drains the router, and then the workers."""

    def __init__(
        self,
        plans: Sequence[ModelPlan],
        router_flags: Sequence[str],
        worker_flags: Sequence[str],
        drain_seconds: float,
    ) -> None:
        self.report = RouterReport()
        self._plans, self._router_flags, self._worker_flags = plans, router_flags, worker_flags
        self._patience = drain_seconds + 10
        self._hardware = Hardware(
            plans, machine.visible_gpus(), machine.allowed_cores(), machine.core_count()
        )
        self._check_placement()
        self._router: Child | None = None
        self._router_backoff = Backoff()
        self._models: list[Replicas] = []
        self._is_starting_up = True

    async def __aenter__(self) -> Self:
        usual = tempfile.gettempdir()
        is_usable = len(usual) <= _LONGEST_SOCKET_FOLDER and usual.isascii() and "%" not in usual
        self._folder = tempfile.TemporaryDirectory(
            prefix="tokenway-", dir=usual if is_usable else "/tmp"
        )
        for index, plan in enumerate(self._plans):
            (folder := Path(self._folder.name, str(index))).mkdir()
            self._models.append(
                Replicas(plan, self._hardware, folder, self._worker_flags, self._patience)
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._folder:
            try:
                if self._router:
                    await self._router.stop(0 if self._is_starting_up else self._patience)
                await asyncio.gather(*(model.stop() for model in self._models))
            finally:
                self.kill()

    def kill(self) -> None:
        for each in (self._router, *self._models):
            if each:
                each.kill()

    async def wait_until_ready(self) -> None:
        while not (self.report.grpc and all(m.is_ready(self.report.ready) for m in self._models)):
            await self._reconcile()
        self._is_starting_up = False

    async def keep_running(self) -> None:
        while True:
            await self._reconcile()

    def _check_placement(self) -> None:
        scalings = [(plan, plan.config.scaling) for plan in self._plans]
        for counts in (
            [(plan, scaling.initial) for plan, scaling in scalings],
            *([(plan, 1)] for plan in self._plans),
        ):
            if cause := self._hardware.shortfall(counts):
                raise ConfigError(cause)
        if cause := self._hardware.shortfall(
            [(p, scaling.max_replicas) for p, scaling in scalings]
        ):
            log.warning("max_replicas cannot be reached on this machine", cause=cause)

    async def _reconcile(self) -> None:
        if self._router and (status := self._router.status) is not None:
            self._router = None
            if self._is_starting_up:
                cause = f"the router could not start (exit status {status})"
                raise ConfigError(cause) if status == 2 else ServiceError(cause)
            log.warning("router exited", status=status, restart_in=self._router_backoff.died())
        if self._router is None and self._router_backoff.has_passed:
            await self._start_router()
        for model in self._models:
            await model.reconcile(self.report.ongoing.get(model.plan.name, 0), self._is_starting_up)
        await asyncio.sleep(0.05 if self._is_starting_up else 0.1)

    async def _start_router(self) -> None:
        config = Path(self._folder.name, "router.json")
        config.write_text(router_config(self._plans))
        command = [sys.executable, "-m", "tokenway_tools", "router", f"--config={config}"]
        command += self._router_flags
        if self.report.grpc:  # A port that was chosen freely must stay the same.
            for name, address in (("grpc", self.report.grpc), ("http", self.report.http)):
                command.append(f"--{name}-port={address.rpartition(':')[2]}")
        command += [f"--worker={address}" for model in self._models for address in model.addresses]
        self._router = await Child.start(command, read_output=True)
        self._router_backoff.started()
        self._reader = asyncio.create_task(self._read_reports(self._router))

    async def _read_reports(self, router: Child) -> None:
        assert router.process.stdout
        async for line in router.process.stdout:
            with contextlib.suppress(ValueError, TypeError):
                self.report = RouterReport(**json.loads(line))

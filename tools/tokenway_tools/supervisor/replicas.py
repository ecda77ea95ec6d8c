"""The worker processes of one model."""

import asyncio
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from tokenway.errors import ConfigError, ServiceError
from tokenway_common.config.engine.sidecar import Setting
from tokenway_tools.supervisor.autoscaler import Autoscaler
from tokenway_tools.supervisor.child import Child
from tokenway_tools.supervisor.hardware import Hardware, Share
from tokenway_tools.supervisor.layers_file import write_layers
from tokenway_tools.supervisor.plan import ModelPlan

log = structlog.get_logger()

_MAX_BACKOFF_SECONDS = 30
_HEALTHY_AFTER_SECONDS = 10


class Backoff:
    """Doubles while a process keeps dying young."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._started_at = self._next_start = 0.0

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._next_start

    def started(self) -> None:
        self._started_at = time.monotonic()

    def died(self) -> float:
        if time.monotonic() - self._started_at > _HEALTHY_AFTER_SECONDS + self._seconds:
            self._seconds = 0
        self._seconds = min(_MAX_BACKOFF_SECONDS, 2 * self._seconds or 0.25)
        self._next_start = time.monotonic() + self._seconds
        return self._seconds


@dataclass
class _Replica:
    child: Child
    share: Share
    stopping: asyncio.Task[None] | None = None


class Replicas:
    """Each of the `max_replicas` has a fixed Unix socket, which the router knows from its start."""

    def __init__(
        self,
        plan: ModelPlan,
        hardware: Hardware,
        folder: Path,
        flags: Sequence[str],
        patience: float,
    ) -> None:
        self.plan, scaling = plan, plan.config.scaling
        self.addresses = [f"unix:{folder}/{slot}.sock" for slot in range(scaling.max_replicas)]
        self._hardware, self._folder, self._flags, self._patience = (
            hardware,
            folder,
            flags,
            patience,
        )
        self._autoscaler = Autoscaler(scaling) if plan.config.autoscaling else None
        self._target = scaling.initial
        self._running: dict[str, _Replica] = {}
        self._backoff = Backoff()
        self._is_stuck = False

    def is_ready(self, ready_addresses: Collection[str]) -> bool:
        count = sum(address in ready_addresses for address in self.addresses)
        return count >= self.plan.config.scaling.initial

    async def reconcile(self, ongoing: int, is_starting_up: bool) -> None:
        self._reap(is_starting_up)
        if self._autoscaler and not is_starting_up:
            target = self._autoscaler.decide(time.monotonic(), self._target, ongoing)
            if target != self._target:
                log.info("scaling", model=self.plan.name, replicas=target, ongoing=ongoing)
            self._target = target
        serving = [replica for replica in self._running.values() if not replica.stopping]
        for replica in serving[self._target :]:
            replica.stopping = asyncio.create_task(replica.child.stop(self._patience))
        vacant = [address for address in self.addresses if address not in self._running]
        for address in vacant[: max(0, self._target - len(serving))]:
            if self._backoff.has_passed:
                await self._start(address)

    async def stop(self) -> None:
        await asyncio.gather(*(each.child.stop(self._patience) for each in self._running.values()))

    def kill(self) -> None:
        for replica in self._running.values():
            replica.child.kill()

    def _reap(self, is_starting_up: bool) -> None:
        for address, replica in list(self._running.items()):
            if (status := replica.child.status) is None:
                continue
            replica.child.kill()
            self._hardware.give_back(self._running.pop(address).share)
            if replica.stopping:
                continue
            if is_starting_up:
                cause = f"a worker of {self.plan.name} could not start (exit status {status})"
                raise ConfigError(cause) if status == 2 else ServiceError(cause)
            pause = self._backoff.died()
            log.warning("worker exited", model=self.plan.name, status=status, restart_in=pause)

    async def _start(self, address: str) -> None:
        config = self.plan.config
        try:
            share = self._hardware.take(self.plan)
        except ConfigError as error:
            if not self._is_stuck:
                log.warning("cannot scale up", cause=str(error))
            self._is_stuck = True
            return
        self._is_stuck = False
        env, layers, socket = dict(config.env), self.plan.layers, address.removeprefix("unix:")
        if self._hardware.has_gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(share.gpus)
        if config.engine == "native" and not share.gpus and self.plan.device != "cuda":
            layers = [[Setting("num_threads", share.threads, "its share of cores")], *layers]
        command = [
            *self.plan.command("worker"),
            f"--engine={config.engine}",
            f"--socket={socket}",
            write_layers(layers, Path(socket).with_suffix(".json")),
            *self._flags,
            f"./{config.model}" if config.model.startswith("-") else config.model,
        ]
        cores = share.cores if share.is_reserved or not share.gpus else ()
        child = await Child.start(command, env, cores)
        self._running[address] = _Replica(child, share)
        self._backoff.started()
        log.info("worker started", model=self.plan.name, pid=child.process.pid)

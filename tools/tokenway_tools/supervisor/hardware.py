"""Sharing out one machine's GPUs and cores among replicas."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tokenway.errors import ConfigError
from tokenway_tools.supervisor.plan import ModelPlan


@dataclass(frozen=True)
class Share:
    gpus: list[str]
    cores: list[int]
    threads: int
    is_reserved: bool
    """Whether the cores were asked for, rather than being an even part of what is there."""


class Hardware:
    def __init__(
        self, plans: Sequence[ModelPlan], gpus: list[str], cores: list[int], usable_cores: int
    ) -> None:
        """`usable_cores` is below the number of `cores` under a container's quota."""
        self.has_gpus = bool(gpus)
        self._all_gpus, self._free_gpus = gpus, list(gpus)
        self._cores, self._usable = cores, usable_cores
        self._users: Counter[int] = Counter()
        self._reserved = 0
        asked = [(math.ceil(p.config.resources.cpus or 0), p.config.scaling) for p in plans]
        spare = usable_cores - sum(cpus * scaling.initial for cpus, scaling in asked)
        sharers = sum(scaling.max_replicas for cpus, scaling in asked if not cpus)
        self._even_share = max(1, spare // max(1, sharers))

    def take(self, plan: ModelPlan) -> Share:
        """Raises if the replica cannot be placed."""
        gpus, asked = plan.gpus(self.has_gpus), math.ceil(plan.config.resources.cpus or 0)
        if gpus and not self.has_gpus:
            raise ConfigError(
                f"{plan.name} asks for {gpus} GPU(s) a replica, and this machine has none; "
                "--device cpu runs it on the CPU"
            )
        if gpus > len(self._free_gpus):
            raise ConfigError(
                f"another replica of {plan.name} needs {gpus} GPU(s), and "
                f"{len(self._free_gpus)} of {len(self._all_gpus)} are free"
            )
        if asked > self._usable - self._reserved:
            raise ConfigError(
                f"another replica of {plan.name} needs {asked} core(s), and "
                f"{self._usable - self._reserved} of {self._usable} are free"
            )
        threads = asked or self._even_share
        width = threads * len(self._cores) // self._usable
        cores = sorted(sorted(self._cores, key=lambda core: self._users[core])[:width])
        self._users.update(cores)
        self._reserved += asked
        taken, self._free_gpus = self._free_gpus[:gpus], self._free_gpus[gpus:]
        return Share(taken, cores, threads, is_reserved=asked > 0)

    def give_back(self, share: Share) -> None:
        self._free_gpus += share.gpus
        self._users.subtract(share.cores)
        self._reserved -= share.threads if share.is_reserved else 0

    def shortfall(self, counts: Sequence[tuple[ModelPlan, int]]) -> str | None:
        """Why this many replicas of each model cannot all be placed, if they cannot."""
        shares = []
        try:
            for plan, count in counts:
                for _ in range(count):
                    shares.append(self.take(plan))
        except ConfigError as error:
            return str(error)
        finally:
            for share in shares:
                self.give_back(share)
            self._free_gpus.sort(key=self._all_gpus.index)
        return None

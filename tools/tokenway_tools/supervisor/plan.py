"""A model that is ready to be started."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.config.engine.sidecar import Layer
from tokenway_common.config.loading import FORMAT_VERSION

_ROUTER_FIELDS = {
    "prompt_format",
    "stop",
    "sampling",
    "max_ongoing_requests",
    "max_queued_requests",
}


@dataclass(frozen=True)
class ModelPlan:
    config: ModelConfig
    """With the flags applied, `name` set, and `engine_args` merged."""
    layers: list[Layer]

    @property
    def name(self) -> str:
        return self.config.served_name

    @property
    def device(self) -> str:
        """ "cpu", "cuda" or "auto"."""
        chosen = (str(self.config.engine_args.get(key)).lower() for key in ("device", "kernels"))
        return next((each for each in chosen if each in ("cpu", "cuda")), "auto")

    def gpus(self, machine_has_some: bool) -> int:
        """For each replica. `device: cpu` beats what the file asks for."""
        if self.device == "cpu":
            return 0
        if self.config.resources.gpus is not None:
            return self.config.resources.gpus
        count = 1
        for names in ("tensor_parallel_size tp_size", "pipeline_parallel_size pp_size"):
            sizes = [self.config.engine_args.get(name) for name in names.split()]
            count *= max([1, *(size for size in sizes if isinstance(size, int))])
        return count if machine_has_some else 0

    def command(self, subcommand: str) -> list[str]:
        return [self.config.python or sys.executable, "-m", "tokenway_tools", subcommand]


def router_config(plans: Sequence[ModelPlan]) -> str:
    """A deployment file with only what a router needs, and so none of the workers' secrets."""
    models = [
        {"model": plan.name, "name": plan.name}
        | plan.config.model_dump(include=_ROUTER_FIELDS, exclude_defaults=True)
        for plan in plans
    ]
    return json.dumps({"version": FORMAT_VERSION, "models": models}, indent=2)

"""What is to run: the configuration once it is read, merged with the flags, and validated."""

import functools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tokenway_common.config.deployment.model_config import HttpOptions, ModelConfig
from tokenway_common.config.engine.sidecar import Layer, ResolvedOptions
from tokenway_common.config.loading import FORMAT_VERSION
from tokenway_router.access.tenants import Tenants
from tokenway_tools.supervisor.engine_needs import EngineNeeds

ROUTER_FIELDS = {
    "prompt_format",
    "stop",
    "sampling",
    "chat_template_kwargs",
    "seed",
    "max_ongoing_requests",
    "max_queued_requests",
}
_WORKER_FIELDS = {"model", "engine", "engine_args", "python", "env", "resources"}


@dataclass(frozen=True)
class ModelPlan:
    """A model that is ready to be started."""

    config: ModelConfig
    """With the flags applied, `name` set, and `engine_args` merged."""
    layers: Sequence[Layer] = ()
    """The input of its workers. Each validates it in its own environment, where its engine is."""
    native: ResolvedOptions | None = None
    """The validated options, if the engine is the native one."""

    @property
    def name(self) -> str:
        return self.config.served_name

    @functools.cached_property
    def needs(self) -> EngineNeeds:
        if self.native:
            return EngineNeeds.of_native(self.native.options)
        return EngineNeeds.of_other_engine(self.config.engine_args)

    @property
    def companion_folders(self) -> list[str]:
        """The adapters and the draft model, as far as they are folders on this machine."""
        return [path for path in self.needs.companions if os.path.isdir(path)]

    def gpus(self, machine_has_some: bool) -> int:
        """How many GPUs each replica gets. `device: cpu` beats what the file asks for."""
        if self.needs.device == "cpu":
            return 0
        if self.config.resources.gpus is not None:
            return self.config.resources.gpus
        return self.needs.ranks if machine_has_some else 0

    def native_device(self, machine_has_gpus: bool) -> str:
        """Where the native engine would run the model: `cpu` or `cuda`."""
        assert self.native
        return self.native.options.device_given(has_gpu=self.gpus(machine_has_gpus) > 0)

    def local_notices(self, machine_has_gpus: bool) -> Iterator[str]:
        """The fields that a cluster obeys, and that have no effect under a supervisor."""
        if self.config.resources.accelerator:
            yield f"{self.name}: resources.accelerator: it only selects nodes in Kubernetes"
        if machine_has_gpus and "CUDA_VISIBLE_DEVICES" in self.config.env:
            yield (
                f"{self.name}: env.CUDA_VISIBLE_DEVICES: the supervisor hands out the GPUs; "
                "to limit them, set the variable for the whole command"
            )

    def has_same_workers(self, other: "ModelPlan") -> bool:
        """Whether both plans would start the same process."""
        ours = self.config.model_dump(include=_WORKER_FIELDS)
        return ours == other.config.model_dump(include=_WORKER_FIELDS)

    def command(self, subcommand: str) -> list[str]:
        """Runs `tokenway` in the environment that holds this model's engine."""
        return [self.config.python or sys.executable, "-m", "tokenway_tools", subcommand]


@dataclass(frozen=True)
class FleetPlan:
    """All that `serve` reads from files. A reload makes a new one."""

    models: Sequence[ModelPlan]
    tenants: Tenants | None = None
    http_options: HttpOptions = field(default_factory=HttpOptions)
    """With the flags applied."""
    notices: Sequence[str] = ()
    """Fields that were understood and have no effect here."""


def router_config(plans: Sequence[ModelPlan]) -> str:
    """A deployment file with only what a router needs, and so none of the workers' secrets."""
    models = []
    for plan in plans:
        model: dict[str, object] = {"model": plan.name, "name": plan.name}
        model |= plan.config.model_dump(include=ROUTER_FIELDS, exclude_defaults=True)
        if plan.config.adapter_names:  # A request for one must wake a model that has no workers.
            modules = [{"name": name, "path": name} for name in plan.config.adapter_names]
            model["engine_args"] = {"lora_modules": modules}
        models.append(model)
    return json.dumps({"version": FORMAT_VERSION, "models": models}, indent=2)

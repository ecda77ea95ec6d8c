"""The names of LoRA adapters, and the model that each belongs to."""

from collections.abc import Iterable, Mapping

from tokenway.errors import invalid, quoted
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.link.adapter_changes import is_unloading
from tokenway_router.models.adapter_keeper import AdapterKeeper
from tokenway_router.pool.pool import Pool


class AdapterNames:
    """Finds a model's adapters and an adapter's model, as of the last `refresh`.

    Models go by their first names.
    """

    def __init__(self, pool: Pool, keeper: AdapterKeeper) -> None:
        self._pool = pool
        self._keeper = keeper
        self._by_model: dict[str, set[str]] = {}
        self._models: dict[str, list[str]] = {}
        """By adapter, the models that have one of that name. Several are a mistake."""
        self._former_models: dict[str, str] = {}
        """The models of adapters that take no new calls, but whose answers may yet be resumed."""

    def refresh(self, models: Iterable[str], declared: Mapping[str, ModelConfig]) -> None:
        self._by_model = {model: self._find(model, declared.get(model)) for model in models}
        self._models = {}
        self._former_models = {}
        for model, names in self._by_model.items():
            for name in names:
                self._models.setdefault(name, []).append(model)
            self._former_models |= dict.fromkeys(self._keeper.changes[model].latest, model)
            for worker in self._pool.draining(model):
                self._former_models |= dict.fromkeys(worker.adapters, model)

    def of(self, model: str) -> set[str]:
        """The adapters that a new call can ask for, though it may have to wait for a worker."""
        return self._by_model.get(model, set())

    def model_of(self, adapter: str) -> str | None:
        models = self._models.get(adapter, [])
        if len(models) > 1:
            cause = f"{' and '.join(models)} each have an adapter {quoted(adapter)}; rename one"
            raise invalid(cause, field="model")
        return models[0] if models else self._former_models.get(adapter)

    def _find(self, model: str, config: ModelConfig | None) -> set[str]:
        workers = self._pool.serving(model)
        names: set[str] = set()
        for worker in workers:
            names.update(name for name in worker.adapters if self._keeper.current(worker, name))
        if not workers:
            # Like the model's own, these names outlast its workers, which may come back.
            names.update(config.adapter_names if config else self.of(model))
        if not workers or any(worker.takes_adapters for worker in workers):
            changes = self._keeper.changes[model].latest
            names.update(name for name, change in changes.items() if not is_unloading(change))
        return names

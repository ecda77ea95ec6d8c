"""What PEFT's `adapter_config.json` says about a LoRA adapter, and which options are refused."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from tokenway.errors import ConfigError, printable, quoted
from tokenway_common.config.reading.fields import Count, Integer, StrictModel
from tokenway_common.config.reading.files import as_object, read_json
from tokenway_common.config.reading.suggestions import describe

MERGE_ADVICE = "merge the adapter into its base with peft's merge_and_unload, and serve that model"

_WITHOUT_EFFECT = frozenset(
    {
        # Labels.
        "auto_mapping",
        "base_model_name_or_path",
        "peft_version",
        "revision",
        "task_type",
        "unsloth_load_in_4bit",
        "unsloth_training_method",
        # For training. `init_lora_weights` says whether an initialisation was used.
        "astra_config",
        "corda_config",
        "eva_config",
        "inference_mode",
        "loftq_config",
        "lora_dropout",
        "lora_ga_config",
        "runtime_config",
        # For layers that take no adapter here, or for use with an option that is refused.
        "ensure_weight_tying",
        "fan_in_fan_out",
        "layers_pattern",
        "megatron_core",
        "qalora_group_size",
    }
)
# The others, such as PiSSA, take something out of the base's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")


def _regular_expression(text: str) -> str:
    try:
        re.compile(f"({text})")
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{quoted(text)} is not a regular expression: {error}") from None
    return text


Pattern = Annotated[str, AfterValidator(_regular_expression)]


class AdapterConfig(StrictModel):
    """The options that we implement, with PEFT's defaults."""

    model_config = ConfigDict(extra="ignore")

    peft_type: Literal["LORA"]
    r: Count = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[Pattern, Count] = Field(default_factory=dict)
    alpha_pattern: dict[Pattern, float] = Field(default_factory=dict)
    target_modules: list[str] | Pattern = "all-linear"
    exclude_modules: list[str] | Pattern = Field(default_factory=list)
    layers_to_transform: list[Integer] | Integer = Field(default_factory=list)

    def rank_of(self, module: str) -> int:
        matches = (rank for key, rank in self.rank_pattern.items() if _ends_in(module, key))
        return next(matches, self.r)

    def scale_of(self, module: str) -> float:
        matches = (alpha for key, alpha in self.alpha_pattern.items() if _ends_in(module, key))
        alpha = next(matches, self.lora_alpha)
        rank = self.rank_of(module)
        if self.use_rslora:
            return alpha / math.sqrt(rank)
        return alpha / rank

    def selects(self, module: str) -> bool:
        """Whether PEFT would adapt the module of this dotted name."""
        if _is_among(module, self.exclude_modules):
            return False
        if self.target_modules == "all-linear":
            return True
        return _is_among(module, self.target_modules) and self._selects_layer_of(module)

    def _selects_layer_of(self, module: str) -> bool:
        layers = self.layers_to_transform
        if layers == [] or module in self.target_modules:
            return True
        if isinstance(layers, int):
            layers = [layers]
        number = re.search(r"\.(\d{1,9})\.", module)
        return number is not None and int(number[1]) in layers


def read_adapter_config(path: Path) -> AdapterConfig:
    """Read the file. Raises `ConfigError` with every option that would change PEFT's result."""
    stored = as_object(read_json(path, lenient=True), path)
    given = {key: value for key, value in stored.items() if value is not None}
    name = printable(path)
    kind = given.get("peft_type", "LORA")
    if kind != "LORA":
        raise ConfigError(f"{name}: peft_type {quoted(kind)} is not supported; {MERGE_ADVICE}")
    refused = [
        f"{printable(key)[:80]} {quoted(value)}"
        for key, value in given.items()
        if _is_refused(key, value)
    ]
    if refused:
        raise ConfigError(f"{name}: not supported: {', '.join(refused)}; {MERGE_ADVICE}")
    try:
        return AdapterConfig.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[-1]
        raise ConfigError(f"{name}: {fault['loc'][0]}: {describe(fault)}") from None


def _is_refused(key: str, value: object) -> bool:
    if key in _WITHOUT_EFFECT or key in AdapterConfig.model_fields:
        return False
    if key == "bias":
        return value != "none"
    if key == "init_lora_weights":
        return value not in _PLAIN_INITIALISATIONS
    # Each variant of LoRA is off while its option is empty, and so will those of a later PEFT be.
    return bool(value)


def _ends_in(module: str, pattern: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", module) is not None


def _is_among(module: str, modules: list[str] | str) -> bool:
    """Whether the module is named, by a list of the ends of names or by a regular expression."""
    if isinstance(modules, str):
        return re.fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{suffix}") for suffix in modules)

"""All that follows from a model's config and the options alone. It needs no torch."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tokenway.errors import ConfigError, quoted
from tokenway_common.config.engine.options import EngineOptions, PoolerConfig
from tokenway_common.service import machine
from tokenway_worker.native.models.config import Config
from tokenway_worker.native.models.kv_layout import KvLayout
from tokenway_worker.native.models.projections import adapter_parameter_count
from tokenway_worker.native.models.quantization_config import choose_quantization
from tokenway_worker.native.models.registry import find_family, read_spec
from tokenway_worker.native.models.shard import Shard, require_fitting_size
from tokenway_worker.native.models.sizes import mixer_widths, weight_sizes
from tokenway_worker.native.models.spec import ModelSpec
from tokenway_worker.native.models.state_layout import StateLayout
from tokenway_worker.native.scheduling.limits import SchedulerLimits
from tokenway_worker.native.scheduling.states import least_slots_for_drafts
from tokenway_worker.native.speculation.settings import draft_rows

_DEFAULT_SEQUENCES = {"cpu": 64, "cuda": 256}
_DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
_CPU_POOL_BYTES = 2**30
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True)
class ServingPlan:
    """How a model will be served. Sizes in bytes are those of one rank."""

    family: str
    spec: ModelSpec
    dtype: str
    device: str
    max_length: int
    limits: SchedulerLimits
    options: EngineOptions

    @property
    def ranks(self) -> int:
        return self.options.tensor_parallel_size

    @property
    def ranks_per_device(self) -> int:
        """How many ranks share a memory. Each has a GPU of its own, but all share a CPU's."""
        return self.ranks if self.device == "cpu" else 1

    @property
    def weight_bytes(self) -> int:
        quantized_bytes = weight_sizes(self.spec).quantized_bytes // self.ranks
        return self.float_weight_bytes + quantized_bytes + self._adapter_bytes

    @property
    def float_weight_bytes(self) -> int:
        return weight_sizes(self.spec).float_parameters * ELEMENT_BYTES[self.dtype] // self.ranks

    @property
    def _adapter_bytes(self) -> int:
        """The size of the adapters' slots. A rank among several needs somewhat less."""
        options = self.options
        if not options.enable_lora:
            return 0
        parameters = options.max_loras * adapter_parameter_count(self.spec, options.max_lora_rank)
        return parameters * ELEMENT_BYTES[self.dtype]

    @property
    def has_fp8_kv(self) -> bool:
        return self.options.kv_cache_dtype != "auto"

    @property
    def precision(self) -> str:
        """The dtype, and whatever is held in fewer bits."""
        quantized = []
        if self.spec.quantization:
            quantized.append(f"{self.spec.quantization.title} weights")
        if self.has_fp8_kv:
            quantized.append("an fp8 KV cache")
        return f"{self.dtype} with {' and '.join(quantized)}" if quantized else self.dtype

    @property
    def working_bytes(self) -> int:
        """An estimate for the RoPE tables, and the activations and logits of the largest step."""
        spec = self.spec
        ropes = {layer.attention.rope for layer in spec.layers}
        mlp_width = max(layer.mlp.width * layer.mlp.experts_per_token for layer in spec.layers)
        mixer_width = max(sum(mixer_widths(spec, layer)) for layer in spec.layers)
        row = 2 * spec.hidden_size + mixer_width + mlp_width
        floats = len(ropes) * self.max_length * spec.head_dim
        floats += self.limits.max_tokens * row + self.limits.max_sampled_rows * spec.vocab_size
        return 4 * floats

    @property
    def block_bytes(self) -> int:
        own = Shard(0, self.ranks).with_own_heads(self.spec)
        elements = 2 * KvLayout.of(own).layers_per_block * own.kv_width
        element_bytes = 1 if self.has_fp8_kv else ELEMENT_BYTES[self.dtype]
        return elements * self.limits.block_size * element_bytes

    def state_slots(self, blocks: int) -> int:
        """The size of the pool of recurrent states that goes with so many KV blocks."""
        tokens = blocks * self.limits.block_size
        return StateLayout.of(self.spec).slots(tokens, self.limits.max_sampled_rows)

    def bytes_for(self, blocks: int) -> int:
        """The size of a KV pool, and of the states that go with it."""
        state_bytes = self.state_slots(blocks) * StateLayout.of(self.spec).slot_bytes
        return blocks * self.block_bytes + state_bytes

    def blocks_in(self, pool_bytes: int) -> int:
        counts = range(1, pool_bytes // self.block_bytes + 1)
        return bisect.bisect_right(counts, pool_bytes, key=self.bytes_for)

    @property
    def request_bytes(self) -> int:
        """The size of the smallest pool that holds one request of the greatest length."""
        return self.bytes_for(self.limits.most_blocks(self.max_length))

    @property
    def pool_bytes(self) -> int | None:
        """The size of the KV pool. None if it takes the room that a GPU has left."""
        if self.options.num_gpu_blocks_override:
            return self.bytes_for(self.options.num_gpu_blocks_override)
        if self.options.kv_cache_memory_bytes:
            return self.options.kv_cache_memory_bytes
        if self.device == "cpu":
            return min(_CPU_POOL_BYTES, machine.memory_limit() // 4) // self.ranks
        return None

    @property
    def pool_option(self) -> str:
        """The option that decides the size of the pool."""
        if self.options.num_gpu_blocks_override:
            return "num_gpu_blocks_override"
        return "kv_cache_memory_bytes" if self.pool_bytes else "gpu_memory_utilization"

    def limits_for(self, blocks: int) -> SchedulerLimits:
        """The limits with a pool of this size. Raises `ConfigError` if it is too small."""
        least = self.limits.most_blocks(1)
        if blocks < least:
            raise ConfigError(
                f"{self.pool_option} leaves no room for the smallest KV pool, of "
                f"{self.bytes_for(least)} bytes"
            )
        limits = replace(self.limits, state_slots=self.state_slots(blocks))
        needed = least_slots_for_drafts(limits)
        if not (limits.draft_rows and 0 < limits.state_slots < needed):
            return limits
        if self.options.speculative_config.model_fields_set:
            raise ConfigError(
                f"speculative_config: drafts need a pool of {needed} recurrent states, and this "
                f"one holds {limits.state_slots}; raise {self.pool_option}"
            )
        return replace(limits, draft_rows=0)


def plan_serving(config: Mapping[str, object], options: EngineOptions, device: str) -> ServingPlan:
    """Plan a model's serving. Raises `ConfigError` if the engine cannot run it like this."""
    spec = _with_served_quantization(read_spec(config), options)
    require_fitting_size(spec, options.tensor_parallel_size)
    if spec.is_hybrid and options.enable_lora:
        raise ConfigError("enable_lora is not supported for hybrid models; merge the adapter")
    max_length = options.max_model_len or spec.max_positions
    if max_length > spec.max_positions:
        raise ConfigError(
            f"max_model_len is {max_length}, but the model's max_position_embeddings is "
            f"{spec.max_positions}"
        )
    if options.pooler_config != PoolerConfig():
        raise ConfigError("pooler_config is for a model that embeds or reranks; set convert too")
    conflict = options.step_budget_conflict(max_length)
    if conflict:
        raise ConfigError(conflict)
    max_tokens = options.max_num_batched_tokens or _DEFAULT_STEP_TOKENS[device]
    if not options.enable_chunked_prefill:
        max_tokens = max(max_tokens, max_length)
    spec = spec.limited_to(max_length)
    limits = SchedulerLimits(
        max_sequences=options.max_num_seqs or _DEFAULT_SEQUENCES[device],
        max_tokens=max_tokens,
        block_size=options.block_size,
        chunked_prefill=options.enable_chunked_prefill,
        prefix_caching=options.enable_prefix_caching,
        windows=KvLayout.of(spec).windows,
        draft_rows=draft_rows(options, device),
    )
    family = find_family(config).title
    return ServingPlan(
        family, spec, served_dtype(config, options), device, max_length, limits, options
    )


def _with_served_quantization(spec: ModelSpec, options: EngineOptions) -> ModelSpec:
    quantization = choose_quantization(spec.quantization, options.quantization)
    if quantization and options.load_format == "dummy":
        quantization = quantization.at_load()
    return replace(spec, quantization=quantization)


def served_dtype(config: Mapping[str, object], options: EngineOptions) -> str:
    name: str = options.dtype
    if name == "auto":
        sections = (Config(config), Config(config).section("text_config"))
        stated = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
        # gpt-oss states none, and float32 would keep a GPU's tensor cores idle.
        unstated = "bfloat16" if sections[0].has("quantization_config") else "float32"
        name = str(next(filter(None, stated), unstated))
    name = _DTYPE_ALIASES.get(name, name)
    if name not in ELEMENT_BYTES:
        raise ConfigError(f"the checkpoint's dtype {quoted(name)} is not supported; set dtype")
    if name == "float16" and config.get("model_type") in _OVERFLOW_FLOAT16:
        if options.dtype != "auto":
            raise ConfigError("this family's activations overflow float16; set dtype to bfloat16")
        return "bfloat16"
    return name

"""An adapter computes what peft does, or is refused by name."""

import shutil

import numpy as np
import pytest
import torch

from tests.support import adapters, families, stepping
from tests.support.adapters import QUERY
from tokenway.errors import ConfigError
from tokenway_worker.checkpoint.adapter_folder import open_adapter
from tokenway_worker.checkpoint.files import read_model_config
from tokenway_worker.native.adapters.weights import read_weights
from tokenway_worker.native.backends.batch import Batch
from tokenway_worker.native.models.registry import read_spec
from tokenway_worker.native.scheduling.sequence import Span
from tokenway_worker.native.weights.sources import SafetensorsWeights

TOKENS = stepping.random_ids(40)
PATTERNS = {
    "r": 6,
    "lora_alpha": 10,
    "use_rslora": True,
    "rank_pattern": {"layers.1.self_attn.q_proj": 3, "q_proj": 16},
    "alpha_pattern": {r"^model.layers.0.mlp.\w+": 2.5},
}
SOME_MODULES = {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": 1, "r": 1}
ATTENTION = {"target_modules": r".*\.self_attn\.[qkvo]_proj", "exclude_modules": ["o_proj"]}
A = f"{QUERY}.lora_A.weight"
B = f"{QUERY}.lora_B.weight"


def read(path, spec=None, dtype=torch.float32):
    return read_weights(open_adapter(str(path), 16), spec or stepping.small_spec(), dtype)


def logits_of(runner, slot):
    sequence = stepping.sequence_in(runner.layout, TOKENS)
    sequence.adapter_slot = slot
    runner.forward(Batch.of([Span(sequence, 0, len(TOKENS))]))
    return runner.logits(np.arange(len(TOKENS), dtype=np.int32)).cpu().clone()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "backends"),
    [
        ("llama", PATTERNS, ["reference", "cpu", "cuda"]),
        ("llama, odd sizes", SOME_MODULES, ["reference", "cpu"]),
        ("phi3", {}, ["reference", "cpu"]),  # Fused projections, and partial RoPE.
        ("glm4", {}, ["reference", "cpu"]),  # Interleaved RoPE, and norms after the branches.
        ("granite", {}, ["reference", "cpu"]),  # Biases, and a scaled residual.
        ("gemma3", {}, ["reference"]),  # Other names, and a vision tower.
        ("mixtral", ATTENTION, ["reference", "cpu"]),
    ],
)
def test_an_adapter_gives_the_logits_of_peft(tmp_path, family, options, backends):
    base = families.build(tmp_path / "base", family)
    expected = adapters.by_peft(base, tmp_path / "adapter", TOKENS, **options)
    spec = read_spec(read_model_config(base, {}))
    for kernels in backends:
        names = spec.names
        weights = SafetensorsWeights(base, lambda *_: None, dict(names.renamed), names.unused)
        runner = adapters.runner_with_slots(
            spec, kernels, weights=weights, max_sequences=len(TOKENS)
        )
        runner.write_adapter(1, read(tmp_path / "adapter", runner.layout.spec))
        torch.testing.assert_close(logits_of(runner, 1), expected, atol=1e-4, rtol=1e-4)
        assert (logits_of(runner, -1) - expected).abs().max() > 0.05


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_what_peft_can_save_and_we_do_not_compute_is_refused(tiny, tmp_path, options, named):
    adapters.by_peft(tiny, tmp_path, TOKENS, **options)
    with pytest.raises(ConfigError, match=named):
        read(tmp_path, stepping.small_spec(layers=2))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"peft_type": None}, "peft_type"),
        ({"bias": "all", "lora_bias": True}, "bias 'all', lora_bias True"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern.*not a regular expression"),
        ({"r": 8}, "give it rank 8"),
        ({"target_modules": ["v_proj"]}, "target_modules.*leave out"),
        ({"target_modules": ["q_proj"], "layers_to_transform": [1]}, "leave out"),
        ({"tensors": {B: None}}, "only one of lora_A and lora_B"),
        ({"tensors": {A: None, B: None}}, "no tensor"),
        ({"tensors": {A: torch.zeros(4, 32)}}, "another base model"),
        ({"tensors": {A: torch.zeros(4, 64, dtype=torch.int8)}}, "I8"),
        ({"tensors": {A: torch.full((4, 64), torch.nan)}}, "NaN"),
        ({"r": 17, "tensors": {A: torch.ones(17, 64), B: torch.ones(64, 17)}}, "max_lora_rank"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(tmp_path, changes, named):
    with pytest.raises(ConfigError, match=named):
        read(adapters.by_hand(tmp_path, **changes))


def test_a_folder_that_is_incomplete_says_what_it_lacks(tmp_path):
    with pytest.raises(ConfigError, match="no such folder"):
        read(tmp_path / "absent")
    with pytest.raises(ConfigError, match=r"adapter_config\.json: no such file"):
        read(tmp_path)
    adapters.by_hand(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ConfigError, match="cut short"):
        read(tmp_path)
    file.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ConfigError, match="safe_serialization"):
        read(tmp_path)


def test_weights_that_change_while_they_are_read_are_refused(tmp_path):
    opened = open_adapter(adapters.by_hand(tmp_path), 16)
    adapters.by_hand(tmp_path, tensors={A: torch.ones(4, 64, dtype=torch.bfloat16)})
    with pytest.raises(ConfigError, match="changed while it was loading"):
        read_weights(opened, stepping.small_spec(), torch.float32)


def test_the_digest_follows_what_the_adapter_computes(tmp_path):
    def digest(**changes):
        return open_adapter(adapters.by_hand(tmp_path / "a", **changes), 16).digest

    first = digest()
    assert open_adapter(str(shutil.copytree(tmp_path / "a", tmp_path / "b")), 16).digest == first
    assert digest(lora_dropout=0.1, use_dora=False, use_next_years_variant=None) == first
    assert digest(unsloth_training_method="qlora", unsloth_load_in_4bit=True) == first
    assert digest(seed=1) != first
    assert digest(lora_alpha=16) != first
    assert digest(use_rslora=True) != first

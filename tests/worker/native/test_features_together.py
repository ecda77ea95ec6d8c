"""Random combinations of the features, each beside the plain run of the same model alone.

`-m peer` runs all 200 draws.
"""

import dataclasses
import functools
import random

import pytest
import torch

from tests.support import adapters, engines, families
from tests.support.engines import Tripwire
from tests.support.fleet import reconfigure
from tokenway.errors import ConfigError
from tokenway_worker.checkpoint.files import read_model_config
from tokenway_worker.native.models.projections import Role, projections
from tokenway_worker.native.models.registry import read_spec
from tokenway_worker.native.models.shard import require_fitting_size

DRAWS = 200
IN_CI = 4
PROMPT = "the quick brown fox jumps over the lazy dog " * 2
ANSWER = 48


@dataclasses.dataclass(frozen=True)
class Draw:
    family: str
    quantization: str | None
    kv_cache_dtype: str
    has_adapter: bool
    speculation: str
    regex: str | None
    ranks: int
    is_preempted: bool
    fails_over: bool
    temperature: float

    @classmethod
    def of(cls, seed):
        choose = random.Random(seed).choice
        return cls(
            family=choose(list(families.CASES)),
            quantization=choose([None, "int8", "int4", "fp8"]),
            kv_cache_dtype=choose(["auto", "auto", "fp8"]),
            has_adapter=choose([False, False, True]),
            speculation=choose(["none", "ngram", "suffix", "draft_model"]),
            regex=choose([None, "([a-z]{2} jumps over )+"]),
            ranks=choose([1, 1, 1, 1, 2]),
            is_preempted=choose([False, True]),
            fails_over=choose([False, True]),
            temperature=choose([0, 1]),
        )


@pytest.fixture(scope="module")
def build_once(tmp_path_factory):
    return functools.cache(lambda case: families.build(tmp_path_factory.mktemp("model"), case))


def adapter_for(spec, folder):
    """It changes the last layer's output projection, which every family names alike."""
    *_, output = (each for each in projections(spec) if each.role is Role.OUTPUT)
    generator = torch.Generator().manual_seed(0)
    tensors = dict.fromkeys(f"{adapters.QUERY}.lora_{half}.weight" for half in "AB")
    for half, shape in {"A": (4, output.inputs), "B": (spec.hidden_size, 4)}.items():
        tensors[f"{output.modules[0]}.lora_{half}.weight"] = torch.randn(shape, generator=generator)
    return adapters.by_hand(folder, tensors=tensors)


def is_supported(draw, spec):
    try:
        require_fitting_size(spec, draw.ranks)
    except ConfigError:
        return False
    return not (spec.is_hybrid and draw.has_adapter)


def preempt_once(engine):
    """The pool seems empty to a growing answer until one has been preempted. Returns those."""
    scheduler = engine._stepper.scheduler
    grow = scheduler._tables.grow
    add = scheduler.waiting.add
    preempted = []

    def note_and_add(sequence):
        if sequence.was_scheduled:
            preempted.append(sequence)
        add(sequence)

    def grow_or_fail(sequence, length):
        is_answering = sequence.computed >= sequence.prompt_length
        return bool(preempted or not is_answering) and grow(sequence, length)

    scheduler.waiting.add = note_and_add
    scheduler._tables.grow = grow_or_fail
    return preempted


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=pytest.mark.slow if seed < IN_CI else pytest.mark.peer)
        for seed in range(DRAWS)
    ],
)
async def test_no_combination_changes_an_answer(fleet, build_once, tiny, tmp_path, seed):
    draw = Draw.of(seed)
    folder = build_once(draw.family)
    spec = read_spec(read_model_config(folder, {}))
    model = {"quantization": draw.quantization, "kv_cache_dtype": draw.kv_cache_dtype}
    if draw.has_adapter:
        model["lora_modules"] = [{"name": "tuned", "path": adapter_for(spec, tmp_path)}]
    speculation = {"method": draw.speculation}
    if draw.speculation == "draft_model":
        speculation["model"] = str(tiny if spec.is_hybrid else folder)
    features = {
        "speculative_config": speculation,
        "tensor_parallel_size": draw.ranks,
        "max_num_batched_tokens": 23,
        "max_num_seqs": 8,
    }
    if not is_supported(draw, spec):
        with pytest.raises(ConfigError, match=r"tensor_parallel_size|enable_lora"):
            engines.native(folder, **model, **features)
        return

    plain = engines.native(folder, **model, speculative_config={"method": "none"})
    busy = engines.native(folder, **model, **features)
    preempted = preempt_once(busy) if draw.is_preempted else []
    tripwire = Tripwire(halts=True)

    def fail_over():
        reconfigure(client.server, workers=[*client.workers, *alone.workers])
        client.workers[0].task.cancel()

    alone = await fleet.serving(plain)
    client = await fleet.serving(tripwire.around(busy, fail_over))
    asked = {
        "model": "tuned" if draw.has_adapter else "tiny",
        "seed": seed,
        "temperature": draw.temperature,
        "regex": draw.regex,
        "logprobs": 2,
        "max_tokens": ANSWER,
        "min_tokens": ANSWER,
    }
    expected = await alone.generate(PROMPT, **asked, cache_salt="apart")

    if draw.fails_over:
        tripwire.at = 20
    answer = await client.generate(PROMPT, **asked)
    assert len(answer.token_ids) == ANSWER, draw
    assert answer.token_ids == expected.token_ids, draw
    assert answer.logprobs == expected.logprobs, draw
    assert answer.fingerprint == expected.fingerprint, draw
    assert answer.migration_count == tripwire.fired == draw.fails_over, draw
    assert bool(preempted) == draw.is_preempted, draw

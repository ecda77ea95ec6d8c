"""The states of recurrent layers: in the prefix cache, under drafts, and when slots run short."""

import dataclasses
import random

import pytest
from safetensors.torch import load_file, save_file

from tests.support import checkpoints, engines, families
from tests.support.drafting import Oracle, eagerly
from tests.support.stepping import Driver, job, load_backend, load_spec, random_ids, small_spec
from tokenway.errors import ConfigError
from tokenway_common.link import worker_pb2 as link
from tokenway_worker.native.models.spec import DeltaNetSpec
from tokenway_worker.native.scheduling.states import least_slots_for_drafts
from tokenway_worker.native.weights.sources import RandomWeights

LENGTH = 176


class Remembering(RandomWeights):
    """A state decays slowly, so that a wrong one shows long after."""

    def take(self, name, *shape):
        return super().take(name, *shape) - 5 * name.endswith("A_log")


def load(kernels, **sizes):
    spec = small_spec(heads=2, kv_heads=1)
    recurrent = dataclasses.replace(spec.layers[0], delta_net=DeltaNetSpec(1, 2, 16, 32))
    spec = dataclasses.replace(spec, layers=(recurrent, *spec.layers))
    return load_spec(spec, kernels, weights=Remembering(), **{"max_length": LENGTH} | sizes)


@pytest.fixture(scope="module")
def runner():
    return load("cpu", threads=2)


def asking(prompt, length=6, seed=0):
    return job(prompt, length, {"seed": seed}, logprobs=2)


def alone(runner, asked):
    (result,) = Driver(runner, prefix_caching=False).run(asked)
    return result


@pytest.mark.parametrize("overlap", [False, True])
def test_a_second_turn_goes_on_from_the_state_of_the_first(runner, overlap):
    prompt = random_ids(50)
    first = asking(prompt, 70)
    answer = alone(runner, first).tokens
    # A template may repeat the answer, or rewrite it and the end of the prompt too.
    turns = {112: asking([*prompt, *answer, 5, 6]), 32: asking([*prompt[:-4], *[7] * 30])}
    expected = {cached: alone(runner, turn) for cached, turn in turns.items()}
    driver = Driver(runner, overlap=overlap, state_slots=6)
    driver.run(first)
    for cached, turn in turns.items():
        (result,) = driver.run(turn)
        assert result.cached == cached
        assert result == expected[cached]


def next_turn(prompt, seed):
    """As a template writes it that drops the reasoning, with the opening of it in the prompt."""
    return [*prompt[:-2], *random_ids(22, seed)]


@pytest.mark.parametrize(("states", "chats"), [(3, 1), (10, 5), (26, 16)])
def test_conversations_that_take_turns_all_hit_a_small_pool(runner, states, chats):
    driver = Driver(runner, state_slots=states)
    prompts = [random_ids(30, seed) for seed in range(chats)]
    for turn in range(4):
        hits = [driver.run(asking(prompt, 36))[0].cached for prompt in prompts]
        assert hits == [(0, 16, 32, 48)[turn]] * chats
        prompts = [next_turn(prompt, 100 + turn) for prompt in prompts]


def test_without_room_for_a_later_snapshot_a_conversation_keeps_its_first(runner):
    driver = Driver(runner, state_slots=2)
    prompt = random_ids(30)
    for turn, cached in enumerate([0, 16, 16, 16]):
        assert driver.run(asking(prompt, 36))[0].cached == cached
        prompt = next_turn(prompt, turn)


def test_a_tool_loop_goes_on_from_each_answer_and_then_from_before_it(runner):
    driver = Driver(runner, state_slots=10)
    prompt = first = random_ids(30)
    hits = []
    for call in range(4):
        (result,) = driver.run(asking(prompt, 20))
        hits.append(result.cached)
        prompt = [*prompt, *result.tokens, *random_ids(12, call + 1)]
    assert hits == [0, 48, 80, 112]
    assert driver.run(asking(next_turn(first, 9)))[0].cached == 16


def test_tool_loops_side_by_side_go_on_from_their_answers_in_a_full_pool(runner):
    driver = Driver(runner, state_slots=10)
    driver.run(*(asking(random_ids(30, seed), 1) for seed in range(50, 60)))
    prompts = [random_ids(30, seed) for seed in range(4)]
    for call in range(3):
        results = driver.run(*(asking(prompt, 36) for prompt in prompts))
        answers = zip(prompts, results, strict=True)
        prompts = [[*prompt, *each.tokens, *random_ids(12, call)] for prompt, each in answers]
    assert [result.cached for result in results] == [112] * 4


def test_a_shared_prefix_outlives_the_prompts_that_begin_with_it(runner):
    driver = Driver(runner, state_slots=4, budget=13)
    prompts = [[*random_ids(40), *random_ids(40, seed)] for seed in range(1, 13)]
    assert [driver.run(asking(prompt, 20))[0].cached for prompt in prompts] == [0, 0, *[32] * 10]


def test_a_prompts_snapshot_outlives_the_requests_beside_a_long_answer(runner):
    driver = Driver(runner, state_slots=6)
    prompt = random_ids(30)
    others = [asking(random_ids(30, seed), 6) for seed in range(1, 12)]
    driver.scheduler.limits = dataclasses.replace(driver.scheduler.limits, max_sequences=2)
    driver.run(asking(prompt, 100), *others)
    assert driver.run(asking(next_turn(prompt, 99)))[0].cached == 16


def test_a_resumed_answer_leaves_a_snapshot_at_the_end_of_its_prompt(runner):
    prompt = random_ids(60)
    resumed = asking(prompt, 50)
    resumed.generated_ids.extend(alone(runner, resumed).tokens[:40])
    driver = Driver(runner)
    driver.run(resumed)
    assert driver.run(asking(next_turn(prompt, 1)))[0].cached == 48


@pytest.mark.parametrize("caches", [True, False])
def test_the_least_pool_for_drafts_is_the_least_that_drafts_with_a_full_cache(runner, caches):
    asked = asking(random_ids(30), 20)
    speculate = eagerly(Oracle([alone(runner, asked)], 0))
    least = least_slots_for_drafts(Driver(runner, prefix_caching=caches).scheduler.limits)
    for states in (least - 1, least):
        driver = Driver(runner, state_slots=states, prefix_caching=caches, speculate=speculate)
        for seed in range(1, 9):
            driver.run(asking(random_ids(30, seed), 1))
        assert (driver.run(asked)[0].drafted > 0) == (states == least)


def test_drafts_leave_the_latest_snapshots_in_the_cache():
    """Ten states are what the default pool holds for Qwen3.5-4B."""
    runner = load("reference")
    prompt = random_ids(50)
    first = asking(prompt, 20)
    speculate = eagerly(Oracle([alone(runner, first)], 0))
    driver = Driver(runner, state_slots=10, speculate=speculate)
    assert driver.run(first)[0].accepted > 10
    (second,) = driver.run(asking([*prompt[:-4], *[7] * 30], 1))
    assert second.cached == 32


def test_a_prefix_that_two_prompts_share_is_a_hit_for_the_third(runner):
    jobs = [asking([*random_ids(70), *random_ids(60, seed)]) for seed in (1, 2, 3)]
    expected = [alone(runner, each) for each in jobs]
    results = Driver(runner).run(*jobs)
    assert [result.cached for result in results] == [0, 0, 64]
    assert results == expected


def test_no_schedule_changes_a_bit(runner):
    totals = dict.fromkeys(["cached", "drafted", "accepted", "preemptions"], 0)
    for seed in range(30):
        choose = random.Random(seed)
        prefix = random_ids(60, seed)
        prompts = [
            [*prefix[: choose.choice([0, 31, 48, 60])], choose.choice([5, 6])] for _ in "1234"
        ]
        jobs = [asking(prompt, choose.randrange(1, 50), seed) for prompt in prompts]
        expected = [alone(runner, each) for each in jobs]
        driver = Driver(
            runner,
            blocks=choose.choice([8, 100]),
            budget=choose.choice([13, 64]),
            overlap=choose.random() < 0.5,
            state_slots=choose.choice([2, 3, 6, 40]),
            speculate=choose.choice([None, eagerly(Oracle(expected, 0.15, seed), most_tokens=20)]),
        )
        for _ in range(2):
            results = driver.run(*jobs)
            assert results == expected, seed
            for name in ("cached", "drafted", "accepted"):
                totals[name] += sum(getattr(result, name) for result in results)
        totals["preemptions"] += driver.preemptions
        assert driver.scheduler.states.pool.available == driver.scheduler.states.pool.size
    assert totals["drafted"] > totals["accepted"] > 200
    assert totals["cached"] > 1000
    assert totals["preemptions"] > 5


@pytest.mark.parametrize("kernels", ["reference", pytest.param("cuda", marks=pytest.mark.slow)])
def test_the_other_backends_keep_a_state_for_each_drafted_row(kernels):
    runner = load(kernels, max_length=32, max_tokens=16, max_sequences=8)
    asked = asking(random_ids(13), 7)
    expected = Driver(runner, budget=16).run(asked)
    speculate = eagerly(Oracle(expected, 0.2, seed=3))
    (result,) = Driver(runner, budget=16, overlap=True, speculate=speculate).run(asked)
    assert 0 < result.accepted < result.drafted
    assert result.tokens == expected[0].tokens
    assert result == expected[0] or not runner.is_invariant


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.build(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


def test_a_fine_tune_with_nested_prefixes_is_the_same_model(folder, tmp_path):
    nested = checkpoints.copy(folder, tmp_path / "nested")
    tensors = {
        name.replace("model.language_model.", "model." + "language_model." * 3).replace(
            "model.visual.", "model.language_model.visual."
        ): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    assert "model.language_model.language_model.language_model.norm.weight" in tensors
    (nested / "model.safetensors").unlink()
    save_file(tensors, nested / "model.safetensors")
    ours, theirs = (
        alone(load_backend(each, "reference"), asking([3, 4])) for each in (folder, nested)
    )
    assert ours == theirs


def test_the_states_count_against_the_pools_memory(folder):
    pool_bytes = 2**20
    options = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": pool_bytes}
    engine = engines.native(folder, kernels="reference", **options)
    runner = engine._stepper.runner
    assert 0.95 * pool_bytes < runner.cache.nbytes + runner.states.nbytes <= pool_bytes
    assert engine.describe()[0].max_running == len(runner.states) < 64


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        ({"enable_lora": True}, {}, "enable_lora is not supported for hybrid"),
        ({"tensor_parallel_size": 2}, {}, "not split between ranks"),
        ({}, {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
        ({}, {"linear_key_head_dim": 24}, "linear_key_head_dim"),
        ({}, {"hidden_act": "gelu_new"}, "hidden_act"),
        ({}, {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({}, {"layer_types": ["linear_attention"] * 3}, "without full_attention"),
    ],
)
def test_what_a_hybrid_cannot_do_is_refused_at_start(folder, options, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        engines.native(folder, hf_overrides={"text_config": changes}, **options)


def test_speculation_with_too_few_states_is_refused_or_by_default_off(folder, capsys):
    with pytest.raises(ConfigError, match="drafts need a pool of 7 recurrent states"):
        engines.native(folder, num_gpu_blocks_override=8, speculative_config={"method": "ngram"})
    engine = engines.native(folder, num_gpu_blocks_override=8)
    assert link.FEATURE_PREDICTION not in engine.describe()[0].features
    assert "speculation is off" in "".join(capsys.readouterr())


def test_a_hybrid_cannot_draft(folder, tmp_path):
    drafting = {"method": "draft_model", "model": str(folder)}
    with pytest.raises(ConfigError, match="hybrid model cannot draft"):
        engines.native(checkpoints.build(tmp_path), speculative_config=drafting)

"""One request and seed give the same tokens and logprobs, bit for bit, however computed."""

import dataclasses

import pytest

from tests.support import checkpoints
from tests.support.stepping import (
    CUDA_DTYPES,
    INTERPRETED,
    SPLIT,
    Driver,
    job,
    load_backend,
    load_spec,
    random_ids,
    small_spec,
    transformers_logits,
)

SAMPLING = {
    "seed": 0,
    "top_p": 0.95,
    "top_k": 50,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.3,
}
BACKENDS = [("cpu", dtype) for dtype in ("float32", "float16", "bfloat16")]
BACKENDS += [pytest.param(("cuda", dtype), marks=pytest.mark.slow) for dtype in CUDA_DTYPES]


@dataclasses.dataclass
class Case:
    backend: object
    prompt: list
    length: int
    alone: object = None

    def job(self, **fields):
        return job(self.prompt, self.length, SAMPLING, logprobs=3, **fields)

    def other(self, prompt_length):
        return job(random_ids(prompt_length, seed=prompt_length), self.length, {"seed": 5})


@pytest.fixture(scope="module", params=BACKENDS, ids="-".join)
def case(request, tiny, tmp_path_factory):
    kernels, dtype = request.param
    # The answer crosses the boundary into a third split, and into a new block.
    prompt = 2 * SPLIT - 2 if kernels == "cuda" else 500
    length = 5 if kernels == "cuda" else 40
    folder = tiny
    if kernels == "cuda" and INTERPRETED:
        small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        folder = checkpoints.build(tmp_path_factory.mktemp("smaller"), **small)
    backend = load_backend(folder, kernels, dtype, max_length=prompt + length)
    made = Case(backend, random_ids(prompt), length)
    made.backend.cache.zero_()
    (made.alone,) = Driver(made.backend).run(made.job())
    assert len(set(made.alone.tokens)) > 2
    return made


def test_in_a_batch(case):
    results = Driver(case.backend).run(case.other(5), case.job(), case.other(18))
    assert results[1] == case.alone


def test_chunked(case):
    assert Driver(case.backend, budget=23).run(case.job()) == [case.alone]


def test_from_the_cache(case):
    driver = Driver(case.backend)
    driver.run(job([*case.prompt, 7], 1))
    (cached,) = driver.run(case.job())
    assert cached.cached == (len(case.prompt) - 1) // 16 * 16
    assert cached == case.alone


@pytest.mark.parametrize("overlap", [False, True])
def test_preempted(case, overlap):
    blocks = case.backend.layout.blocks_for(len(case.prompt) + case.length) + 1
    blocks -= case.length < 16
    driver = Driver(case.backend, blocks=blocks, overlap=overlap, prefix_caching=False)
    results = driver.run(case.other(14), case.job())
    assert driver.preemptions > 0
    assert results[1] == case.alone


def test_token_by_token_equals_one_prefill(case):
    (scored,) = Driver(case.backend).run(job(case.prompt + case.alone.tokens, 0, prompt_logprobs=3))
    assert scored.prompt_logprobs[-case.length :] == case.alone.logprobs


def test_resumed_from_its_own_tokens(case):
    (rest,) = Driver(case.backend).run(case.job(generated_ids=case.alone.tokens[:3]))
    assert rest.tokens == case.alone.tokens[3:]
    assert rest.logprobs == case.alone.logprobs[3:]


def test_with_a_pool_full_of_nan(case):
    case.backend.cache.fill_(float("nan"))
    assert Driver(case.backend).run(case.job()) == [case.alone]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_on_any_number_of_threads(tiny, dtype):
    jobs = [job(random_ids(n, n), 30, SAMPLING, logprobs=3) for n in (600, 15, 16, 17, 33, 1)]
    results = []
    for threads in (1, 2, 5):
        backend = load_backend(tiny, "cpu", dtype, threads=threads)
        backend.cache.fill_(float("nan") if threads > 1 else 0)
        results.append(Driver(backend).run(*jobs))
        backend.close()
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("kernels", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_on_a_worker_whose_limit_is_so_low_that_it_needs_no_window(kernels):
    spec = small_spec({"window": 40})
    runners = [load_spec(spec, kernels, "float16", max_length=length) for length in (40, 200)]
    assert [runner.layout.kv.windows for runner in runners] == [(None,), (40,)]
    asked = job(random_ids(37), 3, SAMPLING, logprobs=3)
    assert Driver(runners[0]).run(asked) == Driver(runners[1]).run(asked)


def test_prompt_logprobs_skip_the_cache_and_come_once_across_preemption(tiny):
    backend = load_backend(tiny, "cpu")
    prompt = random_ids(90)
    driver = Driver(backend)
    driver.run(job(prompt, 1))
    (whole,) = driver.run(job(prompt, 3, prompt_logprobs=1))
    assert whole.cached == 0
    assert len(whole.prompt_logprobs) == 89
    squeezed = Driver(backend, blocks=7, budget=12)
    _, preempted = squeezed.run(job(random_ids(14, 1), 20), job(prompt, 3, prompt_logprobs=1))
    assert squeezed.preemptions > 0
    assert preempted == whole


def test_prompt_logprobs_match_transformers(tiny):
    tokens = random_ids(100)
    (result,) = Driver(load_backend(tiny, "cpu"), budget=45).run(job(tokens, 0, prompt_logprobs=2))
    expected = transformers_logits(tiny, tokens).log_softmax(-1)[:-1]
    assert result.tokens == []
    assert [entry.chosen.token_id for entry in result.prompt_logprobs] == tokens[1:]
    chosen = [entry.chosen.logprob for entry in result.prompt_logprobs]
    assert chosen == pytest.approx(expected[range(99), tokens[1:]].tolist(), abs=1e-4)
    tops = [[each.token_id for each in entry.top] for entry in result.prompt_logprobs]
    assert tops == expected.topk(2).indices.tolist()

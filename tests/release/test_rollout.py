"""The release's processes beside today's, as a rollout mixes them."""

import itertools
import signal
import sys

import pytest

from tests.support import checkpoints
from tests.support.programs import run
from tokenway import Client, TokenwayError

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "the quick brown fox " * 40}]
REQUESTS = [
    {"temperature": 0, "seed": 0, "logprobs": 3, "prompt_logprobs": 1},
    {"temperature": 0.9, "top_p": 0.8, "top_k": 50, "seed": 1, "logprobs": 3},
    {"min_p": 0.05, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "seed": 2, "logprobs": 0},
    {"regex": "[a-z ]{30}", "seed": 3, "logprobs": 1},
]
FAMILIES = {
    "Llama": {"attention_bias": True, "mlp_bias": True},
    "Qwen3": {"head_dim": 32, "tie_word_embeddings": True},
}


def start_worker(processes, folder, *flags, env=None):
    return processes.worker(folder, "--served-model-name", "tiny", *flags, env=env)


def answers(router):
    """Logprobs are compared as the bytes of their floats."""
    results = []
    with Client(router.wait_until_ready().grpc) as client:
        for options in REQUESTS:
            answer = client.generate(CHAT, max_tokens=24, **options)
            logprobs = [*answer.prompt_logprobs, *answer.logprobs]
            bits = [entry.SerializeToString() for entry in logprobs]
            assert len(bits) >= len(answer.token_ids) > 0
            results.append((answer.token_ids, answer.text, answer.finish_reason, bits))
    return results


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize(("family", "dtype"), [("Llama", "bfloat16"), ("Qwen3", "float32")])
def test_any_router_with_any_worker_gives_the_releases_bits(
    processes, released, tmp_path, kernels, family, dtype
):
    folder = checkpoints.build(tmp_path / "model", family, **FAMILIES[family])
    flags = ("--kernels", kernels, "--dtype", dtype, "--num-threads", 1)
    workers = [start_worker(processes, folder, *flags, env=env) for env in (released, None)]
    routers = [
        processes.router([worker.grpc], env=env)
        for worker, env in itertools.product(workers, (released, None))
    ]
    expected, *mixed = map(answers, routers)
    assert mixed == [expected] * 3


@pytest.mark.parametrize("first", ["released", "today's"])
def test_an_answer_moves_between_the_releases_processes_and_todays(
    processes, released, tiny, first
):
    envs = (released, None) if first == "released" else (None, released)
    workers = [start_worker(processes, tiny, "--num-threads", 1, env=env) for env in envs]
    routers = [
        processes.router([worker.grpc], env=env) for worker, env in zip(workers, envs, strict=True)
    ]
    options = {"seed": 5, "max_tokens": 1500, "ignore_eos": True}
    with Client([router.wait_until_ready().grpc for router in routers]) as client:
        expected = client.generate("the quick", **options)
        with client.stream("the quick", **options) as stream:
            next(stream)
            routers[0].signal(signal.SIGKILL)
            list(stream)
    assert stream.answer.token_ids == expected.token_ids
    assert stream.answer.text == expected.text
    assert routers[1].wait_for(lambda: routers[1].events("request ended"))


def test_the_releases_client_and_todays_work_with_each_others_router(processes, released, tiny):
    worker = start_worker(processes, tiny, "--num-threads", 1)
    old_router = processes.router([worker.grpc], env=released)
    new_router = processes.router([worker.grpc])
    program = (
        "import sys, tokenway;"
        "print(tokenway.Client(sys.argv[1]).generate('the', seed=1, max_tokens=9).token_ids)"
    )
    done = run(sys.executable, "-c", program, new_router.wait_until_ready().grpc, env=released)
    with Client(old_router.wait_until_ready().grpc) as client:
        assert done.stdout.strip() == str(client.generate("the", seed=1, max_tokens=9).token_ids)
        with pytest.raises(TokenwayError, match="INVALID_ARGUMENT: temperature"):
            client.generate("the", temperature=-1)

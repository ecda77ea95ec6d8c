import asyncio
import threading

import grpc
import pytest
from google.protobuf.duration_pb2 import Duration
from grpc import StatusCode

from tests.support import checkpoints, engines
from tests.support.engines import Scripted, ids_of
from tests.support.fleet import is_at_baseline, until
from tests.support.stepping import job, random_ids
from tokenway import Answer, Client, TokenwayError
from tokenway.transport import open_async_channel
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link import worker_pb2_grpc
from tokenway_router.text.tokenizing.vocabulary import Vocabulary

CHAT = [{"role": "user", "content": "the fox"}]


def generate(request_id, max_tokens=5, **fields):
    request = pb.GenerateRequest(
        request_id=request_id, prompt="a", stopping={"max_tokens": max_tokens}
    )
    return pb.GenerateManyRequest(generate=request, **fields)


async def test_text_ids_and_chat_give_one_answer_through_both_clients(fleet, tiny):
    client = await fleet.serving(engines.native(tiny))
    options = {"seed": 0, "max_tokens": 12, "logprobs": 2, "ignore_eos": True}
    ids = await client.tokenize(CHAT)
    text = await client.detokenize(ids)
    assert text == "<|im_start|>user\nthe fox<|im_end|>\n<|im_start|>assistant\n"

    def blocking():
        with Client(client.server.grpc_address) as other:
            assert other.detokenize(other.tokenize(CHAT)) == text
            assert [model.name for model in other.list_models()] == ["tiny"]
            return other.generate(CHAT, **options)

    answers = [await client.generate(each, **options) for each in (ids, text)]
    first = await asyncio.to_thread(blocking)
    for answer in answers:
        assert (answer.text, answer.logprobs, answer.seed) == (first.text, first.logprobs, 0)
    assert first.text == checkpoints.byte_level_tokenizer().decode(first.token_ids)
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (len(ids), 12)
    assert (first.finish_reason, first.reproducible) == ("length", True)


async def test_a_chosen_seed_repeats_the_answer_and_fits_javascript(fleet, tiny):
    client = await fleet.serving(engines.native(tiny, max_model_len=40))
    first, second = [await client.generate([5] * 10, ignore_eos=True) for _ in range(2)]
    assert len(first.token_ids) == 30
    assert first.token_ids != second.token_ids
    assert 0 <= first.seed < 2**53
    assert (await client.generate([5] * 10, ignore_eos=True, seed=first.seed)).text == first.text


@pytest.mark.parametrize(
    ("pieces", "options", "text", "counted"),
    [
        (["a", "\n", "Q", ": the", " end"], {"stop": "\nQ:"}, "a", ["a", "\n", "Q", ":"]),
        ([*"aaab", "c"], {"stop": "aab"}, "a", [*"aaab"]),
        ([*"xEN"], {"stop": "END"}, "xEN", [*"xEN", "<|im_end|>"]),
        ([*"xEND"], {"stop": "END", "max_tokens": 3}, "xEN", [*"xEN"]),
        ([*"a.b.c"], {"stop": ".", "min_tokens": 2}, "a.b", [*"a.b."]),
        (["a", "<|im_start|>", "b"], {"stop": "<|im_start|>"}, "a", ["a", "<|im_start|>"]),
    ],
)
async def test_stops(fleet, pieces, options, text, counted):
    answer = await (await fleet.serving(Scripted(ids_of(*pieces)))).generate("a", **options)
    assert (answer.text, answer.token_ids) == (text, ids_of(*counted))
    assert answer.usage.completion_tokens == len(answer.token_ids)


async def test_several_models_and_workers(fleet):
    first, second, other = Scripted(hold_at=0), Scripted(hold_at=0), Scripted([], name="other")
    client = await fleet.serving(first, second, other, routing="least-loaded")
    tasks = [
        asyncio.create_task(client.generate("a", model="tiny", max_tokens=1)) for _ in range(6)
    ]
    await until(lambda: len(first.jobs) + len(second.jobs) == 6)
    assert (len(first.jobs), len(second.jobs)) == (3, 3)
    assert (await client.generate("a", model="other")).finish_reason == "stop"
    for model, error in (("", "INVALID_ARGUMENT.*other, tiny"), ("none", "NOT_FOUND.*other, tiny")):
        with pytest.raises(TokenwayError, match=error):
            await client.generate("a", model=model)
    first.release(), second.release()
    await asyncio.gather(*tasks)


EDGES = [-1, 0, checkpoints.VOCAB_SIZE, 2**31 - 1, 2**63]
INTEGERS = ["max_tokens", "min_tokens", "top_k", "logprobs", "prompt_logprobs", "priority", "seed"]
FLOATS = [
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
]
HOSTILE = [
    *((name, {name: value}) for name in INTEGERS for value in EDGES),
    *(
        (name, {name: value})
        for name in FLOATS
        for value in (float("nan"), float("inf"), -3, 0, 1e-40)
    ),
    *(("stop_token_ids", {"stop_token_ids": [value]}) for value in EDGES),
    *(("logit_bias", {"logit_bias": {value: 1}}) for value in EDGES),
    *(("token_ids", {"input": [value]}) for value in EDGES),
    ("logit_bias", {"logit_bias": {1: float("nan")}}),
    ("prompt", {"input": ""}),
    ("prompt", {"input": []}),
    ("stop", {"stop": [""]}),
    ("role", {"input": [{"role": "robot"}]}),
    ("request_id", {"request_id": "x" * 200}),
]


async def test_hostile_values_are_named_or_handled_beside_a_healthy_stream(fleet, tiny):
    client = await fleet.serving(engines.native(tiny))
    healthy = {"seed": 1, "max_tokens": 1500, "ignore_eos": True, "logprobs": 0}
    alone, refused = await client.generate("the", **healthy), 0
    beside = asyncio.create_task(client.generate("the", **healthy))
    for name, options in HOSTILE:
        try:
            assert (
                await client.generate(**{"input": "a", "max_tokens": 2} | options)
            ).finish_reason
        except TokenwayError as error:
            assert (error.code, name in error.message) == (StatusCode.INVALID_ARGUMENT, True), (
                options
            )
            refused += 1
    assert refused > 50
    assert (await beside).logprobs == alone.logprobs
    assert len(client.server.router.pool.serving("tiny")) == 1


async def test_the_worker_validates_again(fleet):
    worker = await fleet.worker(engine := Scripted())
    bad = {
        "token_ids": job([checkpoints.VOCAB_SIZE]),
        "prompt": job([]),
        "max_tokens": job([1], -1),
        "temperature": job([1], sampling={"temperature": float("nan")}),
        "resume.token_ids": job([1], 1, generated_ids=[1]),
        "repetition_penalty": link.Job(prompt_ids=[1], max_tokens=1),
    }
    async with open_async_channel(worker.address) as channel:
        call, endings = worker_pb2_grpc.WorkerServiceStub(channel).Run(), []
        await call.write(
            link.RunRequest(starts=[{"id": n, "job": j} for n, j in enumerate(bad.values())])
        )
        while len(endings) < len(bad):
            endings += (await call.read()).endings
    assert [name in each.failed.message for name, each in zip(bad, endings, strict=True)] == [
        True
    ] * 6
    assert engine.jobs == []


async def test_a_request_too_large_for_the_pool_is_refused_and_the_rest_all_finish(fleet, tiny):
    client = await fleet.serving(engines.native(tiny, num_gpu_blocks_override=4))
    with pytest.raises(TokenwayError, match=r"INVALID_ARGUMENT.*KV pool holds 64"):
        await client.generate([5] * 60, max_tokens=5)
    answers = await asyncio.gather(
        *(client.generate(random_ids(9, n), ignore_eos=True) for n in range(6))
    )
    assert [len(answer.token_ids) for answer in answers] == [55] * 6


async def test_oversized_input_is_refused_before_tokenizing_which_is_off_the_loop(
    fleet, tiny, monkeypatch
):
    client, threads, encode = await fleet.serving(engines.native(tiny)), [], Vocabulary.encode
    monkeypatch.setattr(
        Vocabulary, "encode", lambda *a: threads.append(threading.current_thread()) or encode(*a)
    )
    for source, cause in (
        ("a" * 5 * 2**20, "larger than"),
        ("a" * 10**6, "context"),
        (CHAT * 10_000, "messages"),
    ):
        with pytest.raises(TokenwayError, match=f"INVALID_ARGUMENT.*{cause}"):
            await client.generate(source)
    assert threads == []
    await client.generate(CHAT, max_tokens=1)
    await client.tokenize("a")
    assert [thread is threading.main_thread() for thread in threads] == [False, False]


@pytest.mark.parametrize("api", ["grpc", "http stream", "http"])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
async def test_a_client_that_leaves_stops_the_engine_within_two_steps(fleet, tiny, api, phase):
    engine = engines.native(tiny, max_num_seqs=1, max_num_batched_tokens=8)
    stepper, permits, lengths = engine._stepper, threading.Semaphore(0), []
    forward = stepper.backend.forward
    stepper.backend.forward = lambda batch: (
        permits.acquire(),
        lengths.append(len(batch)),
        forward(batch),
    )
    fleet.callback(permits.release, 10**4)
    client = await fleet.serving(engine)
    dispatcher, openai = client.workers[0].dispatcher, fleet.openai(client.server)

    async def ask(prompt):
        if api == "grpc":
            return await client.generate(prompt, max_tokens=99, ignore_eos=True)
        options = {
            "max_tokens": 99,
            "stream": api == "http stream",
            "extra_body": {"ignore_eos": True},
        }
        reply = await openai.completions.create(model="tiny", prompt=prompt, **options)
        return [chunk async for chunk in reply]

    ahead = phase == "queued" and asyncio.create_task(
        client.generate([5], max_tokens=6, ignore_eos=True)
    )
    await until(lambda: dispatcher.is_idle != bool(ahead))
    leaving = asyncio.create_task(ask(random_ids(8 if phase == "decode" else 80)))
    await until(lambda: len(dispatcher._requests) == 1 + bool(ahead))
    permits.release(3)
    await until(lambda: len(lengths) == 3)
    leaving.cancel()
    await until(lambda: len(dispatcher._requests) == bool(ahead))
    permits.release(1000)
    await until(lambda: is_at_baseline(client.server, *client.workers) and not stepper.has_work)
    assert lengths == [1] * 6 if ahead else len(lengths) <= 3 + 2


async def test_a_deadline_reaches_the_engine(fleet):
    client = await fleet.serving(engine := Scripted(hold_at=1))
    with pytest.raises(TokenwayError, match="DEADLINE_EXCEEDED"):
        await client.generate("a", timeout=0.5)
    await until(lambda: engine.cancelled and is_at_baseline(client.server, *client.workers))


@pytest.mark.parametrize("api", ["grpc", "http"])
async def test_a_client_that_stops_reading_gets_an_error_and_harms_nobody(fleet, api):
    engine = Scripted(max_logprobs=128, max_model_len=2**24, max_request_tokens=2**24)
    client = await fleet.serving(engine, slow_reader_seconds=0.5)
    if api == "grpc":
        options = [("grpc.http2.bdp_probe", 0)]
        channel = await fleet.enter_async_context(
            grpc.aio.insecure_channel(client.server.grpc_address, options)
        )
        stalled = type(fleet.stub(client.server))(channel).Generate(
            pb.GenerateRequest(prompt="a", logprobs=128)
        )
        await stalled.read()
    else:
        body = {"messages": CHAT, "stream": True, "logprobs": True, "top_logprobs": 128}
        stalled = await (await fleet.http(client.server)).post("/v1/chat/completions", json=body)
    assert (await client.generate("a", max_tokens=50)).finish_reason == "length"
    await until(lambda: engine.cancelled)
    assert client.server.router.services.quotas.total == 0
    if api == "http":
        assert b"has not read for 0.5 seconds" in (await stalled.read())[-300:]
        return
    with pytest.raises(grpc.aio.AioRpcError, match=r"has not read for 0\.5 seconds"):
        while await stalled.read():
            pass


async def test_each_request_of_a_call_ends_once_and_leaves_the_others_alone(fleet):
    client = await fleet.serving(engine := Scripted(hold_at=2))
    call = fleet.stub(client.server).GenerateMany()
    commands = [
        generate("ok"),
        generate("bad", -1),
        generate("late", timeout=Duration(nanos=10**8)),
    ]
    commands += [
        generate("left"),
        *(pb.GenerateManyRequest(cancel={"request_id": i}) for i in ("left", "?")),
    ]
    for command in commands:
        await call.write(command)
    await call.done_writing()
    ends, answer = [], Answer()
    async for batch in call:
        for event in batch.responses:
            if event.request_id == "ok":
                answer.add(event)
            if event.WhichOneof("event") in ("finished", "failed"):
                ends.append((event.request_id, event.failed.code))
        if len(ends) == 3:
            engine.release()
    assert sorted(ends) == [("bad", 3), ("late", 4), ("left", 1), ("ok", 0)]
    assert len(answer.token_ids) == 5
    await until(lambda: is_at_baseline(client.server, *client.workers))


async def test_reusing_a_running_id_ends_the_call(fleet):
    client = await fleet.serving(Scripted(hold_at=0))
    with pytest.raises(grpc.aio.AioRpcError, match="already running"):
        async for _ in fleet.stub(client.server).GenerateMany(iter([generate("a"), generate("a")])):
            pass
    await until(lambda: is_at_baseline(client.server, *client.workers))

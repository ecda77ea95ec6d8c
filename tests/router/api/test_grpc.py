import asyncio
import threading

import grpc
import pytest
from google.protobuf.duration_pb2 import Duration

from tests.support import checkpoints, engines
from tests.support.engines import Scripted, ids_of
from tests.support.fleet import is_at_baseline, until
from tokenway import Answer, Client, Reason, TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway.v1.inference_pb2_grpc import InferenceServiceStub
from tokenway_router.api.grpc import services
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
        assert answer.text == first.text
        assert answer.logprobs == first.logprobs
        assert answer.seed == 0
    assert first.text == checkpoints.byte_level_tokenizer().decode(first.token_ids)
    assert first.usage.prompt_tokens == len(ids)
    assert first.usage.completion_tokens == 12
    assert first.finish_reason == "length"
    assert first.reproducible


async def test_a_chosen_seed_repeats_the_answer_and_fits_javascript(fleet, tiny):
    client = await fleet.serving(engines.native(tiny, max_model_len=40))
    first = await client.generate([5] * 10, ignore_eos=True)
    second = await client.generate([5] * 10, ignore_eos=True)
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
    client = await fleet.serving(Scripted(ids_of(*pieces)))
    answer = await client.generate("a", **options)
    assert answer.text == text
    assert answer.token_ids == ids_of(*counted)
    assert answer.usage.completion_tokens == len(answer.token_ids)


async def test_several_models_and_workers(fleet):
    first = Scripted(hold_at=0)
    second = Scripted(hold_at=0)
    other = Scripted([], name="other")
    client = await fleet.serving(first, second, other, routing="least-loaded")
    tasks = [
        asyncio.create_task(client.generate("a", model="tiny", max_tokens=1)) for _ in range(6)
    ]
    await until(lambda: len(first.jobs) + len(second.jobs) == 6)
    assert len(first.jobs) == 3
    assert (await client.generate("a", model="other")).finish_reason == "stop"
    for model, error in (("", "INVALID_ARGUMENT.*other, tiny"), ("none", "NOT_FOUND.*other, tiny")):
        with pytest.raises(TokenwayError, match=error):
            await client.generate("a", model=model)
    first.release()
    second.release()
    await asyncio.gather(*tasks)


async def test_a_request_too_large_for_the_pool_is_refused_and_the_rest_all_finish(fleet, tiny):
    client = await fleet.serving(engines.native(tiny, num_gpu_blocks_override=4))
    for field, length, max_tokens in (("max_tokens", 60, 5), ("prompt", 64, None)):
        with pytest.raises(TokenwayError, match=r"INVALID_ARGUMENT.*KV pool holds 64") as refusal:
            await client.generate([5] * length, max_tokens=max_tokens)
        assert (refusal.value.reason, refusal.value.field) == ("context_length_exceeded", field)
    answers = await asyncio.gather(
        *(client.generate([10 + n] * 9, ignore_eos=True) for n in range(6))
    )
    assert [len(answer.token_ids) for answer in answers] == [55] * 6


async def test_oversized_input_is_refused_before_tokenizing_which_is_off_the_loop(
    fleet, monkeypatch
):
    def noting_the_thread(*arguments):
        threads.append(threading.current_thread())
        return encode(*arguments)

    client = await fleet.serving(Scripted(max_model_len=2048))
    threads = []
    encode = Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", noting_the_thread)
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


class GatedSteps:
    """Lets a native engine take a step only when the test has allowed one."""

    def __init__(self, engine):
        self.taken = 0
        self._permits = threading.Semaphore(0)
        self._step = engine._stepper.step
        engine._stepper.step = self._step_when_allowed

    def allow(self, steps):
        self._permits.release(steps)

    def _step_when_allowed(self):
        self._permits.acquire()
        updates = self._step()
        self.taken += 1
        return updates


async def ask_over(api, fleet, client, prompt):
    if api == "grpc":
        return await client.generate(prompt, max_tokens=99, ignore_eos=True)
    reply = await fleet.openai(client.server).completions.create(
        model="tiny",
        prompt=prompt,
        max_tokens=99,
        stream=api == "http stream",
        extra_body={"ignore_eos": True},
    )
    return [chunk async for chunk in reply]


def requests_in(worker):
    load = worker.dispatcher.load()
    return load.running + load.waiting


@pytest.mark.parametrize("api", ["grpc", "http stream", "http"])
@pytest.mark.parametrize("prompt_tokens", [80, 8], ids=["prefill", "decode"])
async def test_a_client_that_leaves_stops_the_engine_within_two_steps(
    fleet, tiny, api, prompt_tokens
):
    engine = engines.native(tiny, max_num_batched_tokens=8)
    steps = GatedSteps(engine)
    client = await fleet.serving(engine)
    fleet.callback(steps.allow, 1000)
    (worker,) = client.workers
    leaving = asyncio.create_task(ask_over(api, fleet, client, [5] * prompt_tokens))
    steps.allow(3)
    await until(lambda: steps.taken == 3)
    leaving.cancel()
    await until(lambda: requests_in(worker) == 0)
    steps.allow(1000)
    await until(lambda: is_at_baseline(client.server, worker) and not engine._stepper.has_work)
    assert steps.taken <= 3 + 2


@pytest.mark.parametrize("api", ["grpc", "http stream", "http"])
async def test_a_client_that_leaves_the_queue_costs_the_engine_nothing(fleet, api):
    engine = Scripted(hold_at=1, max_running=1)
    client = await fleet.serving(engine)
    ahead = asyncio.create_task(client.generate([5], max_tokens=2))
    await until(lambda: engine.jobs)
    leaving = asyncio.create_task(ask_over(api, fleet, client, [5] * 80))
    await until(lambda: len(engine.jobs) == 2)
    leaving.cancel()
    await until(lambda: engine.cancelled)
    engine.release()
    assert (await ahead).finish_reason == "length"
    await until(lambda: is_at_baseline(client.server, *client.workers))


async def test_a_deadline_reaches_the_engine(fleet, monkeypatch):
    engine = Scripted(hold_at=1)
    client = await fleet.serving(engine)
    await client.generate("a", max_tokens=1)
    # The router cancels at the deadline too, so the worker must not hear that.
    dispatcher = client.workers[0].dispatcher
    monkeypatch.setattr(dispatcher, "cancel", lambda router, link_id: None)
    with pytest.raises(TokenwayError) as failure:
        await client.generate("a", timeout=0.7)
    assert failure.value.reason == Reason.TIMEOUT
    await until(lambda: engine.cancelled, seconds=10)
    await until(lambda: is_at_baseline(client.server, *client.workers))


@pytest.mark.parametrize("api", ["grpc", "http"])
async def test_a_client_that_stops_reading_gets_an_error_and_harms_nobody(fleet, api):
    engine = Scripted(max_logprobs=128, max_model_len=2**24, max_request_tokens=2**24)
    client = await fleet.serving(engine, slow_reader_seconds=0.5)
    if api == "grpc":
        options = [("grpc.http2.bdp_probe", 0)]
        channel = await fleet.enter_async_context(
            grpc.aio.insecure_channel(client.server.grpc_address, options)
        )
        stalled = InferenceServiceStub(channel).Generate(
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
    engine = Scripted(hold_at=2)
    client = await fleet.serving(engine)
    call = fleet.stub(client.server).GenerateMany()
    commands = [
        generate("ok"),
        generate("bad", -1),
        generate("late", timeout=Duration(nanos=10**8)),
        generate("left"),
        pb.GenerateManyRequest(cancel={"request_id": "left"}),
        pb.GenerateManyRequest(cancel={"request_id": "unknown"}),
    ]
    for command in commands:
        await call.write(command)
    await call.done_writing()
    ends = []
    answer = Answer()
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


async def test_a_call_at_its_limit_of_open_requests_can_still_cancel(fleet, monkeypatch):
    monkeypatch.setattr(services, "_MAX_OPEN_PER_CALL", 2)
    engine = Scripted(hold_at=0)
    client = await fleet.serving(engine)
    call = fleet.stub(client.server).GenerateMany()
    await call.write(generate("a"))
    await call.write(generate("b"))
    await until(lambda: len(engine.active) == 2)
    await call.write(pb.GenerateManyRequest(cancel={"request_id": "a"}))
    await until(lambda: len(engine.active) == 1)
    call.cancel()


async def test_reusing_a_running_id_ends_the_call(fleet):
    client = await fleet.serving(Scripted(hold_at=0))
    with pytest.raises(grpc.aio.AioRpcError, match="already running"):
        async for _ in fleet.stub(client.server).GenerateMany(iter([generate("a"), generate("a")])):
            pass
    await until(lambda: is_at_baseline(client.server, *client.workers))

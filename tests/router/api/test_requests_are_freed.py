"""A request is freed as soon as it ends, however it ends.

The garbage collector counts objects and not bytes, so it would let hundreds of large ones pile up.
"""

import asyncio
import contextlib
import gc
import types

import grpc
import pytest

from tests.support.engines import Scripted
from tests.support.fleet import events, is_at_baseline, reconfigure, until, view_of
from tests.support.scripted_pooling import ScriptedPooling
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb

LONG = "a " * 30_000
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": LONG}]}
BODIES = {
    "too long": ("/v1/chat/completions", CHAT),
    "too long for a stream": ("/v1/chat/completions", CHAT | {"stream": True}),
    "too long for a response": ("/v1/responses", {"model": "tiny", "input": LONG, "stream": True}),
    "an invalid field": ("/v1/chat/completions", CHAT | {"temperature": "hot"}),
    "an unknown model": ("/v1/messages", CHAT | {"model": "other", "max_tokens": 1}),
    "too long to embed": ("/v1/embeddings", {"model": "embedder", "input": LONG}),
    "unknown ids": ("/detokenize", {"model": "tiny", "tokens": [10**9] * 10_000}),
}
TOO_LONG = pb.GenerateRequest(model="tiny", prompt=LONG, request_id="a")
CALLS = {
    "Generate": lambda stub: events(stub, TOO_LONG),
    "Embed": lambda stub: stub.Embed(pb.EmbedRequest(model="embedder", inputs=[{"text": LONG}])),
    "Tokenize": lambda stub: stub.Tokenize(pb.TokenizeRequest(model="other", prompt=LONG)),
}


@pytest.fixture
async def served(fleet):
    return await fleet.serving(
        Scripted(hold_at=1, max_model_len=64), ScriptedPooling(name="embedder")
    )


def full_name(thing):
    if isinstance(thing, types.FrameType):
        return f"{thing.f_globals.get('__name__')}.{thing.f_code.co_qualname}"
    return f"{type(thing).__module__}.{type(thing).__qualname__}"


@contextlib.asynccontextmanager
async def leaving_nothing(served):
    """Fails if only the collector can free an object or a frame of the router."""
    gc.collect()
    gc.disable()
    try:
        async with asyncio.timeout(10):
            yield
        await served.list_models()  # gRPC holds on to a call until the next one.
        await until(lambda: is_at_baseline(served.server, *served.workers))
        await asyncio.sleep(0.01)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        names = list(map(full_name, gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert [name for name in names if name.startswith("tokenway_router")] == []


@pytest.mark.parametrize("name", BODIES)
async def test_after_a_refusal_over_http(fleet, served, name):
    path, body = BODIES[name]
    http = await fleet.http(served.server)
    async with leaving_nothing(served):
        assert "error" in await (await http.post(path, json=body)).text()


@pytest.mark.parametrize("method", CALLS)
async def test_after_a_refusal_over_grpc(fleet, served, method):
    stub = fleet.stub(served.server)
    async with leaving_nothing(served):
        with pytest.raises(grpc.aio.AioRpcError):
            await CALLS[method](stub)


async def test_after_a_refusal_among_many(fleet, served):
    call = fleet.stub(served.server).GenerateMany()
    async with leaving_nothing(served):
        await call.write(pb.GenerateManyRequest(generate=TOO_LONG))
        assert (await call.read()).responses[0].HasField("failed")
        await call.done_writing()


async def test_after_a_cancel(fleet, served):
    stub = fleet.stub(served.server)
    http = await fleet.http(served.server)
    async with leaving_nothing(served):
        call = stub.Generate(
            pb.GenerateRequest(model="tiny", prompt="a", stopping={"max_tokens": 9})
        )
        await call.read()
        call.cancel()
        body = {"model": "tiny", "prompt": "a", "max_tokens": 9, "stream": True}
        (await http.post("/v1/completions", json=body)).close()


async def test_after_a_refusal_by_each_of_two_versions(fleet):
    engines = [Scripted(max_model_len=64, weights_digest=digest) for digest in ("old", "new")]
    served = await fleet.serving(*engines)
    async with leaving_nothing(served):
        with pytest.raises(TokenwayError, match="max_model_len"):
            await served.generate(LONG)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"model": "tiny", "prompt": "a", "n": 2, "logprobs": 0}),
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/messages", CHAT | {"max_tokens": 9, "stream": True}),
        ("/v1/responses", {"model": "tiny", "input": "a", "stream": True}),
        ("/v1/embeddings", {"model": "embedder", "input": ["a b"] * 600}),
    ],
)
async def test_after_an_answer(fleet, path, body):
    served = await fleet.serving(Scripted([70]), ScriptedPooling(name="embedder"))
    http = await fleet.http(served.server)
    async with leaving_nothing(served):
        response = await http.post(path, json=body)
        assert response.status == 200
        await response.read()


async def test_after_an_embedding_is_given_up(fleet):
    engine = ScriptedPooling(hold_at=0)
    served = await fleet.serving(engine)
    async with leaving_nothing(served):
        call = fleet.stub(served.server).Embed(pb.EmbedRequest(inputs=[{"text": "a"}]))
        await until(lambda: engine.active)
        call.cancel()


async def test_after_an_embedding_begins_again_on_other_weights(fleet):
    served = await fleet.serving(ScriptedPooling(hold_at=0))
    (old,) = served.workers
    new = await fleet.worker(ScriptedPooling(weights_digest="new"))
    served.workers = [new]
    call = asyncio.create_task(served.embed("a"))
    await until(lambda: old.engine.active)
    reconfigure(served.server, workers=[old, new])
    await until(lambda: view_of(served.server, new))
    async with leaving_nothing(served):
        await old.kill()
        assert (await call).vectors

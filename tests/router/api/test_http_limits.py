"""No caller of the HTTP server can stall another, or make it hold or log what it should not."""

import asyncio
import json
import re
import time
from pathlib import Path

import aiohttp
import pytest

from tests.support.engines import Scripted
from tests.support.fleet import until
from tokenway.v1 import inference_pb2 as pb
from tokenway_router.api.anthropic.bodies import MessagesBody
from tokenway_router.api.http import reading
from tokenway_router.api.openai.completions import bodies
from tokenway_router.api.openai.responses.bodies import ResponsesBody
from tokenway_worker.engines.interface import PromptLogprobs

LARGE = "a" * 40_000
HI = {"prompt": "hi", "max_tokens": 1}
OVERSIZED = {
    "a million stops": lambda: {"prompt": "a", "stop": [1] * 10**6},
    "a million ids that are no numbers": lambda: {"prompt": [1, *[None] * 10**6]},
    "millions of lists": lambda: {"prompt": "a", "metadata": [[]] * 3 * 10**6},
    "millions of numbers": lambda: {"prompt": "a", "metadata": [1] * 5 * 10**6},
    "a million fields": lambda: dict.fromkeys(map(str, range(10**6)), 1),
    "a regex for each prompt": lambda: {"prompt": ["a"] * 128, "guided_regex": "a" * 15 * 2**20},
    "a stop for each prompt": lambda: {"prompt": ["a"] * 128, "stop": "a" * 15 * 2**20},
    "a name for each prompt": lambda: {"prompt": ["a"] * 128, "model": "a" * 15 * 2**20},
}


async def connect(address):
    host, _, port = address.rpartition(":")
    return await asyncio.open_connection(host, int(port))


def request_head(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % length


async def router_process(fleet, processes):
    worker = await fleet.worker(Scripted())
    return await asyncio.to_thread(processes.router([worker.address]).wait_until_ready)


@pytest.mark.parametrize("literal", ["NaNx", "-Infinityx", "1e999x"])
async def test_a_bad_number_in_a_large_body_is_a_400(reciting, literal):
    service = await reciting()
    body = f'{{"prompt": "{LARGE}", "temperature": {literal}}}'
    async with asyncio.timeout(10):
        response = await service.http.post("/v1/completions", data=body)
    assert response.status == 400


@pytest.mark.parametrize("fault", [StopIteration, KeyError])
async def test_an_exception_in_a_thread_ends_only_its_request(reciting, monkeypatch, fault):
    def fail(_text):
        raise fault

    service = await reciting()
    large = HI | {"user": LARGE}
    async with asyncio.timeout(10):
        with monkeypatch.context() as patch:
            patch.setattr(reading, "parse_json", fail)
            for _ in range(3):  # More than there are threads.
                response = await service.http.post("/v1/completions", json=large)
                assert (await response.json())["error"]["reason"] == "internal"
        assert (await service.http.post("/v1/completions", json=large)).status == 200


def unlimited_lists(schema, is_limited=False):
    """The lists in a pydantic schema that are validated before their length is checked."""
    if isinstance(schema, list | tuple):
        return [found for each in schema for found in unlimited_lists(each)]
    if not isinstance(schema, dict):
        return []
    if schema.get("type") == "list" and not is_limited:
        return [schema]
    checks_length = "AtMost" in str(schema.get("function"))
    return [found for each in schema.values() for found in unlimited_lists(each, checks_length)]


@pytest.mark.parametrize(
    "kind",
    [
        bodies.ChatBody,
        bodies.CompletionBody,
        bodies.TokenizeBody,
        bodies.DetokenizeBody,
        ResponsesBody,
        MessagesBody,
    ],
)
def test_every_list_of_a_body_has_a_limit(kind):
    assert unlimited_lists(kind.__pydantic_core_schema__) == []


async def test_markup_inside_strings_does_not_count_as_values(reciting):
    service = await reciting()
    label = '[{\\",' * reading.MAX_VALUES + "\\"
    assert (await service.http.post("/v1/completions", json=HI | {"user": label})).status == 200


@pytest.mark.slow
async def test_an_oversized_body_is_refused_in_little_memory(fleet, processes):
    def peak_megabytes():
        status = Path(f"/proc/{router.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) // 1024

    router = await router_process(fleet, processes)
    http = await fleet.enter_async_context(aiohttp.ClientSession(router.http))
    before = peak_megabytes()
    for name, body in OVERSIZED.items():
        content = aiohttp.BytesPayload(json.dumps(body()).encode())
        assert (await http.post("/v1/completions", data=content)).status == 400, name
        assert peak_megabytes() - before < 200, name


async def test_a_tenants_unread_bodies_are_bounded_and_small_ones_pass(reciting, monkeypatch):
    monkeypatch.setattr(reading, "MAX_HELD_BYTES", 60_000)
    service = await reciting()

    async def status_of(body):
        return (await service.http.post("/v1/completions", json=body)).status

    large = HI | {"user": LARGE}
    _, unfinished = await connect(service.server.http_address)
    unfinished.write(request_head(10**6) + b" " * 59_990)
    async with asyncio.timeout(10):
        while await status_of(large) != 429:
            pass
        assert await status_of(HI) == 200
        unfinished.close()
        while await status_of(large) != 200:
            pass


async def test_a_full_router_refuses_before_it_reads_the_body(fleet):
    engine = Scripted(hold_at=0)
    client = await fleet.serving(engine, max_requests=1)
    await (await fleet.http(client.server)).post("/v1/completions", json=HI | {"stream": True})
    reader, writer = await connect(client.server.http_address)
    writer.write(request_head(100))
    async with asyncio.timeout(10):
        head = await reader.readuntil(b"\r\n\r\n")
    writer.close()
    assert head.startswith(b"HTTP/1.1 429")
    assert b"Retry-After: 1" in head


class Scoring(Scripted):
    """Also scores its prompts, 500 tokens in a step."""

    async def updates(self):
        top = [pb.Logprob(token_id=3 + rank, logprob=-1.1 - rank) for rank in range(20)]
        entry = pb.TokenLogprobs(chosen=top[0], top=top)
        async for updates in super().updates():
            for request_id, _ in updates.scheduled:
                for position in range(1, 2000, 500):
                    scores = PromptLogprobs(request_id, position, [entry] * 500)
                    yield type(updates)(updates.step, prompt_logprobs=[scores])
                    await asyncio.sleep(0.001)
            yield updates


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_of_a_million_logprobs_leaves_the_event_loop_free(fleet, stream):
    async def watch():
        # The process's CPU time, unlike the clock, does not count a busy machine.
        while True:
            before = time.process_time()
            await asyncio.sleep(0)
            gaps.append(time.process_time() - before)
            if gaps[-1] < 0.001:
                gaps.pop()

    gaps = [0]
    http = await fleet.http((await fleet.serving(Scoring())).server)
    body = {"prompt": [[5] * 2001] * 32, "max_tokens": 1, "echo": True, "logprobs": 20}
    watcher = asyncio.create_task(watch())
    content = await (await http.post("/v1/completions", json=body | {"stream": stream})).read()
    watcher.cancel()
    assert content.count(b"-20.1") == 32 * 2000
    assert max(gaps) < 0.25


async def start_large_reply(fleet, **settings):
    """Returns the server and a response of 8 MB, of which only the header has been read."""
    server = (await fleet.serving(Scripted(), **settings)).server
    body = {"prompt": "\x01" * 10_500, "n": 128, "max_tokens": 1, "echo": True}
    return server, await (await fleet.http(server)).post("/v1/completions", json=body)


async def test_the_drain_waits_until_a_reply_is_read(fleet):
    server, response = await start_large_reply(fleet)
    drain = asyncio.create_task(server.drain())
    await asyncio.wait([drain], timeout=0.2)
    assert not drain.done()
    assert len((await response.json())["choices"]) == 128
    async with asyncio.timeout(10):
        await drain


async def test_a_client_that_stops_reading_a_whole_reply_is_cut_off(fleet):
    server, response = await start_large_reply(fleet, slow_reader_seconds=0.1, drain_seconds=60)
    async with asyncio.timeout(30):
        await server.drain()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


@pytest.mark.slow
async def test_a_request_that_cannot_be_parsed_stays_out_of_the_log(fleet, processes):
    router = await router_process(fleet, processes)
    address = router.http.removeprefix("http://")
    _, bad_key = await connect(address)
    bad_key.write(b"GET / HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret-key\r\r\n\r\n")
    reader, too_short = await connect(address)
    too_short.write(request_head(5) + b'{"pro')
    await reader.readuntil(b"}}")
    too_short.write(b'mpt": "secret words"}')
    await until(lambda: router.output().count("Error handling request") == 2)
    bad_key.close()
    too_short.close()
    assert "secret" not in router.output()

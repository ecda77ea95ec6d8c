"""What vLLM's request fields, OpenAI's prediction and a model's own defaults do."""

import json

import grpc
import pytest
from structlog.testing import capture_logs

from tests.support import checkpoints
from tests.support.engines import Scripted, ids_of
from tests.support.fleet import choose_next, read_tokens, rest_of
from tokenway import TokenwayError
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.deployment.model_config import ModelConfig
from tokenway_common.link import worker_pb2 as link
from tokenway_router.access.tenants import Tenants
from tokenway_router.text.tokenizing.detokenizer import new_detokenizer
from tokenway_router.text.tokenizing.vocabulary import Vocabulary
from tokenway_worker.engines.interface import PromptLogprobs, Speculated

CHAT = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": CHAT, "max_tokens": 99},
}


async def post(service, path, status=200, **fields):
    response = await service.http.post(path, json=ROUTES[path] | fields)
    assert response.status == status, await response.text()
    return await response.json()


class Drafting(Scripted):
    """Reports three drafted tokens, of which one was kept, with each of its tokens."""

    def _advance(self, request_id, updates):
        if self.active[request_id][1] != self.hold_at:
            updates.speculated.append(Speculated(request_id, drafted=3, accepted=1))
        super()._advance(request_id, updates)


class ScoringPrompts(Scripted):
    """Finds the tokens 3, 4, 5 and so on likeliest everywhere."""

    def _advance(self, request_id, updates):
        job, position = self.active[request_id]
        if not position:
            top = [pb.Logprob(token_id=3 + n, logprob=-1 - n) for n in range(job.prompt_logprobs)]
            chosen = [pb.Logprob(token_id=each, logprob=2 - each) for each in job.prompt_ids[1:]]
            entries = [
                pb.TokenLogprobs(chosen=each, top=top, rank=each.token_id - 2) for each in chosen
            ]
            updates.prompt_logprobs.append(PromptLogprobs(request_id, 1, entries))
        super()._advance(request_id, updates)


async def test_the_fields_reach_the_job_from_every_dialect(reciting):
    service = await reciting()
    fields = {"bad_words": ["fox"], "allowed_token_ids": [5, 6], "truncate_prompt_tokens": 1}
    for path in ROUTES:
        await post(service, path, prediction={"type": "content", "content": "the dog"}, **fields)
    await service.grpc.generate("Hi", prediction="the dog", **fields)
    assert len(service.engine.jobs) == 5
    for job in service.engine.jobs:
        assert job.prediction_ids == ids_of("the dog")
        assert [word.ids for word in job.bad_words] == [ids_of("fox"), ids_of(" fox")]
        assert job.allowed_token_ids == [5, 6]
        assert len(job.prompt_ids) == 1


async def test_a_prediction_does_not_keep_an_answer_from_a_worker_that_cannot_draft(fleet):
    drafting = Drafting(hold_at=2)
    plain = Scripted(features=[link.FEATURE_PRIORITY])
    client = await fleet.serving(drafting, plain)
    choose_next(client.server, client.workers[0])
    stream = await read_tokens(client.stream("Hi", prediction="the dog", max_tokens=4), 2)
    await client.workers[0].kill()
    answer = await rest_of(stream)
    assert drafting.jobs[0].prediction_ids
    assert not plain.jobs[0].prediction_ids
    assert answer.usage.drafted_tokens == 6
    assert answer.usage.accepted_tokens == 2


async def test_drafted_tokens_show_in_every_usage_the_log_and_the_metrics(fleet):
    client = await fleet.serving(Drafting(ids_of("a")))
    client.http = await fleet.http(client.server)
    with capture_logs() as lines:
        for path in ROUTES:
            usage = (await post(client, path))["usage"]
            details = usage.get("completion_tokens_details") or usage["output_tokens_details"]
            assert details["accepted_prediction_tokens"] == 2
            assert details["rejected_prediction_tokens"] == 4
    assert [line["drafted_tokens"] for line in lines if "migrations" in line] == [6] * 4
    sample = client.server.router.metrics.registry.get_sample_value
    assert sample("tokenway_drafted_tokens_total", {"model": "tiny"}) == 24
    assert sample("tokenway_accepted_tokens_total", {"model": "tiny"}) == 8


async def test_truncation_keeps_the_end_and_leaves_room_for_the_answer(reciting):
    service = await reciting(max_model_len=10, max_request_tokens=10)
    ids = list(range(10, 30))
    cases = [
        ({"truncate_prompt_tokens": 3}, ids[-3:]),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, ids[:3]),
        ({"truncate_prompt_tokens": -1}, ids[-6:]),
    ]
    for fields, kept in cases:
        fields |= {"prompt": ids, "max_tokens": 4, "return_token_ids": True}
        reply = await post(service, "/v1/completions", **fields)
        assert reply["choices"][0]["prompt_token_ids"] == kept
    await service.grpc.generate("fox " * 999 + "dog", truncate_prompt_tokens=-1, max_tokens=1)
    assert (await service.prompt()).endswith("fox dog")
    for tokens in (0, 11, -2):
        refusal = await post(service, "/v1/completions", 400, truncate_prompt_tokens=tokens)
        assert refusal["error"]["field"] == "truncate_prompt_tokens"


async def test_a_side_to_truncate_without_a_length_is_refused(reciting):
    service = await reciting()
    refusal = await post(service, "/v1/completions", 400, truncation_side="left")
    assert refusal["error"]["field"] == "truncation_side"
    with pytest.raises(TokenwayError, match="needs truncate_prompt_tokens"):
        await service.grpc.generate("a", truncation_side="left")


async def test_special_tokens_and_stops_appear_only_when_asked(reciting):
    service = await reciting("a<s>b.c")
    cases = [
        ({}, "ab.c", None),
        ({"skip_special_tokens": False}, "a<s>b.c", None),
        ({"stop": "."}, "ab", "."),
        ({"stop": ".", "include_stop_str_in_output": True}, "ab.", "."),
        ({"stop_token_ids": ids_of(".")}, "ab", ids_of(".")[0]),
    ]
    for fields, text, stop_reason in cases:
        (choice,) = (await post(service, "/v1/completions", **fields))["choices"]
        assert choice["text"] == text
        assert choice["stop_reason"] == stop_reason
        (choice,) = (await post(service, "/v1/chat/completions", **fields))["choices"]
        assert choice["message"]["content"] == text


def test_special_tokens_are_kept_in_a_sentencepiece_vocabulary_too():
    tokenizer = checkpoints.sentencepiece_tokenizer()
    ids = tokenizer.encode("the 안</s> a").ids
    detokenizer = new_detokenizer(Vocabulary(tokenizer.to_str()), (), keeps_special_tokens=True)
    text = "".join(map(detokenizer.add, ids)) + detokenizer.flush()
    assert text == tokenizer.decode(ids, skip_special_tokens=False)
    assert "</s>" in text


async def test_prompt_logprobs_stand_apart_from_the_answers(fleet):
    client = await fleet.serving(ScoringPrompts([]))
    client.http = await fleet.http(client.server)
    fields = {"prompt": [9, 3, 7], "logprobs": 0, "return_tokens_as_token_ids": True}
    (choice,) = (await post(client, "/v1/completions", prompt_logprobs=0, **fields))["choices"]
    assert choice["prompt_logprobs"] == [
        None,
        {"3": {"logprob": -1, "rank": 1, "decoded_token": "!"}},
        {"7": {"logprob": -5, "rank": 5, "decoded_token": "%"}},
    ]
    assert choice["logprobs"]["tokens"] == [f"token_id:{checkpoints.END}"]
    echoed = await post(client, "/v1/completions", prompt_logprobs=2, echo=True, **fields)
    (choice,) = echoed["choices"]
    assert choice["prompt_logprobs"][2].keys() == {"7", "3", "4"}
    assert choice["logprobs"]["top_logprobs"][2] == {"token_id:7": -5}
    chat = await post(client, "/v1/chat/completions", prompt_logprobs=1, n=2)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    await post(client, "/v1/completions", 400, prompt_logprobs=-1)


async def test_a_cache_salt_divides_one_tenants_cache_and_reaches_no_other(fleet, tmp_path):
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps({"tenants": {name: {"keys": [name * 16]} for name in ("a", "ab")}}))
    engine = Scripted([])
    server = await fleet.router(await fleet.worker(engine), tenants=Tenants(keys))
    for name in ("a", "ab"):
        client = fleet.client(server, api_key=name * 16)
        for salt in ("", "b", "ab", "ab"):
            await client.generate("Hi", cache_salt=salt)
    assert len({job.cache_salt for job in engine.jobs}) == 6


async def test_a_resume_must_repeat_the_fields_that_decide_the_answer(fleet):
    client = await fleet.serving(Scripted())
    stub = fleet.stub(client.server)
    request = pb.GenerateRequest(prompt="Hi", stopping={"max_tokens": 2}, bad_words=["fox"])
    first, *_ = [event async for event in stub.Generate(request)]
    request.resume.state = first.started.resume_state
    assert [event async for event in stub.Generate(request)][-1].HasField("finished")
    request.bad_words.append("dog")
    with pytest.raises(grpc.RpcError, match="send the same request again"):
        await stub.Generate(request).read()


async def test_reasoning_can_be_left_out_and_documents_reach_the_template(reciting):
    template = "{{ documents[0].text }}" + checkpoints.TEMPLATE
    service = await reciting("<think>hm</think>Yes", template=template)
    fields = {"documents": [{"text": "a fact"}], "include_reasoning": False}
    (choice,) = (await post(service, "/v1/chat/completions", **fields))["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Yes"}
    assert (await service.prompt()).startswith("a fact")


async def test_a_models_template_variables_and_seed_apply_where_a_request_has_none(fleet):
    model = ModelConfig(model="tiny", seed=42, chat_template_kwargs={"enable_thinking": True})
    runs = []
    for _ in range(2):
        client = await fleet.serving(Scripted([]), models=[model])
        runs.append([(await client.generate("Hi", seed=seed)).seed for seed in (None, 7, None)])
    assert runs[0] == runs[1]
    assert runs[0][1] == 7
    assert len(set(runs[0])) == 3
    assert "<think>" in await client.detokenize(await client.tokenize(CHAT))
    await client.generate(CHAT, template_kwargs={"enable_thinking": False})
    assert "<think>" not in await client.detokenize(client.workers[0].engine.jobs[-1].prompt_ids)


async def test_an_engine_refuses_by_name_what_it_cannot_do(fleet):
    client = await fleet.serving(Scripted(features=[]))
    for field, value in {"bad_words": "fox", "allowed_token_ids": [5]}.items():
        with pytest.raises(TokenwayError) as refused:
            await client.generate("Hi", **{field: value})
        assert refused.value.field == field

"""Whatever JSON a client sends to a route, the fault that comes back is the client's."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import engines
from tests.support.fleet import Fleet
from tokenway_router.api.anthropic.bodies import MessagesBody, PromptBody
from tokenway_router.api.openai.completions import bodies
from tokenway_router.api.openai.responses.bodies import ResponsesBody

MESSAGES = [{"role": "user", "content": "the fox"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
SCALARS = [
    *(None, True, False, -1, 0, 1, 2, 400, 2**31, 2**63, 0.5, 1e-40, 1e308),
    *("", "a", "(", "\ud800", "\0", "user", "assistant", "text", "required", "tokenway:?"),
]
KEYS = "type role content function name json_schema schema json regex format effort tools 1".split()
PLAUSIBLE = [
    TOOL,
    [TOOL],
    MESSAGES,
    [[1], "a"],
    {"type": "json_object"},
    {"type": "any"},
    [{"type": "function", "name": "f", "strict": True, "parameters": {"type": 1}}],
    [{"name": "f", "input_schema": {}}],
    [{"role": "assistant", "content": [{"type": "tool_use", "id": "", "name": ""}]}],
    [{"role": "assistant", "content": []}],
    [{"type": "reasoning", "encrypted_content": "tokenway:?"}],
    [{"type": "function_call_output", "call_id": ""}],
]
VALUES = st.recursive(
    st.sampled_from(SCALARS) | st.sampled_from(PLAUSIBLE),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=5,
)
ROUTES = {
    "/v1/chat/completions": (bodies.ChatBody, {"messages": MESSAGES, "max_tokens": 3}),
    "/v1/completions": (bodies.CompletionBody, {"prompt": "a", "max_tokens": 3}),
    "/v1/responses": (ResponsesBody, {"input": "a", "max_output_tokens": 3}),
    "/v1/messages": (MessagesBody, {"messages": MESSAGES, "max_tokens": 3}),
    "/v1/messages/count_tokens": (PromptBody, {"messages": MESSAGES}),
    "/tokenize": (bodies.TokenizeBody, {"prompt": "a"}),
    "/detokenize": (bodies.DetokenizeBody, {"tokens": [1]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", ROUTES)
def test_no_body_makes_a_500(tiny, path):
    kind, valid = ROUTES[path]
    statuses = set()

    async def post(body):
        async with http.post(path, json=body) as response:
            text = await response.text()
        assert response.status in (200, 400, 404), text
        assert '"reason":"internal"' not in text
        statuses.add(response.status)

    @settings(max_examples=150)
    @given(st.dictionaries(st.sampled_from(sorted(kind.model_fields)), VALUES, max_size=2))
    def try_changes(changes):
        runner.run(post(valid | changes))

    with asyncio.Runner() as runner:
        fleet = Fleet()
        try:
            client = runner.run(fleet.serving(engines.native(tiny, max_model_len=400)))
            http = runner.run(fleet.http(client.server))
            try_changes()
        finally:
            runner.run(fleet.aclose())
    assert {200, 400} <= statuses

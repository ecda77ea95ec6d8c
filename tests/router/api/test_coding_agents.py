"""Requests in the shapes that Codex and Claude Code send, whose second turn must hit the cache."""

import pytest

from tests.router.api.dialects import CALL, WEATHER, anthropic_tool, events_of
from tests.support import engines
from tests.support.engines import ids_of

INSTRUCTIONS = "You are a coding agent. The quick brown fox jumps over the lazy dog. " * 5
BLOCK_SIZE = 16


def codex_message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


async def ask_as_codex(http, is_second_turn):
    """Returns the prompt's tokens that were cached."""
    items = [
        codex_message("developer", "The sandbox is read-only."),
        codex_message("user", "<environment_context>/home</environment_context>"),
        codex_message("user", "Is it warm?"),
    ]
    if is_second_turn:
        items += [
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
            {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "cold"},
            codex_message("developer", "The sandbox is writable."),
        ]
    function = {"type": "function", "strict": False, **WEATHER}
    body = {
        "model": "tiny",
        "instructions": INSTRUCTIONS,
        "input": items,
        "tools": [
            function,
            {"type": "namespace", "name": "mcp__sky", "description": "", "tools": [function]},
            {"type": "custom", "name": "apply_patch", "description": "Edits files"},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "none", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn": str(is_second_turn)},
        "max_output_tokens": 100,
    }
    events = await events_of(await http.post("/v1/responses", json=body))
    return events[-1]["response"]["usage"]["input_tokens_details"]["cached_tokens"]


async def ask_as_claude_code(http, is_second_turn):
    """Returns the prompt's tokens that were cached."""
    cached = {"cache_control": {"type": "ephemeral"}}
    question = [
        {"type": "text", "text": "<system-reminder>It is Monday.</system-reminder>"},
        {"type": "text", "text": "Is it warm?", **cached},
    ]
    messages = [{"role": "user", "content": question}]
    if is_second_turn:
        call = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": "cold", **cached}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
            {"role": "system", "content": "The plan mode is over."},
        ]
    body = {
        "model": "tiny",
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={is_second_turn};"},
            {"type": "text", "text": INSTRUCTIONS, **cached},
        ],
        "messages": messages,
        "tools": [anthropic_tool(WEATHER) | {"strict": False, "defer_loading": True}],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "temperature": 1,
        "max_tokens": 32_000,
        "stream": True,
    }
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219"}
    events = await events_of(await http.post("/v1/messages?beta=true", json=body, headers=headers))
    return events[-2]["usage"]["cache_read_input_tokens"]


@pytest.mark.parametrize("ask", [ask_as_codex, ask_as_claude_code])
async def test_the_second_turn_extends_the_first_turns_prompt(reciting, ask):
    service = await reciting(CALL, max_model_len=4096, max_request_tokens=4096)
    await ask(service.http, is_second_turn=False)
    await ask(service.http, is_second_turn=True)
    first, second = (list(job.prompt_ids) for job in service.engine.jobs)
    shared = len(first) - len(ids_of("<think>\n"))
    assert first[:shared] == second[:shared]


@pytest.mark.slow
@pytest.mark.parametrize("ask", [ask_as_codex, ask_as_claude_code])
async def test_the_second_turn_hits_the_prefix_cache(fleet, tiny, ask):
    engine = engines.native(tiny, max_model_len=1400)
    http = await fleet.http((await fleet.serving(engine)).server)
    assert await ask(http, is_second_turn=False) == 0
    assert await ask(http, is_second_turn=True) > len(ids_of(INSTRUCTIONS)) + BLOCK_SIZE

"""Agent frameworks complete a tool loop against a router.

They need an environment of their own, with requirements.txt, whose Python AGENTS_PYTHON names.
"""

import asyncio
import json
import os
from pathlib import Path

import pytest

from tests.support import checkpoints
from tests.support.engines import Scripted, ids_of

PYTHON = os.environ.get("AGENTS_PYTHON")
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
ANSWER = "No, it is cold."
ALL_APIS = ("chat", "responses", "messages")
# The frameworks get no other variable, so no key, proxy or exporter of the user's reaches them.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="AGENTS_PYTHON is not set")]


class Forecaster(Scripted):
    """Thinks and calls the tool. It answers once its call and the result are in the prompt."""

    async def start(self, request_id, job):
        prompt = checkpoints.byte_level_tokenizer().decode(job.prompt_ids)
        has_result = CALL in prompt and "-3 degrees in Oslo" in prompt
        opening = "" if prompt.endswith("<think>\n") else "<think>"
        self.script = ids_of(f"{opening}Let me see.</think>{ANSWER if has_result else CALL}")
        await super().start(request_id, job)


@pytest.mark.parametrize(
    ("framework", "apis", "answers"),
    [
        ("openai_agents", ("chat", "responses"), [ANSWER]),
        ("pydantic_ai", ALL_APIS, [ANSWER]),
        ("langchain", ALL_APIS, [ANSWER, "overflow"]),
        ("litellm", ALL_APIS, [ANSWER, "overflow"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_tool_loop_completes_in_each_api(fleet, tmp_path, framework, apis, answers):
    client = await fleet.serving(Forecaster(max_model_len=2048, max_request_tokens=2048))
    process = await asyncio.create_subprocess_exec(
        *(PYTHON, Path(__file__).with_name("frameworks.py"), framework, client.server.url),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        cwd=tmp_path,
        env=OFFLINE | {"HOME": str(tmp_path)},
    )
    output, errors = await process.communicate()
    assert process.returncode == 0, output.decode() + errors.decode()[-3000:]
    reported = {}
    for line in map(json.loads, output.splitlines()):
        reported.setdefault(line["name"], []).append(line["answer"])
    assert reported == {name: answers for api in apis for name in (api, f"{api} streamed")}

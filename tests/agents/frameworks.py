"""Runs one agent framework against a router: `python frameworks.py FRAMEWORK URL`.

For each API that the framework speaks, streamed and not, it runs a tool loop and prints the
answer. It runs in the frameworks' own environment, and so imports nothing of Tokenway's.
"""

import asyncio
import json
import os
import sys

QUESTION = "Is it warm in Oslo?"
TOO_LONG = "the quick brown fox " * 2000


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"-3 degrees in {city}"


def report(name, answer):
    print(json.dumps({"name": name, "answer": answer}), flush=True)


async def report_overflow(name, call, expected):
    try:
        await call
    except expected:
        report(name, "overflow")


async def openai_agents(url):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    models = {
        "chat": agents.OpenAIChatCompletionsModel("tiny", client),
        "responses": agents.OpenAIResponsesModel("tiny", client),
    }
    for api, model in models.items():
        agent = agents.Agent("weather", model=model, tools=[agents.function_tool(get_weather)])
        report(api, (await agents.Runner.run(agent, QUESTION)).final_output)
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        report(f"{api} streamed", streamed.final_output)


async def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def watch(_context, events):
        async for _ in events:
            pass

    openai = OpenAIProvider(base_url=f"{url}/v1", api_key="none")
    anthropic = AnthropicProvider(base_url=url, api_key="none")
    models = {
        "chat": OpenAIChatModel("tiny", provider=openai),
        "responses": OpenAIResponsesModel("tiny", provider=openai),
        "messages": AnthropicModel("tiny", provider=anthropic),
    }
    for api, model in models.items():
        agent = Agent(model, tools=[get_weather])
        report(api, (await agent.run(QUESTION)).output)
        report(f"{api} streamed", (await agent.run(QUESTION, event_stream_handler=watch)).output)


async def langchain(url):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    for stream in (False, True):
        options = {"model": "tiny", "api_key": "none", "streaming": stream}
        models = {
            "chat": ChatOpenAI(base_url=f"{url}/v1", **options),
            "responses": ChatOpenAI(base_url=f"{url}/v1", use_responses_api=True, **options),
            "messages": ChatAnthropic(base_url=url, **options),
        }
        for api, model in models.items():
            name = f"{api} streamed" if stream else api
            state = await create_agent(model, [get_weather]).ainvoke({"messages": [QUESTION]})
            report(name, state["messages"][-1].text)
            await report_overflow(name, model.ainvoke(TOO_LONG), ContextOverflowError)


async def litellm(url):
    import litellm

    litellm.disable_hf_tokenizer_download = True
    litellm.suppress_debug_info = True
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    routes = {
        "chat": {"model": "hosted_vllm/tiny", "api_base": f"{url}/v1"},
        "responses": {"model": "openai/responses/tiny", "api_base": f"{url}/v1"},
        "messages": {"model": "anthropic/tiny", "api_base": url},
    }

    async def answer(route, messages, stream):
        reply = await litellm.acompletion(
            messages=messages, tools=tools, api_key="none", stream=stream, **route
        )
        if stream:
            reply = litellm.stream_chunk_builder([chunk async for chunk in reply])
        return reply.choices[-1].message

    for api, route in routes.items():
        for stream in (False, True):
            name = f"{api} streamed" if stream else api
            messages = [{"role": "user", "content": QUESTION}]
            called = await answer(route, messages, stream)
            (call,) = called.tool_calls
            result = get_weather(**json.loads(call.function.arguments))
            messages += [called, {"role": "tool", "tool_call_id": call.id, "content": result}]
            report(name, (await answer(route, messages, stream)).content)
            overflowing = answer(route, [{"role": "user", "content": TOO_LONG}], stream)
            await report_overflow(name, overflowing, litellm.ContextWindowExceededError)


def allow_only_loopback(event, arguments):
    """Ends the run if a framework tries to reach anything but the router."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect":
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"a framework tried to reach {host}", file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    sys.addaudithook(allow_only_loopback)
    frameworks = {run.__name__: run for run in (openai_agents, pydantic_ai, langchain, litellm)}
    asyncio.run(frameworks[sys.argv[1]](sys.argv[2]))

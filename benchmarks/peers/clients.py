"""The model workload: new conversations of one turn each, with a provider that echoes."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..work import TEXT, Flow, Work

MODEL, KEY, SYSTEM = "gpt-4o", "unused", "Repeat the user's message."
CLAUDE, GEMINI = "claude-sonnet-5-5", "gemini-3.8-flash"


@contextmanager
def named_providers(w: Work) -> Iterator[None]:
    """Point the environment at the provider, as for a model that is named by text."""
    root = w.url.removesuffix("/v1")
    before = dict(os.environ)
    os.environ.update(OPENAI_BASE_URL=w.url, OPENAI_API_KEY=KEY)
    os.environ.update(ANTHROPIC_API_BASE=root, ANTHROPIC_API_KEY=KEY)
    os.environ.update(GEMINI_API_BASE=f"{root}/v1beta", GEMINI_API_KEY=KEY)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


async def asking(w: Work, ask: Callable[[str], Awaitable[Any]]) -> Flow:
    async def run() -> int:
        prompts = (f"{n} {TEXT}" for n in range(w.steps))
        return sum([await ask(prompt) == prompt for prompt in prompts])

    opening = "Open the connection before the clock starts."
    if await ask(opening) != opening:
        raise AssertionError("the first reply is wrong")
    return run, None


def messages(prompt: str) -> Any:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]


async def openai_sdk(w: Work, raw: bool = False) -> AsyncIterator[Flow]:
    from openai import AsyncOpenAI

    async def ask(prompt: str) -> Any:
        reply = await client.chat.completions.create(model=MODEL, messages=messages(prompt))
        return reply.choices[0].message.content

    async def post(prompt: str) -> Any:  # the SDK's untyped route, its cheapest
        body = json.dumps({"model": MODEL, "messages": messages(prompt)}).encode()
        reply: Any = await client.post("/chat/completions", cast_to=object, content=body)
        return reply["choices"][0]["message"]["content"]

    async with AsyncOpenAI(base_url=w.url, api_key=KEY) as client:
        yield await asking(w, post if raw else ask)


async def litellm_sdk(w: Work, name: str = f"openai/{MODEL}") -> AsyncIterator[Flow]:
    import litellm

    async def ask(prompt: str) -> Any:
        reply = await litellm.acompletion(name, messages(prompt))
        return reply.choices[0].message.content

    with named_providers(w):
        yield await asking(w, ask)
    await litellm.close_litellm_async_clients()
    litellm.in_memory_llm_clients_cache.flush_cache()  # the next sample has another event loop


async def loopwright(
    w: Work, name: str = f"openai/{MODEL}", litellm: bool = False
) -> AsyncIterator[Flow]:
    from loopwright import LLMAgent, models

    agent = LLMAgent(model=models.LiteLLMModel(name) if litellm else name, system_prompt=SYSTEM)

    async def ask(prompt: str) -> Any:
        return (await agent.call(prompt)).output

    with named_providers(w):
        yield await asking(w, ask)


async def loopwright_sync(w: Work) -> AsyncIterator[Flow]:
    from loopwright import LLMAgent

    agent = LLMAgent(model=f"openai/{MODEL}", system_prompt=SYSTEM)

    def ask_all(steps: int) -> int:  # in a thread with no event loop, as in a script
        prompts = (f"{n} {TEXT}" for n in range(steps))
        return sum(agent.call_sync(prompt).output == prompt for prompt in prompts)

    with named_providers(w):
        await asyncio.to_thread(ask_all, 1)
        yield (lambda: asyncio.to_thread(ask_all, w.steps)), None


async def asking_pydantic_ai(w: Work, model: Any) -> Flow:
    from pydantic_ai import Agent

    agent = Agent(model, name="agent", instructions=SYSTEM)

    async def ask(prompt: str) -> Any:
        return (await agent.run(prompt)).output

    return await asking(w, ask)


async def pydantic_ai(w: Work) -> AsyncIterator[Flow]:
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async with AsyncOpenAI(base_url=w.url, api_key=KEY) as client:
        provider = OpenAIProvider(openai_client=client)
        yield await asking_pydantic_ai(w, OpenAIChatModel(MODEL, provider=provider))


async def pydantic_ai_anthropic(w: Work) -> AsyncIterator[Flow]:
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async with AsyncAnthropic(base_url=w.url.removesuffix("/v1"), api_key=KEY) as client:
        provider = AnthropicProvider(anthropic_client=client)
        yield await asking_pydantic_ai(w, AnthropicModel(CLAUDE, provider=provider))


async def pydantic_ai_gemini(w: Work) -> AsyncIterator[Flow]:
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    async with GoogleProvider(api_key=KEY, base_url=w.url.removesuffix("/v1")) as provider:
        yield await asking_pydantic_ai(w, GoogleModel(GEMINI, provider=provider))


async def openai_agents(w: Work) -> AsyncIterator[Flow]:
    from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
    from openai import AsyncOpenAI

    async def ask(prompt: str) -> Any:
        return (await Runner.run(agent, prompt)).final_output

    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=w.url, api_key=KEY) as client:
        agent = Agent("agent", instructions=SYSTEM, model=OpenAIChatCompletionsModel(MODEL, client))
        yield await asking(w, ask)

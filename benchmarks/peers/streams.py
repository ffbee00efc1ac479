"""The streaming workload: a provider echoes a long message word by word, and each is read."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from ..work import Flow, Work
from .clients import KEY, MODEL, SYSTEM, messages, named_providers


async def reading(w: Work, read: Callable[[str], Awaitable[list[str]]]) -> Flow:
    prompt = " ".join(f"word{n}" for n in range(w.steps))

    async def run() -> int:
        pieces = await read(prompt)
        return sum(map(bool, pieces)) if "".join(pieces) == prompt else 0

    await read("Open the connection before the clock starts.")
    return run, None


async def openai_sdk(w: Work) -> AsyncIterator[Flow]:
    from openai import AsyncOpenAI

    async def read(prompt: str) -> list[str]:
        create = client.chat.completions.create
        chunks = await create(model=MODEL, messages=messages(prompt), stream=True)
        return [chunk.choices[0].delta.content or "" async for chunk in chunks if chunk.choices]

    async with AsyncOpenAI(base_url=w.url, api_key=KEY) as client:
        yield await reading(w, read)


async def loopwright(w: Work) -> AsyncIterator[Flow]:
    from loopwright import CycleFlow, LLMAgent, SequentialFlow, TextDelta

    agent = LLMAgent(model=f"openai/{MODEL}", system_prompt=SYSTEM)
    flow: Any = SequentialFlow([CycleFlow([SequentialFlow([agent])])])

    async def read(prompt: str) -> list[str]:
        async with flow.stream(prompt) as run:
            return [event.text async for event in run if isinstance(event, TextDelta)]

    with named_providers(w):
        yield await reading(w, read)


async def pydantic_ai(w: Work) -> AsyncIterator[Flow]:
    from openai import AsyncOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def read(prompt: str) -> list[str]:
        async with agent.run_stream(prompt) as run:
            return [text async for text in run.stream_text(delta=True, debounce_by=None)]

    async with AsyncOpenAI(base_url=w.url, api_key=KEY) as client:
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, name="agent", instructions=SYSTEM)
        yield await reading(w, read)


async def openai_agents(w: Work) -> AsyncIterator[Flow]:
    from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
    from openai import AsyncOpenAI

    async def read(prompt: str) -> list[str]:
        return [
            event.data.delta
            async for event in Runner.run_streamed(agent, prompt).stream_events()
            if event.type == "raw_response_event"
            and event.data.type == "response.output_text.delta"
        ]

    set_tracing_disabled(True)
    async with AsyncOpenAI(base_url=w.url, api_key=KEY) as client:
        agent = Agent("agent", instructions=SYSTEM, model=OpenAIChatCompletionsModel(MODEL, client))
        yield await reading(w, read)

"""What must work with every provider, against servers that enforce each one's rules.

The `serve` fixture fails a test in which any request was refused, even if a retry mended it.
"""

import json
from random import Random

import pytest
from pydantic import BaseModel

from loopwright import (
    Critic,
    LLMAgent,
    Memory,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    wrap_up_loop,
)
from loopwright.models import AuthenticationError
from loopwright.stores import SQLiteStore
from tests.support.cycles import findings
from tests.support.provider import Fault, Say
from tests.support.provider_routes import NAMED_FOR_LITELLM, NAMED_FOR_OURS, ROUTES, route

# A name that litellm serves is a LiteLLMModel, which need not be tried a second time.
_TRIED_BY_NAME = {way.name for way in NAMED_FOR_LITELLM}
WAYS = (
    *NAMED_FOR_OURS,
    *NAMED_FOR_LITELLM,
    *(way for way in ROUTES if str(way) not in _TRIED_BY_NAME),
)
pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("way", WAYS, ids=str)]
# A stream's reply equals the whole one, as the test of cuts shows, so what follows is alike.
streamed_or_whole = pytest.mark.pairwise("listener")

DOWN = Fault(401)
# Each leaves its own marks on a conversation: signatures, sealed reasoning, long ids.
PARTNERS = (
    "anthropic/claude-sonnet-5-5",
    "gemini/gemini-3.8-flash",
    "openai:gpt-5.6",
    "vllm:house-model",
    "deepseek:deepseek-v4-pro",
)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"  # the formats are the same on trio, where the other tests run too


class City(BaseModel):
    name: str
    population: int
    districts: list[str]


def look_up(topic: str) -> str:
    """Find a fact."""
    return f"Fact about {topic}."


def calling(*topics, text="", **options):
    calls = [("look_up", {"topic": topic}) for topic in topics]
    return Say(text, calls, thinking=f"I need {topics[0]}.", **options)


def sent(fake, *texts):
    """Say whether the provider's last request held each of `texts`."""
    return all(text in json.dumps(fake.requests[-1], ensure_ascii=False) for text in texts)


async def test_a_tool_loop(serve, way, listener):
    answer = Say("It is Oslo.", thinking="That will do.")
    script = [calling("tides", "moons", text="Looking."), calling("fjords"), answer, "Gladly."]
    fake = serve(way.vendor, script)
    agent = LLMAgent(
        model=way.model(fake),
        system_prompt="Be brief.",
        tools=[look_up],
        settings={"max_tokens": 2_000},
        memory=Memory(),
    )
    result = await agent.call("Which city?", on_event=listener)
    assert (result.output, result.completed) == ("It is Oslo.", True)
    assert sent(fake, "Be brief.", "Fact about tides.", "Fact about moons.", "Fact about fjords.")
    usage = result.usage
    assert (usage.requests, usage.input_tokens, usage.output_tokens) == (3, 30, 15)
    assert not usage.estimated
    assert result.state.messages[-1].reasoning == ("That will do." if way.reasons else "")
    if way.reasons and way.vendor in ("anthropic", "bedrock", "deepseek", "openrouter"):
        assert sent(fake, "I need tides.", "I need fjords.")
    assert (await agent.call("Thanks.", on_event=listener)).output == "Gladly."


@pytest.mark.parametrize("tools", [[], [look_up]], ids=["alone", "with-tools"])
@streamed_or_whole
async def test_typed_output(serve, way, listener, tools):
    city = City(name="Oslo", population=700_000, districts=["Frogner"])
    answer = Say(city.model_dump_json(), thinking='Not {"name": "Bergen"}.')
    fake = serve(way.vendor, [calling("cities"), answer] if tools else [answer])
    agent = LLMAgent(model=way.model(fake), tools=tools, output_type=City)
    assert (await agent.call("Which city?", on_event=listener)).output == city
    assert "districts" in json.dumps(fake.requests[0])  # as a format, or in the prompt


@streamed_or_whole
async def test_a_critic(serve, way, listener):
    fake = serve(way.vendor, [findings(True, False)])
    critic = Critic(model=way.model(fake), criteria=["It is short.", "It is true."])
    verdict = (await critic.call("A draft.", on_event=listener)).output
    assert [check.passed for check in verdict.checks] == [True, False]
    assert sent(fake, "It is true.", "reasons", "passed")  # as a format, or in the prompt


@streamed_or_whole
async def test_a_compaction(serve, way, listener):
    def look_up(topic: str) -> str:
        return f"Fact about {topic}. " + "More. " * 500

    turns = [*map(calling, ["tides", "moons", "fjords", "ferries"]), "It is Oslo.", "Gladly."]
    fake = serve(way.vendor, lambda body: "The gist." if "<record>" in str(body) else turns.pop(0))
    agent = LLMAgent(model=way.model(fake, context_window=3_500), tools=[look_up], memory=Memory())
    assert (await agent.call("Which city?", on_event=listener)).output == "It is Oslo."
    assert sent(fake, "Which city?", "The gist.", "Fact about ferries.")
    assert not sent(fake, "Fact about tides.")
    assert (await agent.call("Thanks.", on_event=listener)).output == "Gladly."


@streamed_or_whole
async def test_a_fallback_in_mid_conversation_and_back(serve, way, listener):
    at = WAYS.index(way) + (2 if listener else 0)
    other = route(PARTNERS[at % len(PARTNERS)])
    first = serve(other.vendor, [calling("tides", "moons"), DOWN, calling("ferries"), DOWN])
    second = serve(way.vendor, [calling("fjords"), "It is Oslo."])
    agent = LLMAgent(model=[other.model(first), way.model(second)], tools=[look_up])
    assert (await agent.call("Which city?", on_event=listener)).output == "It is Oslo."
    for fake in first, second:
        assert sent(fake, "about tides.", "about moons.", "about fjords.", "about ferries.")


@streamed_or_whole
async def test_a_resume_sends_what_the_first_process_would_have(
    serve, way, listener, empty_store_file
):
    fake = serve(way.vendor, [calling("tides", "moons"), DOWN, "It is Oslo."])
    options = {"store": SQLiteStore(empty_store_file), "on_event": listener}
    before, after = (LLMAgent(name="guide", model=way.model(fake), tools=[look_up]) for _ in "12")
    with pytest.raises(AuthenticationError):
        await before.call("Which city?", run_id="run", **options)
    assert (await after.resume("run", **options)).output == "It is Oslo."
    assert fake.count == 3 and fake.requests[2] == fake.requests[1]


WORDS = ["fjord", " ", "\n", "\n\n", "é", "😀", "\u2028", '"', "\\", "<", "<th", "data: ", "{", "}"]


async def test_a_stream_cut_anywhere_gives_the_whole_reply_and_its_usage(serve, way):
    fake = serve(way.vendor)
    agent = LLMAgent(model=way.model(fake), tools=[look_up])

    async def outcome(seed, streamed):
        random, events = Random(f"{way} {seed}"), []
        thought, topic, text = (f"a{''.join(random.choices(WORDS, k=12))}z" for _ in range(3))
        given, made = random.randrange(100, 900), random.randrange(50, 90)
        shared = {"thinking": thought, "usage": (given, made, 64), "reasoning_tokens": 40}
        shared["cuts"] = random
        calls = [("look_up", {"topic": topic}), ("look_up", {"topic": "tides"})]
        fake.script = [Say(text, calls, **shared), Say(text, **shared)]
        result = await agent.call("Hi", on_event=events.append if streamed else None)
        assert result.output == text
        assert (result.usage.input_tokens, result.usage.output_tokens) == (2 * given, 2 * made)
        if streamed:
            assert joined(events, TextDelta) == 2 * text
            reasoning = joined(events, ReasoningDelta)  # between tags, it has blank lines round it
            assert reasoning.count(thought) == 2 * way.reasons
            arguments = joined(events, ToolArgumentsDelta)
            assert json.JSONDecoder().raw_decode(arguments)[0] == {"topic": topic}
        messages = result.state.messages
        said = [(m.text, m.reasoning, [call.args for call in m.tool_calls]) for m in messages]
        return said, result.usage

    for seed in range(3):
        assert await outcome(seed, streamed=True) == await outcome(seed, streamed=False)


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


async def test_a_last_turn_without_tools_still_sends_their_results(serve, way):
    fake = serve(way.vendor, [calling("tides"), "Oslo, I think."])
    agent = LLMAgent(model=way.model(fake), tools=[look_up], loop=wrap_up_loop(2))
    assert (await agent.call("Which city?")).output == "Oslo, I think."
    assert sent(fake, "Fact about tides.")

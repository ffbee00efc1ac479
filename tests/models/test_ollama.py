"""Ollama cuts a prompt to its window in silence. No such cut goes unseen."""

import pytest

from loopwright import LLMAgent
from loopwright.models import ContextOverflowError, OpenAIModel
from tests.support.provider import Fault, Say
from tests.support.provider_routes import route

pytestmark = pytest.mark.anyio
NATIVE, COMPATIBLE = route("ollama_chat/qwen3"), route("ollama:qwen3")
LONG = "word " * 6_000


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("options", [{"settings": {"num_ctx": 8192}}, {"context_window": 8192}])
async def test_a_window_that_is_given_is_sent(serve, options):
    fake = serve("ollama", ["Hi."])
    model = NATIVE.model(fake, **options)
    await LLMAgent(model=model).call(LONG)
    assert model.context_window == fake.requests[0]["options"]["num_ctx"] == 8192


async def test_the_window_grows_with_the_prompt_and_never_shrinks(serve, listener):
    fake = serve("ollama", lambda body: "Hi.")
    agent = LLMAgent(model=NATIVE.model(fake))
    for prompt in "Hi", LONG, "Hi":
        await agent.call(prompt, on_event=listener)
    assert [body["options"].get("num_ctx") for body in fake.requests] == [None, 16_384, 16_384]
    assert all(body["truncate"] is body["shift"] is False for body in fake.requests)


async def test_a_prompt_that_the_server_will_not_cut_is_an_overflow(serve):
    fake = serve("ollama", [Fault(400, "the input length exceeds the context length")])
    with pytest.raises(ContextOverflowError):
        await LLMAgent(model=NATIVE.model(fake)).call(LONG)


@pytest.mark.parametrize("way", [NATIVE, COMPATIBLE], ids=str)
async def test_a_prompt_that_was_cut_all_the_same_is_an_overflow(serve, way, listener):
    fake = serve("ollama", [Say("A summary.", usage=(4_096, 5)), Say("Whole.", usage=(6_010, 5))])
    agent = LLMAgent(model=way.model(fake, context_window=32_000))
    with pytest.raises(ContextOverflowError, match="read only 4,096 tokens"):
        await agent.call(LONG, on_event=listener)
    assert (await agent.call(LONG, on_event=listener)).output == "Whole."


async def test_the_compatible_api_is_not_sent_more_than_the_default_window(serve):
    fake = serve("ollama")
    with pytest.raises(ContextOverflowError, match="OLLAMA_CONTEXT_LENGTH"):
        await LLMAgent(model=COMPATIBLE.model(fake)).call(LONG)
    assert fake.count == 0


def test_ollamas_port_tells_whose_rules_apply():
    assert OpenAIModel("qwen3", base_url="http://localhost:11434/v1").provider == "ollama"

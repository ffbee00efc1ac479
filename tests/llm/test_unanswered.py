"""A message whose call ends before the first reply is still sent to the next model."""

from contextlib import suppress

import anyio
import pytest

from loopwright import (
    Guard,
    Image,
    LLMAgent,
    Memory,
    Message,
    ModelError,
    Paused,
    Retry,
    as_agent,
    ask_first,
)
from loopwright.models import AuthenticationError, ContextOverflowError
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import recite, texts

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


def order() -> str:
    return "ordered"


def shop(script):
    model = ScriptedModel(script)
    return LLMAgent(name="shop", model=model, tools=[order], permissions=[ask_first("order")])


@pytest.mark.parametrize("wrap", [as_agent, Retry, lambda agent: Guard(agent, output=[str.strip])])
@pytest.mark.parametrize("stored", ["nothing", "the run", "both"])
@pytest.mark.parametrize("ending", ["pause", "failure", "abort"])
async def test_the_next_model_is_sent_it(empty_store_file, ending, stored, wrap):
    async def script(_):
        if ending == "failure":
            raise AuthenticationError("No key.")
        if ending == "abort" or stored == "nothing":
            run.abort()
            await anyio.sleep_forever()
        return tool_call("order")

    flow = Retry(shop(script), wait=0) if wrap is Retry else wrap(shop(script))
    async with SQLiteStore(empty_store_file) as store:
        memory = store.memory("ann") if stored == "both" else Memory()
        options = {} if stored == "nothing" else {"store": store}
        with suppress(Paused, ModelError):
            async with flow.start("Tulips.", memory=memory, **options) as run:
                await run.result()
        assert [entry.message.text for entry in await memory.transcript()] == ["Tulips."]
        result = await shop(recite).call("Only nine.", memory=memory, **options)
        assert result.output == "Tulips. Only nine."


@pytest.mark.parametrize("error", [ModelError("No.", status=400), ContextOverflowError("Long.")])
async def test_a_text_that_the_provider_refuses_is_not_kept(error):
    memory = Memory()
    with pytest.raises(ModelError):
        await shop(lambda _: error).call("Bad.", memory=memory)
    assert (await shop(recite).call("Good.", memory=memory)).output == "Good."


async def test_a_picture_that_the_provider_refuses_is_left_out():
    memory, message = Memory(), Message.user("Look.", images=[Image("data:image/png;base64,AA")])
    with pytest.raises(ModelError):
        await shop([ModelError("Bad picture.", status=400)]).call(message, memory=memory)
    assert texts(memory["shop"]) == ["Look.\n(An attachment could not be sent to the model.)"]
    assert not memory["shop"][0].images

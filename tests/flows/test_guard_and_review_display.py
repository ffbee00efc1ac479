"""What a guard and a person's review show to whoever is watching."""

import pytest

from loopwright import Cache, Guard, LLMAgent, TextDelta, as_agent, ask_verdict
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("nested", [False, True])
async def test_a_guard_streams_a_cached_reply_as_it_does_a_new_one(tmp_path, nested):
    agent = LLMAgent(model=ScriptedModel(["hello"]))
    guarded = Guard(agent >> str.strip if nested else agent, output=lambda text: None)
    for requests in 1, 0:
        events = []
        result = await guarded.call("Hi", cache=Cache(tmp_path), on_event=events.append)
        assert result.usage.requests == requests
        assert [event.text for event in events if isinstance(event, TextDelta)] == ["hello"]


async def test_a_reviewer_is_told_that_yes_rejects():
    asked = []
    result = await as_agent(ask_verdict).call("A draft", human=lambda q: asked.append(q) or "yes")
    assert (result.output.done, result.output.feedback) == (False, "yes")
    assert 'even "yes", rejects' in asked[0].text

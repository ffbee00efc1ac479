"""A served loop of the user's own shows its drafts only if it says so."""

import pytest

from loopwright import Flow, LLMAgent, Shape, Traits
from loopwright.testing import ScriptedModel
from tests.support.serving import Chat

pytestmark = pytest.mark.anyio


class Private(Flow):
    async def orchestrate(self, context, message):
        for each in (rounds := context.rounds("round", 2)):
            rounds.record((await each.step(self.parts[0], message)).output)
        return "checked"


class Open(Private):
    traits = Traits(kind="open", shape=Shape.LOOP)

    def output_parts(self):
        return [0]


@pytest.mark.parametrize(("kind", "shown"), [(Private, False), (Open, True)])
async def test_drafts_reach_the_client_only_from_a_loop_that_declares_them(app, kind, shown):
    flow = kind([LLMAgent(model=ScriptedModel(["rough", "smooth"]))])
    reply = await Chat(app(flow)).say("go")
    drafts = [event["content"] for event in reply.of("ACTIVITY_SNAPSHOT")]
    assert reply.text == "checked"
    assert ("rough" in reply.raw) is shown
    assert [draft["cycle"] for draft in drafts if "cycle" in draft] == ([1, 2] if shown else [])

"""A turn loop that takes another way on a resume is refused, and its run stays as it was."""

import pytest

from loopwright import (
    LLMAgent,
    Message,
    Paused,
    ReplayError,
    SequentialFlow,
    ask,
    ask_first,
    default_loop,
    loop,
    tool,
    waiting_for_user,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support.journals import contents, status

pytestmark = pytest.mark.anyio


class Support:
    """An agent that looks an order up, and then waits for approval of a refund."""

    def __init__(self):
        self.refunds, self.inbox = [], []
        self.model = ScriptedModel(self.reply)

    def reply(self, request):
        results = sum(message.role == "tool" for message in request.messages)
        return [tool_call("look_up"), tool_call("refund", amount=40), "Done"][results]

    def agent(self, limit=9, refund=None):
        @loop(until=waiting_for_user, limit=limit)
        async def turn(agent, state):
            if state.turn == 2 and self.inbox:
                state.add_message(Message.user(self.inbox.pop()))
            await default_loop.turn(agent, state)

        def look_up() -> str:
            return "order 7"

        def usual(amount: int) -> None:
            self.refunds.append(amount)

        tools = [look_up, tool(refund or usual, name="refund")]
        return LLMAgent(model=self.model, tools=tools, loop=turn, permissions=[ask_first("refund")])


async def paused(flow, run):
    with pytest.raises(Paused) as pause:
        await flow.call("Refund me", **run)
    return {pause.value.questions[0].id: True}


def with_reason(amount: int, reason: str) -> None:
    raise AssertionError


@pytest.mark.parametrize(
    ("first", "second", "deploy"),
    [
        (["Hurry"], [], {}),
        ([], ["Hurry"], {}),
        (["Hurry"], ["Wait"], {}),
        ([], [], {"limit": 1}),
        ([], [], {"refund": with_reason}),
    ],
    ids=["a message is gone", "one is new", "one differs", "a lower limit", "a new parameter"],
)
async def test_another_way_is_refused_and_the_old_one_still_finishes(first, second, deploy, run):
    support, store = Support(), run["store"]
    support.inbox = [*first]
    answers = await paused(support.agent(), run)
    before, support.inbox = await contents(store), [*second]
    if "refund" not in deploy:  # which shows only once the call is approved
        with pytest.raises(ReplayError, match="another way"):
            await support.agent(**deploy).call("Refund me", **run)
        assert await contents(store) == before
    support.inbox = [*second]
    with pytest.raises(ReplayError):
        await support.agent(**deploy).call("Refund me", **run, answers=answers)
    assert (await status(store), support.refunds, len(support.model.requests)) == ("paused", [], 2)
    support.inbox = [*first]
    result = await support.agent().call("Refund me", **run, answers=answers)
    assert (result.output, support.refunds) == ("Done", [40])


async def test_a_loop_that_has_ended_does_not_go_on_under_a_higher_limit(run):
    support = Support()
    await paused(SequentialFlow([support.agent(limit=1), ask], keep_going=True), run)
    with pytest.raises(ReplayError, match="another way"):
        await SequentialFlow([support.agent(), ask], keep_going=True).call("Refund me", **run)
    assert len(support.model.requests) == 1


async def test_a_loop_may_change_from_the_point_that_it_has_reached(run):
    support = Support()
    answers = await paused(support.agent(), run)
    result = await support.agent(limit=2).call("Refund me", **run, answers=answers)
    assert (result.completed, support.refunds) == (False, [40])


async def test_a_changed_tool_may_still_be_declined(run):
    support = Support()
    answers = dict.fromkeys(await paused(support.agent(), run), False)
    result = await support.agent(refund=with_reason).call("Refund me", **run, answers=answers)
    assert result.output == "Done"

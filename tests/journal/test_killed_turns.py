"""What a process that dies in the middle of a chat's turn leaves for the next one."""

import sqlite3
from contextlib import closing

import pytest

from loopwright import (
    AnswerError,
    LLMAgent,
    ModelError,
    Paused,
    SequentialFlow,
    as_agent,
    ask,
    tool,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio


@pytest.fixture
def kill(store, tmp_path):
    """Copies the store as the death of its process would leave it, the last time it is called."""

    def kill():
        live, left = sqlite3.connect(store.path), sqlite3.connect(tmp_path / "left.db")
        with closing(live), closing(left), left:
            live.backup(left)
            left.execute("UPDATE loopwright_runs SET owner = NULL, expires = NULL")
            left.execute("DELETE FROM loopwright_turns")

    return kill


@pytest.fixture
def left(tmp_path):
    with SQLiteStore(tmp_path / "left.db") as store:
        yield store


def desk(refund, *, orders=("A",), nested=False):
    def reply(request):
        done = sum(each.role == "tool" for each in request.messages)
        if done < len(orders) and request.messages[0].text == "refund":
            return tool_call("refund", order=orders[done])
        return "ok"

    if nested:
        step = as_agent(refund, at_most_once=True)

        async def through(order: str) -> str:
            """Pay back."""
            return (await step.call(order)).output

        pay = tool(through, name="refund")
    else:
        pay = tool(refund, at_most_once=True)
    model = ScriptedModel(reply)
    return LLMAgent(name="desk", model=model, tools=[pay]), model


@pytest.mark.parametrize("nested", [False, True])
async def test_the_next_model_is_told_of_a_payment_that_was_under_way(store, kill, left, nested):
    paid = []

    def refund(order: str) -> str:
        """Pay back."""
        paid.append(order)
        kill()
        return f"paid {order}"

    agent, model = desk(refund, orders=("A", "B"), nested=nested)
    await agent.call("refund", memory=store.memory("ann"), store=store, run_id="1")
    said = [each.message.text for each in await store.memory("ann").transcript()]
    assert said == ["refund", "", "paid A", "", "paid B", "ok"]
    assert await store.questions() == []

    await agent.call("hello?", memory=left.memory("ann"), store=left, run_id="2")
    *earlier, unknown, _ = [each.text for each in model.requests[-1].messages]
    assert (earlier, "may have had its effect" in unknown) == (said[:4], True)

    # As a server does when it finds the run's owner dead, and does not resume it.
    await left.release(await left.claim("1"), "cancelled")
    [question] = await left.questions()
    assert (question.run_id, question.kind) == ("1", "unknown_outcome")
    await left.answer("1", {question.id: "paid B"})
    await agent.resume("1", store=left)
    assert (paid, await left.questions()) == (["A", "B"], [])
    now = [each.message.text for each in await left.memory("ann").transcript()]
    assert sorted(now) == sorted([*said, "hello?", "ok"])


async def test_a_message_outlasts_a_kill_before_its_reply(store, kill, left):
    agent = LLMAgent(name="chat", model=ScriptedModel(lambda _: kill() or "ok"))
    await agent.call("order tulips", memory=store.memory("ann"), store=store)
    assert [each.message.text for each in await left.memory("ann").transcript()] == ["order tulips"]


async def test_a_message_that_the_provider_refuses_is_still_taken_back(store):
    agent = LLMAgent(model=ScriptedModel([ModelError("no", status=400)]))
    with pytest.raises(ModelError):
        await agent.call("poison", memory=store.memory("ann"), store=store)
    assert await store.memory("ann").transcript() == []


@pytest.mark.parametrize("now", ["Pay 20?", None])
async def test_an_answer_that_no_question_uses_is_an_error(steps, store, run, now):
    wording = ["Pay 10?"]

    async def approve(message):
        if wording[0]:
            await ask(wording[0], returns=bool)
        return message

    flow = SequentialFlow([approve, steps("pay")])
    with pytest.raises(Paused) as paused:
        await flow.call("x", **run)
    wording[0] = now
    with pytest.raises(AnswerError, match="was not used.*no longer asks"):
        await flow.resume("run", store=store, answers={paused.value.questions[0].id: False})
    assert not steps.runs
    assert (await flow.resume("run", store=store, human=lambda _: True)).output == "x pay"

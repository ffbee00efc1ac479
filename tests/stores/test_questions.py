"""Listing the questions that runs wait on, and answering them without the flow's code."""

from typing import Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from loopwright import (
    RUN_AGAIN,
    Allow,
    AnswerError,
    BroadcastFlow,
    ConfigError,
    Guard,
    LLMAgent,
    OutcomeUnknown,
    Paused,
    Race,
    RunAbortedError,
    SequentialFlow,
    StoreError,
    UnknownRunError,
    as_agent,
    ask,
    ask_first,
    tool,
)
from loopwright.core.journal import writer
from loopwright.testing import ScriptedModel, tool_call
from tests.fixtures.chats import Desk
from tests.support.journals import Dying
from tests.support.stores import process, restore, sql, together

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def quick_heart(monkeypatch):
    monkeypatch.setattr(writer, "HEARTBEAT", 0.02)


async def approve(order):
    return await ask(f"Refund {order}?", bool, {"order": order})


approval = as_agent(approve)


async def paused(store, run_id="job", flow=approval, **options):
    with pytest.raises(Paused) as pause:
        await flow.call(run_id, store=store, run_id=run_id, **options)
    return pause.value.questions[0].id


async def listed(store):
    with anyio.fail_after(10):
        while not (found := await store.questions()):
            await anyio.sleep(0.01)
    return found


async def test_an_answer_makes_the_run_due_and_says_who_gave_it(store):
    key = await paused(store, tags={"tenant": "acme"})
    [question] = await store.questions()
    assert (question.run_id, question.flow, question.id) == ("job", "approve", key)
    assert (question.text, question.data) == ("Refund job?", {"order": "job"})
    assert (question.returns, question.tags) == (bool, {"tenant": "acme"})

    await store.answer("job", {key: True}, by="ann\0")
    assert await store.questions() == []
    assert (await store.run("job")).due is not None
    assert (await approval.resume("job", store=store)).output is True
    [kept] = await store.questions(run_id="job", answered=True)
    assert (kept.answer, kept.answered_by) == (True, "ann\0")
    assert kept.answered >= kept.asked
    assert (await store.run("job")).due is None


async def test_questions_come_oldest_first_by_tag_and_page(store):
    for name in "abcde":
        await paused(store, name, tags={"odd": str(name in "ace")})
    page = await store.questions(tags={"odd": "True"}, limit=2)
    rest = await store.questions(tags={"odd": "True"}, after=page[-1])
    assert [[each.run_id for each in part] for part in (page, rest)] == [["a", "c"], ["e"]]


async def test_a_live_run_takes_an_answer(store):
    done = anyio.Event()

    async def asks(order):
        answer = await approve(order)
        done.set()
        return answer

    async def works(_):
        await done.wait()

    async def operator():
        [question] = await listed(store)
        await store.answer("job", {question.id: True})

    flow = BroadcastFlow([asks, works])
    result, _ = await together(flow.call("x", store=store, run_id="job"), operator())
    assert [step.output for step in result.steps] == [True, None]


async def test_of_two_answers_one_stands(store):
    key = await paused(store)
    outcomes = await together(*(store.answer("job", {key: x}, by=str(x)) for x in (True, False)))
    winner = outcomes[0] is None
    assert f"already answered by '{winner}'" in str(outcomes[winner])
    await store.answer("job", {key: winner})  # a second click
    with pytest.raises(AnswerError, match="another answer"):
        await approval.resume("job", store=store, answers={key: not winner})
    assert (await store.run("job")).due is not None
    assert (await approval.resume("job", store=store)).output is winner


class Refund(BaseModel):
    amount: int = Field(gt=0, alias="Amount")
    way: Literal["card", "cash"] = "card"


@pytest.mark.parametrize(
    ("returns", "wrong", "right"),
    [
        (bool, "no", False),
        (bool, RUN_AGAIN, False),
        (list[int], ["1"], [1]),
        (Refund, {"amount": -1}, {"amount": 3}),
        (Refund, {"Amount": 1, "way": "gold"}, {"Amount": 3}),
    ],
)
async def test_a_wrong_type_is_refused_at_once(store, returns, wrong, right):
    async def asks(_):
        return repr(await ask("Well?", returns))

    key = await paused(store, flow=as_agent(asks))
    with pytest.raises(AnswerError, match=key):
        await store.answer("job", {key: wrong})
    assert (await store.run("job")).due is None
    await store.answer("job", {key: right})
    assert (await as_agent(asks).resume("job", store=store)).completed


async def test_an_answer_that_only_the_code_can_refuse_reopens_the_question(store):
    from pydantic import field_validator

    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def is_even(cls, number):
            if number % 2:
                raise ValueError("it is odd")
            return number

    async def asks(_):
        return (await ask("Which?", Even)).number

    inner = as_agent(asks)

    async def outer(message):
        return (await inner.call(message, run_id="inner")).output

    for run_id, flow in ("flat", inner), ("nested", as_agent(outer)):
        key = await paused(store, run_id, flow)
        await store.answer(run_id, {key: {"number": 1}})
        with pytest.raises(AnswerError):
            await flow.resume(run_id, store=store)
        [question] = await store.questions()
        assert "it is odd" in question.refusal
        assert question.schema["required"] == ["number"]
        assert (await store.run(run_id)).due is None
        await store.answer(run_id, {key: {"number": 2}})
        assert (await flow.resume(run_id, store=store)).output == 2
        assert await store.questions() == []


async def test_answers_that_cannot_be_taken_say_why(store, location):
    keys = {name: await paused(store, name) for name in ("late", "erased", "aborted", "job")}
    sql(location, f"UPDATE loopwright_questions SET expires = 5 WHERE id = '{keys['late']}'")
    await store.delete("erased")
    await store.abort("aborted")
    assert [each.run_id for each in await store.questions()] == ["job"]
    for name, error, text in [
        ("late", AnswerError, "expired at 1970"),
        ("erased", UnknownRunError, "no run 'erased'"),
        ("aborted", RunAbortedError, "aborted"),
    ]:
        with pytest.raises(error, match=text):
            await store.answer(name, {keys[name]: True})
    with pytest.raises(AnswerError, match="no question 'other'"):
        await store.answer("job", {keys["job"]: True, "other": True})
    with pytest.raises(ConfigError, match="map question ids"):
        await store.answer("job", True)
    assert len(await store.questions()) == 1


async def test_an_answer_given_to_the_call_unlists_its_question(store):
    flow = SequentialFlow([approve, str, approve])
    key = await paused(store, flow=flow)
    with pytest.raises(Paused):
        await flow.resume("job", store=store, answers={key: True})
    assert [each.text for each in await store.questions()] == ["Refund True?"]
    await flow.resume("job", store=store, human=lambda _: True)
    assert await store.questions() == []


async def test_the_question_of_a_losing_branch_is_withdrawn(store):
    async def wins(_):
        await listed(store)

    async def waits(_):
        with anyio.fail_after(10):
            while await store.questions():
                await anyio.sleep(0.01)

    await SequentialFlow([Race([approve, wins]), waits]).call("x", store=store)


@pytest.mark.parametrize(("answer", "payments"), [(7, 1), (RUN_AGAIN, 2)])
async def test_an_unknown_outcome_is_listed_and_settled(store, answer, payments):
    paid = []

    async def pay(order) -> int:
        paid.append(order)
        return 7

    pay = as_agent(pay, at_most_once=True)
    with pytest.raises(StoreError):
        await pay.call("x", store=Dying(store, 2), run_id="job")
    with pytest.raises(OutcomeUnknown) as unknown:
        await pay.resume("job", store=store)
    [question] = await store.questions()
    assert (question.kind, question.id) == ("unknown_outcome", unknown.value.id)
    with pytest.raises(AnswerError, match="int"):
        await store.answer("job", {question.id: "paid"})
    await store.answer("job", {question.id: answer})
    assert ((await pay.resume("job", store=store)).output, len(paid)) == (7, payments)
    assert await store.questions() == []


async def data_of_unknown(store, flow_round, message, **options):
    """Cut a run short inside a payment, and return the data that its question is listed with."""

    async def pay(order):
        dying.left = 0

    flow, dying = flow_round(pay), Dying(store, 100)
    with pytest.raises(StoreError):
        await flow.call(message, store=dying, run_id="job", **options)
    with pytest.raises(OutcomeUnknown) as unknown:
        await flow.resume("job", store=store)
    [question] = await store.questions()
    assert question.data.pop("idempotency_key") == unknown.value.key
    return question.data


def once(step):
    return as_agent(step, at_most_once=True)


@pytest.mark.parametrize(
    ("message", "listed"),
    [
        ({"order": 7, "password": "hunter22"}, {"order": 7, "password": "[hidden]"}),
        ("x" * 2005, "x" * 2000 + "... (5 more)"),
    ],
    ids=["secret", "long"],
)
async def test_an_unknown_outcome_lists_the_steps_message(store, message, listed):
    assert await data_of_unknown(store, once, message) == {"message": listed}


async def test_an_unknown_outcome_lists_the_arguments_that_the_tool_got(store):
    def desk(pay):
        model = ScriptedModel([tool_call("pay", order=7)])
        return LLMAgent(
            model=model,
            tools=[tool(pay, at_most_once=True)],
            permissions=[ask_first("pay", editable=True)],
        )

    data = await data_of_unknown(store, desk, "go", human=lambda _: Allow(args={"order": 8}))
    assert data == {"arguments": {"order": 8}}


async def test_an_unknown_outcome_lists_nothing_that_a_guard_withholds(store):
    def guarded(pay):
        return Guard(once(pay), output=lambda _: None)

    assert await data_of_unknown(store, guarded, "unchecked") == {}


async def test_a_killed_payment_is_listed_before_anyone_claims_its_run(store, location):
    body = """
        from loopwright import as_agent
        async def pay(order) -> int:
            print("paying")
            await asyncio.sleep(600)
        await as_agent(pay, at_most_once=True).call("x", store=store, run_id="paid")
    """
    with process(location, body) as child:
        assert child.stdout.readline() == "paying\n"
        await paused(store)
        assert [each.run_id for each in await store.questions()] == ["job"]
    first, second = await store.questions()
    assert (first.run_id, first.kind, second.run_id) == ("paid", "unknown_outcome", "job")
    assert await store.questions(limit=1) == [first]
    assert await store.questions(after=first) == await store.questions(run_id="job") == [second]

    await store.answer("paid", {first.id: 7})
    assert await store.questions() == [second]
    pay = as_agent(lambda order: pytest.fail("it paid again"), name="pay", at_most_once=True)
    assert (await pay.resume("paid", store=store)).output == 7


@pytest.mark.parametrize("fixture", ["version1_chats", "version2_chats"])
async def test_a_run_that_an_earlier_release_paused_is_listed(store, location, fixture):
    restore(fixture, location)
    [question] = await store.questions(run_id="wait")
    await store.answer("wait", {question.id: True}, by="ann")
    assert (await Desk().agent.resume("wait", store=store)).output == "Heard 7"

"""A stored run, as a process without the flow's code sees it."""

import pytest
from pydantic import BaseModel

from loopwright import (
    AnswerError,
    Budget,
    BudgetExceeded,
    CycleFlow,
    MapFlow,
    OwnershipError,
    Paused,
    ReplayError,
    Result,
    SequentialFlow,
    Usage,
    Verdict,
    as_agent,
    ask,
    current_call,
)
from loopwright.core.journal.stored import read_run
from loopwright.core.journal.submit import create_run, hand_in
from tests.support.journals import status

pytestmark = pytest.mark.anyio


class Order(BaseModel):
    number: int


def outline(result):
    steps = [outline(step) for step in result.steps]
    return result.name, result.text, result.usage, result.stopped, repr(result.error), steps


async def test_the_tree_that_is_read_back_is_the_one_that_ran(steps, store, run):
    async def write(text):
        return Result(text + " word" * 60, usage=Usage(3, 4, requests=1, cost=0.25))

    async def custom(text):
        return await steps("b").call(text)

    refine = CycleFlow([write, write], observer=lambda _: Verdict(False, "More."), cycles=2)
    flow = SequentialFlow([refine, custom, lambda text: [text[:2]], MapFlow(steps("c"))])
    result = await flow.call("x", **run)
    stored = await read_run("run", store=store)
    assert (stored.info.status, stored.message) == ("finished", "x")
    assert outline(stored.result) == outline(result)


async def test_a_pending_run_is_created_once_and_decoded_by_the_flow(store):
    async def read(order: Order) -> int:
        return order.number

    for _ in range(2):
        await create_run(store, "run", "read", Order(number=3))
    with pytest.raises(ReplayError, match="another flow, message"):
        await create_run(store, "run", "read", Order(number=4))
    assert await status(store) == "pending"
    assert (await as_agent(read).resume("run", store=store)).output == 3


async def test_runs_with_one_nonce_share_their_idempotency_keys(store):
    flow, keys = as_agent(lambda _: current_call().key, name="key"), []
    for run_id, nonce in [("a", "same"), ("b", "same"), ("c", None)]:
        await create_run(store, run_id, "key", "x", nonce=nonce)
        keys.append((await flow.resume(run_id, store=store)).output)
    assert keys[0] == keys[1] != keys[2]


async def test_answers_and_a_budget_can_be_left_for_the_next_resume(store, run):
    spend = as_agent(lambda text: Result(text, usage=Usage(requests=1)))
    flow = SequentialFlow([spend, ask, spend, spend])
    with pytest.raises(Paused) as pause:
        await flow.call("Q", **run, budget=Budget(requests=2))
    [question] = (await read_run("run", store=store, steps=False)).questions
    assert (question,) == pause.value.questions
    with pytest.raises(AnswerError):
        await hand_in(store, "run", answers={"nope": "A"})
    await hand_in(store, "run", answers={question.id: "A"})
    assert await status(store) == "paused"
    with pytest.raises(BudgetExceeded):
        await flow.resume("run", store=store)
    await hand_in(store, "run", budget=Budget(requests=3))
    assert (await flow.resume("run", store=store)).output == "A"


async def test_a_run_that_someone_else_is_creating_is_not_taken_for_ones_own(store):
    lease = await store.claim("same", flow="flow")
    with pytest.raises(OwnershipError):
        await create_run(store, "same", "flow", "another message")
    await store.release(lease, "pending")

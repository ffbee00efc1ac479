"""What format 3 added opens and goes on: the store in tests/fixtures/version3.py."""

from datetime import UTC, datetime

import pytest

from loopwright import Budget, BudgetExceeded, CallFinished, supervise
from loopwright.stores import read_run
from tests.fixtures.chats import Desk
from tests.fixtures.version3 import CYCLES, approval, long_loop, outer, sleeper
from tests.support.stores import restore

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def restored(location):
    restore("version3", location)


async def test_a_pruned_loop_goes_on_from_its_checkpoint(store):
    await store.delete("fork")
    assert (await store._retention._prune_cycles(store, 1e12)) > 200
    [question] = await store.questions(run_id="long")
    flow, model = long_loop()
    result = await flow.resume("long", store=store, answers={question.id: True})
    assert (result.output, len(model.requests)) == (str(2 * CYCLES - 1), 1)
    assert result.usage.requests == CYCLES


async def test_a_fork_goes_on_from_its_point(store):
    flow, model = long_loop()
    result = await flow.resume("fork", store=store, human=lambda _: True)
    assert (result.output, len(model.requests)) == (str(2 * CYCLES - 1), CYCLES - 2)


async def test_a_supervisor_resumes_what_is_due_and_lets_a_sleeper_sleep(store):
    [question] = await store.questions(answered=True)
    assert (question.run_id, question.answer, question.answered_by) == ("answered", True, "ann")
    await supervise([approval, sleeper], store=store, once=True)
    assert (await read_run("answered", store=store)).result.output is True
    assert [each.text for each in await store.questions(run_id="submitted")] == ["Refund order 9?"]
    asleep = await store.run("asleep")
    assert (asleep.status, asleep.due) == ("paused", datetime(2900, 1, 1, tzinfo=UTC))


async def test_questions_are_listed_by_tag_and_take_answers(store):
    _, question = await store.questions(tags={"tenant": "acme"})
    assert (question.run_id, question.text) == ("outer", "Refund ORDER 8?")
    await store.answer("outer", {question.id: False})
    assert (await outer.resume("outer", store=store)).output is False
    await store.erase(tags={"tenant": "acme"})
    assert not {"outer", "inner", "long", "fork"} & {run.run_id for run in await store.runs()}


async def test_an_account_keeps_its_spending(store):
    assert (await store.spending("acme")).requests == 1
    with pytest.raises(BudgetExceeded):
        await Desk().agent.call("Hi", store=store, budget=Budget(requests=1, account="acme"))


async def test_events_and_requests_can_be_read(store):
    events = [event async for event in store.follow("thanks")]
    assert [event.position for event in events] == list(range(1, len(events) + 1))
    assert isinstance(events[-1], CallFinished)
    [request] = (await read_run("thanks", store=store)).requests
    assert [each.text for each in request.messages][1:] == ["Heard 1", "thanks"]

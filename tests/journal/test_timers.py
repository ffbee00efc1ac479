"""Sleeps, and questions that expire."""

import time
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from loopwright import (
    AnswerError,
    BroadcastFlow,
    Budget,
    BudgetExceeded,
    ConfigError,
    CycleFlow,
    Fallback,
    Flow,
    LLMAgent,
    MapFlow,
    Paused,
    QuestionExpired,
    Race,
    Retry,
    SequentialFlow,
    StoppedByBudget,
    Timeout,
    as_agent,
    ask,
    ask_first,
    read_result,
    sleep,
    supervise,
)
from loopwright.core.journal import timers
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.clocks import move_clock
from tests.support.stores import sql

pytestmark = pytest.mark.anyio
HOUR = 3600


@pytest.fixture
def store(empty_store_file):
    with SQLiteStore(empty_store_file) as store:
        yield store


def napping(seconds, name="nap"):
    async def nap(_):
        await sleep(seconds)
        return name

    return as_agent(nap, name=name)


class Nap(Flow):
    async def orchestrate(self, context, message):
        await context.sleep(HOUR)
        return "nap"


def failing_once():
    failures = [ValueError("once")]

    async def fragile(_):
        if failures:
            raise failures.pop()
        return "nap"

    return Retry(fragile, wait=HOUR)


async def in_own_tasks(_):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sleep, HOUR)
        tasks.start_soon(sleep, HOUR / 2)
    return "nap"


async def until_an_hour_from_now(_):
    await sleep(until=datetime.fromtimestamp(time.time() + HOUR, UTC))
    return "nap"


SLEEPERS = {
    "sleep": lambda: napping(HOUR),
    "until": lambda: until_an_hour_from_now,
    "context.sleep": Nap,
    "retry": failing_once,
    "tasks": lambda: in_own_tasks,
}


async def pause_of(call):
    with pytest.raises(Paused) as paused:
        await call
    return paused.value


@pytest.mark.parametrize("kind", SLEEPERS)
async def test_a_timer_beside_a_question_pauses_and_keeps_its_deadline(store, monkeypatch, kind):
    flow = BroadcastFlow([SLEEPERS[kind](), ask])
    first = await pause_of(flow.call("Go?", store=store, run_id="r"))
    assert timedelta(minutes=29) < first.due - datetime.now(UTC) <= timedelta(hours=1)
    assert (await read_result("r", store=store)).error.due == first.due

    move_clock(monkeypatch, minutes=20)
    assert (await pause_of(flow.resume("r", store=store))).due == first.due

    move_clock(monkeypatch, minutes=40)
    result = await flow.resume("r", store=store, answers={first.questions[0].id: "yes"})
    assert result.output == ["nap", "yes"]


async def test_a_sleep_alone_does_not_pause_a_plain_call(store):
    assert (await napping(0.05).call(1, store=store)).output == "nap"
    assert (await napping(0.01).call(1)).output == "nap"
    await sleep(-1)


@pytest.mark.parametrize("left", [0.05, -1])
async def test_a_finished_sleep_is_not_slept_again_when_the_clock_goes_back(
    store, monkeypatch, left
):
    until = datetime.now(UTC)

    async def nap_and_ask(_):
        await sleep(until=until)
        return await ask("Go?")

    flow = as_agent(nap_and_ask)
    with monkeypatch.context() as patch:  # a stall must not use up the sleep before it begins
        patch.setattr(time, "time", lambda: until.timestamp() - left)
        paused = await pause_of(flow.call(1, store=store, run_id="r"))
    move_clock(monkeypatch, days=-1)
    with anyio.fail_after(60):
        result = await flow.resume("r", store=store, answers={paused.questions[0].id: "yes"})
    assert result.output == "yes"


async def test_a_clock_that_goes_back_never_makes_more_than_the_length_remain(store, monkeypatch):
    flow = BroadcastFlow([napping(HOUR), ask])
    await pause_of(flow.call("Go?", store=store, run_id="r"))
    move_clock(monkeypatch, days=-365)
    paused = await pause_of(flow.resume("r", store=store))
    assert paused.due.timestamp() - time.time() == pytest.approx(HOUR, abs=60)


async def test_a_sleep_until_a_time_follows_a_clock_that_is_set(monkeypatch):
    monkeypatch.setattr(timers, "_LOOK_AT_CLOCK", 0.01)
    began = time.monotonic()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: sleep(until=datetime.now(UTC) + timedelta(seconds=8)))
        await anyio.sleep(0.05)
        move_clock(monkeypatch, hours=1)
    assert time.monotonic() - began < 8


async def test_overdue_timers_ring_in_their_order(store, monkeypatch):
    flow = Race([napping(3 * HOUR, "late"), napping(HOUR, "early"), napping(2 * HOUR, "middle")])
    await flow.submit(1, store=store, run_id="r")
    await supervise([flow], store=store, once=True)
    move_clock(monkeypatch, days=1)
    assert (await flow.resume("r", store=store)).output == "early"


async def test_a_pause_does_not_let_a_sleep_outlast_its_timeout(store, monkeypatch):
    flow = BroadcastFlow([Timeout(napping(2 * HOUR), HOUR), ask])
    paused = await pause_of(flow.call("Go?", store=store, run_id="r"))
    assert hours_until(paused.due) == 1
    move_clock(monkeypatch, days=1)
    with pytest.raises(TimeoutError):
        await flow.resume("r", store=store, answers={paused.questions[0].id: "yes"})
    assert (await flow.resume("r", store=store)).output == ["nap", "yes"]  # with new seconds


async def test_a_deadline_round_a_question_starts_afresh(store, monkeypatch):
    flow = Timeout(BroadcastFlow([napping(2 * HOUR), ask]), HOUR)
    paused = await pause_of(flow.call("Go?", store=store, run_id="r"))
    assert hours_until(paused.due) == 2
    move_clock(monkeypatch, days=1)
    result = await flow.resume("r", store=store, answers={paused.questions[0].id: "yes"})
    assert result.output == ["nap", "yes"]


def hours_until(due):
    return round((due.timestamp() - time.time()) / HOUR, 1)


async def sleeps_of(flow, store, monkeypatch, late=0, **options):
    """Supervise a run to its end, `late` hours after each pause is due. Return those pauses."""
    await flow.submit(1, store=store, run_id="r", **options)
    with anyio.fail_after(60):
        await supervise([flow], store=store, once=True)
        hours = []
        while (run := await store.run("r")).status == "paused":
            hours.append(hours_until(run.due))
            assert len(hours) < 9
            move_clock(monkeypatch, seconds=run.due.timestamp() - time.time() + late * HOUR)
            await flow.submit_resume("r", store=store)  # the database's clock has not moved
            await supervise([flow], store=store, once=True)
    return hours, await read_result("r", store=store)


def in_a_run_of_its_own(flow):
    return as_agent(lambda message: flow.call(message, run_id="inner"), name="outer")


TIMED = {
    "budget": lambda flow, seconds: (flow, {"budget": Budget(seconds=seconds)}),
    "timeout": lambda flow, seconds: (Timeout(flow, seconds), {}),
    "both": lambda flow, seconds: (Timeout(flow, 4 * HOUR), {"budget": Budget(seconds=seconds)}),
    "outer run": lambda flow, seconds: (Timeout(in_a_run_of_its_own(flow), seconds), {}),
}


@pytest.mark.either_loop
@pytest.mark.parametrize("late", [0, 24])
@pytest.mark.parametrize(("limit", "pauses"), [(2.5, [1, 1]), (1.5, [1, 0.5])])
@pytest.mark.parametrize("kind", TIMED)
async def test_sleeps_pause_under_a_deadline_and_count_towards_it(
    store, monkeypatch, kind, limit, pauses, late
):
    flow, options = TIMED[kind](SequentialFlow([napping(HOUR), Nap()]), limit * HOUR)
    hours, result = await sleeps_of(flow, store, monkeypatch, late, **options)
    assert hours == pauses
    assert isinstance(result.error, TimeoutError | BudgetExceeded) == (limit < 2)
    assert result.completed == (limit > 2)


async def test_a_loop_that_sleeps_through_its_seconds_returns_its_draft(store, monkeypatch):
    async def grow(number):
        await sleep(HOUR)
        return number + 1

    flow = CycleFlow([grow], cycles=9, budget=Budget(seconds=2.5 * HOUR))
    hours, result = await sleeps_of(flow, store, monkeypatch)
    assert (hours, result.output, type(result.stopped)) == ([1, 1, 0.5], 3, StoppedByBudget)


@pytest.mark.parametrize(("fan_out", "output"), [(Race, "early"), (BroadcastFlow, "late")])
async def test_a_late_resume_meets_a_deadline_in_its_turn(store, monkeypatch, fan_out, output):
    naps = fan_out([napping(3 * HOUR, "long"), napping(HOUR, "early")])
    flow = Fallback([Timeout(naps, 2 * HOUR), napping(0, "late")])
    assert (await sleeps_of(flow, store, monkeypatch, late=24))[1].output == output


async def test_a_sleep_under_a_scope_of_ones_own_keeps_its_task(store):
    async def bounded(_):
        with anyio.move_on_after(2 * HOUR):
            return await Timeout(napping(HOUR / 2), HOUR).call(1)

    async with BroadcastFlow([bounded, ask]).start("Go?", store=store, run_id="r"):
        await anyio.sleep(0.2)
        assert (await store.run("r")).status == "running"


async def test_sleeping_items_keep_their_places_in_a_map(store):
    started = []

    async def item(number):
        started.append(number)
        await sleep(HOUR)

    flow = MapFlow(item, concurrency=2)
    await flow.submit([1, 2, 3, 4], store=store, run_id="r")
    await supervise([flow], store=store, once=True)
    assert (sorted(started), (await store.run("r")).status) == ([1, 2], "paused")


async def test_a_failed_retry_waits_again_between_its_new_attempts(store):
    async def fail(_):
        raise ValueError("always")

    flow = Retry(fail, attempts=2, wait=0.2)
    for _ in range(2):
        began = time.monotonic()
        with pytest.raises(ValueError, match="always"):
            await flow.call(1, store=store, run_id="r")
        assert time.monotonic() - began >= 0.19


async def test_a_run_that_recorded_no_timers_does_not_wait_again(store, monkeypatch):
    class NapAndAsk(Flow):
        seconds = 0.01

        async def orchestrate(self, context, message):
            await context.sleep(self.seconds)
            return await context.step(self.parts[0], message)

    flow = NapAndAsk([ask])
    paused = await pause_of(flow.call("Go?", store=store, run_id="r"))
    sql(store.path, "DELETE FROM loopwright_entries WHERE key LIKE '%timer%'")
    monkeypatch.setattr(NapAndAsk, "seconds", HOUR)
    result = await flow.resume("r", store=store, answers={paused.questions[0].id: "yes"})
    assert result.output == "yes"


@pytest.mark.parametrize(
    ("wait", "says"),
    [
        (lambda: sleep(until=datetime(2030, 1, 1)), "no time zone"),
        (lambda: ask("Go?", expires=datetime(2030, 1, 1)), "no time zone"),
        (lambda: sleep(until="tomorrow"), "must be a datetime"),
        (lambda: sleep("60"), "number of seconds"),
        (lambda: sleep(float("nan")), "number of seconds"),
        (lambda: sleep(), "a length or a time"),
        (lambda: ask("Go?", default="no"), "Add expires="),
    ],
)
async def test_bad_times_are_refused(wait, says):
    with pytest.raises(ConfigError, match=says):
        await as_agent(lambda _: wait()).call(1, human=str)


async def decide(_):
    return await ask("Refund?", bool, expires=timedelta(days=1), default=None)


async def test_an_unanswered_question_gives_its_default_for_good(store, monkeypatch):
    async def confirm(decision):
        return [decision, await ask("Noted?")]

    flow = SequentialFlow([decide, confirm])
    first = await pause_of(flow.call(1, store=store, run_id="r"))
    (question,), (listed,) = first.questions, await store.questions()
    assert first.due == question.expires == listed.expires == (await store.run("r")).due

    move_clock(monkeypatch, days=1)
    with pytest.raises(AnswerError, match="expired"):
        await flow.resume("r", store=store, answers={question.id: True})
    second = await pause_of(flow.resume("r", store=store))
    assert second.due is None

    move_clock(monkeypatch, days=-1)
    with pytest.raises(AnswerError, match="expired"):
        await store.answer("r", {question.id: True})
    result = await flow.resume("r", store=store, answers={second.questions[0].id: "yes"})
    assert result.output == [None, "yes"]


async def test_an_answer_in_time_counts_however_late_the_resume(store, monkeypatch):
    flow = as_agent(decide)
    paused = await pause_of(flow.call(1, store=store, run_id="r"))
    await store.answer("r", {paused.questions[0].id: True})
    move_clock(monkeypatch, days=2)
    await supervise([flow], store=store, once=True)
    assert (await read_result("r", store=store)).output is True


async def test_a_question_to_a_human_expires_too():
    async def absent(_):
        await anyio.sleep_forever()

    with pytest.raises(QuestionExpired):
        await as_agent(lambda _: ask("Go?", expires=0.02)).call(1, human=absent)


async def test_an_approval_that_expires_is_a_denial(store, monkeypatch):
    paid = []

    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "paid"

    model = ScriptedModel([tool_call("pay", amount=5), "I could not pay."])
    agent = LLMAgent(model=model, tools=[pay], permissions=[ask_first("pay", expires=HOUR)])
    assert (await pause_of(agent.call("Pay", store=store, run_id="r"))).due is not None
    move_clock(monkeypatch, hours=1)
    await agent.resume("r", store=store)
    assert paid == []
    assert "Nobody approved this call in time" in model.requests[-1].messages[-1].text


async def test_a_step_does_what_lies_between_its_sleeps_only_once(store, monkeypatch):
    monkeypatch.setattr(timers, "SHORT_WAIT", 0)
    sent = []

    @as_agent
    async def remind(_):
        for number in (1, 2, 3):
            await sleep(0.05)
            sent.append(number)

    await remind.submit(None, store=store, run_id="r")
    while (await store.run("r")).status != "finished":
        await supervise([remind], store=store, once=True)
    assert sent == [1, 2, 3]

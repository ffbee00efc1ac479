"""A loop's history and score, revising the best draft, and stopping on a failure."""

import math
from dataclasses import replace

import anyio
import pytest

from loopwright import (
    Budget,
    ConfigError,
    CycleFlow,
    CycleRecord,
    Fallback,
    LLMAgent,
    Paused,
    Race,
    Result,
    Retry,
    StoppedByBudget,
    StoppedByError,
    Timeout,
    Usage,
    Verdict,
    as_agent,
    ask,
    current_cycle,
    partial_result,
    read_result,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.cycles import says, write

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]

PAID = Usage(input_tokens=10, requests=1, cost=0.1)


def scores(*values):
    return says(*(Verdict(False, f"note {n}", score) for n, score in enumerate(values, 1)))


async def paid(message):
    return Result(await write(message), usage=PAID)


def failing_in(number, step):
    async def fails(message):
        if current_cycle().number == number:
            raise OSError("the line is down")
        return await step(message)

    return fails


async def test_the_history_has_each_cycle_and_the_score_is_the_returned_drafts():
    seen = []

    async def looks(message):
        seen.append(current_cycle())
        return await paid(message)

    flow = CycleFlow([looks], observer=scores(2, 7, 5), cycles=3, returns="best")
    result = await Retry(flow).call("task")
    assert [replace(record, duration=0) for record in result.history] == [
        CycleRecord(n, f"draft {n}", f"note {n}", score, False, PAID, 0)
        for n, score in [(1, 2), (2, 7), (3, 5)]
    ]
    assert 0 < sum(record.duration for record in result.history) < result.duration
    assert (result.output, result.score) == ("draft 2", 7)
    assert [info.history for info in seen] == [result.history[:n] for n in range(3)]
    assert (await CycleFlow([write], observer=scores(2, 7, 5), cycles=3).call("")).score == 5


async def test_the_history_marks_the_accepted_draft_and_keeps_the_latest_hundred():
    result = await CycleFlow([paid], until="draft 250".__eq__, cycles=math.inf).call("")
    assert [record.number for record in result.history] == list(range(151, 251))
    assert [record.done for record in result.history] == [False] * 99 + [True]
    assert {record.usage for record in result.history} == {PAID}
    assert (await as_agent(str.upper).call("")).history == ()


async def test_a_draft_that_was_never_judged_has_no_score_or_feedback():
    async def judge(draft):
        return Result(await scores(4)(draft), usage=PAID)

    flow = CycleFlow([paid], observer=judge, cycles=3, budget=Budget(requests=3))
    result = await flow.call("")
    assert (result.output, result.score, result.stopped) == ("draft 2", None, StoppedByBudget())
    assert [(r.feedback, r.score) for r in result.history] == [("note 1", 4), (None, None)]
    assert [record.interrupted for record in result.history] == [False, True]


async def test_a_replay_has_the_same_history(tmp_path):
    @as_agent
    async def slow(message):
        await as_agent(paid).call(message)
        await anyio.sleep_forever()

    async def soon(message):
        await anyio.sleep(0.02)
        return await paid(message)

    steps = [Race([slow, soon]), Fallback([Timeout(slow, 0.02), paid])]
    flow = CycleFlow(steps, observer=scores(1, 2.5), cycles=2)
    async with SQLiteStore(tmp_path / "runs.db") as store:
        live = await flow.call("", store=store, run_id="a")
        again = await flow.resume("a", store=store)
        assert (await read_result("a", store=store)).score == 2.5
    assert [r.usage for r in again.history] == [r.usage for r in live.history]
    assert live.history[0].usage + live.history[1].usage == live.usage
    assert all(record.duration > 0.015 for record in again.history)


async def test_revising_the_best_drops_a_draft_that_scored_lower():
    given = []

    async def revise(message):
        given.append((message, current_cycle().draft, current_cycle().feedback))
        return await write(message)

    flow = CycleFlow([revise], observer=scores(5, 3, None, 5, 0), cycles=5, revise="best")
    await flow.hook(alter_message_after_cycle=str.upper).call("task")
    first, fourth = ("NOTE 1", "draft 1", "NOTE 1"), ("NOTE 4", "draft 4", "NOTE 4")
    assert given == [("task", None, None), first, first, first, fourth]


async def test_a_model_with_a_conversation_is_told_which_draft_to_revise():
    model = ScriptedModel(["good", "worse", "better"])
    flow = CycleFlow([LLMAgent(model=model)], observer=scores(5, 3, 6), cycles=3, revise="best")
    await flow.call("task")
    _, second, third = (request.messages[-1].text for request in model.requests)
    assert second == "note 1"
    assert third.endswith("<draft>\ngood\n</draft>\n\nnote 1")


async def test_revising_the_best_needs_scores():
    with pytest.raises(ConfigError, match='revise="best" needs an observer'):
        CycleFlow([write], revise="best")


@pytest.mark.parametrize(
    ("step", "observer", "output"),
    [(failing_in(2, write), scores(1), "draft 1"), (write, failing_in(2, scores(1)), "draft 2")],
)
async def test_a_failure_after_a_draft_stops_the_loop(tmp_path, step, observer, output):
    flow = CycleFlow([step], observer=observer, cycles=3, errors="stop")
    async with SQLiteStore(tmp_path / "runs.db") as store:
        results = [await flow.call("", store=store, run_id="a")]
        results += await flow.resume("a", store=store), await read_result("a", store=store)
    for result in results:
        assert (result.output, result.completed, result.error) == (output, False, None)
        assert result.stopped == StoppedByError(OSError("the line is down"))
        assert type(result.stopped.error) is OSError


async def test_stopping_on_failures_hides_no_first_failure_mistake_or_pause(tmp_path):
    with pytest.raises(OSError, match="down"):
        await CycleFlow([failing_in(1, write)], errors="stop").call("")
    with pytest.raises(ConfigError, match="Return Verdict") as caught:
        await CycleFlow([write], observer=says(True), errors="stop").call("")
    assert partial_result(caught.value).history[0].draft == "draft 1"
    async with SQLiteStore(tmp_path / "runs.db") as store:
        with pytest.raises(Paused):
            await CycleFlow([write], observer=ask, errors="stop").call("", store=store)


def test_a_stop_reason_shows_no_key():
    stopped = StoppedByError(OSError("Bearer sk-" + "a1" * 20))
    assert "a1a1" not in f"{stopped} {stopped!r}"


@pytest.mark.parametrize("score", [float("inf"), float("-inf")])
async def test_an_infinite_score_is_stored(tmp_path, score):
    verdicts = [Verdict(False, "No.", 1), Verdict(False, "No.", score)]
    flow = CycleFlow([lambda _: "draft"], observer=lambda _: verdicts.pop(0), cycles=2)
    async with SQLiteStore(tmp_path / "runs.db") as store:
        live = await flow.call("task", store=store, run_id="r")
        for result in (
            live,
            await flow.resume("r", store=store),
            await read_result("r", store=store),
        ):
            assert (result.score, [each.score for each in result.history]) == (score, [1, score])

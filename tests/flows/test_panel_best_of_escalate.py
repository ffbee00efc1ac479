"""Panel, BestOf, Escalate and ask_verdict."""

import math
import random
import re

import anyio
import pytest

from loopwright import (
    BestOf,
    Budget,
    BudgetExceeded,
    Check,
    ConfigError,
    CycleFlow,
    Escalate,
    Guard,
    LLMAgent,
    LoopwrightWarning,
    Memory,
    Panel,
    Paused,
    Result,
    StoppedByAbort,
    StoppedByBudget,
    StoppedByLimit,
    StoppedByVerdict,
    Usage,
    Verdict,
    as_agent,
    ask,
    ask_verdict,
    current_call,
    current_cycle,
    draw,
    partial_result,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.cycles import says, write

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]


def judge(reply, name="judge"):
    return as_agent(lambda _: reply, name=name, blocking=False)


@pytest.mark.parametrize(
    ("agree", "approvals", "done"),
    [
        ("all", 4, True),
        ("all", 3, False),
        ("majority", 3, True),
        ("majority", 2, False),
        ("any", 1, True),
        ("any", 0, False),
    ],
)
async def test_a_panel_counts_its_approvals(agree, approvals, done):
    panel = Panel([judge(n < approvals) for n in range(4)], agree=agree)
    verdict = (await panel.call("draft")).output
    assert (verdict.done, verdict.score) == (done, approvals / 4)


async def test_a_panel_joins_the_feedback_of_its_rejections():
    inner = Panel([judge(Verdict(False, "Shorter."), "length"), judge(Verdict(True, "Fine."), "a")])
    verdict = (await Panel([inner, judge(False, "has_date")]).call("draft")).output
    assert verdict.feedback == "Shorter.\nThe draft failed the check has_date."
    assert verdict.checks == (
        Check("length", False, "Shorter."),
        Check("a", True, "Fine."),
        Check("has_date", False),
    )


async def test_a_short_circuit_asks_no_further_and_ranks_drafts_by_how_far_they_came():
    scores = [None, -1e6, -2, 0, 0.5, 1, 7, 1e300]
    ladder = [[True] * n + [Verdict(False, "no", s)] for n in range(3) for s in scores]
    found = []
    for replies in [*ladder, [True] * 3]:
        judges = [*map(judge, replies), *[judge(True)] * (3 - len(replies))]
        result = await Panel(judges, short_circuit=True).call("draft")
        assert len(result.steps) == len(replies)
        found.append(result.output.score)
    assert found == sorted(set(found))


def number():
    return int(re.findall(r"candidate (\d+)", current_call().path)[-1])


def candidates(*outputs):
    async def candidate(_):
        for _ in range(random.randrange(4)):
            await anyio.lowlevel.checkpoint()
        if isinstance(output := outputs[number() - 1], Exception):
            raise output
        if output is ...:
            await anyio.sleep_forever()
        return output

    return candidate


async def test_the_highest_score_wins_and_the_first_of_equals():
    result = await BestOf(candidates("a", "bbb", OSError(), "ccc"), 4, judge=len).call("task")
    assert (result.output, result.score, result.completed) == ("bbb", 3, True)


async def test_an_approved_candidate_beats_any_rejected_one():
    verdicts = {"a": Verdict(False, "Dull.", 9), "b": Verdict(True), "c": Verdict(False, "", 1)}
    result = await BestOf(candidates(*"abc"), 3, judge=lambda x: verdicts[x]).call("task")
    assert (result.output, result.stopped, result.completed) == ("b", StoppedByVerdict(), True)
    result = await BestOf(candidates(*"ca"), 2, judge=lambda x: verdicts[x]).call("task")
    assert (result.output, result.feedback) == ("a", "Dull.")
    assert (result.stopped, result.completed) == (StoppedByLimit(2), False)


async def test_if_every_candidate_fails_the_first_failure_is_raised_as_itself():
    first = OSError("first")
    with pytest.raises(OSError, match="first") as caught:
        await BestOf(candidates(first, KeyError()), 2, judge=len).call("task")
    assert caught.value is first
    with pytest.raises(ValueError, match="'a'") as caught:
        await BestOf(candidates("a", "b"), 2, judge=lambda x: int(x)).call("task")
    assert partial_result(caught.value).output == "a"


async def test_only_the_winners_conversation_goes_on():
    model, memory = ScriptedModel(lambda _: "x" * (number() % 3) + "!"), Memory()
    flow = BestOf(LLMAgent(name="writer", model=model), 3, judge=len)
    await flow.call("one", memory=memory)
    await flow.call("two", memory=memory)
    assert [message.text for message in model.requests[-1].messages] == ["one", "xx!", "two"]


async def test_the_judge_sees_the_task_in_a_cycle_and_outside_one():
    tasks = []
    best = BestOf(write, 1, judge=lambda _: tasks.append(current_cycle().task) or 0)
    await best.call("alone")
    await CycleFlow([best], observer=says("more", "done"), cycles=2).call("looped")
    assert tasks == ["alone", "looped", "looped"]


async def test_an_abort_leaves_the_best_so_far():
    def watch(event):
        if event.type == "call_started" and event.label == "candidate 3":
            run.abort()

    flow = BestOf(candidates("bb", "a", ...), 3, judge=len, concurrency=1)
    async with flow.start("task", on_event=watch) as run:
        result = await run.result()
    assert (result.output, result.score, result.stopped) == ("bb", 2, StoppedByAbort())


async def test_a_spent_budget_leaves_the_best_so_far_and_ends_the_loop():
    async def paid(_):
        return Result("x" * number(), usage=Usage(requests=1))

    best = BestOf(paid, 5, judge=len, concurrency=1)
    for flow in (best, CycleFlow([best], cycles=1)):
        result = await flow.call("task", budget=Budget(requests=2))
        assert (result.output, result.stopped, result.completed) == ("xx", StoppedByBudget(), False)
    with pytest.raises(BudgetExceeded):
        await BestOf(candidates(...), 1, judge=len).call("task", budget=Budget(seconds=0.01))


async def test_a_deadline_leaves_the_best_so_far_in_a_replay_too(tmp_path):
    flow = BestOf(candidates("a", ..., "bb"), 3, judge=as_agent(len, blocking=False))
    async with SQLiteStore(tmp_path / "runs.db") as store:
        await as_agent(len).call("open the store", store=store)
        live = await flow.call("task", budget=Budget(seconds=0.5), store=store, run_id="a")
        for result in (live, await flow.resume("a", store=store)):
            assert (result.output, result.stopped) == ("bb", StoppedByBudget())


def named(name):
    return as_agent(lambda _: name, name=name, blocking=False)


@pytest.mark.parametrize(
    ("patience", "scores", "writers"),
    [
        (1, [1, 2, 2, 3, 0, 0, 0], "aaabbcc"),
        (2, [1, 1, 2, 0, 0, 0, 0, 0], "aaaaabbc"),
        (1, [None] * 5, "aabbc"),
    ],
)
async def test_escalate_moves_on_when_the_work_stalls(patience, scores, writers):
    step = Escalate(map(named, "abc"), patience=patience)
    observer = says(*(Verdict(False, "more", score) for score in scores))
    for steps in ([step], [BestOf(step, 2, judge=len)]):  # each call starts from the first again
        result = await CycleFlow(steps, observer=observer, cycles=len(scores)).call("task")
        assert "".join(record.draft for record in result.history) == writers


async def test_a_loop_that_gives_up_before_it_escalates_warns():
    with pytest.warns(LoopwrightWarning, match="patience above 1"):
        await CycleFlow([Escalate([write, write])], cycles=3, patience=1).call("task")


async def test_a_person_rejects_with_text_and_approves_with_none(tmp_path):
    flow = CycleFlow([write], observer=ask_verdict, cycles=5)
    async with SQLiteStore(tmp_path / "runs.db") as store:
        answers = {}
        for draft, answer in [("draft 1", "Not done. Stop shouting."), ("draft 2", " \n")]:
            with pytest.raises(Paused) as pause:
                await flow.call("task", store=store, run_id="a", answers=answers)
            [question] = pause.value.questions
            assert question.data == draft
            answers = {question.id: answer}
        result = await flow.resume("a", store=store, answers=answers)
    assert (result.output, result.completed) == ("draft 2", True)
    assert result.history[0].feedback == "Not done. Stop shouting."


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: BestOf(str, 0, judge=len), "n must be a whole number of 1 or more"),
        (lambda: BestOf(str, 2, judge=len, concurrency=0), "concurrency must be"),
        (lambda: BestOf(str, 2, judge=judge("8/10")), "returned a str. Return a number"),
        (lambda: BestOf(candidates(1, math.nan), 2, judge=abs), "returned NaN. Return a number"),
        (lambda: Panel([]), "at least one"),
        (lambda: Panel([bool], agree="most"), "agree must be one of"),
        (lambda: Panel([bool], agree="any", short_circuit=True), "Nest two panels"),
        (lambda: Panel([judge("Looks good")]), "returned a str. Return Verdict"),
        (lambda: Panel([judge(math.nan)]), "returned a float. Return Verdict"),
        (lambda: Escalate([str], patience=0), "patience must be"),
        (lambda: Escalate([str]), "must be a step of one"),
        (lambda: BestOf(Escalate([str]), 2, judge=len), "must be a step of one"),
    ],
)
async def test_a_mistake_names_its_fix(build, fix):
    with pytest.raises(ConfigError, match=fix):
        await build().call("task")


def test_the_kit_is_drawn():
    step = Escalate([BestOf(named("cheap"), 3, judge=named("pick")), named("strong")], patience=2)
    panel = Panel([named("check"), named("critic")], short_circuit=True)
    source = draw(CycleFlow([step], observer=panel, cycles=6))
    names = dict(re.findall(r'(n\d+)[\[{]+"(\w+)', source))
    arrows = re.findall(r'(n\d+) \S+>\|"(.*)"\| (n\d+)', source)
    assert {
        ("cheap", "each", "pick"),
        ("pick", "best, stalls", "strong"),
        ("strong", "draft", "check"),
        ("check", "passes", "critic"),
        ("critic", "feedback", "cheap"),
    } <= {(names[a], label, names[b]) for a, label, b in arrows}
    assert all(each in source for each in ("3 candidates", "patience 2", "until one rejects"))


async def test_escalate_beneath_a_guard_keeps_its_level_across_resumes(tmp_path):
    async def judge(draft):
        await ask("Go on?")
        return Verdict(False, "more", 0)

    step = Guard(Escalate(map(named, "abc")), output=[lambda draft: None])
    flow = CycleFlow([step], observer=judge, cycles=4)
    plain = await flow.call("task", human=lambda question: "yes")
    async with SQLiteStore(tmp_path / "runs.db") as store:
        answers = {}
        for _ in range(4):
            with pytest.raises(Paused) as pause:
                await flow.call("task", store=store, run_id="a", answers=answers)
            answers = {pause.value.questions[0].id: "yes"}
        result = await flow.resume("a", store=store, answers=answers)
    for each in (plain, result):
        assert [record.draft for record in each.history] == list("aabc")

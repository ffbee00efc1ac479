"""An observer beside `until`, a guard or a recorded ending."""

import pytest

from loopwright import (
    CycleFlow,
    Deny,
    Guard,
    Panel,
    StoppedByGuard,
    StoppedByUntil,
    Verdict,
)
from loopwright.stores import SQLiteStore

pytestmark = pytest.mark.anyio


async def critic(draft):
    return Verdict(False, f"{draft}!", score=len(draft))


async def write(text):
    return f"{text}."


def is_long(draft):
    return len(draft) > 3


async def test_until_cannot_accept_a_draft_that_a_verdict_rejected():
    result = await CycleFlow([write], observer=critic, until=is_long, cycles=3).call("x")
    assert (result.output, result.completed, result.rejected) == ("x.!.!.", False, True)


@pytest.mark.parametrize("approval", [Verdict(True), "Done."])
async def test_an_observer_cannot_accept_a_draft_that_until_rejected(approval):
    result = await CycleFlow([write], observer=lambda _: approval, until=is_long, cycles=3).call("")
    assert [record.done for record in result.history] == [False, True]
    assert result.output == "The draft does not meet the condition is_long.."


async def test_until_judges_the_work_that_an_inner_loop_rejected():
    inner = CycleFlow([write], observer=critic)
    result = await CycleFlow([inner], until=is_long, cycles=5).call("x")
    assert (result.output, result.completed) == ("x...", True)


async def test_a_finished_run_keeps_its_ending_under_rules_that_would_go_on(tmp_path):
    written = []

    async def logged(text):
        written.append(text)
        return await write(text)

    def flow(**options):
        return CycleFlow([logged], observer=lambda draft: "Not done yet", cycles=5, **options)

    async with SQLiteStore(tmp_path / "runs.db") as store:
        first = await flow(break_match="contains").call("x", store=store, run_id="run")
        again = await flow().resume("run", store=store)
    assert (again.output, again.completed, again.stopped) == ("x.", True, first.stopped)
    assert written == ["x"]


async def test_until_accepts_beside_an_observer_that_only_advises():
    flow = CycleFlow([write], observer=lambda draft: f"{draft}!", until=is_long, cycles=5)
    assert (await flow.call("x")).stopped == StoppedByUntil("is_long")


@pytest.mark.parametrize(
    ("reply", "options", "completed"),
    [
        ("Rejected: the launch is in May.", {}, False),
        ("Not done yet.", {}, False),
        ("**Done:** no", {}, False),
        ("The date is wrong.", {}, False),
        ("This isn't ready.", {}, False),
        ("The launch is in May.", {"break_signals": ["approved"]}, False),
        ("Approved.", {"break_signals": ["approved"]}, True),
        ("It could be shorter. Add an example.", {}, True),
        ("Avoid common mistakes. Add error handling.", {}, True),
        ("You could add a test for incorrect input.", {}, True),
        ("Add a title, because this one is wrong.", {}, False),
        ("Fix the error in the total.", {}, False),
        ("I found no errors.", {}, True),
        ("5 passed, 0 failed", {}, True),
        ('{"errors": 0}', {}, True),
        ("It is clear and error-free.", {}, True),
        ("0 warnings, 10 errors", {}, False),
        ("The date is wrong.", {"break_signals": ()}, True),
    ],
)
@pytest.mark.either_loop
async def test_a_text_that_objects_vetoes_until(reply, options, completed):
    flow = CycleFlow([write], observer=lambda _: reply, until=is_long, cycles=2, **options)
    result = await flow.call("June")
    assert (result.completed, result.rejected) == (completed, not completed)
    assert (result.cycles, result.feedback) == (1 if completed else 2, reply)


async def test_a_finished_run_fires_no_hook_for_a_draft_that_it_had_accepted(tmp_path):
    seen = []
    async with SQLiteStore(tmp_path / "runs.db") as store:
        for until in (None, is_long):
            flow = CycleFlow([write], observer=lambda _: Verdict(True), until=until, cycles=3)
            result = await flow.hook(after_cycle=seen.append).call("x", store=store, run_id="run")
            assert (result.output, result.completed, seen) == ("x.", True, [])


@pytest.mark.parametrize(("agree", "completed"), [("all", False), ("any", True)])
async def test_a_panel_says_whether_one_approval_is_enough(agree, completed):
    flow = CycleFlow([write], observer=Panel([is_long, critic], agree=agree), cycles=3)
    assert (await flow.call("x")).completed == completed


@pytest.mark.parametrize("stored", [False, True])
async def test_a_guard_that_stops_the_observer_ends_the_loop_with_its_draft(tmp_path, stored):
    observer = Guard(critic, input=[lambda draft: Deny("too long") if is_long(draft) else None])
    flow = CycleFlow([write], observer=observer, cycles=5)
    async with SQLiteStore(tmp_path / "runs.db") as store:
        for _ in range(2):
            result = await flow.call("x", **({"store": store, "run_id": "run"} if stored else {}))
            assert (result.output, result.completed) == ("x.!.", False)
            assert result.stopped == StoppedByGuard("too long")
            assert [(c.done, c.interrupted) for c in result.history] == [
                (False, False),
                (False, True),
            ]

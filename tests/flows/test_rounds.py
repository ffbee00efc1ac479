"""A loop of the user's own has all that `CycleFlow` has, through `rounds` and `judge`."""

import json
import math
from types import SimpleNamespace

import anyio
import pytest

from loopwright import (
    Budget,
    ConfigError,
    Critic,
    CycleFinished,
    CycleFlow,
    Deny,
    Escalate,
    Flow,
    Guard,
    ReplayError,
    Result,
    StoppedByBudget,
    StoppedByGuard,
    StoppedByLimit,
    StoppedByStall,
    StoppedByVerdict,
    Usage,
    Verdict,
    Writer,
    current_call,
    current_cycle,
    partial_result,
    read_result,
)
from loopwright.core.journal.history import state_from_json, state_to_json
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.cycles import findings, says, write

pytestmark = pytest.mark.anyio


class Debate(Flow):
    """A loop that says by hand how it ends."""

    async def orchestrate(self, context, message):
        *speakers, judge = self.parts
        for round in context.rounds("round", 3):
            for speaker in speakers:
                message = (await round.step(speaker, message)).output
            if (await round.judge(judge, message)).output.done:
                context.end(StoppedByVerdict(), completed=True)
                return message
        context.end(StoppedByLimit(3), completed=False)
        return message


class Refine(Flow):
    """A loop that leaves it to the rules."""

    def __init__(self, parts, limit=4, **settings):
        super().__init__(parts)
        self.limit = limit
        self.settings = settings

    async def orchestrate(self, context, message):
        writer, *judges = self.parts
        rounds = context.rounds("round", self.limit, **self.settings)
        for round in rounds:
            draft = (await round.step(writer, message)).output
            for judge in judges:
                await round.judge(judge, draft)
            if rounds.stop_reason():
                break
            message = rounds.feedback
        return rounds.finish()


def scores(*values):
    return says(*(Verdict(False, f"note {n}", score) for n, score in enumerate(values, 1)))


LOOPS = pytest.mark.parametrize("loop", [Debate, Refine])
NESTED = pytest.mark.parametrize("wrap", [lambda it: it, lambda it: CycleFlow([it], name="outer")])


@LOOPS
@NESTED
async def test_a_writer_and_a_critic_know_the_task_the_draft_and_the_feedback(loop, wrap):
    writing = ScriptedModel(["One.", "Two."])
    judging = ScriptedModel([findings(False), findings(True)])
    flow = loop([Writer(model=writing), Critic(model=judging, criteria=["It is short."])])
    result = await wrap(flow).call("Write on tides")
    assert (result.output, result.completed) == ("Two.", True)
    revision = writing.requests[1].messages[-1].text
    assert revision.startswith("<task>\nWrite on tides\n</task>\n\n<draft>\nOne.\n</draft>")
    assert "Fix 1." in revision
    assert "<message>" not in revision
    assert all("<task>\nWrite on tides" in each.messages[-1].text for each in judging.requests)


@LOOPS
async def test_it_has_a_history_and_events_live_replayed_and_read(loop, empty_store_file):
    def paid(_):
        return Result(f"draft {current_cycle().number}", usage=Usage(requests=1))

    flow = loop([paid, says(Verdict(False, "more", 1), Verdict(True, "good", 2))])
    events = []
    async with SQLiteStore(empty_store_file) as store:
        live = await flow.call("task", store=store, run_id="a", on_event=events.append)
        results = [live, await flow.resume("a", store=store), await read_result("a", store=store)]
    for result in results:
        assert (result.cycles, result.score, result.feedback) == (2, 2, "good")
        assert [(r.draft, r.feedback, r.done, r.usage.requests) for r in result.history] == [
            ("draft 1", "more", False, 1),
            ("draft 2", "good", True, 1),
        ]
    assert [each.score for each in events if isinstance(each, CycleFinished)] == [1, 2]


@LOOPS
async def test_escalate_moves_on_when_it_stalls(loop):
    step = Escalate([lambda _: "cheap", lambda _: "strong"])
    result = await loop([step, lambda draft: Verdict(draft == "strong")]).call("task")
    assert [record.draft for record in result.history] == ["cheap", "cheap", "strong"]


@LOOPS
@pytest.mark.parametrize(("guarded", "output"), [(0, "draft 1"), (1, "draft 2")])
async def test_a_denial_ends_it_with_its_last_draft(loop, guarded, output):
    parts = [write, scores(1, 2, 3)]
    check = [lambda _: Deny("no") if current_cycle().number == 2 else None]
    parts[guarded] = Guard(parts[guarded], output=check)
    result = await loop(parts).call("task")
    assert (result.output, result.stopped, result.completed) == (
        output,
        StoppedByGuard("no"),
        False,
    )


@LOOPS
async def test_its_rejected_draft_goes_no_further(loop):
    sent = []
    result = await (loop([write, scores(1, 2, 3, 4)]) >> sent.append).call("task")
    assert (result.completed, result.rejected, sent) == (False, True, [])


async def test_a_rejected_draft_is_not_completed_because_the_flow_forgot_to_say_so():
    class Careless(Flow):
        async def orchestrate(self, context, message):
            for round in context.rounds("round", 2):
                draft = (await round.step(self.parts[0], message)).output
                await round.judge(self.parts[1], draft)
            return draft

    assert not (await Careless([write, lambda _: False]).call("task")).completed


async def test_the_rules_stop_it_and_choose_its_draft():
    given = []

    async def revise(message):
        given.append((message, current_cycle().draft))
        return await write(message)

    flow = Refine([revise, scores(5, 3, 4)], patience=2, revise="best", returns="best")
    result = await flow.call("task")
    assert (result.output, result.score, result.stopped) == ("draft 1", 5, StoppedByStall())
    assert given == [("task", None), ("note 1", "draft 1"), ("note 1", "draft 1")]


async def test_a_failure_leaves_the_draft_that_the_rules_choose():
    with pytest.raises(IndexError) as caught:
        await Refine([write, scores(5, 3)], returns="best").call("task")
    result = partial_result(caught.value)
    assert (result.output, result.score, result.history[-1].interrupted) == ("draft 1", 5, True)


async def test_of_several_judges_all_must_accept():
    first = says(Verdict(False, "a"), Verdict(False, "b"), Verdict(True), Verdict(True))
    second = says(Verdict(False, "c"), Verdict(True, "fine"), Verdict(False, "d"), True)
    result = await Refine([write, first, second]).call("task")
    assert [record.feedback for record in result.history] == ["a\n\nc", "b", "d", ""]
    assert (result.output, result.completed) == ("draft 4", True)


async def test_an_inner_loop_that_spends_the_budget_stops_it():
    def paid(_):
        return Result("draft", usage=Usage(requests=1))

    flow = Refine([CycleFlow([paid], cycles=3), lambda _: False])
    result = await flow.call("task", budget=Budget(requests=1))
    assert (result.output, result.cycles, result.stopped) == ("draft", 1, StoppedByBudget())


async def test_loops_in_branches_each_have_their_own_task_and_drafts():
    class Each(Flow):
        async def orchestrate(self, context, items):
            async def job(branch, item):
                for round in branch.rounds("round", 2):
                    draft = (await round.step(self.parts[0], item)).output
                    await round.judge(self.parts[1], draft)
                return draft

            return await context.parallel(items, job)

    async def extend(_):
        await anyio.lowlevel.checkpoint()
        return f"{current_cycle().draft or ''}{current_cycle().task}"

    result = await Each([extend, lambda _: "more"]).call(["a", "b"])
    assert (result.output, result.history) == (["aa", "bb"], ())


async def test_rounds_with_no_judge_ask_for_no_revision():
    class InTurn(Flow):
        async def orchestrate(self, context, items):
            pairs = zip(context.rounds("item"), items, strict=False)
            return [(await round.step(self.parts[0], item)).output for round, item in pairs]

    model = ScriptedModel(["One.", "Two."])
    result = await InTurn([Writer(model=model)]).call(["a", "b"])
    assert [request.messages[-1].text for request in model.requests] == ["a", "b"]
    assert (result.history, result.cycles) == ((), 0)


async def test_rounds_of_judges_do_not_hide_the_loop_round_them():
    class Jury(Flow):
        async def orchestrate(self, context, draft):
            for round in context.rounds("juror", 2):
                verdict = (await round.judge(self.parts[0], draft)).output
            return verdict

    seen = []

    def juror(_):
        seen.append((current_cycle().task, current_cycle().number))
        return Verdict(False)

    await CycleFlow([write], observer=Jury([juror]), cycles=2).call("task")
    assert seen == [("task", 1), ("task", 1), ("task", 2), ("task", 2)]


async def test_a_step_after_the_loop_is_outside_it():
    class ThenSend(Flow):
        async def orchestrate(self, context, message):
            for round in context.rounds("round", 3):
                await round.judge(len, (await round.step(self.parts[0], message)).output)
                break
            return await context.step(self.parts[1], message)

    result = await ThenSend([write, lambda _: current_call().shared(object)]).call("task")
    assert (result.output, result.cycles, result.history[0].draft) == ([], 1, "draft 1")


async def test_drafts_that_the_flow_withholds_reach_no_history_and_no_event():
    class Discreet(Flow):
        async def orchestrate(self, context, message):
            for round in context.rounds("round", 2):
                with round.withhold():
                    await round.judge(len, (await round.step(self.parts[0], message)).output)
            return "checked"

    events = []
    result = await Discreet([write]).call("task", on_event=events.append)
    assert (result.output, result.history, result.feedback) == ("checked", (), None)
    assert "draft 1" not in repr(events)


async def test_a_draft_is_recorded_only_in_a_round():
    class Lost(Flow):
        async def orchestrate(self, context, message):
            context.rounds("round").record(message)

    with pytest.raises(ConfigError, match="outside a round"):
        await Lost().call("task")


async def test_the_rules_remember_cycles_that_the_history_has_dropped():
    def judge(_):
        return Verdict(False, "more", 9 if current_cycle().number == 3 else 1)

    flow = Refine([write, judge], math.inf, patience=400, returns="best")
    result = await flow.call("task")
    assert (result.output, result.cycles, result.stopped) == ("draft 3", 403, StoppedByStall())
    result = await CycleFlow([write], observer=judge, cycles=400, returns="best").call("task")
    assert (result.output, result.history[0].number) == ("draft 3", 301)


async def test_a_loop_goes_on_from_its_stored_state_as_if_it_had_never_stopped():
    saved = {}

    class Saving(Flow):
        async def orchestrate(self, context, start):
            rounds = context.rounds("round", 6, task="task", patience=4, revise="best")
            if start:
                rounds.restore(state_from_json(json.loads(saved[start])))
            for round in rounds:
                draft = (await round.step(self.parts[0], rounds.feedback)).output
                await round.judge(self.parts[1], draft)
                saved[round.number] = json.dumps(state_to_json(rounds.state))
                if rounds.stop_reason():
                    break
            return rounds.finish()

    def writer(name):
        return lambda feedback: (
            f"{name}: {current_cycle().task}, {current_cycle().draft}, {feedback}"
        )

    flow = Saving([Escalate([writer("cheap"), writer("strong")]), scores(5, 3, 4, 2, 1, 0)])
    whole = await flow.call(0)
    assert (whole.output[:6], whole.stopped) == ("strong", StoppedByStall())
    for start in (1, 2, 4):
        rest = await flow.call(start)
        assert (rest.output, rest.stopped) == (whole.output, whole.stopped)
        assert [r.draft for r in rest.history] == [r.draft for r in whole.history]
        assert len(rest.steps) == 2 * (5 - start)


@pytest.mark.parametrize(("cycles", "unread"), [(2, []), (1, ["It costs $12."])])
async def test_a_message_that_waits_when_a_draft_is_accepted_gets_a_cycle(cycles, unread):
    async def quote(message):
        if current_cycle().number == 1:
            run.send("It costs $12.")
        return message

    flow = CycleFlow([quote], observer=lambda _: "Done.", cycles=cycles)
    async with flow.start("It costs $10.") as run:
        result = await run.result()
    assert result.output == ("It costs $10." if unread else "It costs $12.")
    assert (result.completed, result.unread) == (True, unread)


@pytest.mark.parametrize("order", [1, -1])
async def test_an_approval_does_not_hide_the_score_of_a_judge_that_rejected(order):
    class Judged(Flow):
        async def orchestrate(self, context, message):
            rounds = context.rounds("round", 3, returns="best")
            for round in rounds:
                for judge in self.parts:
                    await round.judge(judge, round.number)
            return rounds.finish()

    judges = [lambda draft: Verdict(False, "Less.", -draft), lambda draft: Verdict(True, score=1)]
    result = await Judged(judges[::order]).call("")
    assert (result.output, result.score) == (1, -1)


class Publishing(Flow):
    """A loop that is run by the rules, and then a step that is given its draft."""

    def __init__(self, parts, *, finishes=False, returns="steps", keep_going=False):
        super().__init__(parts)
        self.finishes = finishes
        self.returns = returns
        self.keep_going = keep_going

    async def orchestrate(self, context, message):
        writer, *judges, publish = self.parts
        rounds = context.rounds("round", 2, returns=self.returns)
        for round in rounds:
            draft = (await round.step(writer, message)).output
            for judge in judges:
                await round.judge(judge, draft, keep_going=self.keep_going)
            if rounds.stop_reason():
                break
        if self.finishes:
            draft = rounds.finish()
        return await context.step(publish, f"Subject: {draft}")


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    ("options", "draft"),
    [
        ({}, "draft 2"),
        ({"finishes": True}, "draft 2"),
        ({"finishes": True, "returns": "best"}, "draft 1"),
    ],
)
async def test_no_step_after_the_loop_is_given_its_rejected_draft(
    empty_store_file, options, draft, is_stored
):
    sent = []
    judge = says(Verdict(False, "Rude.", 2), Verdict(False, "Ruder.", 1))
    flow = Publishing([write, judge, sent.append], **options)
    async with SQLiteStore(empty_store_file) as store:
        result = await flow.call("", **{"store": store, "run_id": "run"} if is_stored else {})
        if is_stored:
            result = await flow.resume("run", store=store)
    assert sent == []
    assert (result.output, result.completed, result.rejected) == (draft, False, True)
    assert (result.stopped, result.cycles) == (StoppedByLimit(2), 2)


@pytest.mark.parametrize(
    ("last", "keep_going"), [(Verdict(True), False), (Verdict(False, "Rude."), True)]
)
async def test_a_step_after_the_loop_is_given_a_draft_that_may_go_on(last, keep_going):
    sent = []
    judge = says(Verdict(False, "Rude."), last)
    await Publishing([write, judge, sent.append], keep_going=keep_going).call("")
    assert sent == ["Subject: draft 2"]


@pytest.mark.parametrize("reply", [{"done": False}, [Verdict(False)], {"legal": Verdict(False)}])
async def test_the_rules_refuse_a_reply_that_only_looks_like_a_verdict(reply):
    flow = Publishing([write, says(reply), says(Verdict(True)), str])
    with pytest.raises(ConfigError, match="looks like a verdict"):
        await flow.call("")


async def test_a_resume_refuses_such_a_reply_again(empty_store_file):
    flow = Publishing([write, says(Verdict(True)), says({"done": False}), str])
    async with SQLiteStore(empty_store_file) as store:
        with pytest.raises(ConfigError, match="looks like a verdict"):
            await flow.call("", store=store, run_id="run")
        with pytest.raises(ConfigError, match="looks like a verdict"):
            await flow.resume("run", store=store)


async def test_a_draft_is_held_back_also_by_a_loop_that_finishes_inside_a_round():
    class Hasty(Flow):
        async def orchestrate(self, context, message):
            rounds = context.rounds("round", 1)
            round = next(rounds)
            await round.judge(lambda draft: False, "rude")
            return await round.step(sent.append, rounds.finish())

    sent = []
    result = await Hasty().call("")
    assert (sent, result.output, result.rejected) == ([], "rude", True)


async def test_a_loop_that_reads_such_a_reply_itself_may_have_one():
    judge = says(SimpleNamespace(done=False), SimpleNamespace(done=True))
    result = await Debate([write, judge]).call("")
    assert (result.output, result.completed) == ("draft 2", True)


async def test_a_finished_loop_may_not_end_sooner_on_a_resume(empty_store_file):
    class Refine(Flow):
        limit = 3

        async def orchestrate(self, context, message):
            rounds = context.rounds("round", self.limit)
            for round in rounds:
                await round.judge(self.parts[1], (await round.step(self.parts[0], "")).output)
            return rounds.finish()

    flow = Refine([write, says(False, False, True)])
    async with SQLiteStore(empty_store_file) as store:
        await flow.call("", store=store, run_id="run")
        flow.limit = 2
        with pytest.raises(ReplayError, match="finished after 3 cycles in this run"):
            await flow.resume("run", store=store)
        assert (await read_result("run", store=store)).output == "draft 3"
        flow.limit = 3
        assert (await flow.resume("run", store=store)).output == "draft 3"


async def test_advice_does_not_make_good_what_an_inner_loop_rejected():
    sent = []
    inner = CycleFlow([write], observer=lambda draft: Verdict(False, "Rude."))
    outer = CycleFlow([inner], observer=lambda draft: "It could be shorter.")
    result = await (outer >> sent.append).call("")
    assert (sent, result.output, result.rejected) == ([], "draft 1", True)

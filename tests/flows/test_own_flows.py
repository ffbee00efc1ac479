"""Combinators as a user would write them on `Flow`: plain, watched, stored and interrupted."""

import random
from collections import Counter

import anyio
import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    ConfigError,
    Flow,
    LLMAgent,
    Memory,
    Paused,
    ReplayError,
    Result,
    Usage,
    as_agent,
    ask,
    current_call,
    read_result,
    report,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, check_flow

pytestmark = pytest.mark.anyio


class Vote(Flow):
    async def orchestrate(self, context, message):
        async def vote(branch, voter):
            return (await branch.step(voter, message)).output

        votes = await context.parallel(self.parts, vote, errors="collect")
        if not (valid := [vote for vote in votes if not isinstance(vote, Exception)]):
            raise RuntimeError("Nobody voted.") from votes[0]
        return Counter(valid).most_common(1)[0][0]


class Tournament(Flow):
    async def orchestrate(self, context, entries):
        async def play(match, pair):
            return pair[(await match.judge(self.parts[0], pair)).output]

        for stage in context.rounds("stage"):
            pairs = [entries[at : at + 2] for at in range(0, len(entries), 2)]
            entries = await stage.parallel(pairs, play, label="match")
            if len(entries) == 1:
                break
        return entries[0]


class HedgedRetry(Flow):
    async def orchestrate(self, context, message):
        def hedge(branch, _):
            return branch.step(self.parts[0], message)

        for wave in context.rounds("wave", 2):
            try:
                return (await wave.race(range(2), hedge, stagger=0.05)).output
            except Exception as error:
                if wave.number == 2 or not wave.catches(error):
                    raise
                await wave.sleep(0.001)
        raise AssertionError


class DeadlinesInBranches(Flow):
    async def orchestrate(self, context, message):
        async def job(branch, item):
            try:
                return (await branch.step(self.parts[0], item, timeout=5)).output
            except TimeoutError:
                return (await branch.step(self.parts[1], item)).output

        return await context.parallel(message, job)


class AttemptsInBranches(Flow):
    async def orchestrate(self, context, message):
        async def job(branch, item):
            try:
                return (await branch.attempt(self.parts[0], item)).output
            except Exception as error:
                if not branch.catches(error):
                    raise
            return (await branch.attempt(self.parts[0], item)).output

        return await context.parallel(message, job)


class Grid(Flow):
    async def orchestrate(self, context, rows):
        async def cell(branch, value):
            return (await branch.step(self.parts[0], value)).output

        def row(branch, values):
            return branch.parallel(values, cell, label="cell", concurrency=1)

        return await context.parallel(rows, row, label="row", concurrency=1)


class RandomRouter(Flow):
    async def orchestrate(self, context, message):
        part = await context.choose(lambda: random.choice(self.parts))
        ticket = await context.choose(random.random)
        return await context.step(part, f"{message} {ticket}")


class MapReduce(Flow):
    async def orchestrate(self, context, items):
        mapper, reducer = self.parts
        results = await context.parallel(items, lambda branch, item: branch.step(mapper, item))
        return await context.step(reducer, [result.output for result in results])


class TwoLoops(Flow):
    async def orchestrate(self, context, message):
        for label, part in zip(["draft", "polish"], self.parts, strict=True):
            for each in context.rounds(label, 2):
                message = (await each.step(part, message)).output
        return message


class Limiter(Flow):
    async def orchestrate(self, context, items):
        places = anyio.Semaphore(1)

        async def job(branch, item):
            async with branch.holding(places):
                return (await branch.step(self.parts[0], item)).output

        return await context.parallel(items, job)


def longer(pair):
    return int(len(pair[1]) > len(pair[0]))


def shout(text):
    return text[:3].upper()


def bang(text):
    return f"{text}!"


# How to build each from `part`, its message, its output, and the paths of its steps in order.
FLOWS = {
    "vote": (
        lambda part: Vote([part(bang), part(shout), part(shout)]),
        *("yes", "YES", ["branch 1/bang", "branch 2/shout", "branch 3/shout"]),
    ),
    "tournament": (
        lambda part: Tournament([part(longer)]),
        ["a", "ccc", "bb", "d"],
        "ccc",
        ["stage 1/match 1/longer", "stage 1/match 2/longer", "stage 2/match 1/longer"],
    ),
    "hedge": (lambda part: HedgedRetry([part(bang)]), "a", "a!", ["wave 1/branch 1/bang"]),
    "deadlines": (
        lambda part: DeadlinesInBranches([part(bang), part(shout)]),
        *(["a", "b"], ["a!", "b!"], ["branch 1/bang", "branch 2/bang"]),
    ),
    "attempts": (
        lambda part: AttemptsInBranches([part(bang)]),
        *(["a", "a"], ["a!", "a!"], ["branch 1/attempt 1/bang", "branch 2/attempt 1/bang"]),
    ),
    "grid": (
        lambda part: Grid([part(bang)]),
        [["a", "b"], ["c"]],
        [["a!", "b!"], ["c!"]],
        ["row 1/cell 1/bang", "row 1/cell 2/bang", "row 2/cell 1/bang"],
    ),
    "router": (lambda part: RandomRouter([part(shout), part(shout)]), "yes", "YES", ["shout"]),
    "map-reduce": (
        lambda part: MapReduce([part(bang), part(len)]),
        *(["a", "b"], 2, ["branch 1/bang", "branch 2/bang", "len"]),
    ),
    "two loops": (
        lambda part: TwoLoops([part(shout), part(bang)]),
        *("a", "A!!", ["draft 1/shout", "draft 2/shout", "polish 1/bang", "polish 2/bang"]),
    ),
    "limiter": (
        lambda part: Limiter([part(bang)]),
        *(["a"], ["a!"], ["branch 1/bang"]),
    ),
}


@pytest.fixture
def store(empty_store_file):
    store = SQLiteStore(empty_store_file)
    yield store
    store.close()


@pytest.mark.parametrize("name", FLOWS)
def test_they_keep_every_promise(name, anyio_backend):
    build, message, *_ = FLOWS[name]
    check_flow(build, ["a", "b"] if name == "limiter" else message, backend=anyio_backend)


@pytest.mark.parametrize("name", FLOWS)
async def test_plain_watched_and_stored_runs_agree(name, store, tmp_path):
    build, message, output, paths = FLOWS[name]
    flow, events = build(lambda function: as_agent(function, blocking=False)), []
    results = [
        await flow.call(message),
        await flow.call(message, on_event=events.append),
        await flow.call(message, store=store, run_id="r"),
        await flow.resume("r", store=store),
        await read_result("r", store=store),
    ]
    for result in results:
        assert (result.output, result.completed) == (output, True)
        assert [step.name for step in result.steps] == [path.split("/")[-1] for path in paths]
    assert {event.path for event in events} == {flow.name, *(f"{flow.name}/{p}" for p in paths)}
    report(results[-1], tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text(encoding="utf-8")
    assert all(path.rpartition("/")[0] in page for path in paths)


@pytest.mark.parametrize(
    ("kind", "message", "output"),
    [
        (Grid, [["a", "b"], ["c", "d"]], [["A", "B"], ["C", "D"]]),
        (Limiter, ["a", "b", "c", "d"], ["A", "B", "C", "D"]),
    ],
)
async def test_one_pause_brings_the_questions_of_all_branches(kind, message, output, store):
    with anyio.fail_after(10), pytest.raises(Paused) as paused:
        await kind([ask]).call(message, store=store, run_id="r")
    assert [question.text for question in paused.value.questions] == ["a", "b", "c", "d"]
    answers = {question.id: question.text.upper() for question in paused.value.questions}
    assert (await kind([ask]).resume("r", store=store, answers=answers)).output == output


async def test_each_agent_of_a_series_of_attempts_keeps_a_key_of_its_own():
    keys = []

    class Alternate(Flow):
        async def orchestrate(self, context, message):
            for part in self.parts * 2:
                with pytest.raises(OSError):
                    await context.attempt(part, message)

    async def fail(message):
        keys.append(current_call().key)
        raise OSError

    await Alternate([fail, fail]).call("x")
    assert keys[:2] == keys[2:]
    assert keys[0] != keys[1]


def test_attempts_in_separate_rounds_are_pointed_out():
    class RetryInRounds(Flow):
        async def orchestrate(self, context, message):
            for each in context.rounds("try", 2):
                try:
                    return await each.attempt(self.parts[0], message)
                except Exception as error:
                    if each.number == 2 or not each.catches(error):
                        raise
            raise AssertionError

    with pytest.raises(AssertionError, match="on one context"):
        check_flow(lambda part: RetryInRounds([part()]))


async def test_a_collected_budget_leaves_the_flow_unfinished_even_if_it_returns_a_result():
    class First(Flow):
        async def orchestrate(self, context, message):
            def job(branch, _):
                return branch.step(self.parts[0], message)

            first, second = await context.parallel("ab", job, errors="collect", concurrency=1)
            assert isinstance(second, BudgetExceeded)
            return first

    flow = First([lambda message: Result(message, usage=Usage(requests=1))])
    result = await flow.call("x", budget=Budget(requests=1))
    assert (result.output, result.completed) == ("x", False)


async def test_a_long_loop_is_not_completed_by_forgetting_its_unfinished_step():
    class Count(Flow):
        async def orchestrate(self, context, message):
            for each in context.rounds("round", 1500):
                await each.step(self.parts[0], each.number)

    async def cut_short_at_first(number):
        result = Result(number)
        result.completed = number > 1
        return result

    result = await Count([cut_short_at_first]).call(None)
    assert all(step.completed for step in result.steps)
    assert not result.completed


async def test_the_chosen_branch_keeps_its_conversation():
    class Second(Flow):
        async def orchestrate(self, context, messages):
            def job(branch, message):
                return branch.step(self.parts[0], message)

            return (await context.parallel(messages, job, keep_conversation=lambda _: 1))[1]

    memory, agent = Memory(), LLMAgent(name="writer", model=ScriptedModel(lambda _: "ok"))
    await Second([agent]).call(["a", "b", "c"], memory=memory)
    assert [message.text for message in memory["writer"]] == ["b", "ok"]


async def test_a_resume_without_the_chosen_part_is_refused(store):
    class Last(Flow):
        async def orchestrate(self, context, message):
            return await context.step(await context.choose(lambda: self.parts[-1]), message)

    await Last([bang, shout]).call("a", store=store, run_id="r")
    assert (await Last([bang, shout, len]).resume("r", store=store)).output == "A"
    with pytest.raises(ReplayError, match="no longer has the part"):
        await Last([bang]).resume("r", store=store)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda context: context.step(bang, "a"),
        lambda context: context.step(bang, "a", timeout=1),
        lambda context: context.choose(random.random),
        lambda context: context.race("a", lambda branch, item: branch.step(bang, item)),
    ],
)
async def test_a_job_that_uses_an_outer_context_is_refused(misuse):
    class Confused(Flow):
        async def orchestrate(self, context, message):
            for each in context.rounds("round", 1):
                await each.parallel("ab", lambda branch, item: misuse(context), concurrency=1)

    with pytest.raises(ConfigError, match="the context that the job is given"):
        await Confused([bang]).call("a")


async def test_unfinished_work_of_a_cancelled_branch_counts_in_no_run(store):
    has_begun = anyio.Event()

    async def half(message):
        result = Result(message)
        result.completed = False
        return result

    async def fail(_):
        await has_begun.wait()
        raise ValueError("no good")

    async def job(branch, agent):
        await branch.step(agent, "a")
        has_begun.set()
        await anyio.sleep_forever()

    class Recovering(Flow):
        async def orchestrate(self, context, message):
            with pytest.raises(ValueError):
                await context.parallel(self.parts[:2], job)
            return (await context.step(self.parts[2], message)).output

    for _ in range(2):
        result = await Recovering([half, fail, shout]).call("a", store=store, run_id="r")
        assert (result.output, result.completed) == ("A", True)

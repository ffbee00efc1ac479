"""A run reads the same live and from a store, and a user's flow is shown as ours are."""

import io
import subprocess

import pytest

from loopwright import (
    BestOf,
    BranchFlow,
    CycleFlow,
    Flow,
    LLMAgent,
    MapFlow,
    Paused,
    Progress,
    Result,
    Retry,
    Role,
    SequentialFlow,
    Shape,
    StoppedByAbort,
    StoppedByVerdict,
    Usage,
    Verdict,
    as_agent,
    ask,
    current_call,
    read_result,
    report,
)
from loopwright.stores import SQLiteStore, read_run
from loopwright.testing import ScriptedModel
from tests.support.fork_server import PYTHON
from tests.support.viewed import named, refine

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as opened:
        yield opened


async def grow(text):
    return Result(text + "!", usage=Usage(requests=1, cost=1.0))


async def loud_enough(text):
    return Verdict(text.count("!") >= 3, text, score=text.count("!"))


async def numbered(_):
    return "x" * int(current_call().path.split("/")[-2].split()[-1])


class Debate(Flow):
    """Declares nothing about itself, and runs a step before its rounds."""

    async def orchestrate(self, context, message):
        prepare, writer, judge = self.parts
        draft = (await context.step(prepare, message)).output
        for each in context.rounds("round", 5):
            draft = (await each.step(writer, draft)).output
            if (await each.judge(judge, draft)).output.done:
                context.end(StoppedByVerdict(), completed=True)
                break
        return draft


class Cheapest(Flow):
    """A contest in which the lowest number wins."""

    async def orchestrate(self, context, message):
        async def bid(branch, _):
            work = await branch.step(self.parts[0], message)
            return (await branch.judge(self.parts[1], work.output)).output, work.output

        return min(await context.parallel(range(3), bid, label="bid"))[1]


def debate(judge=loud_enough):
    return Debate([named("prepare"), grow, judge])


def described(result):
    return [
        {
            "path": path,
            "facts": (call.shape, call.role, call.interrupted, call.completed, call.model),
            "ending": (call.usage, call.stopped, call.cycles, call.score),
            "output": call.output,
            "source": call.source and (call.source.label, call.source.name),
            "drafts": [(each.number, each.writer.output, each.judgement) for each in call.drafts],
            "history": [(c.number, c.draft, c.feedback, c.score, c.done) for c in call.history],
        }
        for path, call in result.walk()
    ]


FLOWS = {
    "loop": refine,
    "best of a loop": lambda: Retry(refine(returns="best")),
    "contest": lambda: BestOf(numbered, 4, judge=SequentialFlow([len, lambda n: -abs(n - 2)])),
    "equal candidates": lambda: BestOf(named("same"), 3, judge=len),
    "own contest": lambda: Cheapest([numbered, len]),
    "own loop": debate,
    "branch": lambda: BranchFlow(lambda _: "a", {"a": grow, "b": len}),
    "map": lambda: as_agent(list) >> MapFlow(grow) >> len,
    "model": lambda: LLMAgent(model=ScriptedModel(["Hi"], name="small")) >> grow,
}


@pytest.mark.parametrize("name", FLOWS)
async def test_a_stored_run_reads_as_the_live_one(name, store):
    live = await FLOWS[name]().call("go", store=store, run_id="job")
    stored = await read_result("job", store=store)
    assert described(stored) == described(live)
    assert described((await read_run("job", store=store)).result) == described(live)
    assert stored.started == pytest.approx(live.started, abs=0.5)

    brief = (await read_run("job", store=store, steps=False)).result
    assert brief.steps == []
    for part in ("facts", "ending", "output", "history"):
        assert described(brief)[0][part] == described(live)[0][part]


async def test_a_flow_of_your_own_has_the_shape_of_what_it_does():
    loop = await debate().call("go")
    assert loop.shape is Shape.LOOP
    assert [step.role for step in loop.steps[:3]] == [Role.WORK, Role.WORK, Role.JUDGE]
    assert [draft.writer.output for draft in loop.drafts] == ["go!", "go!!", "go!!!"]
    assert loop.source is loop.drafts[-1].writer
    contest = await Cheapest([numbered, len]).call("go")
    assert (contest.shape, contest.source.label) == (Shape.CONTEST, "bid 1")


async def test_flows_of_your_own_are_shown_as_ours_are():
    log = io.StringIO()
    page = report(await debate().call("go", on_event=Progress(log)))
    assert "Cycles of Debate" in page
    assert "The score rose from 1 to 3 in cycle 3" in page
    assert log.getvalue().count("Debate: task: go") == 1

    page = report(await Cheapest([numbered, len]).call("go", on_event=Progress(log)))
    assert page.index("Candidate 1") < page.index(">chosen<") < page.index("Candidate 2")
    assert "bid 2 by numbered, score 2" in log.getvalue()


@pytest.mark.parametrize(
    ("task", "is_scanned"), [("go", False), ("go" * 20_000, True)], ids=["short", "long"]
)
async def test_a_history_needs_the_steps_only_if_it_is_long(task, is_scanned, store, monkeypatch):
    flow = CycleFlow([grow], observer=loud_enough, cycles=5)
    live = await flow.call(task, store=store, run_id="job")
    scans, read = [], store.read
    monkeypatch.setattr(store, "read", lambda *a, **k: scans.append(a) or read(*a, **k))
    brief = (await read_run("job", store=store, steps=False)).result
    assert described(brief)[0]["history"] == described(live)[0]["history"]
    assert bool(scans) is is_scanned


async def test_a_stored_history_has_what_no_step_shows(store):
    flow = CycleFlow([grow], until=lambda text: len(text) > 4, cycles=5)
    live = await flow.call("go", store=store, run_id="job")
    stored = await read_result("job", store=store)
    assert stored.history == live.history
    assert [cycle.rejected for cycle in stored.history] == [True, True, False]


async def test_what_a_step_repeats_of_its_message_is_restored_or_marked(store):
    flow = SequentialFlow([lambda text: {"text": text + "?"}, lambda asked: [asked["text"]], len])
    await flow.call("x" * 300, store=store, run_id="job")
    first, second, _ = (await read_result("job", store=store)).steps
    assert (first.output, second.output) == ({"text": "x" * 300 + "?"}, ["..."])


async def test_a_paused_run_reads_the_same_by_every_road(store):
    with pytest.raises(Paused) as caught:
        await (as_agent(grow) >> ask).call("go", store=store, run_id="job")
    for steps in (True, False):
        result = (await read_run("job", store=store, steps=steps)).result
        assert (result.output, result.interrupted, result.usage.cost) == ("go!", True, 1.0)
        assert result.error.questions == caught.value.questions


KILLED = """
import os, sys
from loopwright import *
from loopwright.stores import SQLiteStore
from tests.observe.test_run_model import debate, grow, loud_enough

async def judge(text):
    if text == "go!" and sys.argv[2] == "resumed":
        await ask("Go on?")
    return os._exit(9) if text == "go!!!" else await loud_enough(text)

flow = debate(judge) if sys.argv[2] == "own" else CycleFlow([grow], observer=judge, cycles=5)
options = {"store": SQLiteStore(sys.argv[1]), "run_id": "job"}
try:
    flow.call_sync("go", **options)
except Paused as pause:
    flow.call_sync("go", answers={pause.questions[0].id: "yes"}, **options)
"""


@pytest.mark.parametrize("how", ["built-in", "own", "resumed"])
async def test_a_killed_run_reads_the_same_by_every_road(how, store, tmp_path):
    died = subprocess.run([*PYTHON, "-c", KILLED, tmp_path / "runs.db", how], check=False)
    assert died.returncode == 9
    for stopped in (None, StoppedByAbort()):
        for steps in (True, False):
            result = (await read_run("job", store=store, steps=steps)).result
            assert (result.usage.cost, result.cycles, result.output) == (3.0, 3, "go!!!")
            assert [cycle.interrupted for cycle in result.history] == [False, False, True]
            assert (result.stopped, result.completed, result.error) == (stopped, False, None)
        await store.abort("job")

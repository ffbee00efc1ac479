"""A flow that keeps the best leaves no edit that is not known to be as good as none."""

import pytest

from loopwright import (
    BestOf,
    Budget,
    BudgetExceeded,
    ConfigError,
    CycleFlow,
    Deny,
    Flow,
    LLMAgent,
    Panel,
    Result,
    SequentialFlow,
    StoppedByPermission,
    Usage,
    Verdict,
    Workspace,
    Writer,
    as_agent,
    current_cycle,
    partial_result,
    read_result,
)
from loopwright.datasets import evaluate
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from loopwright.workspace import file_tools, passes
from tests.support.folders import coder, four_tests, four_tidy_tests, here, make, texts, writes

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]

START = {"code": "3"}
FOUR_TESTS = passes("cat code; test $(cat code) = 4", score=int)


@pytest.fixture
def repo(tmp_path):
    return make(tmp_path / "repo", START)


class OwnLoop(Flow):
    async def orchestrate(self, context, message):
        rounds = context.rounds("try", 2, returns="best")
        for each in rounds:
            await each.judge(self.parts[1], (await each.step(self.parts[0], message)).output)
        return rounds.finish()


FLOWS = {
    "latest": lambda step, judge: CycleFlow([step], observer=judge, cycles=2, returns="best"),
    "best": lambda step, judge: CycleFlow(
        [step], observer=judge, cycles=2, revise="best", returns="best"
    ),
    "own": lambda step, judge: OwnLoop([step, judge]),
    "best_of": lambda step, judge: BestOf(step, 2, judge=judge, concurrency=1),
}


@pytest.mark.parametrize(
    ("flow", "judge"),
    [
        ("latest", FOUR_TESTS),
        ("best", four_tests),
        ("own", Panel([FOUR_TESTS, lambda _: True])),
        ("best_of", FOUR_TESTS),  # which then runs in a copy
        ("best_of", Panel([four_tests, lambda _: True])),
    ],
)
async def test_edits_that_are_all_worse_than_none_are_taken_back(tmp_path, repo, flow, judge):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        options = {"workspace": repo, "store": store, "run_id": "job"}
        result = await FLOWS[flow](coder(1, 2), judge).call("fix", **options)
        assert (texts(repo), result.changes.files) == (START, ())
        assert (result.output, result.completed) == (None, False)
        again = await FLOWS[flow](coder(), judge).call("fix", **options)
        stored = await read_result("job", store=store)
    for each in (again, stored):
        assert (each.output, each.score, each.changes) == (None, result.score, result.changes)
    assert [each.score for each in stored.history] == [each.score for each in result.history]


@pytest.mark.parametrize("flow", FLOWS)
async def test_an_edit_that_is_as_good_stays_and_a_judge_may_fail_on_the_start(repo, flow):
    def judge(draft):
        return Verdict(False, score=int((here() / "new").read_text()))

    for each in (judge, four_tidy_tests):
        result = await FLOWS[flow](writes({"new": "1"}), each).call("fix", workspace=repo)
        assert (result.output, texts(repo)) == ("write", START | {"new": "1"})
        (repo / "new").unlink()


@pytest.mark.parametrize("flow", FLOWS)
async def test_a_judge_of_texts_is_not_asked_about_the_start(repo, flow):
    scores = [1, 2]
    judge = as_agent(lambda _: Verdict(False, score=scores.pop(0)))
    result = await FLOWS[flow](coder(1, 2), judge).call("fix", workspace=repo)
    assert (result.output, texts(repo)) == ("wrote 2", {"code": "2"})


async def test_the_writer_is_told_that_its_first_edit_was_taken_back(repo):
    edits = [tool_call("write_file", path="code", content=text) for text in "14"]
    model = ScriptedModel([edits[0], "Done.", tool_call("read_file", path="code"), edits[1], "Ok."])
    writer = Writer(model=model, tools=file_tools())
    result = await FLOWS["best"](writer, FOUR_TESTS).call("fix", workspace=repo)
    told = model.requests[2].messages[-1].text
    assert "The edit lowered the score from 3 to 1, so it was taken back." in told
    assert "<draft>" not in told
    assert model.requests[3].messages[-1].text == "3"
    assert "cycle/start/passes" in dict(result.walk())
    assert ([each.score for each in result.history], texts(repo)) == ([1, 4], {"code": "4"})


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("who", ["the writer", "the judge"])
async def test_an_edit_that_the_budget_left_unjudged_is_set_aside(repo, flow, who):
    spend = LLMAgent(model=ScriptedModel(lambda _: "ok"), name="spend", remember=False)
    steps = [spend, writes({"code": "1"}), *([spend] if who == "the writer" else [])]
    judge = SequentialFlow([spend, four_tests])
    try:
        result = await FLOWS[flow](SequentialFlow(steps), judge).call(
            "fix", workspace=repo, budget=Budget(requests=1)
        )
    except BudgetExceeded as error:
        result = partial_result(error)
    assert (result.output, result.changes.files, texts(repo)) == (None, (), START)
    if (flow, who) != ("best_of", "the writer"):  # a failed branch was never in the folder
        assert list(result.changes.displaced.values()) == [("code",)]


async def test_a_candidate_that_was_cut_short_and_taken_back_completes_nothing(repo):
    edit = tool_call("write_file", path="code", content="1")
    stopped = LLMAgent(
        model=ScriptedModel([edit, tool_call("list_files")]),
        tools=file_tools(),
        permissions=[lambda call: Deny("No.", stop=True) if call.name == "list_files" else None],
    )
    got = []
    flow = SequentialFlow([BestOf(stopped, 1, judge=four_tests), lambda draft: got.append(draft)])
    result = await flow.call("fix", workspace=repo)
    assert (result.completed, type(result.stopped), got) == (False, StoppedByPermission, [])
    assert (texts(repo), list(result.changes.displaced.values())) == (START, [("code",)])


@pytest.mark.parametrize("flow", FLOWS)
async def test_the_judge_of_the_start_can_read_the_task(repo, flow):
    def judge(draft):
        assert current_cycle().task == "fix"
        return four_tidy_tests(draft)

    result = await FLOWS[flow](coder(1, 2), judge).call("fix", workspace=repo)
    assert (result.output, result.score, texts(repo)) == (None, 3, START)


async def test_drafts_that_all_cheat_lose_to_the_start(repo):
    flow = FLOWS["latest"](coder(4, 4), FOUR_TESTS)
    result = await flow.call("fix", workspace=Workspace(repo, protect=["code"]))
    assert (result.completed, texts(repo)) == (False, START)
    assert "changed protected files" in result.feedback


async def test_what_if_knows_that_the_start_would_have_won(repo):
    def step(message):
        make(here(), {"code": str(current_cycle().number)})

    def paid(draft):
        return Result(four_tidy_tests(draft), usage=Usage(requests=1))

    flows = {
        "steps": CycleFlow([step], observer=four_tidy_tests, cycles=2),
        "best": CycleFlow([step], observer=four_tidy_tests, cycles=2, returns="best"),
        "paid": CycleFlow([step], observer=paid, cycles=2),
    }
    found = await evaluate(flows, [{"task": "fix"}], scorer=FOUR_TESTS, workspace=repo)
    assert (found["steps"].mean, found["best"].mean) == (2, 3)
    assert found["steps"].what_if(returns="best").mean == 3
    assert found["best"].what_if(returns="steps").mean == 2
    assert found["best"].what_if(cycles=1).mean == 3
    assert found["paid"].rows[1].usage.requests == 2
    with pytest.raises(ConfigError, match="would pay the observer"):
        found["paid"].what_if(returns="best")

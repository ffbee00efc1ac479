"""Each row of a batch or an evaluation works in a copy."""

import pytest

from loopwright import ConfigError, CycleFlow, Workspace, WorkspaceError, as_agent, current_cycle
from loopwright.datasets import evaluate, load_evaluation, read_rows, run_rows, tune
from loopwright.stores import SQLiteStore
from loopwright.workspace import passes
from tests.support.folders import everything, four_tests, four_tidy_tests, here, make, texts, writes

pytestmark = pytest.mark.anyio


def add(message):
    make(here(), {"code": f"{int((here() / 'code').read_text()) + int(message)}\n"})
    return "Done."


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.either_loop
async def test_a_batch_gives_each_rows_diff_and_leaves_the_original(tmp_path, suffix):
    repo = make(tmp_path / "repo", {"code": "1\n"})
    out = repo / f"out.{suffix}"
    async with SQLiteStore(repo / "runs.db") as store:
        for skipped in (0, 2):  # its own files in the folder do not make that another one
            rows = [{"n": "1"}, {"n": "2"}]
            summary = await run_rows(add, rows, out=out, workspace=repo, store=store)
            assert (summary.completed, summary.skipped) == (2, skipped)
    assert [row["diff"].split()[-2:] for row in read_rows(out)] == [["-1", "+2"], ["-1", "+3"]]
    assert (repo / "code").read_text() == "1\n"


async def test_a_store_replays_nothing_that_was_made_of_other_files(tmp_path):
    repo = tmp_path / "repo"

    def scorer(output, row):
        return int((here() / "code").read_text())

    async with SQLiteStore(tmp_path / "runs.db") as store:
        for start in (1, 5):
            make(repo, {"code": str(start)})
            found = await evaluate(add, [{"n": "1"}], scorer=scorer, workspace=repo, store=store)
            assert found["add"].mean == start + 1


async def test_a_scorer_sees_each_cycles_files_in_the_rows_own_folder(tmp_path):
    make(tmp_path / "repos", {"a/code": "1", "b/code": "2"})
    before = everything(tmp_path / "repos")
    step = as_agent(lambda _: add(current_cycle().task), name="step")
    evaluation = await evaluate(
        CycleFlow([step], observer=four_tests, cycles=3, name="fix"),
        [{"repo": name, "n": "1"} for name in "ab"],
        message="n",
        key="repo",
        scorer=passes("grep 4 code"),
        workspace=lambda row: tmp_path / "repos" / row["repo"],
    )
    assert [cycle.mean for cycle in evaluation["fix"].by_cycle] == [0, 0.5, 1]
    assert everything(tmp_path / "repos") == before
    evaluation.save(tmp_path / "saved.json")
    row = load_evaluation(tmp_path / "saved.json")["fix"].rows["b"]
    assert row.changes.diff.endswith("+4\n")
    assert row.drafts[0].changes.diff.endswith("+3\n")


async def test_tests_that_hang_fail_their_row_and_are_no_fault_of_the_scorer(tmp_path):
    hangs = passes("sleep 60", score=float, timeout=0.05)
    repo = make(tmp_path / "repo", {"code": "0"})
    found = await evaluate(add, [{"n": "1"}], scorer=hangs, workspace=repo, failure_score=-5)
    assert (found["add"].mean, found["add"].failed) == (-5, 0)


async def test_a_scorer_of_files_with_no_folder_is_refused_before_any_row_runs():
    ran = []
    with pytest.raises(ConfigError, match="the rows have no folder"):
        await evaluate(lambda n: ran.append(n), [{"n": "1"}], scorer=passes("true"))
    assert not ran


async def test_a_row_that_changed_a_protected_file_does_not_pass(tmp_path):
    workspace = Workspace(make(tmp_path, {"test.sh": "false"}), protect=["test.sh"])
    flow = writes({"test.sh": "true"})
    found = await evaluate(flow, [{"n": "1"}], scorer=passes("sh test.sh"), workspace=workspace)
    assert (found["write"].mean, found["write"].rows[1].passed) == (0, False)


async def test_a_missing_folder_fails_its_own_row_or_else_the_batch(tmp_path):
    make(tmp_path, {"1/code": "0"})
    rows = [{"n": "1"}, {"n": "2"}]
    summary = await run_rows(add, rows, workspace=lambda row: tmp_path / row["n"])
    assert summary.completed == 1
    assert "does not exist" in summary.errors["2"]
    with pytest.raises(WorkspaceError, match="does not exist"):
        await run_rows(add, rows, workspace=tmp_path / "none")


async def test_rows_beneath_a_call_have_copies_of_its_draft(tmp_path):
    async def batch(message):
        add(1)
        found = await evaluate(add, [{"n": "2"}, {"n": "2"}], scorer=passes("grep 3 code"))
        return found["add"].mean

    result = await as_agent(batch).call("", workspace=make(tmp_path, {"code": "0"}))
    assert (result.output, texts(tmp_path)) == (1, {"code": "1\n"})


async def test_tuning_scores_each_candidates_files(tmp_path):
    repo = make(tmp_path, {"code": "2"})
    step = as_agent(lambda _: add(1), name="step")
    tuning = await tune(
        CycleFlow([step], observer=four_tidy_tests, cycles=1),
        [{"n": str(number)} for number in range(10)],
        scorer=passes("grep 4 code"),
        space={"cycles": [1, 2]},
        goal="best",
        workspace=repo,
    )
    assert (tuning.changes, tuning.score, texts(repo)) == ({"cycles": 2}, 1, {"code": "2"})

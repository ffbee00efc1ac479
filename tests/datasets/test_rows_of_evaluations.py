import pytest

from loopwright import read_result
from loopwright.datasets import Confusion, ScoredDraft, evaluate
from loopwright.stores import SQLiteStore
from tests.support.trajectories import itself, script, scripted_loop

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::loopwright.LoopwrightWarning")]

ROWS = [
    script(0, 1, approved=2, ratings=[2, 9]) | {"id": "007"},
    script(1, 0, approved=2) | {"id": "flattered"},
    script(0, "error") | {"id": "broken"},
]


async def test_a_row_has_its_output_its_drafts_and_its_run(tmp_path):
    with SQLiteStore(tmp_path / "runs.db") as store:
        found = await evaluate(scripted_loop(2), ROWS, scorer=itself, key="id", store=store)
        row = found["loop"].rows["007"]
        assert (await read_result(row.run_id, store=store)).output == row.output == 1
    assert (row.input, row.score, row.passed, row.error) == (ROWS[0], 1, True, None)
    assert row.usage.cost == 0.04
    assert row.drafts == (
        ScoredDraft(1, 0, 0, "Try again.", 2, approved=False, error=None),
        ScoredDraft(2, 1, 1, "Try again.", 9, approved=True, error=None),
    )
    assert list(found["loop"].rows) == ["007", "flattered", "broken"]


async def test_failures_and_the_observers_record():
    loop = (await evaluate(scripted_loop(2), ROWS, scorer=itself, key="id"))["loop"]
    failures = [(row.key, row.false_approval, bool(row.error)) for row in loop.failures]
    assert failures == [("broken", False, True), ("flattered", True, False)]
    assert loop.confusion == Confusion(
        approved_passed=1, approved_failed=1, rejected_passed=1, rejected_failed=2
    )


@pytest.mark.parametrize(
    ("scores", "worst_first"), [([0.9, 0.2, 1, 0.5], [2, 4, 1]), ([7, 10, 3, 10], [3, 1])]
)
async def test_a_number_passes_with_full_marks(scores, worst_first):
    flow = (await evaluate(abs, [{"n": n} for n in scores], scorer=itself))["abs"]
    assert [row.key for row in flow.failures] == worst_first
    assert flow.confusion is None


async def test_a_row_with_repeats_shows_its_worst_run():
    outputs = iter([1, 0, 1, 1])
    flows = {"f": lambda _: next(outputs)}
    found = await evaluate(flows, [{"n": 1}], scorer=itself, repeats=4, concurrency=1)
    [row] = found["f"].failures
    assert (row.score, row.output, [run.score for run in row.repeats]) == (0.75, 0, [1, 0, 1, 1])

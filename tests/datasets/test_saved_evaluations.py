import json
from pathlib import Path

import pytest

from loopwright import ConfigError, report
from loopwright.datasets import evaluate, load_evaluation
from tests.support.trajectories import itself, script, scripted_loop

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::loopwright.LoopwrightWarning")]

VERSION_1 = Path(__file__).parent.parent / "fixtures/evaluation1.json"
ROWS = [
    script("0 naïve", "1 \x1b", 1, approved=2, ratings=[2, 9, 0]) | {"id": "007"},
    script(1, 0, 0, ratings=[float("inf"), 3, 4]) | {"id": 7.5},
    script("x", "error", 0, ratings=[1, 1, 1]) | {"id": "broken"},
]


async def graded(output, row):
    return {"right": await itself(output, row), "length": len(str(output))}


async def example():
    flows = {"loop": scripted_loop(3), "best": scripted_loop(2, returns="best"), "flat": bool}
    return await evaluate(flows, ROWS, scorer=graded, key="id", repeats=2)


async def test_a_saved_evaluation_gives_the_same_figures_findings_and_page(tmp_path):
    flows = {"loop": scripted_loop(3), "said": scripted_loop(2, returns="observer")}
    found = await evaluate(flows, ROWS[::2], scorer=graded, key="id", repeats=2)
    found.save(tmp_path / "monday.json")
    loaded = load_evaluation(tmp_path / "monday.json")
    assert (str(loaded), report(loaded), loaded.spent) == (str(found), report(found), found.spent)
    for name in flows:
        assert (loaded[name].rows, loaded[name].by_cycle) == (
            found[name].rows,
            found[name].by_cycle,
        )
        assert loaded[name].what_if(patience=1) == found[name].what_if(patience=1)
    assert [path.name for path in tmp_path.iterdir()] == ["monday.json"]


async def test_version_1_opens():
    loaded, now = load_evaluation(VERSION_1), await example()
    assert (list(loaded), loaded.rows, loaded.repeats) == (["loop", "best", "flat"], 3, 2)
    assert loaded["loop"].scores == {"007": 1, 7.5: 0, "broken": 0}
    assert loaded["loop"].rows["007"].drafts[0].draft == "0 naïve"
    assert loaded["loop"].what_if(returns="best").scores == (1, 1, 0)
    assert (str(loaded), loaded.spent) == (str(now), now.spent)


def test_a_file_that_a_formatter_has_sorted_and_re_encoded_reads_the_same(tmp_path):
    text = json.dumps(json.loads(VERSION_1.read_bytes()), sort_keys=True, indent=2)
    (tmp_path / "e.json").write_text(text, "utf-16")
    assert str(load_evaluation(tmp_path / "e.json")) == str(load_evaluation(VERSION_1))


async def test_an_object_in_a_row_is_saved_as_its_class(tmp_path):
    class Client:
        def __repr__(self):
            return "Client(key='hush')"

    rows = [{"n": 1, "client": Client()}]
    found = await evaluate(abs, rows, message="n", scorer=lambda *_: 0)
    found.save(tmp_path / "e.json")
    assert "hush" not in (tmp_path / "e.json").read_text() + report(found)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:500], "not JSON"),
        (lambda text: "[]", "not a saved evaluation"),
        (lambda text: text.replace('"version":1', '"version":2'), "Upgrade loopwright"),
        (lambda text: json.dumps(json.loads(text) | {"rows": []}), "is damaged"),
    ],
)
def test_any_other_file_is_refused(tmp_path, change, cause):
    (tmp_path / "e.json").write_text(change(VERSION_1.read_text("utf-8")), "utf-8")
    with pytest.raises(ConfigError, match=cause):
        load_evaluation(tmp_path / "e.json")


@pytest.mark.parametrize("key", ["id", None])
async def test_two_evaluations_are_paired_by_key_or_else_by_message(tmp_path, key):
    rows = [{"id": f"r{n}", "n": n} for n in range(10)]
    options = {"scorer": itself, "message": "n", "key": key}
    (await evaluate({"f": abs}, rows[:8], **options)).save(tmp_path / "before.json")
    before = load_evaluation(tmp_path / "before.json")
    now = await evaluate({"f": lambda n: n + (n == 5)}, rows[:1:-1], **options)
    change = now.compare("f", before["f"])
    assert (change.wins, change.losses, change.ties) == (1, 0, 5)
    with pytest.raises(ConfigError, match="no row in common"):
        (await evaluate({"f": abs}, rows[8:], **options)).compare("f", before["f"])

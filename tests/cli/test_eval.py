"""The files and the gates of `loopwright eval`."""

import json

import pytest

from loopwright.datasets import load_evaluation, read_rows

APP = """
from pathlib import Path

from loopwright import LLMAgent, Panel
from loopwright.testing import ScriptedModel


def good(question):
    Path("ran").touch()
    return question.upper()


def slipping(question):
    return "=1+1" if question == "q3" else question.upper()


def bad(question):
    return question


def broken(question):
    raise RuntimeError("down")


def score(output, row):
    return {"right": output == row["answer"], "length": len(output)}


judge = Panel([lambda text: text.isupper()])
twice = LLMAgent(model=ScriptedModel(lambda _: 'a')) >> LLMAgent(model=ScriptedModel(lambda _: 'b'))
"""


@pytest.fixture
def run(command, folder):
    (folder / "flows.py").write_text(APP)
    lines = "".join(f"r{n},q{n},Q{n}\n" for n in range(20, 0, -1))
    (folder / "cases.csv").write_text(f"id,question,answer\n{lines}")

    def run(flows, *options, scorer="score", key="id"):
        targets = [f"flows.py:{name}" for name in flows.split()]
        columns = ["--message", "question", "--key", key]
        given = ["--rows", "cases.csv", "--scorer", f"flows.py:{scorer}", *columns]
        return command("eval", *targets, *given, *options)

    return run


def test_out_has_each_row_with_its_columns_in_the_order_of_the_input(run, folder):
    assert run("good slipping", "--out", "out.csv").code == 0
    rows = list(read_rows(folder / "out.csv"))
    assert [(row["key"], row["flow"]) for row in rows[:3]] == [
        ("r20", "good"),
        ("r20", "slipping"),
        ("r19", "good"),
    ]
    [failed] = [row for row in rows if row["passed"] == "false"]
    assert (failed["answer"], failed["output"], failed["metric.length"]) == ("Q3", "'=1+1", "4.0")


def test_a_baseline_fails_only_a_flow_that_is_clearly_worse(run, folder):
    assert run("good", "--save", "base.json").code == 0
    gate = "--baseline", "base.json", "--fail-if-worse"
    code, out, _ = run("slipping bad", *gate)
    assert (code, "slipping shows no clear change from the baseline's good" in out) == (0, True)
    assert run("bad", "--baseline", "base.json").code == 0
    code, out, err = run("bad good", *gate, "--json", "--save", "base.json")
    assert (code, json.loads(out)["baseline"]["losses"]) == (1, 20)
    assert "bad scores 1 less than the baseline" in err
    assert list(load_evaluation(folder / "base.json")) == ["good"]


def test_a_flow_that_raises_on_every_row_fails(run):
    code, _, err = run("broken")
    assert (code, "broken has an error on every row." in err) == (1, True)
    assert run("good broken").code == 0


def test_a_judge_can_be_the_scorer(run):
    assert json.loads(run("good", "--json", scorer="judge").out)["flows"]["good"]["mean"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--fail-if-worse"], "needs --baseline"),
        (["--out", "cases.csv"], "would replace the file of --rows"),
        (["--save", "x.json", "--out", "x.json"], "would replace the file of --out"),
        (["--save", "missing/x.json"], "no folder missing"),
        (["--baseline", "cases.csv"], "not a saved evaluation"),
        (["--baseline", "other.json"], "no row in common"),
    ],
)
def test_a_mistake_is_refused_before_any_row_runs(run, folder, options, cause):
    run("bad", "--save", "other.json", key="answer")
    code, _, err = run("good", *options)
    assert (code, cause in err, (folder / "ran").exists()) == (2, True, False)


def test_a_budget_that_pays_for_no_whole_row_is_told_apart_from_a_failed_gate(run):
    ended = run("twice", "--max-requests", "1")
    assert (ended.code, "before any row was scored" in ended.err) == (4, True)

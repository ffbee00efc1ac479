import csv
import re
import runpy
from pathlib import Path

import pytest

from tests.support.cycles import findings
from tests.support.provider import Fault, Provider, Say

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "batch.py"))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    for n in range(8):
        (tmp_path / "in" / f"{n}.txt").write_text(f"Note {n} is really very short.")
    return tmp_path / "in"


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["key"]: row for row in csv.DictReader(file)}


@pytest.mark.anyio
async def test_each_cost_is_what_the_provider_billed_for_that_document(source, tmp_path):
    def script(body):
        n = int(re.search(r"Note (\d)", body["messages"][-1]["content"])[1])
        if n == 3:
            return Fault(400, "Not this one.")
        reply = findings(True) if "response_format" in body else f"Draft {n}"
        return Say(reply, usage=(100 + n, 10))

    with Provider(script) as fake:
        flow = EXAMPLE["build"](fake.model(price=(1, 2)))
        summary = await EXAMPLE["refine_all"](flow, sorted(source.iterdir()), tmp_path / "o.csv", 1)
    rows = table(tmp_path / "o.csv")
    assert (summary.completed, "Not this one" in rows.pop("3.txt")["error"]) == (7, True)
    for name, row in rows.items():
        n = int(name[0])
        assert (row["output"], float(row["cost"])) == (
            f"Draft {n}",
            pytest.approx((240 + 2 * n) / 1e6),
        )


def test_a_second_run_goes_on_where_the_money_ran_out(source, tmp_path, capsys):
    arguments = [str(source), str(out := tmp_path / "out.csv")]
    assert EXAMPLE["main"]([*arguments, "--usd", "0.004"]) == 1
    assert 0 < sum(float(row["cost"]) for row in table(out).values()) <= 0.004
    assert EXAMPLE["main"](arguments) == 0
    assert "8 completed, 0 cut short, 0 paused, 0 failed; 24 requests" in capsys.readouterr().out
    assert table(out)["5.txt"]["output"] == "Note 5 is short."


def test_a_bad_document_costs_only_itself(source, tmp_path, capsys):
    (source / "empty\x1b[2J.txt").write_text(" ")
    (source / "binary.md").write_bytes(b"\xff\xfe\xff")
    assert EXAMPLE["main"]([str(source), str(tmp_path / "out.csv")]) == 1
    printed = capsys.readouterr().out
    assert "8 completed, 0 cut short, 0 paused, 2 failed" in printed
    assert "the file is empty" in printed and "\x1b" not in printed

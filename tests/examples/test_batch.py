import json
import runpy
from pathlib import Path

import pytest

from loopwright import Budget, Usage
from loopwright.testing import ScriptedModel
from tests.support.provider import Fault, Provider, Say

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "batch.py"))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    for n in range(20):
        (tmp_path / "in" / f"{n:02}.txt").write_text(f"Note {n} is really very short.")
    return tmp_path / "in"


@pytest.fixture
def target(source):
    return source.with_name("out")


@pytest.mark.anyio
async def test_each_cost_is_what_the_provider_billed_for_that_document(source, target):
    def script(body):
        text = body["messages"][-1]["content"]
        n = int(text.split()[1])
        if n == 3:
            return Fault(400, "Not this one.")
        reply = json.dumps({"done": True}) if "response_format" in body else f"Draft {n}"
        return Say(reply, usage=(100 + n, 10))

    with Provider(script) as fake:
        batch = EXAMPLE["build"](fake.model(price=(1, 2)), target)
        result = await batch.call(sorted(source.iterdir()), budget=Budget(usd=1))

    for n, outcome in enumerate(result.output):
        if n == 3:
            assert "Not this one." in outcome.status
            assert (outcome.usage.cost, (target / "03.txt").exists()) == (0, False)
        else:
            assert outcome.status == "approved"
            assert outcome.usage.cost == pytest.approx(2 * (100 + n + 20) / 1e6)
            assert (target / outcome.name).read_text() == f"Draft {n}"
    assert result.usage.input_tokens == fake.input_tokens


@pytest.mark.anyio
async def test_one_budget_caps_the_batch_and_every_paid_draft_is_kept(source, target):
    model = ScriptedModel(EXAMPLE["stand_in"], price=(2.5, 10))
    batch = EXAMPLE["build"](model, target, concurrency=4, max_tokens=50)
    result = await batch.call(sorted(source.iterdir()), budget=Budget(usd=0.01))

    assert 0 < result.usage.cost <= 0.01
    assert sum((outcome.usage for outcome in result.output), Usage()) == result.usage
    assert 0 < sum(outcome.finished for outcome in result.output) < 20
    paid = {
        outcome.name if outcome.status == "approved" else f"{outcome.name}.draft"
        for outcome in result.output
        if outcome.usage.requests
    }
    assert {path.name for path in target.iterdir()} == paid


def test_a_second_run_carries_on_where_the_money_ran_out(source, target, capsys):
    arguments = [str(source), str(target), "--max-tokens", "50"]
    assert EXAMPLE["main"]([*arguments, "--usd", "0.01"]) == 1
    done = len(list(target.glob("*.txt")))
    assert f"Finished {done} of 20" in capsys.readouterr().out

    assert EXAMPLE["main"](arguments) == 0
    assert f"Finished {20 - done} of {20 - done}" in capsys.readouterr().out
    assert {path.name: path.read_text() for path in target.iterdir()} == {
        f"{n:02}.txt": f"Note {n} is short." for n in range(20)
    }


def test_bad_files_are_reported_as_text_and_cost_the_others_nothing(source, target, capsys):
    (source / "\x1b[2Jbinary.txt").write_bytes(b"\xff\xfe\x00")
    (source / "blank.md").write_text("\n")
    assert EXAMPLE["main"]([str(source), str(target)]) == 1
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert all(words in printed for words in ("unreadable", "empty", "Finished 20 of 22"))


def test_mistakes_in_the_command_are_named(source, target, capsys):
    with pytest.raises(SystemExit, match="usd"):
        EXAMPLE["main"]([str(source), str(target), "--usd", "0"])
    for folders, words in [((target, source), "no .txt"), ((source, source), "another folder")]:
        with pytest.raises(SystemExit):
            EXAMPLE["main"](list(map(str, folders)))
        assert words in capsys.readouterr().err

import runpy
import sys
from pathlib import Path

import pytest

from loopwright.testing import ScriptedModel, override_model, tool_call

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, plain_pytest):
    def run(name, model, *args):
        monkeypatch.setattr(sys, "argv", [name, "--model", "openai/gpt-4o-mini", *args])
        with override_model(model):
            runpy.run_path(str(EXAMPLES / name))["main"]()

    return run


def test_the_own_loop_warns_the_model_at_turn_20(run, capsys):
    def play(request):
        warned = request.messages[-1].role == "notice"
        return "I give up." if warned else tool_call("guess", number=0)

    run("own_loop.py", ScriptedModel(play))
    printed = capsys.readouterr().out
    assert printed.count("higher") == 19
    assert "stopped after turn 20: the condition waiting_for_user was met" in printed


def test_the_fixer_drops_the_edit_that_made_things_worse(run, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["code_fixer.py"])
    runpy.run_path(str(EXAMPLES / "code_fixer.py"))["main"]()
    printed = capsys.readouterr().out
    assert printed.startswith("Tests that passed in each cycle: [3, 2, 4]")
    assert "+    values = sorted(values)" in printed
    assert "sum(values) //" not in printed


def test_the_fixer_leaves_no_half_of_a_cycle_in_a_project_when_the_model_fails(run, tmp_path):
    (tmp_path / "one.py").write_bytes(b"ONE = 3\r\n")
    edits = [tool_call("edit_file", path="one.py", old=old, new=new) for old, new in ("32", "24")]
    with pytest.raises(SystemExit, match="no reply left"):
        run("code_fixer.py", ScriptedModel([edits[0], "Done.", edits[1]]), str(tmp_path))
    assert (tmp_path / "one.py").read_bytes() == b"ONE = 2\r\n"

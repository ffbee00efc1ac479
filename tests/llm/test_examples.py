import runpy
import sys
from pathlib import Path

import pytest

from loopwright.testing import ScriptedModel, override_model, tool_call

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # the fixer's pytest starts faster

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


def test_the_fixer_repeats_until_pytest_passes(run, capsys):
    old = "values[len(values) // 2]"
    mean = "(sorted(values)[len(values) // 2] + sorted(values)[(len(values) - 1) // 2]) / 2"
    model = ScriptedModel(
        [
            tool_call("read"),
            tool_call("replace", old="values", new="x"),
            tool_call("replace", old=old, new=f"sorted(values){old[6:]}"),
            "It sorts now.",
            tool_call("replace", old=f"sorted(values){old[6:]}", new=mean),
            "It takes the mean of the middle two.",
        ]
    )
    run("code_fixer.py", model)
    printed = capsys.readouterr().out
    assert printed.startswith("pytest fails\npytest fails\npytest passes\nstopped after cycle 2")
    assert f"+    return {mean}" in printed
    assert "3 times" in model.requests[2].messages[-1].text
    assert "1 failed, 1 passed" in model.requests[4].messages[-1].text


def test_the_fixer_puts_the_file_back_when_it_fails(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("one.py").write_bytes(b"ONE = 2\r\n")
    Path("test_one.py").write_text("from one import ONE\ndef test_one(): assert ONE == 1\n")
    model = ScriptedModel([tool_call("replace", old="2", new="3")])
    with pytest.raises(SystemExit, match="no reply left"):
        run("code_fixer.py", model, "one.py")
    assert Path("one.py").read_bytes() == b"ONE = 2\r\n"

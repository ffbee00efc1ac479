"""`loopwright parameters`, `--parameters` and `--set`."""

import json
import shlex

import pytest

TUNABLE = """
from loopwright import CycleFlow, LLMAgent, ask
from loopwright.testing import ScriptedModel

model = ScriptedModel(lambda request: f"{request.messages[-1].text}{request.system}")
agent = LLMAgent(name="writer", model=model, system_prompt="!", remember=False)
flow = CycleFlow([agent], cycles=2, break_signals=())
asking = (lambda text: text) >> agent >> ask >> agent
def score(output, row): return len(output)
"""


@pytest.fixture(autouse=True)
def tunable(folder):
    (folder / "tunable.py").write_text(TUNABLE)


def test_a_file_is_written_edited_and_run_and_set_comes_last(command, folder):
    written = command("parameters", "tunable.py:flow").out
    (folder / "flow.toml").write_text(written.replace("cycles = 2", "cycles = 3"))
    run = ("run", "tunable.py:flow", "a", "--parameters", "flow.toml")
    assert command(*run).out == "a!!!\n"
    assert command(*run, "--set", "cycles=1", "--set", "patience=none").out == "a!\n"


@pytest.mark.parametrize(
    ("given", "prompt"),
    [("Be brief, a=b", "Be brief, a=b"), ("3", "3"), ('"none"', "none"), ('"a" # b', '"a" # b')],
)
def test_a_text_needs_no_quotes(command, given, prompt):
    ended = command("run", "tunable.py:agent", ">", "--set", f"system_prompt={given}")
    assert ended.out == f">{prompt}\n"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("cycles", "takes KEY=VALUE"),
        ("cycle=1", "Did you mean 'cycles'"),
        ("cycles=many", "takes a number"),
        ("writer.system_prompt=None", "can mean two things"),
        ("writer.settings.api_base=http://127.0.0.1:9", "Only the code"),
    ],
)
def test_a_mistake_is_misuse(command, option, message):
    ended = command("run", "tunable.py:flow", "a", "--set", option)
    assert ended.code == 2
    assert message in ended.err


@pytest.mark.parametrize(
    "name", ["run", "resume", "batch", "eval", "draw", "parameters", "serve", "worker"]
)
def test_each_command_that_loads_a_flow_takes_them(command, name):
    shown = command(name, "--help").out
    assert "--parameters FILE" in shown
    assert "--set KEY=VALUE" in shown


def test_of_several_flows_each_that_has_the_key_is_changed(command, folder):
    (folder / "rows.csv").write_text("text\na\n")
    flows = ("tunable.py:flow", "tunable.py:agent")
    options = ("--scorer", "tunable.py:score", "--message", "text", "--json")
    changes = ("--set", "cycles=3", "--set", "writer.system_prompt=??")
    ended = command("eval", *flows, "--rows", "rows.csv", *options, *changes)
    assert [flow["mean"] for flow in json.loads(ended.out)["flows"].values()] == [7, 3]


def test_the_command_that_resumes_a_run_keeps_the_changes(command):
    change = ("--set", "writer.system_prompt=? ?")
    ended = command("run", "tunable.py:asking", "a", "--store", "runs.db", *change)
    assert ended.code == 3
    assert shlex.join(change) in ended.err

"""`loopwright fork` and `show --requests`."""

import json
from pathlib import Path

import pytest

STORE = ("--store", "runs.db")
APP = """
from loopwright import CycleFlow, LLMAgent
from loopwright.testing import ScriptedModel

model = ScriptedModel(lambda request: f"{request.system} {len(request.messages)}")
flow = CycleFlow([LLMAgent(name="writer", model=model, system_prompt="old")], cycles=2)
"""


@pytest.fixture
def job(command):
    Path("loop.py").write_text(APP)
    assert command("run", "loop.py:flow", "go\x1b[2J", *STORE, "--run-id", "job")[1] == "old 3\n"


def test_a_fork_takes_other_parameters_and_lists_its_points(command, job):
    fork = ("fork", "loop.py:flow", "job", *STORE)
    assert command(*fork)[1].splitlines()[:3] == ["cycle 1", "cycle 1/writer", "cycle 2"]
    changed = ("--set", "writer.system_prompt=new", "--new-id", "other")
    assert command(*fork, "--before", "cycle 2", *changed)[:2] == (0, "new 3\n")
    again = command("fork", "loop.py:flow", "other", *STORE, "--before", "cycle 2")
    assert again[:2] == (0, "new 3\n")
    code, _, err = command(*fork, "--before", "cycle 7")
    assert (code, "never reached 'cycle 7'" in err) == (2, True)


def test_show_prints_requests_as_text_or_json(command, job):
    out = command("show", "job", *STORE, "--requests")[1]
    assert "cycle/cycle 2/writer, to " in out
    assert "  system:\n    old\n  user:\n    go" in out
    assert "\x1b" not in out
    requests = json.loads(command("show", "job", *STORE, "--requests", "--json")[1])["requests"]
    assert [len(each["messages"]) for each in requests] == [1, 3]

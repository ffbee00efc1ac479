"""Real processes, killed inside every effect and after every write."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support.fork_server import PYTHON

ROOT = Path(__file__).parents[2]


def lines(log, kind):
    return [tuple(line[1:]) for line in log if line[0] == kind]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_resume_after_sigkill_equals_the_unbroken_run(backend, tmp_path):
    command = [*PYTHON, "-m", "tests.support.crashing", str(tmp_path), backend]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    *logs, unbroken = json.loads(done.stdout)
    [expected] = lines(unbroken, "result")
    effects = Counter(effect[:2] for effect in lines(unbroken, "effect"))
    assert expected[3] == ["write", "again"] * 3 + ["finish"]
    assert len(logs) > len(effects) == 24
    for log in logs:
        resumed_at = log.index(["start"], 1)
        before, after = log[:resumed_at], log[resumed_at:]
        assert lines(after, "result") == [expected]
        keys = {(name, path): key for name, path, key in lines(before, "effect")}
        finished = {path for (path,) in lines(before, "finished")}
        asked_for_tools = {path.rpartition("/turn ")[0] for (path,) in lines(before, "answered")}
        for name, path, key in lines(after, "effect"):
            assert path not in finished
            assert not (name in ("request 1", "request 6") and path in asked_for_tools)
            if (name, path) in keys:  # it was in flight
                assert (keys[name, path], name != "pay") == (key, True)
        supplied = {("pay", path) for (path,) in lines(after, "unknown")}
        assert {effect[:2] for effect in lines(log, "effect")} | supplied == set(effects)
    assert any(lines(log, "unknown") for log in logs)

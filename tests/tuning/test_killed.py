import subprocess
from pathlib import Path

import pytest

from tests.support.fork_server import PYTHON


@pytest.mark.parametrize("keeper", ["store", "cache"])
def test_after_sigkill_the_winner_is_the_same_and_nothing_finished_is_paid_twice(tmp_path, keeper):
    command = [*PYTHON, "-m", "tests.support.killed_tuning", str(tmp_path), keeper]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    found = (tmp_path / "killed/found").read_text()
    assert found == (tmp_path / "whole/found").read_text()
    assert "rewrite 1" in found.partition("Comparison")[0]

    attempts = [each.split() for each in (tmp_path / "killed/log").read_text().split("start")[1:]]
    assert len(attempts) > 4
    # One request runs at a time, so all but an attempt's last had finished.
    finished = set()
    for requests in attempts:
        assert finished.isdisjoint(requests)
        finished.update(requests[:-1])
    whole = (tmp_path / "whole/log").read_text().split()[1:]
    assert {each for requests in attempts for each in requests} == set(whole)

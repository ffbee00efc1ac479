import re
import subprocess
from pathlib import Path

import pytest

from tests.support.fork_server import PYTHON
from tests.support.killed_batch import CYCLES, ROWS


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_after_sigkill_each_key_is_there_once_and_nothing_finished_is_paid_twice(tmp_path, name):
    command = [*PYTHON, "-m", "tests.support.killed_batch", str(tmp_path), name]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) >= 3  # kills

    def keys(path):
        return re.findall(r'^(?:\{"key": )?"(\d+)",', path.read_text("utf-8"), re.MULTILINE)

    for copy in tmp_path.glob(f"*-{name}"):
        assert len(keys(copy)) == len(set(keys(copy)))
    assert sorted(map(int, keys(tmp_path / name))) == list(range(ROWS))
    assert (tmp_path / name).read_text("utf-8").count("+" * CYCLES + '"') == ROWS
    finished = set()
    for what, text in map(str.split, (tmp_path / "log").read_text().splitlines()):
        assert (what, text in finished) != ("paid", True)
        finished |= {text} if what == "finished" else set()
    assert len(finished) == ROWS * CYCLES

import io
import subprocess
import sys
from typing import NamedTuple

import pytest

from loopwright.cli import main
from tests.support.command import APP
from tests.support.fork_server import PYTHON


class Ended(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOOPWRIGHT_STORE", raising=False)
    return tmp_path


@pytest.fixture
def command(folder, capfd, monkeypatch):
    """Run the command in this process, which is quick, and forget what it imported."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        before = set(sys.modules)
        with pytest.raises(SystemExit) as ended:
            main(list(arguments), prog_name="loopwright")
        for name in sys.modules.keys() - before:
            module = sys.modules[name]
            if str(module and vars(module).get("__file__")).startswith(str(folder)):
                del sys.modules[name]
        return Ended(ended.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def spawn():
    """Start the command as a process of its own."""
    started = []

    def start(*arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        line = [*PYTHON, "-m", "loopwright", *arguments]
        started.append(subprocess.Popen(line, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()

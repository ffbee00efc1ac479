"""A process from the fork server does what a newly started one does."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.fork_server import PYTHON

PROGRAM = """
import atexit, os, sys, warnings
atexit.register(print, "at exit")
print(__name__, sys.argv, sys.path[0], os.getcwd(), os.environ["GIVEN"], input(), os.getppid())
print(os.getsid(0) == os.getpid(), file=sys.stderr)
try:
    warnings.warn("an error, by the flag")
except UserWarning:
    sys.exit(3)
"""


@pytest.mark.parametrize("words", [["-c", PROGRAM], ["-m", "program"], ["program.py"]])
def test_it_has_its_own_arguments_streams_folder_and_environment(words, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def outcome(python):
        options = {"cwd": tmp_path, "env": os.environ | {"GIVEN": "1"}, "start_new_session": True}
        command = [*python, "-u", "-Werror", *words, "word"]
        done = subprocess.run(command, input=b"typed", capture_output=True, **options)
        return done.returncode, done.stdout, done.stderr

    forked = outcome(PYTHON)
    assert forked == outcome([sys.executable]) and forked[0] == 3


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, Python starts anew")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_it_has_its_imports_and_a_signal_ends_it(number):
    # Python would miss a SIGINT that came just before it began one long wait.
    program = "import sys, time; print('loopwright' in sys.modules, flush=True)\n"
    program += "while True: time.sleep(0.01)"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*PYTHON, "-c", program], **pipes) as child:
        assert child.stdout.readline() == b"True\n"
        child.send_signal(number)
        assert child.wait() == -number

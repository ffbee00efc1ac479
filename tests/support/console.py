"""`loopwright ui` in a process of its own."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

TOUR = Path(__file__).parents[2] / "examples" / "tour.py"


def fill_for_the_tour(folder, rows=30):
    subprocess.run([sys.executable, TOUR, folder, "--rows", str(rows)], check=True)


@contextmanager
def console_command(folder, *arguments, port=0):
    """Yield the link that the command prints, and its process."""
    words = [sys.executable, "-m", "loopwright", "ui", *arguments, "--store", "runs.db"]
    words += ["--user", "ann", "--port", str(port)]
    with subprocess.Popen(words, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (link := re.search(r"http://127\.0\.0\.1:\d+/\?token=\w+", said)):
                said += (line := server.stderr.readline())
                assert line, said
            yield link[0], server
        finally:
            server.terminate()
            rest = server.stderr.read()
    assert "Traceback" not in rest, rest

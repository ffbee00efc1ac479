"""`loopwright ui` in a process of its own, and a browser to use it with."""

import re
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from tests.support.browser import _QUIET, chromium_program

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


@asynccontextmanager
async def driven_chromium():
    """Yield Chromium as Playwright drives it. It can reach no host but this one."""
    from playwright.async_api import async_playwright

    assert chromium_program(), "Chromium is not on PATH. Run scripts/test-views."
    flags = [f"--disable-{name}" for name in _QUIET]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=chromium_program(), args=flags)
        try:
            yield browser
        finally:
            await browser.close()

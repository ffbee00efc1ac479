"""Real clients in Node.js, and server processes for them that can be killed."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from tests.support import browser
from tests.support.fork_server import PYTHON_FOR_SERVERS

HERE = Path(__file__).parent
NO_TELEMETRY = {"COPILOTKIT_TELEMETRY_DISABLED": "true", "DO_NOT_TRACK": "1"}


@asynccontextmanager
async def node(script):
    """Yield a function that has the script do one thing, and returns its report."""
    assert browser.CLIENTS.exists(), "The clients are not installed. Run scripts/test-views."
    env = os.environ | NO_TELEMETRY | {"NODE_PATH": str(browser.CLIENTS / "node_modules")}
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    child = await asyncio.create_subprocess_exec(
        "node", HERE / script, env=env, limit=1 << 24, **pipes
    )

    async def run(url=None, *, warns=False, **request):
        child.stdin.write(json.dumps({"url": url, **request}).encode() + b"\n")
        report = json.loads(await asyncio.wait_for(child.stdout.readline(), 40))
        assert (report.get("error"), [] if warns else report["warnings"]) == (None, [])
        return report | {"said": [m["content"] for m in report["messages"] if m.get("content")]}

    try:
        yield run
    finally:
        child.kill()
        await child.wait()


class ChatServer:
    """`served_chat.py` at work in a folder."""

    def __init__(self, process, folder):
        self._process, self._ledger = process, folder / "ledger"
        self.url = f"http://127.0.0.1:{int(process.stdout.readline())}"
        self._pid = int(process.stdout.readline())

    def kill(self):
        """Kill it, and return once another has begun to start."""
        os.kill(self._pid, signal.SIGKILL)
        self._pid = int(self._process.stdout.readline())

    @property
    def effects(self):
        return self._ledger.read_text().splitlines() if self._ledger.exists() else []


@contextmanager
def chat_server(folder, on_disconnect="continue"):
    words = [*PYTHON_FOR_SERVERS, HERE / "served_chat.py", on_disconnect]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(words, cwd=folder, **options) as process:
        try:
            yield ChatServer(process, folder)
        finally:
            os.killpg(process.pid, signal.SIGKILL)

"""Running a command in a folder, so that nothing of it is left when it ends."""

from __future__ import annotations

import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from threading import Event
from typing import IO, NamedTuple, Protocol, TypeVar

from ..runtime.tasks import Task, uninterrupted
from ..runtime.threads import in_own_thread

T = TypeVar("T")

# For an event loop with a simulated clock, which would race ahead while a thread works.
ON_THE_LOOP = ContextVar("loopwright.files_on_the_loop", default=False)

_KEPT_BYTES = 500_000  # of the start of the output, and again of its end
_POLL = 0.02

# Listed is what a command gets, because a key can have any name.
_PASSED_ON = frozenset(
    {"PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LANGUAGE", "TZ", "TMPDIR", "CI"}
    | {"VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PYENV_ROOT", "PYENV_VERSION", "NODE_PATH"}
    | {"JAVA_HOME", "GOPATH", "GOROOT", "GOCACHE", "CARGO_HOME", "RUSTUP_HOME", "GEM_HOME"}
    | {"LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "XDG_CACHE_HOME", "LC_ALL", "LC_CTYPE"}
)

# If this process is killed, it can end nothing. So a watcher in the command's group waits on a
# pipe from this process, and ends the group when that closes.
_WATCHED = """\
exec 3<&0 </dev/null
( (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & )
exec /bin/sh -c "$0" 3<&-
"""


class Ran(NamedTuple):
    status: int | None  # `None` if it was stopped
    output: str


class Stop(Protocol):
    """Like an `Event`, it says when work is to end."""

    def is_set(self) -> bool: ...


class Command(NamedTuple):
    """A shell command, for the workspace at `original` or for a copy of it."""

    text: str
    original: Path
    seconds: float
    variables: Mapping[str, str] = {}

    def run(self, folder: Path, stop: Stop) -> Ran:
        environment = environment_for(folder, self.original, self.variables)
        return _run(self.text, folder, environment, self.seconds, stop)


async def off_loop(work: Callable[[], T]) -> T:
    """Run `work` in a thread, to its end, also in a task that has been cancelled."""
    if ON_THE_LOOP.get():
        return work()
    return await uninterrupted(lambda: in_own_thread(work))


async def stoppable(work: Callable[[Event], T]) -> T:
    """Run `work(stop)` in a thread. A cancellation sets `stop`, and waits for it to return."""
    stop = Event()
    if ON_THE_LOOP.get():
        return work(stop)
    task = Task(lambda: in_own_thread(lambda: work(stop)))
    try:
        await task.wait()
    finally:
        stop.set()
        await task.wait_shielded()
    return task.value()


def environment_for(folder: Path, original: Path, extra: Mapping[str, str]) -> dict[str, str]:
    """Return the environment of a command in a workspace, or in a copy of it."""
    environment = {name: value for name, value in os.environ.items() if name in _PASSED_ON}
    # So that `pytest` is found in a virtual environment that nobody has activated.
    environment["PATH"] = f"{environment.get('PATH', os.defpath)}:{Path(sys.executable).parent}"
    # Bytecode is known by its source's size and second, so a quick edit could run the old code.
    environment["PYTHONDONTWRITEBYTECODE"] = "1"
    environment["NO_COLOR"] = "1"
    environment["LOOPWRIGHT_ORIGINAL"] = str(original)
    environment |= extra
    if folder != original:
        redirect = str(Path(__file__).with_name("redirect"))
        paths = filter(None, [redirect, environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        environment["LOOPWRIGHT_COPY"] = str(folder)
        environment["GIT_CEILING_DIRECTORIES"] = str(folder.parent)
    return environment


def _run(
    command: str, folder: Path, environment: Mapping[str, str], seconds: float, stop: Stop
) -> Ran:
    """Run a shell command until it ends, is late or is told to `stop`. Then end its whole group."""
    deadline = time.monotonic() + (seconds or math.inf)
    output = _Output()
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHED, command],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        assert process.stdout is not None
        try:
            while process.poll() is None and not stop.is_set() and time.monotonic() < deadline:
                if not output.read(process.stdout):
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL)
            status = process.returncode
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS, if only zombies are left
                os.killpg(process.pid, signal.SIGKILL)
        # The pipe closes when the last of the group has died. One that left it is not waited for.
        patience = time.monotonic() + 1
        while output.read(process.stdout) and time.monotonic() < patience:
            pass
    # A copy's path differs in each run, and would make equal outputs differ.
    return Ran(status, output.text().replace(f"{folder}/", "").replace(str(folder), "."))


class _Output:
    """The start and the end of what a command prints, in bounded memory."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._is_cut = False

    def read(self, pipe: IO[bytes]) -> bool:
        """Take in what comes within a moment, and say whether the pipe is still open."""
        with selectors.DefaultSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            if not selector.select(_POLL):
                return True
        chunk = os.read(pipe.fileno(), 1 << 16)
        self._kept += chunk
        if len(self._kept) > 2 * _KEPT_BYTES:
            del self._kept[_KEPT_BYTES:-_KEPT_BYTES]
            self._is_cut = True
        return bool(chunk)

    def text(self) -> str:
        gap = b"\n[...]\n" if self._is_cut else b""
        whole = self._kept[:_KEPT_BYTES] + gap + self._kept[_KEPT_BYTES:]
        return whole.decode(errors="replace").replace("\0", "\ufffd")

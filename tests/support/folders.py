"""Making folders, reading them back whole, and steps that write in a workspace."""

import os
import stat
import subprocess
from pathlib import Path

from loopwright import Fallback, SequentialFlow, Verdict, as_agent, current_call


def make(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def texts(folder):
    """Return each file's text by its path, leaving out `.git`."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in filter(os.path.isfile, (f"{parent}/{name}" for name in files)):
            with open(path) as file:
                found[path.removeprefix(f"{folder}/")] = file.read()
    return found


def everything(folder):
    """Return the mode and the bytes of all that is in a folder, `.git` too."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (f"{parent}/{name}" for name in [*folders, *files]):
            mode = os.lstat(path).st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else None
            content = Path(path).read_bytes() if stat.S_ISREG(mode) else content
            found[path.removeprefix(f"{folder}/")] = oct(mode), content
    return found


def git(folder, *arguments):
    settings = [
        "-c",
        "core.protectNTFS=false",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "maintenance.auto=false",
    ]
    command = ["git", *settings, *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def commit_all(folder):
    git(folder, "init", "-q", "--template=")
    make(folder, {".git/hooks/pre-push": "mine", ".git/info/exclude": ""})
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "-m", "Begin")
    return folder


def here():
    return current_call().workspace


def writes(files, name="write", then=None):
    """Return a step that writes these files, and then raises `then` if that is given."""

    def write(message):
        make(here(), files)
        if then is not None:
            raise then
        return name

    return as_agent(write, name=name)


def coder(*numbers):
    """Return a step that writes the next of these numbers to the file `code`."""
    left = iter(numbers)

    async def code(message):
        (here() / "code").write_text(str(number := next(left)))
        return f"wrote {number}"

    return code


def four_tidy_tests(draft):
    passing = int((here() / "code").read_text())
    return Verdict(passing == 4, f"{passing} of 4", passing)


def four_tests(draft):
    """Like `four_tidy_tests`, but it leaves a file behind, as most test runners do."""
    verdict = four_tidy_tests(draft)
    (here() / "judge.cache").write_text("no part of a draft")
    return verdict


def undone(step):
    """Return a flow that runs a step in an attempt that then fails."""
    return Fallback([SequentialFlow([step, writes({}, "fails", OSError())]), lambda _: "other"])

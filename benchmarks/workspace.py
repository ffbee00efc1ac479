"""What a workspace costs on a real tree, against git's own commands on the same tree.

The tree is the first 20,000 files of this Python's library and packages. Times are on the clock,
because most of the work is in git's processes, and the two sides take turns.
"""

import math
import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import anyio

from loopwright import BestOf, SequentialFlow, as_agent, current_call

from .bars import Bar, ratio

FILES = 20_000
_LARGEST = 200_000  # bytes; larger ones are mostly compiled libraries, which no project tracks
_EDITS = 15
_COPIES = 3


def _real_files() -> Iterator[tuple[Path, Path]]:
    tops = {"packages": Path(anyio.__file__).parents[1], "library": Path(os.__file__).parent}
    for name, top in tops.items():
        for parent, folders, files in os.walk(top):
            folders[:] = sorted(set(folders) - {"__pycache__", "site-packages"})
            for path in (Path(parent, file) for file in sorted(files)):
                is_source = path.is_file() and path.stat().st_size < _LARGEST
                if is_source and not path.name.startswith(".git"):
                    yield path, name / path.relative_to(top)


def _git(folder: Path, *arguments: str) -> float:
    settings = ("user.name=bench", "user.email=bench@example.com", "gc.auto=0")
    command = ["git", *(word for each in settings for word in ("-c", each)), *arguments]
    began = perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return perf_counter() - began


def _make_repository(folder: Path) -> list[Path]:
    paths = []
    for source, name in islice(_real_files(), FILES):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
        paths.append(name)
    if len(paths) < FILES:
        raise RuntimeError(f"This Python has {len(paths):,} files, and the tree needs {FILES:,}.")
    sleep(1.2)  # git reads a file again and again while it is as new as the index
    _git(folder, "init", "-q")
    _git(folder, "-c", "core.bigFileThreshold=1", "add", "-A")  # into a pack, as in a clone
    _git(folder, "commit", "-q", "-m", "The tree")
    return paths


def measure(scratch: str) -> list[Bar]:
    folder = Path(scratch, "tree")
    os.environ["LOOPWRIGHT_SNAPSHOTS"] = str(Path(scratch, "snapshots"))
    paths = _make_repository(folder)
    times: dict[str, list[float]] = defaultdict(list)
    edited = iter(paths[:: FILES // _EDITS])
    began = perf_counter()

    def lap(name: str) -> None:
        nonlocal began
        times[name].append(perf_counter() - began)
        began = perf_counter()

    async def edit(_: object) -> None:
        """Time all that happens between the end of one such step and the start of the next."""
        nonlocal began
        lap("snapshot after one edit" if times else "first snapshot of a folder")
        with (current_call().workspace / next(edited)).open("a") as file:
            file.write("# edited\n")
        times["git status"].append(_git(folder, "status", "--porcelain"))
        began = perf_counter()

    SequentialFlow([edit] * _EDITS).call_sync(None, workspace=folder)

    async def start(_: object) -> None:
        lap("start of a later call")

    async def worktree(_: object) -> None:
        nonlocal began
        times["git worktree add"].append(
            _git(folder, "worktree", "add", tempfile.mkdtemp(dir=scratch))
        )
        began = perf_counter()

    async def candidate(_: object) -> None:
        lap("a candidate's copy")

    contest = BestOf(candidate, 1, judge=as_agent(lambda _: 1, name="judge"))
    for _ in range(_COPIES):
        began = perf_counter()
        result = SequentialFlow([start, worktree, contest]).call_sync(None, workspace=folder)
        assert result.completed
    ms = {name: median(each) * 1000 for name, each in times.items()}
    pairs = [
        ("snapshot after one edit", "git status", 3),
        ("a candidate's copy", "git worktree add", 1.5),
    ]
    bars = [ratio(f"{a}, against `{b}`", ms[a], ms[b], "ms", limit) for a, b, limit in pairs]
    starts = "first snapshot of a folder", "start of a later call"
    return bars + [Bar(name, ms[name], math.inf, " ms") for name in starts]

"""Runs that edit folders with tools and commands, and are stopped at random."""

import asyncio
import os
import random
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from loopwright import (
    BestOf,
    CallFinished,
    CallStarted,
    CycleFlow,
    Event,
    Result,
    Writer,
    current_call,
    current_cycle,
    read_result,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from loopwright.workspace import file_tools, passes, shell_tool

AT_ONCE = 4  # folders, each of which has two runs that must take turns
_CALLS = 40  # about as many as a run starts
# Each command leaves a process behind, which holds this pipe open until it is ended.
_LINGER = 'exec 4>"$LOOPWRIGHT_ORIGINAL/../pipe"; sleep 600 &'
_MARKER = re.compile(r"editor\d+[ab]")


def _reply(request: Any) -> Any:
    """Write the files of one draft. The second cycle's is worse than the first's."""
    marker = current_call().context
    number = current_cycle().number
    if request.messages[-1].role == "tool":
        return f"{marker} {number}"
    return [
        tool_call("write_file", path=f"{marker}/score", content=str(3 - number)),
        tool_call("shell", command=f"{_LINGER} echo {marker} {number} > {marker}/draft"),
    ]


def _build() -> CycleFlow:
    writer = Writer(model=ScriptedModel(_reply), tools=[*file_tools(), shell_tool(["*"])])
    tests = passes(f"{_LINGER} touch cache; cat */score 2>&-; false", score=_sum_of_digits)
    steps = [BestOf(writer, 2, judge=tests)]
    return CycleFlow(steps, observer=tests, cycles=2, revise="best", returns="best", name="editor")


def _sum_of_digits(output: str) -> int:
    return sum(map(int, output.strip()))


def files_in(folder: Path) -> dict[str, str]:
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in found}


def complaints(marker: str, result: Result[Any], before: dict, after: dict) -> list[str]:
    """Compare what a run says that it has left with what it found and left in its folder."""
    found = []
    changed = tuple(sorted({name for name, _ in before.items() ^ after.items()}))
    if changed != (result.changes.files if result.changes else ()):
        found.append(f"a folder is not the reported draft: {changed}, {result.changes}")
    if after.get(f"{marker}/draft", "").strip() != (result.output or ""):
        found.append(f"a folder is not that of the output: {after}, {result.output!r}")
    if set(_MARKER.findall(f"{changed} {result.changes and result.changes.diff}")) - {marker}:
        found.append(f"a draft holds another run's files: {marker}, {changed}")
    return found


class Editors:
    def __init__(self, store: SQLiteStore, scratch: Path, seed: int) -> None:
        self.problems: list[str] = []
        self.tally: Counter[str] = Counter()
        self._store = store
        self._scratch = scratch
        self._seed = seed
        self._flow = _build()

    async def run(self, numbers: range) -> None:
        snapshots = self._scratch / "snapshots"
        os.environ["LOOPWRIGHT_SNAPSHOTS"] = str(snapshots)
        os.mkfifo(self._scratch / "pipe")
        pipe = os.open(self._scratch / "pipe", os.O_RDONLY | os.O_NONBLOCK)
        waiting = iter(numbers)

        async def work() -> None:
            for number in waiting:
                await self._share_a_folder(number)

        await asyncio.gather(*(work() for _ in range(AT_ONCE)))
        try:
            os.read(pipe, 1)
        except BlockingIOError:
            self.problems.append("a command's process is left: its pipe is still open")
        os.close(pipe)
        if left := [*snapshots.glob("*/scratch-*"), *snapshots.glob("*/working")]:
            self.problems.append(f"copies or notes are left: {left}")

    async def _share_a_folder(self, number: int) -> None:
        """Start two runs at once. One finishes, and one is stored and stopped."""
        dice = random.Random(f"{self._seed} {number}")
        folder = self._scratch / f"folder{number}"
        folder.mkdir()
        (folder / "mine").write_text("a person's")
        first = f"editor{number}a"
        second = f"editor{number}b"
        results = await asyncio.gather(
            self._flow.call("go", workspace=folder, context=first),
            self._stopped(second, folder, dice),
        )
        now = files_in(folder)
        for marker, result in zip((first, second), results, strict=True):
            without = {name: text for name, text in now.items() if not name.startswith(marker)}
            self.problems += complaints(marker, result, without, now)
        if results[0].output != f"{first} 1":
            self.problems.append(f"an editor's output is wrong: {results[0]!r}")
        if {name: text for name, text in now.items() if "/" not in name} != {"mine": "a person's"}:
            self.problems.append(f"a person's file has changed, or a judge's is left: {now}")

    async def _stopped(self, marker: str, folder: Path, dice: random.Random) -> Result[Any]:
        way = dice.choice(["abort", "task"])
        calls_left = dice.randint(2, _CALLS)
        is_due = asyncio.Event()

        def count(event: Event) -> None:
            nonlocal calls_left
            calls_left -= isinstance(event, CallStarted)
            if not calls_left or (isinstance(event, CallFinished) and event.path == "editor"):
                is_due.set()

        options: Any = {"workspace": folder, "context": marker, "store": self._store}
        task = asyncio.create_task(self._flow.call("go", run_id=marker, on_event=count, **options))
        await is_due.wait()
        await asyncio.sleep(0.05 * dice.random())
        self.tally[f"editors stopped by {way}"] += 1
        if way == "abort":
            await self._store.abort(marker)
            return await task
        task.cancel()
        with suppress(asyncio.CancelledError):
            return await task
        return await read_result(marker, store=self._store)

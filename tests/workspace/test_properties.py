"""Over random nestings: however a call ends, the folder holds the draft that it reports."""

import json
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path
from random import Random

import anyio
import pytest

from loopwright import Budget, BudgetExceeded, Paused, ask, current_call, partial_result
from loopwright.stores import SQLiteStore
from tests.support.file_nestings import Nesting, draft_in
from tests.support.folders import commit_all, everything, git, make

pytestmark = pytest.mark.anyio

SEEDS = range(int(os.environ.get("WORKSPACE_SEEDS", "9")))


@pytest.fixture
def anyio_backend(seed):
    return "trio" if seed % 2 else "asyncio"


@pytest.fixture(scope="module")
def killer():
    command = [sys.executable, "-m", "tests.support.file_nestings"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


class Project:
    """A user's repository, with work that is staged, unstaged, untracked and ignored."""

    def __init__(self, folder):
        self.folder = commit_all(make(folder, {"shared/a": "1\n", "b": "", ".gitignore": "*.log"}))
        git(make(folder, {"b": "staged"}), "add", "b")
        make(folder, {"b": "unstaged", "untracked": "mine", "ignored.log": "mine"})
        self._start = draft_in(folder)
        self._rest = self._all_but_the_work()

    def _all_but_the_work(self):
        found = everything(self.folder).items()
        return {name: each for name, each in found if not name.startswith("shared")}

    def check(self, result):
        """Check the folder against a result, and return its draft."""
        draft = draft_in(self.folder)
        assert self._all_but_the_work() == self._rest
        differing = {name for name, _ in draft.items() ^ self._start.items()}
        assert result.changes.files == tuple(sorted(differing))
        if "broadcast" not in repr(list(result.walk())) or result.completed:
            assert draft == (result.output or self._start)
        assert not any(name.endswith("half") for name in draft)
        return draft


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_folder_is_the_reported_draft_with_or_without_a_resume(tmp_path, seed, killer):
    random = Random(seed)
    paths = []

    async def note():
        paths.append(current_call().path)

    plain = Project(tmp_path / "plain")
    usual = await Nesting(seed, note).flow.call("go", workspace=plain.folder)
    expected = plain.check(usual)
    flow = Nesting(seed, note).flow

    aborted = Project(tmp_path / "aborted")
    steps = count()
    last = random.randrange(len(paths))

    async def abort():
        if next(steps) == last:
            run.abort()
            await anyio.sleep_forever()

    async with Nesting(seed, abort).flow.start("go", workspace=aborted.folder) as run:
        aborted.check(await run.result())

    async with SQLiteStore(tmp_path / "runs.db") as store:
        poor = Project(tmp_path / "poor")
        options = {"store": store, "run_id": "poor", "workspace": poor.folder}
        budget = Budget(requests=random.randint(1, usual.usage.requests))
        try:
            poor.check(await flow.call("go", budget=budget, **options))
        except BudgetExceeded as error:
            poor.check(partial_result(error))
        assert poor.check(await flow.call("go", budget=Budget(requests=999), **options)) == expected

        paused = Project(tmp_path / "paused")
        askers = random.choices([path for path in paths if "race" not in path], k=2)

        async def question():
            if current_call().path in askers:
                await ask("Go on?")

        options = {"store": store, "run_id": "paused", "workspace": paused.folder, "answers": {}}
        while True:
            try:
                result = await Nesting(seed, question).flow.call("go", **options)
                break
            except Paused as pause:
                paused.check(partial_result(pause))
                options["answers"] = {each.id: "yes" for each in pause.questions}
        assert options["answers"]
        assert paused.check(result) == expected

    killed = Project(tmp_path / "killed")
    statuses = []
    for _ in range(2):
        moment = random.randrange(1, 8 + 4 * len(paths))
        order = [seed, str(killed.folder), str(tmp_path / "killed.db"), moment]
        print(json.dumps(order), file=killer.stdin, flush=True)
        statuses.append(int(await anyio.to_thread.run_sync(killer.stdout.readline)))
    assert statuses[0] == -signal.SIGKILL
    assert statuses[1] in (0, -signal.SIGKILL)
    async with SQLiteStore(tmp_path / "killed.db") as store:
        result = await flow.call("go", workspace=killed.folder, store=store, run_id="job")
    assert killed.check(result) == expected

"""Over random nestings: however a call ends, the folder holds the draft that it reports."""

import json
import os
import shutil
import signal
import subprocess
from itertools import count
from pathlib import Path
from random import Random

import anyio
import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    Paused,
    ask,
    current_call,
    partial_result,
    read_result,
)
from loopwright.core.workspace.recovery import Recovery
from loopwright.stores import SQLiteStore
from tests.support.file_nestings import Nesting, draft_in
from tests.support.folders import commit_all, everything, git, make, texts
from tests.support.fork_server import PYTHON

pytestmark = pytest.mark.anyio

SEEDS = range(int(os.environ.get("WORKSPACE_SEEDS", "9")))


@pytest.fixture
def anyio_backend(seed):
    return "trio" if seed % 2 else "asyncio"


@pytest.fixture(scope="module")
def killer():
    command = [*PYTHON, "-m", "tests.support.file_nestings"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A user's repository, with work that is staged, unstaged, untracked and ignored."""
    folder = tmp_path_factory.mktemp("template")
    commit_all(make(folder, {"shared/a": "1\n", "b": "", ".gitignore": "*.log"}))
    git(make(folder, {"b": "staged"}), "add", "b")
    return make(folder, {"b": "unstaged", "untracked": "mine", "ignored.log": "mine"})


class Project:
    """A copy of that, and what must stay as it is there."""

    def __init__(self, template, folder):
        self.folder = shutil.copytree(template, folder)
        self._start = draft_in(folder)
        self._rest = self._all_but_the_work()

    def _all_but_the_work(self):
        found = everything(self.folder).items()
        return {name: each for name, each in found if not name.startswith(("shared", "people"))}

    def check(self, result):
        """Check the folder against a result, and return its draft."""
        draft = draft_in(self.folder)
        assert self._all_but_the_work() == self._rest
        differing = {name for name, _ in draft.items() ^ self._start.items()}
        assert {name for name in result.changes.files if not name.endswith(".own")} == differing
        assert not any(name.endswith("half") for name in draft)
        if "broadcast" not in repr(list(result.walk())) or result.completed:
            assert draft == (result.output or self._start)
        return draft


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_folder_is_the_reported_draft_with_or_without_a_resume(
    tmp_path, template, seed, killer
):
    random = Random(seed)
    paths = []

    async def note():
        paths.append(current_call().path)

    plain = Project(template, tmp_path / "plain")
    usual = await Nesting(seed, note).flow.call("go", workspace=plain.folder)
    expected = plain.check(usual)
    # A whole run has some seven for each step, so a kill at one of these always comes in time.
    moments = 7 + 4 * len(paths)
    flow = Nesting(seed, note).flow

    aborted = Project(template, tmp_path / "aborted")
    steps = count()
    last = random.randrange(len(paths))

    async def abort():
        if next(steps) == last:
            run.abort()
            await anyio.sleep_forever()

    async with Nesting(seed, abort).flow.start("go", workspace=aborted.folder) as run:
        aborted.check(await run.result())

    async with SQLiteStore(tmp_path / "runs.db") as store:
        poor = Project(template, tmp_path / "poor")
        options = {"store": store, "run_id": "poor", "workspace": poor.folder}
        budget = Budget(requests=random.randint(1, usual.usage.requests))
        try:
            poor.check(await flow.call("go", budget=budget, **options))
        except BudgetExceeded as error:
            poor.check(partial_result(error))
        assert poor.check(await flow.call("go", budget=Budget(requests=999), **options)) == expected

        paused = Project(template, tmp_path / "paused")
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

    async def kill(project, earliest=1):
        moment = random.randrange(earliest, earliest + moments)
        order = [seed, str(project.folder), f"{project.folder}.db", moment]
        print(json.dumps(order), file=killer.stdin, flush=True)
        return int(await anyio.to_thread.run_sync(killer.stdout.readline))

    killed = Project(template, tmp_path / "killed")
    assert await kill(killed) == -signal.SIGKILL
    assert await kill(killed) in (0, -signal.SIGKILL)
    async with SQLiteStore(tmp_path / "killed.db") as store:
        result = await flow.call("go", workspace=killed.folder, store=store, run_id="job")
    assert killed.check(result) == expected

    ended = Project(template, tmp_path / "ended")
    await kill(ended, earliest=12)  # once its workspace is open
    async with SQLiteStore(tmp_path / "ended.db") as store:
        await store.abort("job")
        result = await read_result("job", store=store)
    ended.check(result)
    Recovery(ended.folder).export(result.changes.snapshot, tmp_path / "reported")
    assert draft_in(ended.folder) == draft_in(tmp_path / "reported")


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_persons_edits_stay_or_are_named_as_displaced(tmp_path, template, seed):
    random = Random(seed)
    project = Project(template, tmp_path / "repo")
    certain = {}
    doubtful = {}
    last = random.randrange(30)

    def save(noted, name):
        noted[name] = noted.get(name, "") + f"{len(certain)} {len(doubtful)}\n"
        make(project.folder, {name: noted[name]})

    def between():
        if random.random() < 0.4:
            save(certain, f"people/{random.choice('ab')}.own")

    async def meet():
        if random.random() < 0.2:
            save(doubtful, f"people/during {len(doubtful)}.own")
        if next(steps) == last:
            run.abort()
            await anyio.sleep_forever()

    steps = count()
    async with Nesting(seed, meet, between).flow.start("go", workspace=project.folder) as run:
        result = await run.result()
    project.check(result)
    found = texts(project.folder)
    assert certain.items() <= found.items()
    assert certain.keys().isdisjoint(result.changes.files)
    for number, (snapshot, paths) in enumerate(result.changes.displaced.items()):
        if doubtful.keys() & set(paths):
            Recovery(project.folder).export(snapshot, tmp_path / str(number))
            found |= texts(tmp_path / str(number))
    assert doubtful.items() <= found.items()

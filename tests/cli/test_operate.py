"""The commands that look after a store: runs, questions, answer, prune, erase and show --follow."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event

import anyio
import pytest

from loopwright import SequentialFlow, sleep, supervise
from loopwright.cli.commands import operate
from loopwright.core.journal import timers
from loopwright.stores import SQLiteStore
from tests.support.stores import sql


@pytest.fixture(autouse=True)
def store(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_STORE", "runs.db")


def waiting(command, *options):
    return json.loads(command("questions", "--json", *options).out)


def test_a_question_is_answered_without_the_code(command):
    command("run", "app.py:approve", "it", "--run-id", "job")
    [question] = waiting(command)
    out = command("questions").out
    assert all(text in out for text in ("Publish it?", question["id"], "run job", "yes / no"))

    code, _, err = command("answer", "job", question["id"], "perhaps")
    assert (code, "yes / no" in err) == (2, True)
    assert command("answer", "job", question["id"], "no", "--by", "ann").code == 0
    code, _, err = command("answer", "job", question["id"], "yes")
    assert (code, "already answered by 'ann'" in err) == (2, True)
    assert waiting(command) == []
    assert "answered by ann" in command("questions", "--answered").out

    command("resume", "app.py:approve", "job")
    command("answer", "job", waiting(command, "--run", "job")[0]["id"], "42")
    assert command("resume", "app.py:approve", "job").out == '[false, "42"]\n'


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("answer job abc yes", "no question 'abc'"),
        ("answer other abc yes", "no run 'other'"),
        ("answer job abc", "either an answer or --run-again"),
        ("questions --run other", "no run 'other'"),
        ("show other --follow", "no run 'other'"),
        ("prune --older-than 30", "a unit"),
        ("erase", "at least one tag"),
        ("erase --tag tenant", "a name of its own and a value"),
    ],
)
def test_a_mistake_is_named(command, arguments, cause):
    command("run", "app.py:approve", "it", "--run-id", "job")
    code, _, err = command(*arguments.split())
    assert (code, cause in err) == (2, True)


def test_a_late_answer_is_told_that_the_question_has_expired(command):
    Path("late.py").write_text(
        "from loopwright import ask\n"
        "async def flow(text): return await ask('Pay?', bool, expires=60, default=False)\n"
    )
    command("run", "late.py:flow", "it", "--run-id", "job")
    [question] = waiting(command)
    sql("runs.db", "UPDATE loopwright_questions SET expires = 1")
    code, _, err = command("answer", "job", question["id"], "yes")
    assert (code, "expired at" in err) == (2, True)


def test_a_worker_gets_a_runs_context_from_its_options(command):
    Path("paying.py").write_text(
        "from loopwright import ask, current_call\n"
        "async def flow(text): return await ask('Pay?', bool) and current_call().context\n"
        "def options(run): return {'context': run.run_id.upper()}\n"
    )
    command("run", "paying.py:flow", "it", "--run-id", "ada", "--context", "ADA")
    command("answer", "ada", waiting(command)[0]["id"], "yes")
    command("worker", "paying.py:flow", "--once")
    assert re.search("put off until .* began with a context", command("show", "ada").out)
    sql("runs.db", "UPDATE loopwright_runs SET due = 1")
    assert command("worker", "paying.py:flow", "--once", "--options", "paying.py:options").code == 0
    assert json.loads(command("show", "ada", "--json").out)["output"] == "ADA"


def test_runs_come_newest_first_across_pages(command, monkeypatch):
    monkeypatch.setattr(operate, "_PAGE", 2)
    for name in "abcde":
        command("run", "app.py:shout", "hi", "--run-id", name)
    for options, wanted in [((), "edcba"), (("--limit", "3"), "edc"), (("--flow", "other"), "")]:
        listed = json.loads(command("runs", "--json", *options).out)
        assert "".join(run["run_id"] for run in listed) == wanted
        assert "".join(row[0] for row in command("runs", *options).out.splitlines()[1:]) == wanted


def test_prune_keeps_what_waits(command):
    command("run", "app.py:shout", "hi")
    command("run", "app.py:approve", "it", "--run-id", "job")
    assert command("prune", "--older-than", "1d").out.startswith("Removed 0 runs")
    assert command("prune", "--older-than", "0s").out.startswith("Removed 1 run,")
    assert [run["run_id"] for run in json.loads(command("runs", "--json").out)] == ["job"]


def test_erase_removes_the_runs_that_have_all_its_tags(command):
    with SQLiteStore("runs.db") as store:
        for user in ("ann", "bob"):
            tags = {"tenant": "acme", "user": user}
            SequentialFlow([str]).call_sync("hi", store=store, run_id=user, tags=tags)
    erase = partial(command, "erase", "--tag", "tenant=acme", "--tag", "user=ann")
    assert erase().out == "Erased the runs and conversations with tenant=acme and user=ann.\n"
    assert [run["run_id"] for run in json.loads(command("runs", "--json").out)] == ["bob"]
    code, out, _ = erase()
    assert (code, "nothing was erased" in out) == (0, True)


def test_show_follows_a_run_to_its_pause_or_its_end(command):
    command("run", "app.py:approve", "it", "--run-id", "job")
    out = command("show", "job", "--follow").out
    assert out.startswith("approve: started\n")
    assert out.index("asks Publish it?") < out.index("status   paused")

    command("run", "app.py:capped", "hi", "--run-id", "loop")
    lines = command("show", "loop", "--follow", "--json").out.splitlines()
    assert json.loads(lines[-1])["result"]["output"] == "x!"


def test_show_follows_a_supervised_run_through_its_sleeps(command, folder, monkeypatch):
    monkeypatch.setattr(timers, "SHORT_WAIT", 0.01)

    async def nap(message):
        await sleep(0.4)
        return f"{message}z"

    flow = SequentialFlow([nap, nap], name="naps")

    async def supervised():
        async with SQLiteStore(folder / "runs.db") as store, anyio.create_task_group() as group:
            await flow.submit("", store=store, run_id="job")
            submitted.set()
            group.start_soon(partial(supervise, [flow], store=store))
            while (await store.run("job")).status != "finished":
                pauses.append((await store.run("job")).status == "paused")
                await anyio.sleep(0.02)
            group.cancel_scope.cancel()

    submitted, pauses = Event(), []
    with ThreadPoolExecutor() as pool:
        work = pool.submit(anyio.run, supervised)
        assert submitted.wait(30)
        lines = command("show", "job", "--follow", "--json").out.splitlines()
        work.result()
    assert any(pauses)
    assert json.loads(lines[-1])["result"]["output"] == "zz"
    assert lines == command("show", "job", "--follow", "--json").out.splitlines()

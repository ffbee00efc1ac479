"""Real worker processes that are killed, frozen, replaced and cut off from their database."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import anyio
import pytest

from loopwright import Paused, RunAbortedError, StoppedByAbort
from loopwright.stores import PostgresStore
from loopwright.temporal import Fleet, TemporalError
from tests.support.fleet import ROOT, effects, until, worker_process
from tests.support.services import Postgres
from tests.support.stores import process

pytestmark = [pytest.mark.anyio, pytest.mark.services]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # what is tested here happens in the workers


@pytest.fixture
def fleet(site):
    return Fleet(**site, takeover=5)  # long enough that a busy machine is not taken for a dead one


@pytest.fixture
def hire(url, site, tmp_path):
    with ExitStack() as stack:
        yield lambda url=url: stack.enter_context(worker_process(url, site["task_queue"], tmp_path))


async def reach_the_middle(fleet, folder):
    """Start a count to ten, and return the pid of the worker that is held in its sixth step."""
    await fleet.start("count", 0, run_id="job")
    return (await until(lambda: effects(folder)[5:]))[0][1]


def steps(numbers, pid):
    return [(str(number), pid) for number in numbers]


async def test_a_killed_workers_run_is_finished_by_the_other(fleet, hire, tmp_path):
    workers = {worker.pid: worker for worker in (hire(), hire())}
    victim = workers.pop(await reach_the_middle(fleet, tmp_path))
    victim.kill()
    victim.wait()
    (tmp_path / "go").touch()
    result = await fleet.result("job")
    assert (result.output, result.cycles) == (10, 10)
    assert effects(tmp_path) == steps(range(6), victim.pid) + steps(range(5, 10), *workers)


async def test_a_frozen_worker_that_wakes_cannot_write(fleet, store, hire, tmp_path):
    frozen = hire()
    await reach_the_middle(fleet, tmp_path)
    other = hire()
    frozen.send_signal(signal.SIGSTOP)
    await until(lambda: ("5", other.pid) in effects(tmp_path))
    (tmp_path / "go").touch()
    assert (await fleet.result("job")).output == 10
    journal, info = await store.read("job"), await store.run("job")
    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()
    assert frozen.wait() == 0  # so whatever it was going to write, it has tried
    assert (await store.read("job"), await store.run("job")) == (journal, info)
    assert effects(tmp_path) == steps(range(6), frozen.pid) + steps(range(5, 10), other.pid)


async def test_a_worker_that_shuts_down_hands_its_run_on(site, hire, tmp_path):
    fleet = Fleet(**site, takeover=3600, attempts=1)  # so that neither can be what moves it
    leaving = hire()
    await reach_the_middle(fleet, tmp_path)
    leaving.terminate()
    assert leaving.wait() == 0
    (tmp_path / "go").touch()
    other = hire()
    assert (await fleet.result("job")).output == 10
    assert effects(tmp_path) == steps(range(6), leaving.pid) + steps(range(5, 10), other.pid)


@pytest.mark.parametrize("down_for", [0, 4], ids=["briefly", "past the store's timeout"])
async def test_a_run_outlives_a_restart_of_postgres(site, hire, tmp_path, down_for, monkeypatch):
    monkeypatch.setenv("STORE_TIMEOUT", "0.5" if down_for else "120")
    with Postgres() as server, PostgresStore(server.url) as store:
        fleet = Fleet(**site | {"store": store}, takeover=5)
        hire(server.url)
        await reach_the_middle(fleet, tmp_path)
        server.crash()
        (tmp_path / "go").touch()
        await anyio.sleep(down_for)
        server.start()
        assert (await fleet.result("job")).output == 10
    unrecorded = "5" if down_for else ""
    assert "".join(what for what, _ in effects(tmp_path)) == f"012345{unrecorded}6789"


async def test_another_process_aborts_a_run(fleet, url, hire, tmp_path):
    hire()
    await reach_the_middle(fleet, tmp_path)
    async with anyio.create_task_group() as group:

        async def abort():
            with process(url, "await store.abort('job')") as other:
                await until(lambda: other.poll() is not None)

        group.start_soon(abort)
        result = await fleet.result("job")
    assert (result.output, result.stopped, result.completed) == (5, StoppedByAbort(), False)
    with pytest.raises(RunAbortedError):
        await fleet.resume("job")
    assert len(effects(tmp_path)) == 6


async def test_an_approval_arrives_after_every_worker_was_replaced(fleet, site, hire, tmp_path):
    old = [hire(), hire()]
    await fleet.start("refund", "order 7", run_id="job")
    with pytest.raises(Paused):
        await fleet.result("job")
    for worker in old:
        worker.kill()
    new, later = hire(), Fleet(**site)
    [question] = await later.questions("job")
    assert question.text == "Refund order 7?"
    await later.resume("job", answers={question.id: True})
    assert (await later.result("job")).output == "paid"
    assert [what for what, _ in effects(tmp_path)] == ["prepare", "pay"]
    assert effects(tmp_path)[1][1] == new.pid


async def test_a_run_that_kills_its_workers_is_given_up(site, hire, tmp_path):
    fleet = Fleet(**site, takeover=5, attempts=2)
    workers = [hire(), hire(), hire()]
    await fleet.start("crash", None, run_id="job")
    with pytest.raises(TemporalError, match="no longer retried"):
        await fleet.result("job")
    assert sorted(worker.poll() is None for worker in workers) == [False, False, True]


async def test_the_command_serves_a_flow_until_it_is_told_to_stop(fleet, url, site, tmp_path):
    (tmp_path / "app.py").write_text("def shout(text):\n    return text.upper()\n")
    command = [sys.executable, "-c", "from loopwright.cli import main; main()", "worker"]
    command += [f"{tmp_path}/app.py:shout", "--store", url, "--task-queue", site["task_queue"]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as worker:
        try:
            with anyio.fail_after(90):
                assert (await fleet.flow("shout").call("hello")).output == "HELLO"
        finally:
            worker.terminate()
        output = worker.communicate()[0]
    assert worker.returncode == 0
    assert url.split(":")[2].partition("@")[0] not in output


def test_a_forked_child_is_not_left_waiting_for_its_parents_thread(url, site):
    source = """if True:
        import asyncio, os, signal, sys
        from loopwright.stores import PostgresStore
        from loopwright.temporal import Fleet
        def start():
            store = PostgresStore(sys.argv[1])
            fleet = Fleet(store=store, temporal=sys.argv[2], task_queue=sys.argv[3])
            asyncio.run(fleet.start("count", 0))
        start()
        if os.fork() == 0:
            signal.alarm(60)
            try:
                start()
            except Exception as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    command = [sys.executable, "-c", source, url, site["temporal"], site["task_queue"]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "fork" in done.stdout

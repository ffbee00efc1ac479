import asyncio
import secrets
import sys
from urllib.parse import urlsplit

import pytest

from loopwright.stores import PostgresStore
from loopwright.temporal import Fleet
from tests.support.services import empty_database, setting


def test_a_missing_extra_is_named(command, monkeypatch):
    for name in ["temporalio", *(name for name in sys.modules if name.startswith("temporalio."))]:
        monkeypatch.setitem(sys.modules, name, None)
    code, _, err = command("worker", "app.py:shout", "--store", "runs.db")
    assert (code, err.count("\n"), "[temporal]" in err) == (2, 1, True)


@pytest.mark.services
def test_a_worker_serves_its_flows_until_it_is_told_to_stop(spawn, command):
    url, address, queue = empty_database(), setting("TEMPORAL_ADDRESS"), secrets.token_hex(6)
    where = ["--store", url, "--temporal", address, "--task-queue", queue]
    worker = spawn("worker", "app.py:shout", "app.py:slow", *where, "--grace", "0.1")
    assert worker.stderr.readline() == f"Serving shout, slow on the task queue {queue}\n"

    async def use():
        async with PostgresStore(url) as store:
            fleet = Fleet(store=store, temporal=address, task_queue=queue)
            await fleet.start("slow", "hi", run_id="stuck")
            return await fleet.result(await fleet.start("shout", "hi"))

    assert asyncio.run(use()).output == "HI"
    assert "waiting\n" in worker.stderr
    worker.terminate()
    assert worker.wait() == 0
    assert worker.stderr.read().endswith("Stopped\n")
    assert "shout  finished" in command("runs", "--store", url).out


@pytest.mark.services
def test_the_suggested_command_leaves_out_the_password(command):
    url = empty_database()
    if (password := urlsplit(url).password) is None:
        password = "hunter2"
        url += f"&password={password}"
    code, out, err = command("run", "app.py:approve", "it", "--store", url)
    assert (code, "loopwright resume" in err, password in out + err) == (3, True, False)

"""What the tests of both stores do behind a store's back."""

import shutil
import sqlite3
import subprocess
import textwrap
from contextlib import closing, contextmanager
from pathlib import Path

import anyio

from tests.support import services
from tests.support.fork_server import PYTHON


def sql(location, statement):
    if "://" in str(location):
        return services.sql(location, statement)
    with closing(sqlite3.connect(location, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@contextmanager
def locked(location):
    """Keep every writer of runs waiting, as another program's open transaction would."""
    if "://" in str(location):
        import psycopg

        with psycopg.connect(location) as connection:
            connection.execute("LOCK loopwright_runs IN EXCLUSIVE MODE")
            yield
    else:
        with closing(sqlite3.connect(location, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


@contextmanager
def process(location, body, python=PYTHON):
    """Run async code that has `store` in another process, which is killed afterwards."""
    source = (
        "import asyncio, os, sys\n"
        "from loopwright import OwnershipError, RunAbortedError, StoreError, UnknownRunError\n"
        "from loopwright.stores import open_store\n"
        "store = open_store(sys.argv[1])\n"
        f"async def main():\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        "asyncio.run(main())"
    )
    command = [*python, "-u", "-Werror", "-c", source, str(location)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


async def together(*calls):
    """Await all of these at once, and return each one's value or exception."""
    outcomes = [None] * len(calls)

    async def one(index):
        try:
            outcomes[index] = await calls[index]
        except Exception as error:
            outcomes[index] = error

    async with anyio.create_task_group() as group:
        for index in range(len(calls)):
            group.start_soon(one, index)
    return outcomes


async def pairs(store, run_id):
    return [(row.key, row.body) for row in await store.read(run_id, limit=100_000)]


def restore(name, location):
    """Put the fixture of this name, such as "version1_chats", at an empty location."""
    source = Path(__file__).parents[1] / "fixtures" / name
    if "://" in str(location):
        sql(location, source.with_suffix(".sql").read_text(encoding="utf-8"))
    else:
        shutil.copy(source.with_suffix(".db"), location)
    sql(location, "UPDATE loopwright_runs SET expires = 0")  # whatever this machine's clock says

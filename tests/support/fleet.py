"""Flows for workers in other processes: python -m tests.support.fleet STORE QUEUE FOLDER"""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio

from loopwright import CycleFlow, SequentialFlow, ask, current_call
from loopwright.stores import PostgresStore
from loopwright.temporal import Worker

ROOT = Path(__file__).parents[2]


async def until(condition):
    """Wait for something that another process does."""
    with anyio.fail_after(120):
        while not (value := condition()):
            await anyio.sleep(0.02)
    return value


def effects(folder):
    """Return the (what, pid) of every effect that has started, in order."""
    log = Path(folder, "effects")
    lines = log.read_text().splitlines() if log.exists() else []
    return [(what, int(pid)) for what, pid in map(str.split, lines)]


def note(what):
    with Path(current_call().context, "effects").open("a") as log:
        log.write(f"{what} {os.getpid()}\n")


async def add_one(number):
    note(number)
    if number == 5:  # where the tests step in
        await until(Path(current_call().context, "go").exists)
    return number + 1


async def prepare(order):
    note("prepare")
    return order


async def approve(order):
    return await ask(f"Refund {order}?", returns=bool)


async def pay(approved):
    note("pay")
    return "paid" if approved else "refused"


async def crash(_):
    note("crash")
    os._exit(1)


count = CycleFlow([add_one], cycles=10, name="count")
refund = SequentialFlow([prepare, approve, pay], name="refund")


@contextmanager
def worker_process(url, task_queue, folder):
    command = [sys.executable, "-m", "tests.support.fleet", url, task_queue, str(folder)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "serving\n"
            yield process
        finally:
            process.kill()


async def serve(url, task_queue, folder):
    worker = Worker(
        [count, refund, crash],
        store=PostgresStore(url, timeout=float(os.environ.get("STORE_TIMEOUT", 30))),
        task_queue=task_queue,
        grace=0.2,
        context=folder,
    )
    signal.signal(signal.SIGTERM, lambda *_: worker.stop())
    async with worker:
        print("serving", flush=True)
        await worker.wait()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

"""A tuning that is killed at random points until it ends.

    python -m tests.support.killed_tuning FOLDER store|cache

Each attempt is a fork of this process, so that the imports are paid for once.
"""

import os
import random
import signal
import sys
import threading
import zlib
from pathlib import Path

import anyio
import gepa  # noqa: F401

from loopwright import Budget
from loopwright.datasets import Cache, Rewrite, tune
from loopwright.stores import SQLiteStore
from tests.support.tuned import HINT, World, adviser, is_right, rows


def attempt(folder, keeper, backend, requests, delay):
    """Tune, and die `delay` seconds after starting this many requests."""
    folder.mkdir(exist_ok=True)
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(log, b"start\n")
    fuse = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
    fuse.daemon = True

    async def seen(text):
        nonlocal requests
        os.write(log, f"{zlib.crc32(text.encode())}\n".encode())
        if (requests := requests - 1) == 0:
            fuse.start()
        await anyio.sleep(0.001)

    async def advise(request):
        await seen(request.messages[-1].text)
        return HINT

    async def main():
        world = World(seen)
        space = {"cycles": [1, 3], "writer.model": [world.weak]}
        space["writer.system_prompt"] = Rewrite(adviser(advise))
        async with SQLiteStore(folder / "runs.db") as store:
            options = {"store": store} if keeper == "store" else {"cache": Cache(folder / "cache")}
            tuning = await tune(
                world.flow,
                rows(20),
                message="task",
                scorer=is_right,
                goal="cheapest",
                space=space,
                budget=Budget(requests=400),
                concurrency=1,
                **options,
            )
        found = tuning.name, tuning.verdict, tuning.comparison, tuning.candidates
        (folder / "found").write_text(repr(found))

    anyio.run(main, backend=backend)


def in_a_fork(*plan):
    if (child := os.fork()) == 0:
        attempt(*plan)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main(folder, keeper, seed="0"):
    chance = random.Random(keeper + seed)
    World().flow.call_sync("task 1.")
    if code := in_a_fork(Path(folder, "whole"), keeper, "asyncio", -1, 0):
        return code
    for number in range(200):
        plan = ("asyncio", "trio")[number % 2], chance.randrange(1, 24), chance.uniform(0, 0.005)
        if (code := in_a_fork(Path(folder, "killed"), keeper, *plan)) != -signal.SIGKILL:
            return code
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Guards in parallel branches each take their own text out of a loop's task."""

import re

import anyio
import pytest

from loopwright import BroadcastFlow, CycleFlow, Guard, Paused, as_agent, ask, current_cycle
from loopwright.stores import SQLiteStore

pytestmark = pytest.mark.anyio
TASK = "refund 4111 to ann@shop"


def hiding(pattern, turns):
    async def hide(text):
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        return re.sub(pattern, "_", text)

    return hide


def desk(seen, first_step, turns):
    def reader(name):
        async def read(message):
            await ask("Go on?")
            seen[name] = current_cycle().task
            return message

        return as_agent(read, name=name)

    guards = [
        Guard(reader("no cards"), input=hiding(r"\d+", turns[0])),
        Guard(reader("no mail"), input=hiding(r"\S+@\S+", turns[1])),
    ]
    return CycleFlow([first_step, BroadcastFlow(guards), reader("after")], cycles=1)


@pytest.mark.parametrize("first_step", [str, str.upper])
@pytest.mark.parametrize("turns", [(0, 0), (9, 1)])
@pytest.mark.parametrize("is_resumed", [False, True])
async def test_neither_undoes_the_other(first_step, turns, is_resumed, empty_store_file):
    seen = {}
    with SQLiteStore(empty_store_file) as store:
        run = {"store": store, "run_id": "run"} if is_resumed else {}
        if is_resumed:
            with pytest.raises(Paused):
                await desk(seen, first_step, turns).call(TASK, **run)
        await desk(seen, first_step, turns[::-1]).call(TASK, human=str, **run)
    assert "4111" not in seen["no cards"] + seen["after"]
    assert "ann" not in seen["no mail"] + seen["after"]
    assert all(task.startswith("refund") for task in seen.values())

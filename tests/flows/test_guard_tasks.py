"""Guards in parallel branches each take their own text out of a loop's task."""

import re
from itertools import permutations

import anyio
import pytest

from loopwright import BroadcastFlow, CycleFlow, Guard, Paused, as_agent, ask, current_cycle
from loopwright.stores import SQLiteStore

pytestmark = pytest.mark.anyio
TASK = "refund 4111 to ann@shop"


def hiding(pattern, turns, mask="_"):
    async def hide(text):
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        return re.sub(pattern, mask, text)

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


@pytest.mark.parametrize(
    ("patterns", "task"),
    [
        ([r"\d+", r"\d+"], "refund mask0 to ann@shop"),
        ([r"\d+", "ann", r"\d+|ann"], "refund mask2 to mask2@shop"),
        ([r"\d+", "ann", r"\d+"], "refund [withheld] to [withheld]@shop"),
    ],
)
async def test_the_task_is_the_same_whichever_ends_first(patterns, task):
    async def read(_):
        return current_cycle().task

    for order in permutations(range(len(patterns))):
        checks = [hiding(each, 9 * order[n], f"mask{n}") for n, each in enumerate(patterns)]
        guards = BroadcastFlow([Guard(read, input=check) for check in checks])
        assert (await CycleFlow([guards, read], cycles=1).call(TASK)).output == task

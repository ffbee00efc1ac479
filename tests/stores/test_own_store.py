"""A store that a user wrote, which has the `Store` protocol and nothing more."""

import codecs

import pytest

from loopwright import ConfigError, Paused, Store
from loopwright.core.journal.stored_memory import stored_memory
from loopwright.stores import SQLiteStore
from tests.fixtures.chats import Desk
from tests.support.stores import sql

pytestmark = pytest.mark.anyio


class Plain:
    def __init__(self, inner):
        for name in vars(Store):
            if not name.startswith("_"):
                setattr(self, name, getattr(inner, name))


class Scrambling(SQLiteStore):
    async def read_log(self, memory_id, **options):
        page = await super().read_log(memory_id, **options)
        return page._replace(rows=[(at, codecs.decode(row, "rot13")) for at, row in page.rows])

    async def write_log(self, memory_id, seen, rows, **options):
        rows = [codecs.encode(row, "rot13") for row in rows]
        return await super().write_log(memory_id, seen, rows, **options)


async def test_the_protocol_is_all_that_runs_and_memories_need(store):
    plain, desk = Plain(store), Desk()
    memory = stored_memory(plain, "ann")  # as a fleet's `memory_id` gives it
    await desk.agent.call("Hi", store=plain, memory=memory, tags={"user": "ann"})
    with pytest.raises(Paused):
        await desk.agent.call("wait", store=plain, run_id="job", memory=memory)
    for _ in range(2):
        result = await desk.agent.resume("job", store=plain, human=lambda _: True)
    assert (result.output, len(await memory.transcript()), desk.ran) == (
        "Heard 7",
        8,
        {"refund": 1},
    )


async def test_a_subclass_can_write_memories_in_its_own_way(tmp_path):
    for expected in "Heard 1", "Heard 3":
        async with Scrambling(tmp_path / "runs.db") as store:
            result = await Desk().agent.call("Secret", memory=store.memory("ann"))
        assert result.output == expected
    assert "Frperg" in str(sql(store.path, "SELECT * FROM loopwright_log"))


async def test_a_store_whose_own_way_would_be_passed_over_is_refused(tmp_path):
    class Encrypting(SQLiteStore):
        async def write_memory(self, memory_id, revision, text): ...

    async with Encrypting(tmp_path / "runs.db") as store:
        with pytest.raises(ConfigError, match=r"write_memory.*write_log"):
            store.memory("ann")
        with pytest.raises(ConfigError, match=r"write_memory.*write_log"):
            await Desk().agent.call("Hi", store=store)

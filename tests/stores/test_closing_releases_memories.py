"""A process keeps the latest stored conversations loaded, but not those of a closed store."""

import gc
import weakref

import pytest

from loopwright import Message
from loopwright.stores import SQLiteStore


@pytest.mark.anyio
async def test_closing_a_store_lets_go_of_its_memories_alone(tmp_path):
    async with SQLiteStore(tmp_path / "a.db") as kept, SQLiteStore(tmp_path / "b.db") as closed:
        for store in kept, closed:
            await store.memory("user").extend("support", [Message.user("Hello")])
        memories = [weakref.ref(store.memory("user")) for store in (kept, closed)]
        await closed.aclose()
        gc.collect()
        assert [memory() is not None for memory in memories] == [True, False]
        assert len(await closed.memory("user").transcript()) == 1

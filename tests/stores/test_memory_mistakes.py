"""Slips that would leave a conversation unread, unwritten or not erased."""

import pytest

from loopwright import (
    ConfigError,
    Guard,
    HandoffFlow,
    LLMAgent,
    Memory,
    Message,
    Paused,
    ask,
)
from loopwright.stores import SQLiteStore, open_store
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio

CHAT = [Message.user("I am Bob."), Message("assistant", "Hello.")]


def agent(name):
    return LLMAgent(name=name, model=ScriptedModel(lambda request: str(len(request.messages))))


async def confirm(text: str) -> str:
    return await ask("Which one?")


def desk():
    return Guard(HandoffFlow([agent("triage"), agent("hotels")], name="desk"), input=[str.strip])


@pytest.mark.parametrize(("build", "name"), [(desk, "desk"), (lambda: agent("chat"), "chat")])
async def test_a_chat_imported_under_another_name_is_refused(store, location, build, name):
    with open_store(location) as importer:
        await importer.memory("bob").extend("triage", CHAT)
    await (plain := Memory()).extend("triage", CHAT)
    for memory in (store.memory("bob"), plain):
        with pytest.raises(ConfigError, match=f"imported as 'triage'.* as '{name}'"):
            await build().call("Who am I?", memory=memory, store=store)
        assert list(memory) == ["triage"]
        await memory.extend(name, CHAT)
        assert (await build().call("Who am I?", memory=memory)).output == "3"


async def test_a_chat_may_be_imported_for_a_later_step():
    await (memory := Memory()).extend("second", CHAT)
    assert (await (agent("first") >> agent("second")).call("Hi", memory=memory)).output == "3"


async def test_an_imported_chat_that_is_continued_lets_other_agents_speak(store):
    memory = store.memory("bob")
    await memory.extend("desk", CHAT)
    assert (await desk().call("Who am I?", memory=memory)).output == "3"
    assert (await agent("survey").call("Happy?", memory=memory)).output == "1"


async def test_a_resume_writes_to_a_memory_of_a_store_that_was_opened_twice(store, location):
    flow = agent("first") >> confirm >> agent("second")
    with open_store(location) as again, pytest.raises(Paused) as pause:
        await flow.call("Book it", store=again, memory=store.memory("ada"), run_id="r")
    await flow.resume("r", store=store, answers={pause.value.questions[0].id: "The red one"})
    said = [entry.message.text for entry in await store.memory("ada").transcript()]
    assert said == ["Book it", "1", "The red one", "1"]


@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_resume_without_its_memory_is_refused(store, tmp_path, is_stored):
    flow = agent("first") >> confirm >> agent("second")
    with SQLiteStore(tmp_path / "other.db") as other:
        memory = other.memory("ada") if is_stored else Memory()
        with pytest.raises(Paused) as pause:
            await flow.call("Book it", store=store, memory=memory, run_id="r")
        answers = {pause.value.questions[0].id: "Red"}
        with pytest.raises(ConfigError, match="its new turns would not reach"):
            await flow.resume("r", store=store, answers=answers)
        assert (await store.run("r")).status == "paused"
        await flow.resume("r", store=store, answers=answers, memory=memory)
        assert len(await memory.transcript()) == 4
    assert (await flow.resume("r", store=store)).output == "1"  # a mere replay adds nothing


async def test_a_later_transcript_reads_only_the_rows_that_are_new(tmp_path):
    rows = []

    class Counting(SQLiteStore):
        async def read_log(self, *args, **options):
            page = await super().read_log(*args, **options)
            rows.extend(page.rows)
            return page

    async with SQLiteStore(tmp_path / "db") as writer, Counting(tmp_path / "db") as reader:
        for turns in (1, 2):
            await writer.memory("bob").extend("bot", CHAT)
            assert [it.message for it in await reader.memory("bob").transcript()] == CHAT * turns
        assert len(rows) == 2 * len(CHAT)
        await writer.erase("bob")
        assert await reader.memory("bob").transcript() == []


async def test_erase_says_whether_it_found_anything(store):
    await agent("chat").call("Hi", memory=store.memory("ada"))
    assert [await store.erase(each) for each in ("Ada", "ada", "ada")] == [False, True, False]


@pytest.mark.parametrize(
    "read", [Memory.to_json, list, lambda memory: "bot" in memory, lambda memory: memory["bot"]]
)
async def test_a_memory_that_was_not_loaded_does_not_pass_for_an_empty_one(tmp_path, read):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        await store.memory("bob").extend("bot", CHAT)
        expected = read(store.memory("bob"))
    async with SQLiteStore(tmp_path / "runs.db") as store:
        memory = store.memory("bob")
        with pytest.raises(ConfigError, match=r"await memory\.load"):
            read(memory)
        await memory.load()
        assert read(memory) == expected

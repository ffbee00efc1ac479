"""The record of a stored conversation: its transcript, and turns that are never lost."""

import json
import random
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import anyio
import pytest

from loopwright import (
    ConfigError,
    CycleFlow,
    File,
    LLMAgent,
    Memory,
    Message,
    OwnershipError,
    Paused,
    Retry,
    Timeout,
    ToolCall,
    UnknownRunError,
    as_agent,
    ask_first,
)
from loopwright.stores import open_store
from loopwright.testing import ScriptedModel
from tests.fixtures.chats import PICTURE, Desk
from tests.support.conversations import assert_valid, is_summary
from tests.support.stores import locked, process, restore, sql

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


@pytest.fixture
def elsewhere(location):
    """The same database, as another process has it."""
    with open_store(location) as store:
        yield store


def chat(name="chat", **options):
    def reply(request):
        return "The gist." if is_summary(request) else f"re {request.messages[-1].text[:9]}"

    return LLMAgent(name=name, model=ScriptedModel(reply, **options))


async def said(memory):
    return [entry.message.text for entry in await memory.transcript()]


async def heard(memory, name="chat"):
    await memory.load()
    if name not in memory:
        return []
    assert_valid(memory[name])
    return [message.text for message in memory[name]]


def everything(location):
    tables = ["entries", "log", "inbox", "runs", "memories"]
    return str([sql(location, f"SELECT * FROM loopwright_{table}") for table in tables])


async def test_a_transcript_says_who_said_what_when_and_in_which_run(store, elsewhere):
    first = chat("a")
    await (first >> chat("b") >> first).call("Hi", memory=store.memory("ann"))
    await chat("b").call("Bye", store=store, run_id="job", memory=store.memory("ann"))
    entries = await elsewhere.memory("ann").transcript()
    assert [e.agent for e in entries] == list("aabbaabb")
    assert [e.run_id for e in entries] == [None] * 6 + ["job"] * 2
    assert [e.message.text for e in entries[-2:]] == ["Bye", "re Bye"]
    assert len({e.id for e in entries}) == 8
    assert abs(entries[0].at - datetime.now(UTC)) < timedelta(minutes=5)


async def test_a_turn_writes_only_itself_and_a_picture_once(store, location):
    document, sizes = File.from_bytes(b"terms " * 100, name="terms.txt"), []
    for turn in range(12):
        message = Message.user(f"{turn:02}", images=[PICTURE], files=[document])
        await chat().call(message, store=store, memory=store.memory("ann"))
        [(size,)] = sql(location, "SELECT sum(length(body)) FROM loopwright_log")
        [(more,)] = sql(location, "SELECT sum(length(body)) FROM loopwright_entries")
        sizes.append(size + more)
    assert sizes[11] - sizes[10] < 1.1 * (sizes[2] - sizes[1])
    log = str(sql(location, "SELECT body FROM loopwright_log"))
    assert (log.count(PICTURE.url), log.count(document.url)) == (1, 1)


async def test_a_warm_process_reads_only_what_is_new(store, elsewhere, monkeypatch):
    picture = Message.user("Look", images=[PICTURE])
    await store.memory("ann").extend("chat", [picture, Message("assistant", "Yes")] * 150)
    await elsewhere.memory("ann").load()
    await chat().call(picture, memory=store.memory("ann"))
    read, rows = elsewhere.read_log, []

    async def counted(*args, **options):
        rows.extend((page := await read(*args, **options)).rows)
        return page

    monkeypatch.setattr(elsewhere, "read_log", counted)
    result = await chat().call("More", memory=elsewhere.memory("ann"))
    assert result.state.messages[:301:2] == [picture] * 151
    assert len(rows) == 3  # the two messages, and the picture that one refers to


@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_transcript_survives_compaction_and_a_rewind_undoes_it(store, elsewhere, is_stored):
    memory = store.memory("ann") if is_stored else Memory()
    other = elsewhere.memory("ann") if is_stored else memory
    texts = [f"{n:02} {'word ' * 100}" for n in range(12)]
    for text in texts[:6]:
        await chat(context_window=1000).call(text, memory=memory, store=store)
    later = iter(texts[7:])
    flow = CycleFlow([chat(context_window=1000), lambda _: next(later, "")], cycles=6)
    result = await flow.call(texts[6], memory=memory)
    assert (await said(other))[::2] == texts
    now = await heard(other)
    assert now == [m.text for m in result.steps[-2].state.messages] and "The gist." in now[1]
    await memory.rewind((await memory.transcript())[4].id)
    assert (await heard(other))[::2] == texts[:2]


@pytest.mark.parametrize("wrap", [as_agent, Retry, lambda agent: Timeout(agent, 60)])
async def test_a_live_run_shows_its_finished_turns_and_refuses_a_rewind(store, elsewhere, wrap):
    seen = []

    async def look(_):
        seen.append(await said(memory := elsewhere.memory("ann")))
        for each in memory, store.memory("ann"):
            with pytest.raises(OwnershipError, match="abort it first"):
                await each.rewind((await memory.transcript())[0].id)
        return True

    await wrap(Desk().agent).call("wait", store=store, memory=store.memory("ann"), human=look)
    assert seen == [["wait", "", "refunded"]]
    assert await said(elsewhere.memory("ann")) == ["wait", "", "refunded", "", "done", "Heard 5"]


@pytest.mark.parametrize("wrap", [as_agent, lambda agent: Retry(agent, attempts=1)])
@pytest.mark.parametrize("wish", ["wait", "fail"])
@pytest.mark.parametrize("is_stored", [True, False])
async def test_the_next_model_knows_of_a_refund_after_an_abort_or_a_failure(
    store, elsewhere, wish, is_stored, wrap
):
    desk, memory = Desk(troubled=True), store.memory("ann") if is_stored else Memory()
    with pytest.raises((Paused, ConnectionError)):
        await wrap(desk.agent).call(wish, store=store, run_id="job", memory=memory)
    await elsewhere.abort("job")
    await desk.agent.call("Well?", memory=elsewhere.memory("ann") if is_stored else memory)
    assert_valid(messages := desk.model.requests[-1].messages)
    assert [m.text for m in messages[:3]] == [wish, "", "refunded"]


@pytest.mark.parametrize("wish", ["wait", "fail"])
@pytest.mark.parametrize("meanwhile", [False, True])
async def test_a_resume_adds_no_turn_twice(store, elsewhere, wish, meanwhile):
    with suppress(Paused, ConnectionError):
        await Desk(troubled=True).agent.call(
            wish, store=store, run_id="job", memory=store.memory("ann")
        )
    first = (await store.memory("ann").transcript())[:3]
    other = []
    if meanwhile:
        other = ["Hi", (await Desk().agent.call("Hi", memory=store.memory("ann"))).output]
    for _ in range(2):
        await Desk().agent.resume("job", store=elsewhere, human=lambda _: True)
        start, rest = [wish, "", "refunded"], ["", "done", "Heard 5"]
        assert await heard(store.memory("ann"), "desk") == other + start + rest
        assert await said(store.memory("ann")) == start + other + rest
    assert (await store.memory("ann").transcript())[:3] == first


async def test_a_question_that_waits_is_heard_and_keeps_its_id(store):
    desk, memory = Desk(), store.memory("ann")
    agent = LLMAgent(
        name="chat",
        model=desk.model,
        tools=[desk.refund, desk.fail],
        permissions=[ask_first("refund")],
    )
    with pytest.raises(Paused):
        await agent.call("fail", store=store, run_id="job", memory=memory)
    [entry] = await memory.transcript()
    assert (entry.message.text, await heard(memory)) == ("fail", ["fail"])
    await agent.resume("job", store=store, human=lambda _: True)
    assert (await memory.transcript())[0].id == entry.id
    assert await said(memory) == await heard(memory)


async def test_a_failed_attempt_is_taken_back_once_another_succeeds(store, elsewhere, location):
    desk = Desk(troubled=True)

    async def attempt(wish):
        try:
            return await desk.agent.call("fail" if desk.troubled else wish)
        finally:
            await elsewhere.memory("ann").load()
            desk.troubled = False

    await Retry(attempt, wait=0).call("Hi", memory=store.memory("ann"))
    assert await heard(elsewhere.memory("ann"), "desk") == ["Hi", "Heard 1"]
    assert "refunded" not in everything(location)


async def test_a_killed_run_blocks_nobody_and_its_refund_is_known(store, location):
    body = """
        from tests.fixtures.chats import Desk
        await Desk(troubled=True).agent.call("die", store=store, memory=store.memory("ann"))
    """
    with process(location, body) as child:
        assert child.wait(timeout=60) == -9
    result = await Desk().agent.call("Well?", memory=store.memory("ann"))
    assert [m.text for m in result.state.messages[:4]] == ["die", "", "refunded", "Well?"]


async def test_calls_through_different_stores_take_turns(store, elsewhere):
    async def count(request):
        await anyio.sleep(0.02)
        return f"{len(request.messages)}"

    agent = LLMAgent(name="chat", model=ScriptedModel(count))
    async with anyio.create_task_group() as group:
        for each in [store, elsewhere] * 3:
            group.start_soon(partial(agent.call, "Hi", memory=each.memory("ann")))
    assert (await said(store.memory("ann")))[1::2] == ["1", "3", "5", "7", "9", "11"]


async def test_a_call_that_outlasts_the_lease_keeps_its_lock(location, store):
    async def slow(_):
        await anyio.sleep(3.1)
        return await store.memory_lock("ann").acquire()

    async with type(store)(location, lease=3) as brief:  # a renewal may be two seconds late
        assert (await as_agent(slow).call(None, memory=brief.memory("ann"))).output is False
    assert await store.memory_lock("ann").acquire()


async def test_a_cancelled_call_leaves_a_locked_store_and_keeps_its_lock(tmp_path):
    async with open_store(path := tmp_path / "runs.db") as store:
        with ExitStack() as stack, anyio.CancelScope() as scope:

            async def reply(_):
                stack.enter_context(locked(path))
                scope.cancel()
                await anyio.sleep_forever()

            await LLMAgent(name="chat", model=ScriptedModel(reply)).call(
                "Hi", memory=store.memory("ann")
            )
        await chat().call("Hello?", memory=store.memory("ann"))
        assert await said(store.memory("ann")) == ["Hi", "Hello?", "re Hello?"]


@pytest.mark.parametrize("is_stored", [True, False])
async def test_extend_and_rewind_keep_a_conversation_valid(store, is_stored):
    memory = store.memory("ann") if is_stored else Memory()
    asks = Message(
        "assistant", "Looking", tool_calls=(ToolCall("a", id="1"), ToolCall("b", id="2"))
    )
    one, two = (Message("tool", n, call_id=n) for n in "12")
    for bad, complaint in [
        ([Message.user("Hi"), one], "Message 1 .* result of the tool call '1'"),
        ([asks, one], "'2' .* has no result"),
        ([asks, one, Message.user("Hi"), two], "'2' .* has no result"),
        ([asks, one, one, two], "Message 2"),
        ([{"role": "user", "content": "Hi"}], "messages_from_openai"),
        ([Message("system", "Hi")], "role 'system'"),
        ([Message("user", provider_data={"a": {1}})], "JSON values"),
        (Message.user("Hi"), "a list"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            await memory.extend("chat", bad)
    await memory.extend("chat", [Message.user("Hi"), asks, two, one])
    await memory.extend("other", [Message.user("Later"), Message("assistant", "Yes")])
    with pytest.raises(ConfigError, match="no entry 'nope'"):
        await memory.rewind("nope")
    entries = await memory.transcript()
    assert len(entries) == 6
    await memory.rewind(entries[3].id)
    assert (await memory.transcript(), list(memory)) == (entries[:1], ["chat"])
    await chat().call("Again", memory=memory)
    assert await heard(memory) == ["Hi", "Again", "re Again"]


async def test_what_is_rewound_leaves_the_log_and_no_replay_brings_it_back(store, location):
    memory = store.memory("ann")
    await chat().call("Hi", memory=memory)
    oops = Message.user("Oops", images=[PICTURE])
    await chat().call(oops, memory=memory, store=store, run_id="job")
    await memory.rewind((await memory.transcript())[-2].id)
    await chat().resume("job", store=store)
    assert await said(memory) == ["Hi", "re Hi"]
    log = str(sql(location, "SELECT body FROM loopwright_log"))
    assert "Oops" not in log and PICTURE.url not in log


@pytest.mark.parametrize("is_old", [False, True])
async def test_a_clear_leaves_no_copy_of_the_history_in_any_journal(store, location, is_old):
    if is_old:
        restore("version1_chats", location)
    else:
        await chat("desk").call("I am fail, in private", memory=store.memory("fail"))
        with pytest.raises(ConnectionError):
            await Desk(troubled=True).agent.call(
                "fail", store=store, run_id="fail", memory=store.memory("fail")
            )
    with suppress(UnknownRunError):
        await store.delete("hello fail")  # whose own message it was
    await chat("other").call("Keep", memory=(memory := store.memory("fail")))
    memory.clear("desk")
    await memory.save()
    assert "I am fail" not in everything(location)
    assert ("I am wait" in everything(location)) == is_old
    assert (await Desk().agent.resume("fail", store=store)).output == "Heard 5"
    assert await heard(memory, "other") == ["Keep", "re Keep"]


async def test_erasing_a_user_removes_their_memory_and_runs_and_no_one_elses(store, location):
    restore("version1_chats", location)
    own = LLMAgent(name="own", model=ScriptedModel(["Yes"]), memory=store.memory("wait"))
    await own.call("I am wait too", store=store)
    await store.send("wait", "I am wait still")

    async def try_to_erase(_):
        with pytest.raises(OwnershipError):
            await store.erase("wait")

    await as_agent(try_to_erase).call(None, memory=store.memory("wait"))
    assert len(await store.runs()) == 11
    await store.erase("wait")
    assert "I am wait" not in everything(location)
    assert (len(await store.runs()), list(store.memory("wait"))) == (8, [])
    assert len(await store.memory("fail").transcript()) == 2


async def test_an_old_memory_keeps_its_ids_when_it_becomes_a_log(store, location):
    restore("version1_chats", location)
    memory = store.memory("thanks")
    before = await memory.transcript()
    assert [entry.at for entry in before] == [None] * 4
    await Desk().agent.resume("thanks", store=store)  # whose receipt is in the old form
    assert await memory.transcript() == before
    await memory.rewind(before[2].id)
    assert await memory.transcript() == before[:2]


async def test_an_invalid_conversation_that_is_already_stored_can_be_cleared(store, location):
    orphan = {"role": "tool", "text": "paid", "call_id": "1"}
    text = json.dumps({"version": 1, "conversations": {"chat": [orphan]}})
    await store.runs()
    columns = "id, revision, generation, logged, copied, whole"
    values = f"'ann', 1, '', 0, 0, '{text}'"
    sql(location, f"INSERT INTO loopwright_memories ({columns}) VALUES ({values})")
    memory = store.memory("ann")
    assert await said(memory) == ["paid"]
    memory.clear()
    await memory.save()
    assert "paid" not in everything(location)


async def test_random_use_leaves_warm_and_cold_readers_the_same_valid_conversation(store, location):
    chance, waiting = random.Random(5), []
    async with open_store(location) as other:
        for step in range(60):
            memory = (each := chance.choice([store, other])).memory("ann")
            action = chance.choice(["wait", "fail", "Hi", "resume", "resume", "rewind"])
            if action == "resume" and waiting:
                run_id = chance.choice(waiting)
                await Desk().agent.resume(run_id, store=each, human=lambda _: True)
            elif action == "rewind" and (entries := await memory.transcript()):
                await memory.rewind(chance.choice(entries[-8:]).id)
            else:
                with suppress(Paused, ConnectionError):
                    waiting.append(f"{step}")
                    options = {"store": each, "run_id": f"{step}", "memory": memory}
                    await Desk(troubled=True).agent.call(action, **options)
            async with open_store(location) as cold:
                assert await heard(cold.memory("ann"), "desk") == await heard(memory, "desk")

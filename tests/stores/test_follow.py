"""Following a stored run's events: what has happened, and then what happens."""

import itertools

import anyio
import pytest

from loopwright import (
    ConfigError,
    CycleFlow,
    Deny,
    Guard,
    LLMAgent,
    Paused,
    SequentialFlow,
    StoreError,
    UnknownRunError,
    as_agent,
    ask,
    current_call,
)
from loopwright.core.journal import event_log, writer
from loopwright.stores import following, open_store
from loopwright.testing import ScriptedModel
from tests.fixtures.chats import Desk
from tests.support.journals import Dying
from tests.support.stores import process, restore, sql, together

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def quick_heart(monkeypatch):
    monkeypatch.setattr(writer, "HEARTBEAT", 0.02)


async def followed(store, run_id="job", **options):
    with anyio.fail_after(20):
        return [event async for event in store.follow(run_id, **options)]


def outline(events):
    return [(event.type, event.path) for event in events]


def text_of(events):
    return "".join(event.text for event in events if event.type == "text_delta")


async def add(number):
    await current_call().emit({"at": number})
    return number + 1


async def test_a_follower_hears_what_a_listener_heard(store):
    heard = []
    flow = CycleFlow([add], cycles=3)
    await flow.call(0, store=store, run_id="job", on_event=heard.append)
    await flow.resume("job", store=store)  # a replay adds nothing
    events = await followed(store)
    assert outline(events) == outline(heard)
    assert [event.position for event in events] == list(range(1, len(events) + 1))
    assert [event.draft for event in events if event.type == "cycle_finished"] == [1, 2, 3]
    assert [event.data for event in events if event.type == "emitted"][-1] == {"at": 2}
    assert events[1].parent_id == events[0].call_id == events[-1].call_id
    assert (events[-1].result.output, events[-1].result.stopped) == (3, heard[-1].result.stopped)
    for event in events:
        assert outline(await followed(store, after=event.position)) == outline(
            events[event.position :]
        )


async def test_a_reply_that_did_not_stream_is_kept_whole(store):
    await LLMAgent(name="chat", model=ScriptedModel(["Good morning"])).call(
        "Hi", store=store, run_id="job"
    )
    assert text_of(await followed(store)) == "Good morning"


STREAMS = """
    import anyio
    from loopwright import LLMAgent, Message
    from loopwright.models import Reply
    class Slow:
        async def complete(self, request):
            await request.on_text("Good ")
            print("halfway")
            await anyio.to_thread.run_sync(input)
            await request.on_text("morning")
            return Reply(Message("assistant", "Good morning"))
    agent = LLMAgent(name="chat", model=Slow())
    await agent.call("Hi", store=store, run_id="job", on_event=lambda event: None)
"""


async def test_another_process_catches_up_in_mid_reply(store, location):
    pieces = []
    with process(location, STREAMS) as child, anyio.fail_after(30):
        assert child.stdout.readline() == "halfway\n"
        async for event in store.follow("job"):
            if event.type == "text_delta":
                pieces.append(event.text)
                print(file=child.stdin, flush=True) if len(pieces) == 1 else None
    assert pieces == ["Good ", "morning"]


async def test_many_followers_share_one_poll(store, monkeypatch):
    started, go = anyio.Event(), anyio.Event()
    polls, heads = itertools.count(), following.Following._heads

    async def counted(self, names):
        next(polls)
        return await heads(self, names)

    async def waits(_):
        started.set()
        await go.wait()

    async def follower():
        await started.wait()
        return await followed(store)

    async def watch():
        await started.wait()
        while sum(each.waiters for each in list(store._following._waiting.values())) < 200:
            await anyio.sleep(0.02)
        await anyio.sleep(0.3)
        monkeypatch.setattr(following.Following, "_heads", counted)
        await anyio.sleep(0.3)
        count = next(polls)
        go.set()
        return count

    run = SequentialFlow([waits, str]).call("x", store=store, run_id="job")
    _, count, *heard = await together(run, watch(), *(follower() for _ in range(200)))
    assert count < 50
    assert {len(events) for events in heard} == {6}
    assert not store._following._waiting


async def test_it_ends_at_a_pause_and_goes_on_after_an_answer(store):
    async def approve(_):
        return await ask("Well?", bool)

    flow = SequentialFlow([str.upper, approve, str], name="all")
    with pytest.raises(Paused):
        await flow.call("x", store=store, run_id="job")
    first = await followed(store)
    [asked] = [event for event in first if event.type == "question_asked"]
    await store.answer("job", {asked.question.id: True})

    async def resume_later():
        await anyio.sleep(0.1)
        await flow.resume("job", store=store)

    rest, _ = await together(followed(store, after=first[-1].position), resume_later())
    assert (rest[0].path, rest[0].call_id) == ("all", first[0].call_id)
    assert not any("upper" in event.path or event.type == "question_asked" for event in rest)
    assert rest[-1].result.output == "True"


@pytest.mark.parametrize("look_back", [2000, 1])
@pytest.mark.parametrize("writes", [2, 5, 9])
async def test_a_kill_leaves_no_gap_and_no_repeat(store, monkeypatch, writes, look_back):
    monkeypatch.setattr(event_log, "_LOOK_BACK", look_back * 9)
    monkeypatch.setattr(event_log, "SHARING", 0 if look_back == 1 else 5)
    flow = CycleFlow([lambda number: number + 1], cycles=12)
    with pytest.raises(StoreError):
        await flow.call(0, store=Dying(store, writes), run_id="job")
    await flow.resume("job", store=store)
    events = await followed(store)
    assert [each.number for each in events if each.type == "cycle_finished"] == [*range(1, 13)]
    ended = [each.call_id for each in events if each.type == "call_finished" and each.result]
    assert len(ended) == len(set(ended)) == 13


async def test_what_a_guard_withholds_is_not_stored(store, location):
    agent = LLMAgent(name="chat", model=ScriptedModel(["card 4111"]))
    flow = Guard(agent, output=lambda text: text.replace("4111", "****"))
    await flow.call("Hi", store=store, run_id="job")
    assert text_of(await followed(store)) == "card ****"
    refusing = Guard(as_agent(str), input=lambda _: Deny("no"))
    await refusing.call("card 4111", store=store)
    assert "4111" not in str(sql(location, "SELECT body FROM loopwright_events"))


async def test_a_growing_draft_is_not_repeated(store, location):
    flow = CycleFlow([lambda texts: [*texts, "x" * 1000]], cycles=50)
    await flow.call([], store=store, run_id="job")
    [(size,)] = sql(location, "SELECT sum(length(body)) FROM loopwright_events")
    assert size < 100_000


@pytest.mark.parametrize("fixture", ["version1_chats", "version2_chats"])
async def test_a_run_of_an_earlier_release_can_be_followed(store, location, fixture):
    restore(fixture, location)
    events = await followed(store, "wait")
    [asked] = [event for event in events if event.type == "question_asked"]
    assert outline(await followed(store, "wait", after=events[1].position)) == outline(events[2:])
    await Desk().agent.resume("wait", store=store, answers={asked.question.id: True})
    rest = await followed(store, "wait", after=events[-1].position)
    assert text_of(rest) == "Heard 7"
    assert not any(event.replayed for event in rest if event.type != "call_started")


async def test_mistakes_are_named(store, location):
    with pytest.raises(UnknownRunError):
        await followed(store)
    await as_agent(str).call("x", store=store, run_id="job")
    with pytest.raises(ConfigError, match="position"):
        await followed(store, after="3")
    sql(location, "UPDATE loopwright_events SET body = replace(body, 'str', 'int')")
    async with open_store(location) as other:
        with pytest.raises(StoreError, match="damaged"):
            await followed(other)

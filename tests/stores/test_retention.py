"""Pruning what is old, and erasing all that belongs to a user."""

from datetime import timedelta

import anyio
import pytest

from loopwright import (
    ConfigError,
    CycleFlow,
    LLMAgent,
    OwnershipError,
    Paused,
    SequentialFlow,
    as_agent,
    ask,
)
from loopwright.stores import Pruned
from loopwright.stores.schema import TABLES_OF_A_RUN
from loopwright.testing import ScriptedModel
from tests.fixtures.chats import Desk
from tests.support.stores import restore, sql

pytestmark = pytest.mark.anyio

DAY = timedelta(days=1)
TABLES = [
    *TABLES_OF_A_RUN,
    *(f"loopwright_{name}" for name in ("runs", "tags", "memories", "log", "memory_tags")),
]


def age(location):
    for table in "runs", "memories":
        sql(location, f"UPDATE loopwright_{table} SET updated = updated - 100000")


def leftovers(location):
    return [table for table in TABLES if sql(location, f"SELECT 1 FROM {table}")]


async def ids(store):
    return [run.run_id for run in await store.runs()]


async def chat(store, run_id, memory_id, **tags):
    agent = LLMAgent(name="chat", model=ScriptedModel(["Hello"]))
    await agent.call("Hi", store=store, run_id=run_id, memory=store.memory(memory_id), tags=tags)


async def approve(_):
    return await ask("Well?", bool)


async def test_old_runs_and_conversations_go_together(store, location):
    await chat(store, "old", "ann", user="ann")
    assert await store.prune(older_than=DAY) == Pruned(0, 0, 0)
    age(location)
    assert await store.prune(older_than=DAY) == Pruned(runs=1, memories=1, entries=0)
    assert leftovers(location) == []
    assert await store.memory("ann").transcript() == []


async def test_a_waiting_run_is_never_pruned_nor_is_its_conversation(store, location):
    desk = Desk().agent
    await desk.call("Hi", store=store, run_id="done", memory=store.memory("ann"))
    with pytest.raises(Paused) as pause:
        await desk.call("wait", store=store, run_id="paused", memory=store.memory("ann"))
    await desk.submit("Hi", store=store, run_id="submitted")
    await store.claim("live", flow="f")
    age(location)
    assert await store.prune(older_than=0) == Pruned(1, 0, 0)
    assert await ids(store) == ["paused", "submitted", "live"]
    answers = {pause.value.questions[0].id: True}
    assert (await desk.resume("paused", store=store, answers=answers)).output == "Heard 7"


async def test_a_run_inside_another_lasts_as_long_as_that_one(store, location):
    paid = []

    async def pay(order):
        return (await as_agent(paid.append, name="bank").call(order, run_id="inner")).output

    flow = SequentialFlow([pay, approve])
    with pytest.raises(Paused):
        await flow.call("x", store=store, run_id="outer")
    age(location)
    await store.prune(older_than=DAY)
    await flow.resume("outer", store=store, human=lambda _: True)
    assert paid == ["x"]
    age(location)
    assert (await store.prune(older_than=DAY)).runs == 2


async def statuses(store):
    return {run.run_id: run.status for run in await store.runs()}


def inside(run_id, flow):
    async def step(message):
        return (await flow.call(message, run_id=run_id)).output

    return as_agent(step)


async def test_an_abort_ends_the_unfinished_runs_inside_at_any_depth(store):
    middle = inside("done", as_agent(str)) >> inside("inner", as_agent(approve))
    for run_id, flow in ("outer", inside("middle", middle)), ("other", as_agent(approve)):
        with pytest.raises(Paused):
            await flow.call("x", store=store, run_id=run_id)
    await store.abort("outer")
    ended = dict.fromkeys(["outer", "middle", "inner"], "aborted")
    assert await statuses(store) == ended | {"done": "finished", "other": "paused"}
    await store.prune(older_than=0)
    assert await ids(store) == ["other"]


async def test_an_abort_in_the_runs_own_process_ends_a_run_that_waits_inside(store):
    resumed = []

    async def outer(message):
        for run in resumed:
            run.abort()
            await anyio.sleep_forever()
        await as_agent(approve).call(message, run_id="inner")

    with pytest.raises(Paused):
        await as_agent(outer).call("x", store=store, run_id="outer")
    async with as_agent(outer).start(store=store, run_id="outer") as run:
        resumed.append(run)
        await run.result()
    assert await statuses(store) == {"outer": "aborted", "inner": "aborted"}


async def test_an_aborted_step_does_not_go_on_with_its_inner_runs_work_so_far(store):
    published = []

    async def outer(message):
        inner = SequentialFlow([lambda _: "outer", store.abort, str])
        published.append(await inner.call(message, run_id="inner"))

    await as_agent(outer).call("x", store=store, run_id="outer")
    assert await statuses(store) == {"outer": "aborted", "inner": "aborted"}
    assert published == []


async def test_old_cycles_go_and_their_run_resumes(store, location):
    async def count(number):
        if number == 2500:
            await approve(number)
        return number + 1

    flow = CycleFlow([count], cycles=2510)
    with pytest.raises(Paused):
        await flow.call(0, store=store, run_id="job")
    assert (await store.prune(older_than=DAY)).entries == 0
    assert (await store.prune(older_than=0)).entries > 1000
    assert sql(location, "SELECT count(*) FROM loopwright_events") == [(1,)]
    assert (await flow.resume("job", store=store, human=lambda _: True)).output == 2510
    assert [event async for event in store.follow("job")][-1].result.output == 2510


async def test_erasing_finds_a_conversation_whose_runs_have_gone(store, location):
    await chat(store, "first", "thread", user="ann")
    await store.delete("first")
    await chat(store, "untagged", "thread")
    assert not await store.erase(tags={"user": "bob"})
    assert await store.erase(tags={"user": "ann"})
    assert leftovers(location) == []
    assert await store.memory("thread").transcript() == []


async def test_erasing_takes_inner_runs_and_leaves_other_users(store):
    async def outer(message):
        return (await as_agent(str).call(message, run_id="inner")).output

    await as_agent(outer).call("x", store=store, tags={"user": "ann", "tenant": "a"})
    await chat(store, "anns", "shared", user="ann", tenant="a")
    await chat(store, "bobs", "shared", user="bob", tenant="a")
    await chat(store, "namesake", "other", user="ann", tenant="b")
    await store.erase(tags={"user": "ann", "tenant": "a"})
    assert await ids(store) == ["bobs", "namesake"]
    assert await store.memory("shared").transcript() == []
    assert len(await store.memory("other").transcript()) == 2


async def test_erasing_removes_nothing_while_a_run_is_live(store):
    await chat(store, "done", "thread", user="ann")
    await store.tag(await store.claim("live", flow="f"), {"user": "ann"})
    with pytest.raises(OwnershipError):
        await store.erase(tags={"user": "ann"})
    assert await ids(store) == ["done", "live"]
    assert len(await store.memory("thread").transcript()) == 2


async def test_what_an_earlier_release_stored_is_found(store, location):
    restore("version2_chats", location)
    assert await store.erase(tags={"user": "abort"})
    assert not {"abort", "hello abort"} & set(await ids(store))
    assert await store.memory("abort").transcript() == []
    age(location)
    sql(location, "UPDATE loopwright_runs SET updated = 1, created = number + 1")
    await store.prune(older_than=DAY)
    assert sorted(await ids(store)) == ["die", "wait"]
    assert (await Desk().agent.resume("wait", store=store, human=bool)).output == "Heard 7"


async def test_an_old_run_that_may_be_inside_a_waiting_one_stays(store, location):
    restore("version2_chats", location)
    sql(location, "UPDATE loopwright_runs SET updated = 2, created = 1")
    runs = await ids(store)
    await store.prune(older_than=DAY)
    assert await ids(store) == runs[min(runs.index("wait"), runs.index("die")) :]


async def test_a_request_that_could_mean_everything_is_refused(store):
    await chat(store, "job", "thread", user="ann")
    for options in {}, {"tags": {}}, {"memory_id": "thread", "tags": {"user": "ann"}}:
        with pytest.raises(ConfigError, match="Say what to erase"):
            await store.erase(**options)
    for length in -1, -DAY, "30d", None, True:
        with pytest.raises(ConfigError, match="older_than"):
            await store.prune(older_than=length)
    assert await ids(store) == ["job"]

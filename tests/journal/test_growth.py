"""The journal grows in step with the work, and memory does not grow with the journal."""

import gc
import random

import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    CycleFlow,
    LLMAgent,
    MapFlow,
    Message,
    Paused,
    Result,
    as_agent,
    ask,
)
from loopwright.core.agents import branches
from loopwright.core.journal import reader
from loopwright.testing import ScriptedModel
from tests.support.journals import Wrapped, contents

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
TURN = "word " * 100


def chat():
    return LLMAgent(name="chat", model=ScriptedModel(lambda _: TURN, context_window=10**9))


async def append(turns):
    return [*turns, f"{len(turns)} {TURN}"]


async def prepend(turns):
    return [f"{len(turns)} {TURN}", *turns]


async def extend(text):
    return text + TURN


async def nested(state):
    return {"count": state["count"] + 1, "turns": [*state["turns"], TURN]}


async def by_key(turns):
    return {**turns, str(len(turns)): TURN}


async def typed(turns: list[Message]) -> list[Message]:
    return [*turns, Message.user(TURN)]


async def wrapped(turns):
    return list((await as_agent(append).call(turns)).output)


async def check_growth(store, flow_of, message, turns):
    sizes = []
    for number in (turns, 2 * turns):
        flow, options = flow_of(number), {"store": store, "run_id": str(number)}
        first = await flow.call(message, **options)
        assert (await flow.call(message, **options)).output == first.output
        sizes.append(len(await contents(store, str(number))))
    assert sizes[1] <= 2.2 * sizes[0]


async def test_a_long_conversation(store):
    await check_growth(store, lambda n: CycleFlow([chat()], cycles=n), TURN, 500)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (append, []),
        (prepend, []),
        (extend, ""),
        (nested, {"count": 0, "turns": []}),
        (by_key, {}),
        (typed, []),
        (wrapped, []),
    ],
)
async def test_a_value_that_grows_at_each_step(step, message, store):
    await check_growth(store, lambda n: CycleFlow([step], cycles=n), message, 60)


async def test_a_chat_that_makes_a_run_of_each_turn(store):
    agent, memory, sizes = chat(), store.memory("user"), []
    for number in range(30):
        await agent.call(TURN, store=store, run_id=str(number), memory=memory)
        sizes.append(len(await contents(store, str(number))))
    assert sizes[-1] < 1.2 * sizes[0]
    replayed = await agent.resume("20", store=store)
    assert list(replayed.state.messages) == memory["chat"][:42]
    memory.clear()
    assert (await agent.resume("20", store=store)).output == TURN
    assert "chat" not in memory


async def test_a_journal_longer_than_the_readers_window_replays(steps, run, monkeypatch):
    monkeypatch.setattr(reader, "_PAGE", 5)
    monkeypatch.setattr(reader, "_WINDOW", 12)
    flow = BroadcastFlow([CycleFlow([steps(name)], cycles=40) for name in "abc"])
    first = await flow.call("x", **run)
    assert (await flow.call("x", **run)).output == first.output
    assert steps.runs == dict.fromkeys("abc", 40)


async def test_a_long_cycle_holds_no_more_objects_later_than_earlier(run, monkeypatch):
    monkeypatch.setattr("loopwright.core.kernel.results.KEPT_DESCENDANTS", 10)
    for module in ("kernel.results", "agents.rounds"):
        monkeypatch.setattr(f"loopwright.core.{module}.TRIM_ABOVE", 11)
    monkeypatch.setattr("loopwright.core.journal.loop_checkpoints.CALLS", 1000)  # so all replays
    monkeypatch.setattr("loopwright.core.journal.event_log.SHARING", 0)  # or time decides the count
    counts = []

    def count(number):
        if number in (150, 655):  # old records go every 101 cycles
            gc.collect()
            counts.append(len(gc.get_objects()))

    step = as_agent(lambda number: Result(number + 1), blocking=False)
    flow = CycleFlow([step], cycles=655, until=count)
    for _ in range(2):
        await flow.call(0, **run)
    assert counts[1] - counts[0] < 200
    assert counts[3] - counts[2] < 200


async def test_a_map_that_finished_out_of_order_is_replayed_from_few_reads(monkeypatch, store):
    monkeypatch.setattr("loopwright.core.journal.reader._WINDOW", 40)
    monkeypatch.setattr("loopwright.core.journal.reader._PAGE", 20)
    items, dice = list(range(400)), random.Random(0)
    turns = [anyio.Event() for _ in range(len(items) + 1)]
    places = dice.sample(items, len(items))
    turns[0].set()

    async def work(item):
        await turns[places[item]].wait()
        turns[places[item] + 1].set()
        return item

    class Counting(Wrapped):
        rows = 0

        async def read(self, *args, **options):
            self.rows += len(found := await self.store.read(*args, **options))
            return found

    flow, counting = MapFlow(work, concurrency=None), Counting(store)
    await flow.call(items, store=store, run_id="run")
    assert (await flow.resume("run", store=counting)).output == items
    assert counting.rows < 4 * len(items)


async def test_the_replay_of_a_wide_map_does_not_start_all_its_tasks_at_once(store, monkeypatch):
    monkeypatch.setattr(branches, "_REPLAYED_AT_ONCE", 5)
    monkeypatch.setattr(reader, "_PAGE", 10)
    monkeypatch.setattr(reader, "_WINDOW", 10)
    flow, items = MapFlow(extend, concurrency=None), list(map(str, range(100)))
    first = await flow.call(items, store=store, run_id="run")

    tasks = []

    def listen(event):
        tasks.append(len(anyio.get_running_tasks()))

    assert (await flow.resume("run", store=store, on_event=listen)).output == first.output
    assert max(tasks) < 30


async def test_a_wide_map_that_is_resumed_still_asks_all_its_questions(store, monkeypatch):
    monkeypatch.setattr(branches, "_REPLAYED_AT_ONCE", 2)

    async def approve(item):
        return await ask(f"Send {item}?", bool)

    flow = MapFlow(approve, concurrency=None)
    with pytest.raises(Paused):
        await flow.call(list(range(20)), store=store, run_id="run")
    with pytest.raises(Paused) as paused:
        await flow.resume("run", store=store)
    assert len(paused.value.questions) == 20

"""A loop lets go of a guard's unchecked text after each cycle, since its run may never end."""

import gc
import math
import re
from contextlib import suppress

import pytest

from loopwright import (
    END,
    ConfigError,
    CycleFlow,
    Flow,
    Graph,
    Guard,
    LLMAgent,
    MapFlow,
    Paused,
    ReplayError,
    Retry,
    SequentialFlow,
    StoreError,
    as_agent,
    ask,
    current_cycle,
    node,
    route,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.core.journal.checkpoints import read_checkpoint
from loopwright.stores import fork_points, read_run
from loopwright.testing import ScriptedModel
from tests.support.journals import Dying, Wrapped, contents

pytestmark = pytest.mark.anyio
ON_BOTH_STORES = True
CARD = "4111111111111111"


def hide(text):
    return re.sub(r"\d{16}", "[card]", text)


class Desk:
    """The parts of a service, which waits for a person at the start of some cycles."""

    def __init__(self, cards=(2, 4), waits=(6,)):
        self.cards = cards
        self.waits = waits
        self.replies = []
        self.model = ScriptedModel(lambda request: f"heard {len(request.messages)}")
        self.agent = LLMAgent(name="agent", model=self.model, system_prompt="Be brief.")
        self.guard = Guard(self.agent, input=hide)

    async def gate(self, message):
        if current_cycle().number in self.waits:
            await ask("Go on?", returns=bool)
        return message

    async def fetch(self, _):
        number = current_cycle().number
        return f"ticket {number} {CARD if number in self.cards else 'is clean'}"

    async def reply(self, text):
        self.replies.append(text)
        return f"sent {text}"

    def loop(self, cycles=math.inf):
        return CycleFlow([self.gate, self.fetch, self.guard, self.reply], cycles=cycles)

    def line(self):
        return SequentialFlow([self.gate, self.fetch, self.guard, self.reply])


class Keeper(Flow):
    """Fetches a ticket in each round, for the next round to answer."""

    resumes = True

    async def orchestrate(self, context, message):
        gate, fetch, guard = self.parts
        rounds = context.rounds("round")
        ticket = await rounds.resume(message) if self.resumes else message
        for each in rounds:
            await each.step(gate, None)
            await each.step(guard, ticket)
            ticket = (await each.step(fetch, None)).output
            await rounds.checkpoint(ticket)


def failing_once(desk):
    """Work beneath a guard, whose first try in a cycle with a card fails after it has spoken."""
    failed = set()

    async def send(text):
        if CARD in text and text not in failed:
            failed.add(text)
            raise ConnectionError("no line")
        return text

    guard = Retry(Guard(SequentialFlow([desk.fetch, send]), output=hide), wait=0)
    return CycleFlow([desk.gate, guard, desk.agent], cycles=math.inf)


SERVICES = {
    "endless": Desk.loop,
    "with a limit": lambda desk: desk.loop(100),
    "of a sequence": lambda desk: CycleFlow([desk.line()], cycles=math.inf),
    "retried": lambda desk: SequentialFlow([str.strip, Retry(desk.loop())]),
    "guarded": lambda desk: Guard(desk.loop(), input=hide),
    "nested": lambda desk: CycleFlow(
        [desk.gate, desk.fetch, CycleFlow([str.strip, desk.guard], cycles=3)], cycles=math.inf
    ),
    "carried": lambda desk: Keeper([desk.gate, desk.fetch, desk.guard]),
    "failed": failing_once,
}


async def pause(flow, run, answers=None):
    with pytest.raises(Paused) as paused:
        await flow.call("go", answers=answers or {}, **run)
    return {question.id: True for question in paused.value.questions}


async def kept(store):
    return await contents(store) + repr([event async for event in store.follow("run")])


@pytest.mark.parametrize("name", SERVICES)
async def test_a_service_keeps_no_card_and_goes_on_as_it_would_have(store, run, name):
    plain = Desk(cards=(2, 3, 7), waits=(10,))
    await pause(SERVICES[name](plain), run | {"run_id": "plain"})

    desk = Desk(cards=(2, 3, 7), waits=(6, 10))
    answers = await pause(SERVICES[name](desk), run)
    assert CARD not in await kept(store)
    await pause(SERVICES[name](desk), run, answers)
    assert CARD not in await kept(store)
    assert (desk.model.requests, desk.replies) == (plain.model.requests, plain.replies)
    stored = await read_run("run", store=store)
    assert stored.result.usage.requests == len(plain.model.requests)
    assert list(stored.requests[-1].messages) == list(plain.model.requests[-1].messages)
    assert stored.requests[-1].system == "Be brief."


async def test_a_graph_keeps_a_card_only_while_it_is_one_of_its_values(store, run):
    async def tick(number: int = 0):
        if number == 4:
            await ask("Go on?", returns=bool)
        return number + 1

    async def fetch(number):
        return f"ticket {CARD}" if number == 3 else "clean"

    async def again(reply):
        return "tick"

    nodes = [node(tick, output_name="number"), node(fetch, output_name="ticket")]
    nodes.append(node(Desk().guard, input_name="ticket", output_name="reply"))
    graph = Graph([*nodes, route(again, targets=["tick", END])])
    with pytest.raises(Paused):
        await graph.call({"number": 0}, **run)
    assert CARD not in await kept(store)


async def test_only_the_steps_that_led_to_the_guard_are_emptied(store, run):
    await pause(Desk(cards=(2,), waits=(4,)).loop(), run)
    result = (await read_run("run", store=store)).result
    fetched = [step.output for step in result.steps if step.name == "fetch"]
    assert fetched == ["ticket 1 is clean", None, "ticket 3 is clean"]
    assert [each.draft for each in result.history] == [f"sent heard {n}" for n in (1, 3, 5)]


@pytest.mark.parametrize("writes", range(2, 16))
async def test_a_kill_at_any_write_leaves_no_card_and_repeats_no_reply(store, run, writes):
    desk = Desk(cards=(1, 2), waits=(3,))
    with suppress(StoreError, Paused):
        await desk.loop().call("go", store=Dying(store, writes), run_id="run")
    await pause(desk.loop(), run)
    assert CARD not in await kept(store)
    assert list(dict.fromkeys(desk.replies)) == ["heard 1", "heard 3"]
    assert len(desk.model.requests) + len(desk.replies) <= 5  # the one in flight has no record


async def test_the_report_of_an_earlier_pause_goes_too(store, run):
    desk = Desk(cards=(1,), waits=(1, 2))
    seen = []

    async def look(ticket):
        seen.append(await contents(store))
        return ticket

    flow = CycleFlow([desk.fetch, look, desk.gate, desk.guard], cycles=math.inf)
    await pause(flow, run, await pause(flow, run))
    assert CARD not in seen[-1] + await kept(store)


async def test_a_sent_message_is_kept_as_checked_once_its_cycle_is_over(store, run):
    desk = Desk(cards=(), waits=(1, 3, 4))
    flow = Guard(CycleFlow([desk.gate, desk.agent], cycles=math.inf), input=hide)
    answers = await pause(flow, run)
    await store.send("run", f"and {CARD}")
    answers = await pause(flow, run, answers)
    assert CARD not in await kept(store)
    await pause(flow, run, answers)
    assert "and [card]" in repr(desk.model.requests[-1].messages)


async def test_a_fork_begins_before_or_after_the_emptied_cycles(store, run):
    flow = Desk(cards=(2, 4), waits=(7,)).loop(8)
    await pause(flow, run)
    plain = await flow.call("go", human=bool)
    points = await fork_points("run", store=store)
    assert [each for each in points if "/" not in each] == [f"cycle {n}" for n in (1, 2, 5, 6, 7)]
    for point in ("cycle 2", "cycle 5", "cycle 6/reply"):
        fork = await flow.fork("run", store=store, before=point, human=bool)
        assert (fork.output, fork.usage) == (plain.output, plain.usage)
    for point in ("cycle 3", "cycle 3/any step"):
        with pytest.raises(ConfigError, match="a guard had not passed"):
            await flow.fork("run", store=store, before=point)


class Renumbered(Wrapped):
    """Numbers each run's entries from 1, as a store of a user's may."""

    async def _base(self, run_id):
        return min([row.position - 1 for row in await self.store.read(run_id, limit=1)], default=0)

    async def read(self, run_id, *, after=0, limit=500):
        base = await self._base(run_id)
        rows = await self.store.read(run_id, after=after + base, limit=limit)
        return [row._replace(position=row.position - base) for row in rows]

    async def find(self, run_id, key):
        row = await self.store.find(run_id, key)
        return row and row._replace(position=row.position - await self._base(run_id))


async def test_a_fork_empties_its_own_cycles(store, run):
    store = run["store"] = Renumbered(store)
    await pause(Desk(cards=(4, 5), waits=(6,)).loop(), run)
    changed = Desk(cards=(6,), waits=(7,)).loop()
    with pytest.raises(Paused):
        await changed.fork("run", store=store, before="cycle 6", new_id="fork")
    assert CARD not in await contents(store, "fork")
    window = (await read_run("run", store=store, cycles=range(3, 5))).result
    assert [each.number for each in window.drafts] == [3, 4]


@pytest.mark.parametrize("cycles", [5, math.inf])
async def test_text_stays_for_retry_failed_unless_the_loop_is_endless(store, run, steps, cycles):
    desk = Desk(cards=(2,), waits=(4,))
    steps.down.add("check")
    collecting = SequentialFlow([str.split, MapFlow(steps("check"), errors="collect"), len])
    flow = CycleFlow([desk.gate, desk.fetch, desk.guard, collecting], cycles=cycles)
    answers = await pause(flow, run)
    steps.down.clear()
    options = {"store": store, "answers": answers, "retry_failed": True}
    if cycles == math.inf:
        with pytest.raises(ReplayError, match="Resume without retry_failed"):
            await flow.resume("run", **options)
    else:
        assert (await flow.resume("run", **options)).completed
        assert steps.runs["check"] == 2 * (3 + 5)
    assert CARD not in await contents(store)


async def test_a_loop_that_can_no_longer_skip_its_emptied_cycles_refuses(run):
    desk = Desk()
    flow = SERVICES["carried"](desk)
    await pause(flow, run)
    flow.resumes = False
    with pytest.raises(ReplayError, match="emptied of text that a guard had not passed"):
        await flow.call("go", **run)


async def test_a_card_in_every_cycle_takes_little_room_and_can_be_pruned(store, run, monkeypatch):
    monkeypatch.setattr(loop_checkpoints, "CALLS", 5)
    monkeypatch.setattr(loop_checkpoints, "SHARE", 1000)
    desk = Desk(cards=range(30), waits=(14, 15, 26))
    answers = await pause(desk.loop(), run)
    await store.prune(older_than=0)
    answers = await pause(desk.loop(), run, answers)
    await pause(desk.loop(), run, answers)
    # The first message is in the one state, and in the first request after each tenth cycle.
    assert (await contents(store)).count("ticket 1 [card]") == 3
    assert (await store.prune(older_than=0)).entries > 0
    last = (await read_run("run", store=store)).requests[-1]
    assert list(last.messages) == list(desk.model.requests[-1].messages)


async def test_a_map_over_short_loops_does_not_save_them_all(store, run, monkeypatch):
    monkeypatch.setattr(loop_checkpoints, "MOST_LOOPS", 2)
    desk = Desk(cards=(1,))
    loop = CycleFlow([desk.fetch, Guard(str.strip, input=hide)], cycles=2)
    await MapFlow(loop, concurrency=1).call(list("abcd"), **run)
    assert len((await read_checkpoint(store, "run")).loops) == 2
    assert CARD not in await contents(store)


@pytest.mark.parametrize("side", ["input", "output"])
async def test_an_at_most_once_step_keeps_no_card_and_no_retry_repeats_it(store, run, side):
    desk = Desk()
    fetched = []

    @as_agent(at_most_once=True)
    async def fetch(message):
        fetched.append(current_cycle().number)
        return await desk.fetch(message)

    async def gate(message):
        if current_cycle().number == 6:
            raise ConnectionError(await ask("Go on?"))
        return message

    steps = [fetch, desk.guard] if side == "input" else [Guard(fetch, output=hide)]
    loop = CycleFlow([gate, *steps], cycles=math.inf)

    @as_agent
    async def serve(message):
        with suppress(ConnectionError):
            await loop.call(message)
        await loop.call(message)

    with pytest.raises(Paused):
        await serve.call("start", **run)
    assert CARD not in await contents(store)
    with pytest.raises(ConfigError, match="a guard has emptied"):
        await serve.call("start", human=lambda _: "no", **run)
    assert fetched == [1, 2, 3, 4, 5]


async def test_a_step_that_keeps_its_agent_costs_no_full_collection_in_each_cycle(run, monkeypatch):
    desk = Desk(cards=range(99))
    kept = []
    generations = []

    async def talk(message):
        kept.append(LLMAgent(model=desk.model))
        return await kept[-1].call(message)

    monkeypatch.setattr(gc, "collect", lambda generation=2: generations.append(generation))
    await CycleFlow([talk, desk.fetch, desk.guard], cycles=12).call("start", **run)
    assert generations.count(2) <= 4

"""Once a guard has ended, a store and a cache keep only the text that it has passed."""

import re

import pytest

from loopwright import (
    Budget,
    Cache,
    CycleFlow,
    Deny,
    Guard,
    LLMAgent,
    Paused,
    ReplayError,
    SequentialFlow,
    StoppedByGuard,
    as_agent,
    ask,
)
from loopwright.stores import fork_points, read_run
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio
ON_BOTH_STORES = True
MINE, OTHER = "4111111111111111", "5500000000000004"


def hide(text):
    return re.sub(r"\d{16}", "[card]", text)


def refuse(text):
    return Deny("a card") if hide(text) != text else None


def chatty(reply=f"Your other card is {OTHER}"):
    model = ScriptedModel(lambda request: f"{reply} {len(request.messages)}")
    return LLMAgent(name="agent", model=model), model


def cards_in(folder):
    data = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return [card for card in (MINE, OTHER) if card.encode() in data]


@pytest.mark.parametrize(
    "checks", [(hide, hide), (hide, refuse), (refuse, hide)], ids=["hidden", "reply", "message"]
)
async def test_no_card_stays_on_disk_and_the_run_still_replays(store, run, tmp_path, checks):
    agent, model = chatty()
    guard = Guard(agent, input=checks[0], output=checks[1])
    options = {"cache": Cache(tmp_path / "cache"), "budget": Budget(seconds=60), **run}
    first = await guard.call(f"card {MINE}", memory=store.memory("ann"), **options)
    said, requests = await store.memory("ann").transcript(), len(model.requests)

    again = [await guard.call(f"card {MINE}", **options), await guard.resume("run", store=store)]
    for result in (*again, (await read_run("run", store=store)).result):
        assert (result.output, result.stopped) == (first.output, first.stopped)
        assert (result.usage, result.completed) == (first.usage, first.completed)
    assert isinstance(first.stopped, StoppedByGuard) == (refuse in checks)
    assert (await store.memory("ann").transcript(), len(model.requests)) == (said, requests)
    with pytest.raises(ReplayError, match="another message"):
        await guard.call("card 1234123412341234", **run)
    await store.aclose()
    assert cards_in(tmp_path) == []
    kept = repr([await store.read("run", limit=10_000), [e async for e in store.follow("run")]])
    assert MINE not in kept
    assert OTHER not in kept


async def test_a_paused_run_keeps_its_checked_message_and_conversation(store, run):
    def build():
        agent, model = chatty()
        inner = CycleFlow([Guard(agent, output=hide), ask], cycles=3)
        return Guard(inner, input=hide), model

    flow, plain = build()
    expected = await flow.call(f"card {MINE}", human=lambda _: "more")
    flow, model = build()
    answers = {}
    for _ in range(3):
        with pytest.raises(Paused) as paused:
            await flow.call(f"card {MINE}", answers=answers, **run)
        answers = {paused.value.questions[0].id: "more"}
        assert not re.search(f"{MINE}|{OTHER}", str(await store.read("run")))
    assert (await flow.resume("run", store=store, answers=answers)).usage == expected.usage
    assert model.requests == plain.requests

    points = await fork_points("run", store=store)
    assert not any(point.endswith(("agent", "hide")) for point in points)
    await flow.fork("run", store=store, before="cycle 3", human=lambda _: "more")
    assert model.requests[-1] == plain.requests[-1]


async def test_a_guard_that_a_budget_cut_short_can_still_go_on(run):
    flow = Guard(CycleFlow([chatty("fine")[0]], cycles=3), output=hide)
    assert not (await flow.call("x", budget=Budget(requests=2), **run)).completed
    assert (await flow.call("x", budget=Budget(requests=3), **run)).output == "fine 5"


async def test_a_reply_that_passes_as_it_is_is_cached(tmp_path):
    agent, model = chatty("fine")
    for _ in range(2):
        await Guard(agent, output=hide).call("x", cache=Cache(tmp_path))
    assert len(model.requests) == 1


async def test_an_emptied_effect_is_still_not_repeated_by_a_fork(steps, store, run):
    flow = SequentialFlow(
        [as_agent(str.strip), Guard(steps("pay", at_most_once=True), output=hide)]
    )
    await flow.call("x", **run)
    with pytest.raises(Exception, match="could repeat 'guard/pay'"):
        await flow.fork("run", store=store, before="strip")

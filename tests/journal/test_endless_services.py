"""The services that people write checkpoint themselves, and go on in a newly built flow."""

import math
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Generic, TypeVar
from uuid import UUID

import pytest
from pydantic import BaseModel, SecretStr

from loopwright import (
    CycleFlow,
    Deny,
    Flow,
    Guard,
    LLMAgent,
    MapFlow,
    Memory,
    Paused,
    Verdict,
    ask,
    current_call,
    current_cycle,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.core.journal.checkpoints import read_checkpoint
from loopwright.testing import ScriptedModel
from tests.support.journals import contents

pytestmark = pytest.mark.anyio
T = TypeVar("T")
NOW = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def often(monkeypatch):
    for name, value in {"CALLS": 1, "ROUNDS": 3, "SHARE": 1000}.items():
        monkeypatch.setattr(loop_checkpoints, name, value)


class Ticket(BaseModel):
    at: datetime


@dataclass
class Page(Generic[T]):
    items: list[T]


@dataclass
class User:
    name: str


class Login(BaseModel):
    token: SecretStr


async def gate(_):
    if current_cycle().number in (4, 7):
        await ask("Go on?", returns=bool)
    return "x"


def service(*steps):
    return CycleFlow([gate, *steps], cycles=8)


async def in_three_lives(build, run, **options):
    """Return the result, and whether there was a checkpoint to go on from at the second pause."""
    answers = {}
    for _ in range(2):
        with pytest.raises(Paused) as paused:
            await build().call("x", answers=answers, **run, **options)
        answers = {paused.value.questions[0].id: True}
        await run["store"].prune(older_than=0)  # so that no resume can replay old cycles instead
    is_saved = await read_checkpoint(run["store"], "run") is not None
    return await build().call("x", answers=answers, **run, **options), is_saved


DRAFTS = {
    tuple[Ticket, datetime]: (Ticket(at=NOW), NOW),
    set[UUID]: {UUID(int=1), UUID(int=2)},
    Page[Ticket]: Page([Ticket(at=NOW)]),
    deque[datetime]: deque([NOW]),
    OrderedDict[str, Ticket]: OrderedDict(a=Ticket(at=NOW)),
    defaultdict[int, list[datetime]]: defaultdict(list, {1: [NOW]}),
}


@pytest.mark.parametrize("hint", DRAFTS, ids=lambda hint: hint.__name__)
@pytest.mark.either_loop
async def test_a_draft_comes_back_as_it_was(run, hint):
    async def fetch(_) -> hint:
        return DRAFTS[hint]

    result, is_saved = await in_three_lives(lambda: service(fetch), run)
    assert is_saved
    assert repr(result.history[0].draft) == repr(DRAFTS[hint])


async def test_a_draft_may_hold_collected_failures(run):
    flow = service(lambda _: ["1", "x"], MapFlow(int, errors="collect"))
    result, is_saved = await in_three_lives(lambda: flow, run)
    assert is_saved
    assert [type(each) for each in result.history[0].draft] == [int, ValueError]


def calling(agent_for, context_for=lambda _: {}):
    async def poll(text):
        number = current_cycle().number
        return (await agent_for(number).call(text, **context_for(number))).output

    return service(poll)


def one(agent):
    return lambda _: agent


class Poller:
    def __init__(self, model):
        self.agents = {name: LLMAgent(model=model) for name in ("even", "odd")}

    async def call(self, text):
        name = "odd" if current_cycle().number % 2 else "even"
        return (await self.agents[name].call(text)).output


def beside_one_made_anew(model, _):
    kept = LLMAgent(model=model)
    return calling(lambda number: kept if number % 2 == 0 else LLMAgent(model=model))


def with_context(context_for):
    def build(model, _):
        return calling(one(LLMAgent(name="a", model=model)), lambda n: {"context": context_for(n)})

    return build


SAVED = {
    "nameless": lambda model, _: calling(one(LLMAgent(model=model))),
    "attributes": lambda model, _: service(Poller(model)),
    "made anew": beside_one_made_anew,
    "own memory": lambda model, kept: calling(one(LLMAgent(model=model, memory=kept[None]))),
    "memory per user": lambda model, kept: calling(
        lambda number: LLMAgent(name="a", model=model, memory=kept[number % 2])
    ),
    # The user changes right after the second pause, and not after the first.
    "user": with_context(lambda number: User(f"private {number // 7}")),
    "the run's context": with_context(lambda _: current_call().context),
}
REPLAYED = {
    "cached": lambda model, _: calling(cache(lambda number: LLMAgent(model=model))),
    "secret": with_context(lambda number: Login(token=f"private {number // 7}")),
    "object": with_context(lambda _: object()),
}


@pytest.mark.parametrize("name", SAVED | REPLAYED)
async def test_agents_that_a_function_calls_hear_what_they_would_have(store, run, name):
    def world(label):
        model = ScriptedModel(lambda request: f"heard {len(request.messages)}")
        kept = {None: Memory(), 0: store.memory(f"{label} 0"), 1: store.memory(f"{label} 1")}
        return model, lambda: (SAVED | REPLAYED)[name](model, kept)

    plain, build = world("plain")
    context = object()
    await build().call("x", human=bool, context=context)
    model, build = world("stored")
    _, is_saved = await in_three_lives(build, run, context=context)
    assert model.requests == plain.requests
    assert is_saved == (name in SAVED)
    assert "private" not in await contents(store)


class Triage(Flow):
    """Passes over the tickets that come to nothing, and with `keeps` hands the first on later."""

    keeps = False

    async def orchestrate(self, context, message):
        rounds = context.rounds("round", 8)
        first = await rounds.resume(None)
        for each in rounds:
            await each.step(gate, message)
            result = await each.step(self.parts[0], message, keep_going=not self.keeps)
            first = first or (result.output if self.keeps else None)
            await rounds.checkpoint(first)
        return await context.step(str, first)


@pytest.mark.parametrize("way", ["denied", "rejected", "kept"])
async def test_unfinished_work_holds_up_a_checkpoint_only_if_it_is_carried(run, way):
    rejected = CycleFlow([lambda _: "a poor draft"], observer=lambda _: Verdict(False, "no"))
    flow = Triage([Guard(str.strip, input=lambda _: Deny("no")) if way == "denied" else rejected])
    flow.keeps = way == "kept"
    plain = await flow.call("x", human=bool)
    result, is_saved = await in_three_lives(lambda: flow, run)
    assert is_saved == (way != "kept")
    assert (result.output, result.completed, result.rejected) == (
        plain.output,
        plain.completed,
        plain.rejected,
    )


async def test_a_number_that_json_lacks_can_be_carried(run):
    class Best(Flow):
        async def orchestrate(self, context, message):
            rounds = context.rounds("round", 8)
            best = await rounds.resume(-math.inf)
            for each in rounds:
                await each.step(gate, message)
                await rounds.checkpoint(best)
            return best < 0

    result, is_saved = await in_three_lives(Best, run)
    assert (result.output, is_saved) == (True, True)

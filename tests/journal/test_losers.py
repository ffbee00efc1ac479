"""Work that lost, or that a larger budget has replaced, leaves nothing behind in a stored run."""

from contextlib import suppress

import anyio
import pytest

from loopwright import (
    BestOf,
    Budget,
    BudgetExceeded,
    CycleFlow,
    Fallback,
    LLMAgent,
    Memory,
    Paused,
    Race,
    SequentialFlow,
    StoreError,
    Verdict,
    ask,
    current_call,
)
from loopwright.testing import ScriptedModel
from tests.support.journals import Dying

pytestmark = pytest.mark.anyio


def silent(has_begun, **options):
    async def never(_):
        has_begun.set()
        await anyio.sleep_forever()

    return LLMAgent(name="slow", model=ScriptedModel(never), **options)


@pytest.mark.parametrize("writes", range(1, 7))
async def test_a_loser_that_the_resume_skips_is_taken_out_of_its_own_memory(writes, store, run):
    memory, has_begun = Memory(), anyio.Event()

    async def quick(text):
        await has_begun.wait()
        return text

    flow = SequentialFlow([Race([silent(has_begun, memory=memory), quick]), str.upper])
    with suppress(StoreError):
        await flow.call("x", **run | {"store": Dying(store, writes)})
    assert ((await flow.call("x", **run)).output, list(memory)) == ("X", [])


async def test_a_loser_that_is_cut_off_as_it_writes_is_taken_out_too(store, run, monkeypatch):
    is_written, write_log = anyio.Event(), type(store).write_log

    async def write_and_hang_once(*args, **options):
        outcome = await write_log(*args, **options)
        if not is_written.is_set():
            is_written.set()
            await anyio.sleep_forever()
        return outcome

    monkeypatch.setattr(type(store), "write_log", write_and_hang_once)
    memory = store.memory("m")
    await Race([silent(anyio.Event()), lambda _: is_written.wait()]).call("x", memory=memory, **run)
    assert await memory.transcript() == []


async def test_a_larger_budget_takes_back_what_only_the_cut_short_work_led_to(run):
    def agent(name):
        return LLMAgent(name=name, model=ScriptedModel(lambda request: str(len(request.messages))))

    async def escalate_if_poor(draft):
        if draft == "1":
            with suppress(BudgetExceeded):
                await agent("manager").call(draft)

    flow, memory = CycleFlow([agent("writer")], cycles=2) >> escalate_if_poor, Memory()
    await flow.call("x", memory=memory, budget=Budget(requests=1), **run)
    assert list(memory) == ["writer", "manager"]
    await flow.call("x", memory=memory, budget=Budget(requests=9), **run)
    assert list(memory) == ["writer"]


async def test_an_attempt_that_fails_after_a_larger_budget_and_a_pause_leaves_no_turn(run):
    async def confirm_and_fail(draft):
        if draft == "3":
            await ask("Send it?")
            raise LookupError

    writer = LLMAgent(model=ScriptedModel(lambda request: str(len(request.messages))))
    flow = Fallback([CycleFlow([writer], cycles=2) >> confirm_and_fail, str.upper])
    run |= {"memory": (memory := Memory())}
    await flow.call("x", budget=Budget(requests=1), **run)
    with pytest.raises(Paused) as pause:
        await flow.call("x", budget=Budget(requests=9), **run)
    result = await flow.call("x", answers={pause.value.questions[0].id: "yes"}, **run)
    assert (result.output, list(memory)) == ("X", [])


async def test_a_failure_beside_a_spent_budget_is_caught_once_that_is_raised(run):
    agent, has_failed = LLMAgent(model=ScriptedModel(lambda _: "ok")), anyio.Event()

    def fail(_):
        raise LookupError

    async def candidate(text):
        if "candidate 1" in current_call().path:
            await has_failed.wait()
            await (agent >> agent).call(text)
        return text

    failing = SequentialFlow([candidate, fail]).hook(on_error=lambda _: has_failed.set())
    best = BestOf(failing, 2, judge=lambda _: Verdict(True))
    flow = CycleFlow([Fallback([best, str.upper], on=LookupError)])
    with pytest.raises(BudgetExceeded):
        await flow.call("x", budget=Budget(requests=1), **run)
    assert (await flow.call("x", budget=Budget(requests=9), **run)).output == "X"

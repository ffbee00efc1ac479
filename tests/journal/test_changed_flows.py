"""A resume neither adds to what has finished, nor repeats it, nor mistakes one task for another."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

import anyio
import pydantic
import pytest

from loopwright import (
    BroadcastFlow,
    Budget,
    ConfigError,
    CycleFlow,
    Fallback,
    Flow,
    LLMAgent,
    Paused,
    ReplayError,
    SequentialFlow,
    Verdict,
    as_agent,
    ask,
    current_call,
    current_cycle,
)
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio


async def ask_in_cycle_4(message):
    if current_cycle().number == 4:
        await ask("Go on?", returns=bool)
    return message


async def pause(flow, message, run, **options):
    with pytest.raises(Paused) as paused:
        await flow.call(message, **run, **options)
    return {question.id: True for question in paused.value.questions}


@pytest.mark.parametrize("added", ["observer", "hook"])
async def test_nothing_that_is_added_to_a_loop_runs_for_its_past_cycles(steps, run, added):
    def loop(**options):
        return CycleFlow([ask_in_cycle_4, steps("probe")], cycles=5, **options)

    answers = await pause(loop(), "x", run)
    changed = {
        "observer": loop(observer=steps("page")),
        "hook": loop().hook(alter_message_after_cycle=lambda text: steps.runs.update(["page"])),
    }[added]
    with pytest.raises(ReplayError, match="finished without it|another message"):
        await changed.call("x", **run)
    assert steps.runs == {"probe": 3}
    assert (await loop().call("x", answers=answers, **run)).cycles == 5


async def test_a_finished_flow_that_goes_another_way_pays_nobody_else(steps, run):
    class Breaker(Flow):
        is_open = False

        async def orchestrate(self, context, message):
            if not self.is_open:
                return await context.attempt(self.parts[0], message)
            return await context.step(self.parts[1], message)

    breaker = Breaker([steps("first"), steps("second")])
    breaker.is_open = True
    await pause(SequentialFlow([breaker, ask]), "x", run)
    breaker.is_open = False
    with pytest.raises(ReplayError, match="finished without it"):
        await SequentialFlow([breaker, ask]).call("x", **run)
    assert steps.runs == {"second": 1}


@pytest.mark.parametrize("place", ["a finished flow", "a past cycle"])
async def test_nor_does_an_added_flow_run_there(steps, run, place):
    added = []

    class Own(Flow):
        async def orchestrate(self, context, message):
            for each in [steps("old"), *added]:
                await context.step(each, message)

    def build():
        if place == "a past cycle":
            return CycleFlow([ask_in_cycle_4], observer=added[0] if added else None, cycles=5)
        return SequentialFlow([Own(), ask])

    await pause(build(), "x", run)
    added.append(SequentialFlow([CycleFlow([steps("page")])]))
    for _ in range(2):  # the refusal leaves no trace that would let it through next time
        with pytest.raises(ReplayError):
            await build().call("x", **run)
    assert "page" not in steps.runs


@pytest.mark.parametrize("is_in_a_task", [False, True])
@pytest.mark.parametrize("is_a_flow", [False, True])
async def test_nor_in_a_finished_function(steps, run, store, is_a_flow, is_in_a_task):
    added = []

    async def own(message):
        await steps("old").call(message)
        for each in added:
            if not is_in_a_task:
                await each.call(message)
                continue
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(each.call, message)
        return message

    flow = SequentialFlow([own, ask])
    await pause(flow, "x", run)
    keys = {row.key for row in await store.read("run")}
    added.append(SequentialFlow([steps("page")]) if is_a_flow else steps("page"))
    for _ in range(2):
        with pytest.raises(ReplayError, match="finished without it"):
            await flow.call("x", **run)
    assert "page" not in steps.runs
    assert {row.key for row in await store.read("run") if row.key.startswith("r/")} <= keys


async def test_a_child_that_its_caller_gave_up_on_is_not_taken_for_a_new_one(run):
    async def slow(_):
        await anyio.sleep_forever()

    async def impatient(message):
        with anyio.move_on_after(0.02):
            await as_agent(slow).call(message)
        return message

    flow = CycleFlow([impatient, ask_in_cycle_4], cycles=4)
    answers = await pause(flow, "x", run)
    assert (await flow.call("x", answers=answers, **run)).output == "x"


def counting(seen, *names):
    return {name: lambda _, name=name: seen.update([name]) for name in names}


async def test_every_hook_fires_as_often_as_with_no_pause(steps, run):
    def build(seen):
        calls = counting(seen, "before_call", "after_call", "on_error")
        both = calls | counting(seen, "before_step", "after_step")
        steps.down.add("down")
        recovery = Fallback([steps("down").hook(**calls), steps("b").hook(**calls)]).hook(**both)
        wide = BroadcastFlow([recovery, ask_in_cycle_4]).hook(**both)
        loop = CycleFlow([wide, min], cycles=5)
        return loop.hook(**both, **counting(seen, "before_cycle", "after_cycle"))

    plain, stored = Counter(), Counter()
    await build(plain).call("x", human=lambda _: True)
    await pause(build(stored), "x", run)
    answers = await pause(build(stored), "x", run)
    for _ in range(2):
        await build(stored).call("x", answers=answers, **run)
    assert stored == plain


async def test_a_new_hook_sees_only_what_is_still_to_come(steps, run):
    seen = Counter()
    answers = await pause(CycleFlow([steps("a"), ask_in_cycle_4], cycles=5), "x", run)
    hooked = steps("a").hook(**counting(seen, "before_call"))
    flow = CycleFlow([hooked, ask_in_cycle_4], cycles=5)
    await flow.hook(**counting(seen, "before_cycle", "after_cycle")).call(
        "x", answers=answers, **run
    )
    assert seen == {"before_call": 1, "before_cycle": 1, "after_cycle": 2}


async def test_a_hook_that_asks_or_refuses_still_has_its_say_in_a_replay(steps, run):
    def refuse(_):
        raise PermissionError

    async def confirm(step):
        await ask(f"Run {step.name}?", returns=bool)

    recovery = Fallback([steps("a").hook(before_call=refuse), steps("b")])
    flow = SequentialFlow([recovery, steps("c")]).hook(before_step=confirm)
    answers = await pause(flow, "x", run, answers=await pause(flow, "x", run))
    assert (await flow.call("x", answers=answers, **run)).output == "x b c"
    assert steps.runs == {"b": 1, "c": 1}


async def test_a_hook_that_asks_does_not_make_the_hooks_beside_it_fire_again(steps, run):
    before, after = [], []

    async def confirm(step):
        await ask(f"Run {step.name}?", returns=bool)

    hooks = [lambda step: before.append(step.name), confirm, lambda step: after.append(step.name)]
    flow = SequentialFlow([steps("a"), steps("b")]).hook(before_step=hooks)
    answers = await pause(flow, "x", run, answers=await pause(flow, "x", run))
    await flow.call("x", answers=answers, **run)
    await flow.call("x", **run)
    assert before == after == ["a", "b"]


async def test_a_call_that_ends_anew_fires_its_hook_anew(run):
    ended = []
    agent = LLMAgent(model=ScriptedModel(lambda _: "same"))
    flow = CycleFlow([agent], cycles=math.inf).hook(
        after_call=lambda each: ended.append(each.cycles)
    )
    for requests in (2, 2, 4):
        await flow.call("x", budget=Budget(requests=requests), **run)
    assert ended == [2, 4]


async def test_equal_messages_from_two_tasks_keep_their_own_results(run):
    numbers, codes, first_is_done = count(1), {}, anyio.Event()
    new_code = as_agent(lambda _: next(numbers), name="new_code")

    @as_agent
    async def look_up(user):
        if user == "ann":
            await first_is_done.wait()

    async def serve(user):
        await look_up.call(user)
        codes[user] = (await new_code.call("voucher")).output
        first_is_done.set()

    @as_agent
    async def flow(users):
        async with anyio.create_task_group() as tasks:
            for user in users:
                tasks.start_soon(serve, user)
        return codes

    for _ in range(5):
        assert (await flow.call(["ann", "bob"], **run)).output == {"bob": 1, "ann": 2}


async def test_an_object_that_was_built_with_other_values_is_another_message(run):
    class Order:
        def __init__(self, total, api_key):
            self.total, self.api_key, self.uses = total, api_key, next(uses)

    uses, given = count(1), {"total": 10, "api_key": "sk-first-key-0123456789"}

    @as_agent
    async def flow(_):
        return await as_agent(lambda order: order.total, name="price").call(Order(**given))

    await flow.call("x", **run)
    given["api_key"] = "sk-other-key-0123456789"
    assert (await flow.call("x", **run)).output == 10
    given["total"] = 99
    with pytest.raises(ReplayError, match="other attributes"):
        await flow.call("x", **run)


async def test_a_call_with_another_context_is_not_given_the_runs_result(store, run):
    flow = as_agent(lambda _: f"records of {current_call().context}", name="records")
    for _ in range(2):
        assert (await flow.call("q", context="ann", **run)).output == "records of ann"
    with pytest.raises(ReplayError, match="another context"):
        await flow.call("q", context="bob", **run)
    assert (await flow.resume("run", store=store, context="admin")).output == "records of ann"


def refund_class(kind, *, has_gained):
    if kind == "pydantic":
        more = {"quantity": (int, 1)} if has_gained else {}
        return pydantic.create_model("Refund", amount=(int, ...), **more)

    @dataclass
    class Refund:
        amount: int
        if has_gained:
            notes: list[str] = field(default_factory=lambda: ["none"])

    return Refund


@pytest.mark.parametrize("kind", ["pydantic", "dataclass"])
async def test_a_class_may_gain_a_field_while_its_approval_waits(run, kind):
    def build(refund):
        async def read(amount):
            return refund(amount=amount)

        async def approve(found):
            return await ask("Pay?", returns=bool, data=found)

        read.__annotations__["return"] = refund
        return SequentialFlow([read, approve])

    answers = await pause(build(refund_class(kind, has_gained=False)), 5, run)
    flow = build(refund_class(kind, has_gained=True))
    assert (await flow.call(5, answers=answers, **run)).output is True


def test_feedback_must_be_text():
    assert Verdict(True, None).feedback == ""
    with pytest.raises(ConfigError, match="feedback must be text, not a int"):
        Verdict(False, feedback=3)

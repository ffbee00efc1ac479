"""check_flow passes every built-in flow, and names the promise that a naive one breaks."""

import asyncio
import random
import re
from typing import ClassVar

import anyio
import pytest

from loopwright import (
    Arrow,
    BaseAgent,
    BestOf,
    BranchFlow,
    BroadcastFlow,
    Budget,
    ConfigError,
    Critic,
    CycleFlow,
    Escalate,
    Fallback,
    Flow,
    Guard,
    HandoffFlow,
    LLMAgent,
    MapFlow,
    Panel,
    Race,
    Retry,
    SequentialFlow,
    Throttle,
    Timeout,
    Verdict,
    Writer,
    ask,
    current_call,
    current_cycle,
    tool,
)
from loopwright.testing import ScriptedModel, check_flow, tool_call
from tests.support.cycles import findings


def second_is_good(draft):
    return Verdict(current_cycle().number == 2, "again", score=current_cycle().number)


def model_agent(name):
    return LLMAgent(name=name, model=ScriptedModel(lambda request: f"{len(request.messages)}"))


def hands_off(step):
    def reply(request):
        calls = [tool_call("work", message="a task"), tool_call("transfer_to_second")]
        return calls[len(request.messages) > 1]

    return LLMAgent(name="first", model=ScriptedModel(reply), tools=[tool(step, name="work")])


BUILT_IN = {
    "sequence": lambda part: SequentialFlow([part(), part(len), part()]),
    "cycle": lambda part: CycleFlow([part()], cycles=3),
    "judged cycle": lambda part: CycleFlow(
        [part()], observer=part(second_is_good), cycles=3, returns="best"
    ),
    "timed cycle": lambda part: part() >> CycleFlow([part()], cycles=2, budget=Budget(seconds=60)),
    "broadcast": lambda part: BroadcastFlow([part(), part() >> part()]),
    "collecting": lambda part: BroadcastFlow([part(), part()], errors="collect"),
    "map": lambda part: part(str.split) >> MapFlow(part(), concurrency=1),
    "branch": lambda part: BranchFlow(part(lambda _: "b"), {"a": part(), "b": part()}),
    "retry": lambda part: Retry(part() >> part()),
    "fallback": lambda part: Fallback([Timeout(part(), 30), part()]),
    "throttle": lambda part: BroadcastFlow([Throttle(part(), 1, per_second=2)] * 2),
    "race": lambda part: Race([part() >> part(), part()]) >> part(),
    "staggered race": lambda part: Race([part(), part()], stagger=5),
    "panel": lambda part: Panel([part(bool), part(str.isupper)], agree="any"),
    "short circuit": lambda part: Panel([part(bool), part(bool)], short_circuit=True),
    "best of": lambda part: BestOf(part(), 3, judge=part(len), concurrency=2),
    "escalate": lambda part: CycleFlow(
        [Escalate([part(), BestOf(part(), 2, judge=part(len))])],
        observer=part(lambda _: Verdict(False, "again", 1)),
        cycles=3,
        revise="best",
        errors="stop",
    ),
    "writer and critic": lambda part: CycleFlow(
        [part(Writer(model=ScriptedModel(lambda request: f"{len(request.messages[0].text)}")))],
        observer=part(Critic(model=ScriptedModel(lambda _: findings(False)), criteria="Short.")),
        cycles=2,
    ),
    "guard": lambda part: Guard(part() >> part(), input=[part()], output=[part(), part()]),
    "input guard": lambda part: Guard(part(), input=[part(lambda _: None)]),
    "guarded model": lambda part: Guard(part(model_agent("writer")), output=[part()]),
    "handoff": lambda part: HandoffFlow([hands_off(part()), model_agent("second")]) >> part(),
    "models": lambda part: CycleFlow([Retry(part(model_agent("writer")))], cycles=2),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_flows_keep_every_promise(name, anyio_backend):
    check_flow(BUILT_IN[name], backend=anyio_backend)


class Naive(BaseAgent):
    def __init__(self, *parts):
        super().__init__(parts=parts)
        self.first, self.last, self.all = parts[0], parts[-1], parts


class NaiveRace(Naive):
    async def handle(self, message):
        results = []

        async def enter(agent):
            results.append(await agent.call(message))
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for agent in self.all:
                tasks.start_soon(enter, agent)
        return results[0]


class NaiveRetry(Naive):
    async def handle(self, message):
        try:
            return await self.first.call(message)
        except Exception:
            return await self.first.call(message)


class NaiveTimeout(Naive):
    async def handle(self, message):
        with anyio.move_on_after(600):
            return await self.first.call(message)
        return "too late"


class NaiveLoop(Naive):
    async def handle(self, message):
        for _ in range(3):
            message = (await self.first.call(message)).output
        return message


class Swallows(Flow):
    async def orchestrate(self, context, message):
        draft = await context.step(self.parts[0], message)
        try:
            return await context.step(self.parts[1], draft.output)
        except Exception:
            return draft


class JudgesWithAStep(Flow):
    async def orchestrate(self, context, message):
        draft = await context.step(self.parts[0], message)
        await context.step(self.parts[1], draft.output)
        await context.step(self.parts[1], draft.output)
        return draft


class KeepsStateOnSelf(Flow):
    async def orchestrate(self, context, message):
        self.draft = await context.step(self.parts[0], message)
        await context.judge(self.parts[1], self.draft.output)
        return self.draft


class RollsDice(Flow):
    async def orchestrate(self, context, message):
        return await context.step(self.parts[0], random.random())


class ForgetsTheCause(Flow):
    async def orchestrate(self, context, message):
        results = await context.parallel(
            self.parts, lambda branch, part: branch.step(part, message), errors="collect"
        )
        return [result.output for result in results]


class LeavesATask(Naive):
    started: ClassVar[list] = []  # or Python could collect a task while it still waits

    async def handle(self, message):
        tasks = [asyncio.create_task(agent.call(message)) for agent in self.all]
        self.started.extend(tasks)
        done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
        return done.pop().result()


class HoldsALock(Flow):
    async def orchestrate(self, context, message):
        lock = anyio.Lock()

        async def job(branch, part):
            async with lock:
                return (await branch.step(part, message)).output

        return await context.parallel(self.parts, job)


class HidesAPart(Flow):
    def __init__(self, part):
        super().__init__()
        self.part = part

    async def orchestrate(self, context, message):
        return await context.step(self.part, message)


class PointsNowhere(SequentialFlow):
    def arrows(self):
        return [Arrow(0, 1)]


class IgnoresADenial(Flow):
    async def orchestrate(self, context, message):
        draft = await context.step(self.parts[0], message, keep_going=True)
        return await context.step(self.parts[1], draft.output)


class JudgesOutsideItsRounds(Flow):
    async def orchestrate(self, context, message):
        for round in context.rounds("round", 2):
            draft = await round.step(self.parts[0], message)
            await context.judge(self.parts[1], draft.output)
        return draft


NAIVE = {
    "denial": (lambda part: IgnoresADenial([part(), part()]), ["A guard's denial"], "given None"),
    "history": (
        lambda part: JudgesOutsideItsRounds([part(), part(lambda _: Verdict(False))]),
        ["A loop's steps and its history"],
        "round.judge",
    ),
    "race": (
        lambda part: NaiveRace(part(), part()),
        ["A replay gives the same result", "A failure reaches the caller as itself"],
        "context.race",
    ),
    "retry": (lambda part: NaiveRetry(part()), ["A retry keeps its idem"], "context.attempt"),
    "timeout": (lambda part: NaiveTimeout(part()), ["A replay gives the same"], "timeout="),
    "loop": (
        lambda part: NaiveLoop(part()),
        ["A guard", "A loop labels"],
        "rounds",
    ),
    "swallow": (lambda part: Swallows([part(), part()]), ["A spent budget"], "context.catches"),
    "judge": (lambda part: JudgesWithAStep([part(), part(len)]), ["An abort"], "context.judge"),
    "state": (lambda part: KeepsStateOnSelf([part(), part(len)]), ["Calls at the same"], "self"),
    "dice": (lambda part: RollsDice([part()]) >> part(), ["A replay", "A resume"], "choose"),
    "cause": (
        lambda part: ForgetsTheCause([part(), part()]),
        ["A failure reaches", "A failed run can be resumed"],
        "AttributeError",
    ),
    "hidden": (lambda part: HidesAPart(part()), ["A diagram"], "in no flow's parts"),
    "arrow": (lambda part: PointsNowhere([part()]), ["A diagram"], "an arrow (0, 1)"),
}


def broken_by(build, **options):
    with pytest.raises(AssertionError) as caught:
        check_flow(build, **options)
    return str(caught.value)


# Only these have tasks, deadlines or calls that overlap, and so could differ between event loops.
CONCURRENT = ("race", "timeout", "state", "cause")


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "asyncio") for name in NAIVE), *((name, "trio") for name in CONCURRENT)],
)
def test_a_naive_flow_is_told_which_promises_it_breaks(name, backend):
    build, promises, hint = NAIVE[name]
    text = broken_by(build, backend=backend)
    named = re.findall(r"^- (.*)", text, re.MULTILINE)
    assert len(named) == len(promises), text
    assert all(map(str.startswith, named, promises)), text
    assert hint in text


def test_a_task_that_is_left_running_is_noticed():
    assert "No step outlives the call" in broken_by(lambda part: LeavesATask(part(), part()))


def test_a_flow_that_cannot_pause_is_noticed(monkeypatch):
    monkeypatch.setattr("loopwright.testing.trials.PATIENCE", 20)
    text = broken_by(lambda part: HoldsALock([part(), part()]))
    assert "A question pauses the run" in text
    assert "still waiting" in text


@pytest.mark.anyio
async def test_it_works_in_async_code_with_a_message_a_context_and_a_person(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = set()

    def note(item):
        seen.add((item, current_call().context))
        return item

    check_flow(
        lambda part: MapFlow(part(note)) >> len >> ask >> part(),
        [1, 2],
        context="tenant",
        human=lambda question: "fine",
    )
    assert seen == {(1, "tenant"), (2, "tenant")}
    assert not list(tmp_path.iterdir())


def test_mistakes_in_its_use_are_explained():
    for wrong in (Race([str.upper]), Race, None):
        with pytest.raises(ConfigError, match="lambda part"):
            check_flow(wrong)
    with pytest.raises(ConfigError, match="function given to check_flow"):
        check_flow(lambda: Race([str.upper]))
    with pytest.raises(ConfigError, match="ran no stand-in"):
        check_flow(lambda part: Race([str.upper]))
    with pytest.raises(ConfigError, match="Build a smaller one"):
        check_flow(lambda part: CycleFlow([part()], cycles=float("inf")))
    with pytest.raises(ConfigError, match="maps over a list") as caught:
        check_flow(lambda part: MapFlow(part()))
    assert "message=" in caught.value.__notes__[-1]

"""No `at_most_once` or approved effect starts twice, in random nestings, under kills too."""

import random
from collections import Counter
from contextlib import suppress
from itertools import count

import anyio
import pytest

from loopwright import (
    BestOf,
    BroadcastFlow,
    CycleFlow,
    Fallback,
    Flow,
    LLMAgent,
    MapFlow,
    OutcomeUnknown,
    Paused,
    Race,
    ReplayError,
    Retry,
    SequentialFlow,
    StoreError,
    Timeout,
    Verdict,
    as_agent,
    ask_first,
    tool,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.seeds import each_seed

pytestmark = pytest.mark.anyio

REPEATING = ["retry", "retry", "fallback", "late", "race", "best"]
REPEATING += ["own loop", "own timeout", "own flow", "own late flow"]
FLOWS = [*REPEATING, "sequence", "both", "map", "cycle"]


class Boom(Exception):
    pass


class PassOn(Flow):
    async def orchestrate(self, context, message):
        await context.step(self.parts[0], message)
        return message


class TryAgain(Flow):
    """A user's retry loop over steps, whose first may be late."""

    def __init__(self, part, *, is_late=False):
        super().__init__([part])
        self.is_late = is_late

    async def orchestrate(self, context, message):
        if self.is_late:
            with suppress(Boom, TimeoutError):
                await context.step(SequentialFlow([*self.parts, _hang]), message, timeout=0.01)
        for _ in range(2):
            with suppress(Boom):
                return await context.step(SequentialFlow(self.parts), message)
        return await context.step(SequentialFlow(self.parts), message)


class Life:
    """One process's go at a run. Once it is killed, it neither writes nor has any effect."""

    def __init__(self, seed, number, starts, store):
        self.shapes = random.Random(seed)  # the same in every life
        self.luck = random.Random(f"{seed} {number}")
        self.names = count()
        self.starts = starts
        self.store = store
        self.moments_left = self.luck.randrange(1, 25) if store and number < 4 else -1
        self.has_own_timeouts = False
        self.odds = 0.3 if number < 4 else 0

    def __getattr__(self, name):
        return getattr(self.store, name)

    def moment(self):
        self.moments_left -= bool(self.moments_left)
        if not self.moments_left:
            raise StoreError("killed")

    async def append(self, lease, entries):
        self.moment()
        news = await self.store.append(lease, entries)
        self.moment()
        return news

    async def stumble(self, text):
        for _ in range(self.luck.randrange(3)):
            await anyio.lowlevel.checkpoint()
        if self.luck.random() < self.odds:
            raise Boom
        return text

    def effect(self, name):
        async def pay(text: str) -> str:
            self.moment()
            self.starts[name, text] += 1
            self.moment()
            return await self.stumble(text)

        return pay

    async def reply(self, request):
        task, *rest = request.messages
        await self.stumble(None)
        return task.text if rest else tool_call(request.tools[0].name, text=task.text)

    def leaf(self, name, *, has_rivals):
        # Each of several rivals' calls is approved apart, and so is an effect of its own.
        kind = self.shapes.choice(["step", "tool"] if has_rivals else ["step", "tool", "approved"])
        if kind == "step":
            return as_agent(self.effect(name), name=name, at_most_once=True)
        return LLMAgent(
            model=ScriptedModel(self.reply),
            tools=[tool(self.effect(name), name=name, at_most_once=kind == "tool")],
            permissions=[ask_first(name)] if kind == "approved" else [],
            remember=False,
        )

    def own_loop(self, agent, *, has_timeouts):
        """Return a function with a retry loop. Its timeouts strike elsewhere in each life."""
        self.has_own_timeouts |= has_timeouts

        async def cancel_soon(scope):
            for _ in range(self.luck.randrange(30)):
                await anyio.lowlevel.checkpoint()
            scope.cancel()

        async def try_again(text):
            for _ in range(2):
                async with anyio.create_task_group() as timer:
                    if has_timeouts and self.odds:
                        timer.start_soon(cancel_soon, timer.cancel_scope)
                    try:
                        return await agent.call(text)
                    except Boom:
                        pass
                    except Exception as error:  # which the task group would wrap
                        failure = error
                        break
            else:
                return await agent.call(text)
            raise failure

        return as_agent(try_again)

    def build(self, depth=0, *, has_rivals=False):
        """Return a flow that gives back its message, and whose effects all differ."""
        name = f"pay{next(self.names)}"
        if self.shapes.random() < depth / 4:
            return PassOn([self.leaf(name, has_rivals=has_rivals)]) >> self.stumble
        kind = self.shapes.choice(FLOWS if depth else REPEATING)
        has_rivals = has_rivals or kind in ("race", "best")
        first, second = (self.build(depth + 1, has_rivals=has_rivals) for _ in range(2))

        def step(function):
            return as_agent(function, blocking=False)

        match kind:
            case "retry":
                return Retry(first, wait=0)
            case "own loop" | "own timeout":
                return self.own_loop(first, has_timeouts=kind == "own timeout")
            case "own flow" | "own late flow":
                return TryAgain(first, is_late=kind == "own late flow")
            case "fallback":
                return Fallback([first, second >> first])
            case "late":
                return Fallback([Timeout(first >> _hang, 0.01), first])
            case "race":
                return Race([first, SequentialFlow([self.stumble, first])])
            case "best":
                return BestOf(first, 2, judge=step(lambda _: Verdict(True, score=1)))
            case "sequence":
                return first >> second
            case "both":
                return BroadcastFlow([first, second]) >> step(lambda both: both[0])
            case "map":
                split = step(lambda text: [text + "a", text + "b"])
                return split >> MapFlow(first) >> step(lambda both: both[0][:-1])
        rounds = CycleFlow([first, step(lambda text: text + name)], cycles=2)
        return rounds >> step(lambda text: text.removesuffix(2 * name))


async def _hang(_):
    await anyio.sleep_forever()


@each_seed(range(40))
async def test_without_a_store(seed):
    starts = Counter()
    with suppress(Boom):
        await Life(seed, 0, starts, None).build().call("go", human=lambda _: True)
    assert max(starts.values(), default=1) == 1, starts


@each_seed(range(30))
async def test_across_kills_pauses_and_resumes(seed, empty_store_file):
    starts, answers = Counter(), {}
    async with SQLiteStore(empty_store_file) as store:
        for number in range(60):
            life = Life(seed, number, starts, store)
            given, answers = answers, {}
            try:
                await life.build().call("go", store=life, run_id="run", answers=given)
                break
            except Paused as paused:
                answers = {question.id: True for question in paused.questions}
            except OutcomeUnknown as unknown:
                answers = {unknown.id: "paid"}
            except ReplayError:  # no journal records a timeout of the user's own
                assert life.has_own_timeouts
                break
            except (Boom, StoreError):
                pass
        else:
            pytest.fail("The run never finished.")
    assert max(starts.values(), default=1) == 1, starts

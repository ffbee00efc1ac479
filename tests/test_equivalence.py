"""However a run is stored, interrupted or forked, it has a plain run's outcome.

That is its output, its effects and its conversations, over random nestings of every flow. Set
LOOPWRIGHT_SEEDS to a number to try that many.
"""

import os
import random
from collections import Counter
from contextlib import suppress

import anyio
import pytest

from loopwright import (
    RUN_AGAIN,
    Budget,
    BudgetExceeded,
    CycleFlow,
    Fallback,
    Memory,
    OutcomeUnknown,
    Paused,
    StoreError,
    as_agent,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.stores import SQLiteStore, fork_points
from tests.support.journals import Dying
from tests.support.nestings import Boom, World, mix
from tests.support.seeds import share
from tests.support.witnessed import Unhurried, Witnessed, said, shape_of

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*sent only the observer")]
SEEDS = range(4000, 4000 + int(os.environ.get("LOOPWRIGHT_SEEDS", "12")))


class Trial:
    """One way of running a seed's flow, which is two cycles of its nesting."""

    def __init__(self, seed, store, world=Witnessed):
        self.world = world(seed)
        self.chance = random.Random(seed)
        recover = as_agent(mix, name="recover", blocking=False)
        nesting = Fallback([self.world.build(shape_of(seed)), recover], on=Boom)
        self.flow = CycleFlow([nesting], cycles=2)
        self.store = store
        self.memory = store.memory(str(seed)) if store else Memory()
        self.options = {"memory": self.memory}
        if store:
            self.options |= {"store": store, "run_id": str(seed)}

    async def call(self, **more):
        """Return the output, answering one question at a time until there are none."""
        answers = {}
        while True:
            try:
                result = await self.flow.call("start", answers=answers, **self.options | more)
            except Paused as pause:
                answers = {pause.questions[-1].id: World.human(pause.questions[-1])}
            except OutcomeUnknown as unknown:
                answers = {unknown.id: RUN_AGAIN}
            else:
                return result.output

    async def outcome(self, output):
        await self.memory.load()
        memories = {"the call's": self.memory, **self.world.own_memories}
        return output, {
            (whose, name): said(memory[name])
            for whose, memory in memories.items()
            for name in memory
        }


async def stored(trial):
    return await trial.call(human=World.human)


async def paused(trial):
    return await trial.call()


async def cancelled(trial):
    trial.world.trap = trial.chance.randrange(1, 8)
    async with anyio.create_task_group() as tasks:

        async def cancel():
            await trial.world.trapped.wait()
            tasks.cancel_scope.cancel()

        tasks.start_soon(cancel)
        await stored(trial)
        tasks.cancel_scope.cancel()
    trial.world.trap = None
    return await stored(trial)


async def killed(trial):
    for _ in range(3):
        with suppress(StoreError):
            await trial.call(store=Dying(trial.store, trial.chance.randrange(1, 12)))
    return await trial.call()


async def checkpointed(trial):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"CALLS": 1, "ROUNDS": 1, "SHARE": 10**6}.items():
            patch.setattr(loop_checkpoints, name, value)
        output = await killed(trial)
        assert await trial.call() == output
    return output


async def forked(trial):
    output = await stored(trial)
    run_id = trial.options["run_id"]
    if not (points := await fork_points(run_id, store=trial.store)):  # a guard has emptied them
        return output
    point = trial.chance.choice(points)
    options = {"store": trial.store, "human": World.human, "repeat_effects": True}
    return (await trial.flow.fork(run_id, before=point, **options)).output


async def raised(trial):
    with suppress(BudgetExceeded, ExceptionGroup):  # a task group wraps the refusal
        await trial.call(budget=Budget(requests=trial.chance.randrange(1, 4)))
    return await trial.call(budget=Budget(requests=10_000))


def assert_same_effects(way, found, plain, most):
    """Compare what was done. A branch that may be cut off can stop anywhere on its way."""
    cut = tuple(f"{path}/" for path in most.may_be_cut)

    def certain(world):
        return Counter({done: n for done, n in world.done.items() if not is_cut(done)})

    def is_cut(done):
        return f"{done[0]}/".startswith(cut)

    assert certain(plain) == certain(most)
    if way is raised:  # later steps have also worked on what the budget cut short
        assert certain(found).keys() >= certain(plain).keys()
    elif way in (killed, checkpointed, forked):  # which do again what has no record
        assert certain(found).keys() == certain(plain).keys()
        assert found.done.keys() <= most.done.keys()
    else:
        assert certain(found) == certain(plain)
        assert found.done - most.done == Counter()
    assert found.repeated == []
    assert all(len(users) == 1 for users in found.holders.values())


REFERENCES = {}  # by seed and event loop, since every way is held against the same two runs


async def reference(seed, backend):
    """Return a plain run's outcome, what it did, and the most that any run could do."""
    if (seed, backend) not in REFERENCES:
        plain, unhurried = Trial(seed, None), Trial(seed, None, Unhurried)
        expected = await plain.outcome(await stored(plain))
        assert await unhurried.outcome(await stored(unhurried)) == expected
        REFERENCES[seed, backend] = expected, plain.world, unhurried.world
    return REFERENCES[seed, backend]


WAYS = [stored, paused, cancelled, killed, checkpointed, forked, raised]


@pytest.mark.parametrize("way", WAYS)
async def test_the_outcome_is_a_plain_runs(way, tmp_path, anyio_backend):
    seeds = SEEDS[::-1] if WAYS.index(way) % 2 else SEEDS  # so that a seed meets both event loops
    async with SQLiteStore(tmp_path / "runs.db") as store:
        for seed in share(seeds, anyio_backend):
            trial = Trial(seed, store)
            try:
                expected, plain, most = await reference(seed, anyio_backend)
                assert await trial.outcome(await way(trial)) == expected
                assert_same_effects(way, trial.world, plain, most)
            except BaseException as error:
                error.add_note(f"seed {seed}: {shape_of(seed)}")
                raise

"""However a run is stored, interrupted or forked, it has a plain run's outcome.

That is its output, its effects and its conversations, over random nestings of every flow. Set
LOOPWRIGHT_SEEDS to a number to try that many.
"""

import os
import random
from contextlib import suppress
from typing import NamedTuple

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
from tests.support.nestings import Boom, Reference, World, mix, random_shape

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*sent only the observer")]
SEEDS = range(4000, 4000 + int(os.environ.get("LOOPWRIGHT_SEEDS", "12")))


class Outcome(NamedTuple):
    output: str
    memory: dict
    effects: set
    requests: set


class Trial:
    """One way of running a seed's flow, which is two cycles of its nesting."""

    def __init__(self, seed, store):
        self.world = World(seed)
        self.chance = random.Random(seed)
        recover = as_agent(mix, name="recover", blocking=False)
        nesting = Fallback([self.world.build(random_shape(seed)), recover], on=Boom)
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
        return Outcome(
            output,
            {name: said(self.memory[name]) for name in self.memory},
            {path for path, _ in self.world.finished},
            {(each.system, said(each.messages)) for each in self.world.model.requests},
        )


def said(messages):
    return tuple((each.role, each.text) for each in messages)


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
    await stored(trial)
    run_id = trial.options["run_id"]
    point = trial.chance.choice(await fork_points(run_id, store=trial.store))
    options = {"store": trial.store, "human": World.human, "repeat_effects": True}
    return (await trial.flow.fork(run_id, before=point, **options)).output


async def raised(trial):
    with suppress(BudgetExceeded, ExceptionGroup):  # a task group wraps the refusal
        await trial.call(budget=Budget(requests=trial.chance.randrange(1, 4)))
    return await trial.call(budget=Budget(requests=10_000))


@pytest.mark.parametrize("way", [stored, paused, cancelled, killed, checkpointed, forked, raised])
async def test_the_outcome_is_a_plain_runs(way, tmp_path):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        for seed in SEEDS:
            plain, trial = Trial(seed, None), Trial(seed, store)
            try:
                expected = await plain.outcome(await stored(plain))
                found = await trial.outcome(await way(trial))
                assert (found.output, found.memory) == (expected.output, expected.memory)
                if has_losers(seed):
                    continue
                if way is raised:  # later steps have also worked on what the budget cut short
                    assert found.effects >= expected.effects
                    assert found.requests >= expected.requests
                else:
                    assert (found.effects, found.requests) == (expected.effects, expected.requests)
                if way in (stored, paused, cancelled):
                    assert trial.world.repeated == []
            except BaseException as error:
                error.add_note(f"seed {seed}: {random_shape(seed)}")
                raise


def has_losers(seed):
    """Say whether some work is cut off at a point that depends on timing."""
    shape, said_so_far = random_shape(seed), {}
    reference = Reference(shape, "start", attempt=1)
    text = "start"
    for _ in range(2):
        output = reference.tried(shape, text, said_so_far, 1)
        text = mix(text) if output == "Boom: boom" else output
    return reference.races

"""A batch, an evaluation or a tuning that is a step of a stored run."""

from contextlib import closing, suppress

import anyio
import pytest

from loopwright import Budget, BudgetExceeded, ConfigError, LLMAgent, Result, Usage, as_agent
from loopwright.datasets import evaluate, run_rows, tune
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.tuned import World, is_right, rows

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(empty_store_file):
    with closing(SQLiteStore(empty_store_file)) as store:
        yield store


class Job:
    """Does `work` in a stored run, which is cancelled once at the request numbered `cut_at`."""

    def __init__(self, work, store, run_id, cut_at=None):
        self.world = World(self._interrupt)
        self.options = {"store": store, "run_id": run_id}
        self.cut_at = cut_at

        async def job(_):
            return await work(self.world)

        self.agent = as_agent(job)

    async def _interrupt(self, _):
        if len(self.world.requests) == self.cut_at:
            self.scope.cancel()

    async def run(self, **options):
        while True:
            with anyio.CancelScope() as self.scope:
                return (await self.agent.call("", **self.options, **options)).output


async def tuned(world, **options):
    space = {"writer.model": [world.cheap, world.weak]}
    options |= {"message": "task", "scorer": is_right, "goal": "cheapest", "concurrency": 2}
    tuning = await tune(world.loop(world.dear, 2), rows(20), space=space, **options)
    return tuning.name, list(map(repr, tuning.candidates)), tuning.verdict, tuning.spent


@pytest.mark.either_loop
@pytest.mark.parametrize("whose", ["its own", "the run's"])
async def test_a_tuning_resumes_to_the_same_end_and_pays_for_nothing_twice(store, whose):
    budget = Budget(requests=70)
    inner, outer = (budget, None) if whose == "its own" else (None, budget)
    whole = Job(lambda world: tuned(world, budget=inner), store, "whole")
    cut = Job(lambda world: tuned(world, budget=inner), store, "cut", cut_at=25)
    expected = await whole.run(budget=outer)
    for _ in range(2):  # the second is a mere replay
        assert await cut.run(budget=outer) == expected
        assert len(cut.world.requests) == len(whole.world.requests) > 25


async def test_a_tuning_that_its_budget_stopped_goes_on_with_a_larger_one(store):
    job = Job(tuned, store, "job")
    with pytest.raises(ConfigError, match="too small"):
        await job.run(budget=Budget(requests=5))
    whole = Job(tuned, store, "whole")
    assert await job.run(budget=Budget(requests=99)) == await whole.run(budget=Budget(requests=99))
    assert len(job.world.requests) == len(whole.world.requests)


@pytest.mark.parametrize("has_own_store", [False, True])
async def test_a_budget_round_an_evaluation_counts_only_what_was_sent(store, has_own_store):
    grader = ScriptedModel(lambda _: "1")
    judge = LLMAgent(name="judge", model=grader)
    more = as_agent(lambda _: Result("", usage=Usage(requests=1)))

    async def score(output, row):
        return int((await judge.call(output)).output)

    async def work(world):
        flows = {"short": world.loop(world.weak, 1), "long": world.loop(world.weak, 2)}
        options = {"store": store if has_own_store else None, "concurrency": 2}
        evaluation = await evaluate(flows, rows(4), message="task", scorer=score, **options)
        left = 0
        with suppress(BudgetExceeded):
            while True:
                await more.call(left)
                left += 1
        return evaluation.spent.requests, left

    job = Job(work, store, "job", cut_at=5)
    found = await job.run(budget=Budget(requests=16))
    sent = len(job.world.requests) + len(grader.requests)
    assert found == (sent, 16 - sent) and sent < 16


async def test_a_spent_budget_keeps_a_batchs_rows_and_a_larger_one_does_the_rest(store):
    async def work(world):
        summary = await run_rows(world.loop(world.dear, 1), rows(4), message="task", concurrency=1)
        return summary.usage.requests, summary.spent.requests

    job = Job(work, store, "job")
    for limit in (2, 2, 4):
        assert await job.run(budget=Budget(requests=limit)) == (limit, limit)
        assert len(job.world.requests) == limit


@pytest.mark.steady_clock
@pytest.mark.filterwarnings("ignore:The budget cut 2 rows short")
async def test_a_replay_keeps_the_rows_that_ended_before_the_seconds_ran_out(store):
    started = []
    seconds = 0.5

    async def step(task):
        started.append(task)
        if len(started) == 2:
            await anyio.sleep_forever()
        return task

    async def work(_):
        options = {"message": "task", "concurrency": 1, "budget": Budget(seconds=seconds)}
        return len((await evaluate(step, rows(3), scorer=is_right, **options))["step"].rows)

    job = Job(work, store, "job")
    assert (await job.run(), await job.run(), len(started)) == (1, 1, 2)
    seconds = 60
    assert (await job.run(), len(started)) == (3, 4)

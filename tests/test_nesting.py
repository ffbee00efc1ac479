"""Random nestings give what the reference interpreter says, whatever interrupts them.

Set LOOPWRIGHT_SEEDS to a number to try that many shapes in each test.
"""

import asyncio
import os
import random
import time
from contextlib import contextmanager, suppress

import anyio
import pytest

from loopwright import (
    RUN_AGAIN,
    BroadcastFlow,
    Fallback,
    LLMAgent,
    MapFlow,
    OutcomeUnknown,
    Paused,
    SequentialFlow,
    StoreError,
    Timeout,
    partial_result,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.cancelling import by_abort, every_cancellation, no_task_left
from tests.support.journals import Dying
from tests.support.nestings import Boom, Reference, World, random_shape
from tests.support.seeds import share

# Random nestings put forgetful model writers into judged cycles, which is warned of.
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*sent only the observer")]


def seeds(usual, first=0):
    return range(first, first + int(os.environ.get("LOOPWRIGHT_SEEDS", usual)))


@contextmanager
def nesting(seed):
    shape, world = random_shape(seed), World(seed)
    try:
        yield world, world.build(shape), Reference(shape, "start")
        assert world.at_work == 0
    except BaseException as error:
        error.add_note(f"seed {seed}: {shape}")
        raise


@pytest.fixture
def store(empty_store_file):
    with SQLiteStore(empty_store_file) as store:
        yield store


async def outcome(flow, **options):
    """Return the output and usage, answering one question at a time until there are none."""
    answers = {}
    while True:
        try:
            result = await flow.call("start", answers=answers, **options)
        except Boom as error:
            return f"Boom: {error}", partial_result(error).usage
        except Paused as pause:
            answers = {pause.questions[-1].id: World.human(pause.questions[-1])}
        except OutcomeUnknown as unknown:
            answers = {unknown.id: RUN_AGAIN}
        else:
            return result.output, result.usage


async def test_output_is_the_reference_and_usage_is_what_the_model_served(anyio_backend):
    for seed in share(seeds(150), anyio_backend):
        with nesting(seed) as (world, flow, reference):
            async with no_task_left():
                output, usage = await outcome(flow, human=world.human)
            assert output == reference.output
            assert usage.requests == world.requests
            assert usage.estimated or usage.total_tokens == 10 * world.replies
            assert reference.races or usage.requests == reference.requests


def trapped(world, flow):
    """Return a flow that hangs at a random effect, or else at its end."""

    async def last(output):
        if world.trap is not None:
            world.trapped.set()
            await anyio.sleep_forever()
        return output

    async def failed(_):
        return "Boom: boom"

    world.trap = world.chance.randrange(1, 8)
    return SequentialFlow([Fallback([flow, failed], on=Boom), last])


@every_cancellation
async def test_a_cancellation_at_a_random_point_leaves_nothing_running(cancel):
    for seed in seeds(40, first=1000):
        with nesting(seed) as (world, flow, _):
            ends = []
            flow = trapped(world, flow)
            async with no_task_left():
                await cancel(flow, "start", world.trapped, human=world.human, on_event=ends.append)
            assert (ends[-1].path, ends[-1].usage.requests) == (flow.name, world.requests)


@every_cancellation
async def test_a_run_cancelled_at_a_random_point_resumes_unless_aborted(cancel, store):
    for seed in seeds(10, first=2000):
        with nesting(seed) as (world, flow, _):
            options = {"store": store, "run_id": str(seed), "human": world.human}
            flow = trapped(world, flow)
            async with no_task_left():
                await cancel(flow, "start", world.trapped, **options)
            if cancel is by_abort:
                assert (await store.run(str(seed))).status == "aborted"
                continue
            world.trap = None
            output, usage = await outcome(flow, **options)
            assert output == Reference(random_shape(seed), "start", attempt=1).output
            assert (usage.requests, world.repeated) == (world.requests, [])


async def test_crashes_and_pauses_at_random_points_change_nothing(store, anyio_backend):
    for seed in share(seeds(40, first=3000), anyio_backend):
        with nesting(seed) as (world, flow, reference):
            run_id, chance = str(seed), random.Random(seed)
            async with no_task_left():
                for _ in range(2):
                    with suppress(StoreError):
                        dying = Dying(store, chance.randrange(1, 10))
                        await outcome(flow, store=dying, run_id=run_id)
                output, usage = await outcome(flow, store=store, run_id=run_id)
            assert output == reference.output
            assert usage.requests <= world.requests
            if output.startswith("Boom"):  # each further call has tried the failed steps again
                continue
            assert reference.races or usage.estimated or usage.requests == reference.requests
            effects = world.effects
            assert await outcome(flow, store=store, run_id=run_id) == (output, usage)
            assert (world.effects, world.repeated) == (effects, [])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_task_cancel_at_the_moment_of_a_deadline_is_not_lost():
    async def hang(_):
        await anyio.sleep_forever()

    inner = MapFlow(hang, concurrency=1)  # which is cancelled while it waits for a free place
    flow = Fallback([Timeout(BroadcastFlow([inner, inner]), 0.03), repr])
    task = asyncio.ensure_future(flow.call([1, 2]))
    while not task.cancelling():
        await anyio.lowlevel.checkpoint()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_task_cancel_that_meets_a_deadline_and_a_models_timeout_is_not_lost():
    async def hang(_):
        await anyio.sleep_forever()

    agent = LLMAgent(model=ScriptedModel(hang, timeout=0.1, attempts=1))
    flow = Fallback([Timeout(BroadcastFlow([agent, agent], errors="collect"), 0.2), repr])
    task = asyncio.ensure_future(flow.call("Go"))
    loop = asyncio.get_running_loop()
    loop.call_later(0.05, time.sleep, 0.3)  # a stalled loop finds the three timers due at once
    loop.call_later(0.3, task.cancel)
    with pytest.raises(asyncio.CancelledError):
        await task

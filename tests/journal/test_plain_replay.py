"""A resume that nobody listens to takes a shorter way, and must end as a watched one does."""

import pytest

from loopwright import (
    CycleFlow,
    ReplayError,
    Result,
    SequentialFlow,
    StoppedByAbort,
    Usage,
    as_agent,
)
from loopwright.stores import read_run

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["plain", "watched"])
def run(request, store):
    listener = (lambda event: None) if request.param == "watched" else None
    return {"store": store, "run_id": "run", "on_event": listener}


async def test_a_replayed_step_has_its_usage_its_ending_and_its_time(steps, run):
    async def paid(text):
        return Result(text, usage=Usage(requests=1, cost=0.5))

    async def cut(text):
        result = Result(text)
        result.completed = False
        return result

    flow = CycleFlow([steps("a"), paid, cut], cycles=2)
    first, again = [await flow.call("x", **run) for _ in range(2)]
    told = [[(s.output, s.usage, s.completed) for s in each.steps] for each in (first, again)]
    assert told[0] == told[1] and steps.runs == {"a": 2}
    took = [step.duration for step in (await read_run("run", store=run["store"])).result.steps]
    assert again.history[0].duration == pytest.approx(sum(took[:3]))


async def test_a_replayed_step_does_not_fire_its_hooks_again(steps, run):
    seen = []
    flow = SequentialFlow([steps("a").hook(before_call=seen.append)])
    for _ in range(2):
        await flow.call("x", **run)
    assert (seen, steps.runs) == (["x"], {"a": 1})


@pytest.mark.parametrize("change", ["name", "message"])
async def test_a_step_that_has_changed_is_refused(steps, run, change):
    names, given = ["a"], ["x"]

    def flow():
        loop = CycleFlow([steps(names[0]), steps("b")], cycles=2)
        return loop.hook(before_cycle=lambda message: message.append(given[0]))

    steps.down.add("b")
    with pytest.raises(ConnectionError):
        await flow().call([], **run)
    (names if change == "name" else given)[0] = "other"
    with pytest.raises(ReplayError, match="its place held|another message"):
        await flow().call([], **run)


async def test_an_abort_ends_a_replay_before_its_next_step(steps, run):
    def stop_at_two(draft):
        if started and draft == "x a a":
            started[0].abort()

    started, flow = [], CycleFlow([steps("a")], cycles=4, until=stop_at_two)
    await flow.call("x", **run)
    async with flow.start("x", **run) as handle:
        started.append(handle)
        result = await handle.result()
    assert (result.output, result.stopped) == ("x a a", StoppedByAbort())


async def test_a_flow_that_ends_in_a_resume_shows_its_replayed_output(run):
    async def long(_):
        return "word " * 10_000  # more than a flow's entry keeps of an output that is its own

    def crash(_):
        if is_first:
            raise ConnectionError

    flow = SequentialFlow([SequentialFlow([as_agent(long)]).hook(after_step=crash)])
    is_first = True
    with pytest.raises(ConnectionError):
        await flow.call("x", **run)
    is_first = False
    await flow.call("x", **run)
    [inner] = (await read_run("run", store=run["store"])).result.steps
    assert inner.output == await long("x")

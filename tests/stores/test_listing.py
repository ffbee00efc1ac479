"""Pages of runs, and what each has spent."""

import pytest

from loopwright import Result, SequentialFlow, StoreError, Usage, as_agent
from loopwright.stores import read_run
from tests.support.journals import Dying
from tests.support.stores import restore

pytestmark = pytest.mark.anyio


async def test_pages_come_newest_first_by_flow_status_and_tag(store):
    long = "f" * 5000
    for number in range(8):
        lease = await store.claim(str(number), flow=long + "ab"[number % 2])
        await store.tag(lease, {"early": str(number < 6)})
        await store.release(lease, "failed" if number == 2 else "finished")
    wanted = {"flow": long + "a", "status": "finished", "tags": {"early": "True"}}
    [first] = await store.runs(**wanted, newest_first=True, limit=1)
    [second] = await store.runs(**wanted, newest_first=True, after=first)
    assert (first.run_id, second.run_id) == ("4", "0")
    assert [run.run_id for run in await store.runs(newest_first=True, after="2")] == ["1", "0"]


async def test_a_run_shows_what_it_has_spent_across_a_kill(store):
    async def spend(_):
        return Result(None, usage=Usage(requests=1, cost=0.25))

    flow = SequentialFlow([as_agent(spend, name=name) for name in "abc"])
    with pytest.raises(StoreError):
        await flow.call("x", store=Dying(store, 3), run_id="job")
    assert (await store.run("job")).usage.cost == 0.5
    for _ in range(2):
        await flow.resume("job", store=store)
        assert [run.usage.cost for run in await store.runs()] == [0.75]


@pytest.mark.parametrize("fixture", ["version1_chats", "version2_chats"])
async def test_so_does_a_run_of_an_earlier_release(store, location, fixture):
    restore(fixture, location)
    for _ in "before it is indexed", "and after":
        for run in await store.runs():
            assert run.usage == (await read_run(run.run_id, store=store)).result.usage
            assert run.usage.requests
        await store.questions()

"""Accounts on a fleet: resumes, and the shares of remote runs whose caller is killed."""

import anyio
import pytest

from loopwright import Budget, CycleFlow, LLMAgent, Result, Usage
from loopwright.core.values.amounts import Amounts
from loopwright.temporal import Worker
from loopwright.testing import ScriptedModel
from tests.support.stores import process, sql

pytestmark = [pytest.mark.anyio, pytest.mark.services]


@pytest.mark.parametrize(("new", "spent"), [(Budget(seconds=600), 2), (Budget(requests=3), 3)])
async def test_a_resumes_new_budget_keeps_the_runs_account(site, fleet, store, new, spent):
    model = ScriptedModel(lambda _: "hello")
    flow = CycleFlow([LLMAgent(model=model, name="chat")], cycles=9, name="talk")
    async with Worker([flow], **site):
        await fleet.start("talk", "hi", run_id="r", budget=Budget(requests=2, account="acme"))
        await fleet.result("r")
        await fleet.resume("r", budget=new)
        await fleet.result("r")
    assert len(model.requests) == (await store.spending("acme")).requests == spent


CALLER = """
    from loopwright import Budget
    from loopwright.temporal import Fleet

    fleet = Fleet(store=store, temporal={temporal!r}, task_queue={task_queue!r})
    budget = Budget(usd=20, account="acme")
    await fleet.flow("search").call("hi", store=store, run_id="caller", budget=budget)
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("caller", ["resumes at once", "resumes later", "is gone"])
async def test_a_killed_callers_run_counts_once_at_its_true_cost(site, fleet, store, url, caller):
    started, may_end = anyio.Event(), anyio.Event()
    cost = Usage(requests=1, cost=0.16)

    async def search(query):
        started.set()
        await may_end.wait()
        return Result(query, usage=cost)

    async def balance():
        return (await store.reservation("acme").take(Amounts(), None))[1]

    def owners():
        return sql(url, "SELECT owner FROM loopwright_reservations")

    remote = fleet.flow("search")
    async with Worker([search], **site):
        with process(url, CALLER.format(**site)):
            await started.wait()
        assert (await balance()).reserved.usd == 2.5  # the run lives, and may spend all of it
        if caller == "resumes at once":
            dead = owners()
            async with remote.start(store=store, run_id="caller") as resumed:
                while owners() == dead:
                    await anyio.sleep(0.01)
                assert (await balance()).reserved.usd == 2.5
                may_end.set()
                assert (await resumed.result()).usage == cost
        else:
            may_end.set()
            [run] = await store.runs(flow="search", newest_first=True, limit=1)
            await fleet.result(run.run_id)
            assert await balance() == (cost, Amounts())
            if caller == "is gone":
                await store.delete(run.run_id)
            else:
                assert (await remote.resume("caller", store=store)).usage == cost
    assert await balance() == (cost, Amounts())

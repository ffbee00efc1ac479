"""Leaving a fork or a resume for a supervisor, and what a list of runs can say of each."""

import pytest

from loopwright import (
    Budget,
    ConfigError,
    CycleFlow,
    ReplayError,
    RunFinishedError,
    Verdict,
    Writer,
    as_agent,
    supervise,
)
from loopwright.stores import SQLiteStore, read_run, read_summary
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as store:
        yield store


def echoes_its_prompt():
    writer = Writer(model=ScriptedModel(lambda request: request.system), system_prompt="old")
    return CycleFlow([writer], observer=lambda _: Verdict(False, "again"), cycles=3, name="loop")


async def drafts(store, run_id):
    return [cycle.draft for cycle in (await read_run(run_id, store=store)).result.history]


async def test_a_supervisor_runs_a_fork_with_its_parameters_and_its_originals(store):
    flow = echoes_its_prompt()
    await flow.call("go", store=store, run_id="a")
    given = {"writer.system_prompt": "new"}
    for _ in range(2):
        await flow.submit_fork("a", store=store, before="cycle 2", parameters=given, new_id="b")
        await supervise([flow], store=store, once=True)
    last = await flow.submit_fork("b", store=store, before="cycle 3", parameters={"cycles": 4})
    await supervise([flow], store=store, once=True)
    assert await drafts(store, "a") == ["old"] * 3
    assert await drafts(store, "b") == ["old", "new", "new"]
    assert await drafts(store, last) == ["old", "new", "new", "new"]
    fork = await read_run(last, store=store)
    assert (fork.parameters, fork.forked_from) == (given | {"cycles": 4}, ("b", "cycle 3"))
    assert await read_summary(fork.info, store=store) == ("go", False, ("b", "cycle 3"))


@pytest.mark.parametrize("given", [{"cycles": "many"}, {"cycels": 2}, {"writer.model": 3}])
async def test_a_fork_with_a_bad_parameter_leaves_no_run(store, given):
    flow = echoes_its_prompt()
    await flow.call("go", store=store, run_id="a")
    with pytest.raises(ConfigError, match=next(iter(given))):
        await flow.submit_fork("a", store=store, before="cycle 2", parameters=given)
    assert len(await store.runs()) == 1


async def test_a_failed_run_is_resumed_once_it_is_submitted_again(store):
    divisors = [1, 0]
    flow = as_agent(lambda number: number / divisors.pop(), name="divide")
    with pytest.raises(ZeroDivisionError):
        await flow.call(6, store=store, run_id="a")
    with pytest.raises(ReplayError, match="belongs to the flow 'divide'"):
        await as_agent(str).submit_resume("a", store=store)
    assert (await store.run("a")).status == "failed"
    await flow.submit_resume("a", store=store)
    await supervise([flow], store=store, once=True)
    assert await read_summary(await store.run("a"), store=store) == (6, True, None)
    with pytest.raises(RunFinishedError):
        await flow.submit_resume("a", store=store, budget=Budget(usd=1))


async def test_a_run_that_its_budget_cut_short_goes_on_with_a_larger_one(store):
    flow = echoes_its_prompt()
    await flow.call("go", store=store, run_id="a", budget=Budget(requests=1))
    with pytest.raises(RunFinishedError, match="larger budget"):
        await flow.submit_resume("a", store=store)
    await flow.submit_resume("a", store=store, budget=Budget(requests=2))
    await supervise([flow], store=store, once=True)
    assert await drafts(store, "a") == ["old", "old"]

"""One resume gets over an outage, however the user's own code has gathered its failures."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from loopwright import Fallback, OutcomeUnknown, Paused, as_agent, ask

pytestmark = pytest.mark.anyio


class GaveUp(Exception):
    pass


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_the_jobs_that_fail_after_their_gather_are_tried_again(is_nested, steps, run):
    work, limit = steps("work"), asyncio.Semaphore(4)

    async def job(item):
        async with limit:
            return (await work.call(item)).output

    @as_agent
    async def jobs(items):
        return await asyncio.gather(*map(job, items))

    flow = steps("first") >> jobs if is_nested else jobs
    steps.down.add("work")
    with pytest.raises(ConnectionError):
        await flow.call("abcdefghijkl", **run)
    steps.down.clear()
    assert (await flow.call("abcdefghijkl", **run)).output[11] == "l work"


def collecting(*agents):
    """Return a function that calls each of the agents, and fails if any of them has."""

    async def collect(_):
        failures = 0
        for agent in agents:
            try:
                await agent.call("x")
            except ConnectionError:
                failures += 1
        if failures:
            raise GaveUp

    return as_agent(collect)


@pytest.mark.parametrize("depth", [1, 2])
async def test_code_that_gave_up_does_not_give_up_for_ever(depth, steps, run):
    flow = collecting(steps("a"), steps("b"), steps("c"))
    if depth == 2:
        flow = steps("first") >> flow
    steps.down |= {"b", "c"}
    with pytest.raises(GaveUp):
        await flow.call("", **run)
    steps.down.clear()
    assert (await flow.call("", **run)).completed
    assert [steps.runs[name] for name in "abc"] == [1, 2, 2]


@pytest.mark.parametrize("kind", ["followed", "at most once"])
async def test_a_failure_that_may_have_counted_waits_for_retry_failed(kind, steps, run):
    if kind == "followed":
        flow = collecting(steps("mail"), steps("call_instead"))
    else:
        flow = collecting(steps("mail", at_most_once=True))
    steps.down.add("mail")
    for _ in range(2):
        with pytest.raises(GaveUp, match="pass retry_failed=True"):
            await flow.call("", **run)
        steps.down.clear()
    assert set(steps.runs.values()) == {1}
    if kind == "followed":
        assert (await flow.call("", retry_failed=True, **run)).completed
        assert steps.runs == {"mail": 2, "call_instead": 1}


async def test_a_bug_in_a_deploy_reopens_no_failure_that_the_run_got_over(steps, run):
    def flow(has_bug):
        async def notify(_):
            with suppress(ConnectionError):
                return await steps("mail").call("x")
            await anyio.sleep(1 / 0 if has_bug else 0)
            await steps("call_instead").call("x")
            return await ask("Reached?")

        return as_agent(notify)

    steps.down.add("mail")
    with pytest.raises(Paused):
        await flow(has_bug=False).call("", **run)
    steps.down.clear()
    with pytest.raises(ZeroDivisionError):
        await flow(has_bug=True).call("", **run)
    await flow(has_bug=False).call("", human=str, **run)
    assert steps.runs == {"mail": 1, "call_instead": 1}


async def test_a_fallback_that_may_have_paid_is_not_passed_over(steps, run):
    async def pay(order):
        try:
            return await steps("card").call(order)
        except ConnectionError:
            return await steps("bank", at_most_once=True).call(order)

    steps.down |= {"card", "bank"}
    with pytest.raises(ConnectionError):
        await as_agent(pay).call("x", **run)
    steps.down.clear()
    with pytest.raises(OutcomeUnknown, match="bank"):
        await as_agent(pay).call("x", **run)
    assert steps.runs == {"card": 1, "bank": 1}


@pytest.mark.parametrize("fails", ["bank", "receipt"])
async def test_a_fallback_does_not_go_back_behind_a_payment(fails, steps, run):
    flow = Fallback([steps("card"), steps("bank", at_most_once=True) >> steps("receipt")])
    steps.down |= {"card", fails}
    with pytest.raises(ConnectionError):
        await flow.call("", **run)
    steps.down.remove("card")
    with pytest.raises(OutcomeUnknown if fails == "bank" else ConnectionError):
        await flow.call("", **run)
    steps.down.clear()
    if fails == "receipt":
        assert (await flow.call("", **run)).output == " bank receipt"
    assert (steps.runs["card"], steps.runs["bank"]) == (1, 1)

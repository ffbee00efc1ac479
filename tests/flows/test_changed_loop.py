"""A stored run whose loop has finished, resumed by code in which the loop has other rules."""

import pytest

from loopwright import CycleFlow, MapFlow, Verdict, current_cycle
from loopwright.stores import SQLiteStore
from tests.support.cycles import says, write

pytestmark = pytest.mark.anyio

SCORED = says(Verdict(False, "More.", 1), Verdict(False, "More.", 1), Verdict(True, score=2))


@pytest.mark.parametrize(
    ("observer", "change"),
    [
        (SCORED, {"cycles": 1}),
        (SCORED, {"cycles": 2}),
        (SCORED, {"patience": 1}),
        (says("Fine.", "More.", "Done."), {"break_signals": ["fine", "done"]}),
        (says("More.", "More.", "Fine."), {"break_signals": ["fine"]}),
        (None, {"cycles": 1}),
    ],
)
async def test_a_finished_loop_ends_as_it_did(empty_store_file, observer, change):
    published = []
    outages = [ConnectionError()]

    def publish(draft):
        published.append(draft)
        return draft

    def announce(draft):
        if outages:
            raise outages.pop()
        return f"announced {draft}"

    def flow(**options):
        return CycleFlow([write], observer=observer, **options) >> publish >> announce

    unchanged = await CycleFlow([write], observer=observer, cycles=3).call("")
    async with SQLiteStore(empty_store_file) as store:
        with pytest.raises(ConnectionError):
            await flow(cycles=3).call("", store=store, run_id="run")
        result = await flow(**{"cycles": 3} | change).resume("run", store=store)
    assert (result.output, published) == ("announced draft 3", ["draft 3"])
    loop = result.steps[0]
    assert (loop.stopped, loop.completed) == (unchanged.stopped, unchanged.completed)


async def test_a_loop_whose_failures_are_tried_again_may_end_sooner(empty_store_file):
    is_down = True

    def fetch(item):
        if is_down:
            raise ConnectionError
        return item

    def judge(draft):
        return Verdict(draft == ["a"], str(current_cycle().number))

    steps = [lambda _: ["a"], MapFlow(fetch, errors="collect")]
    flow = CycleFlow(steps, observer=judge, cycles=3)
    async with SQLiteStore(empty_store_file) as store:
        assert (await flow.call("", store=store, run_id="run")).cycles == 3
        is_down = False
        result = await flow.resume("run", store=store, retry_failed=True)
    assert (result.output, result.cycles, result.completed) == (["a"], 1, True)


async def test_a_finished_loop_keeps_its_result_though_its_until_would_now_be_refused(
    empty_store_file,
):
    answer = True
    flow = CycleFlow([write], until=lambda draft: answer, cycles=2)
    async with SQLiteStore(empty_store_file) as store:
        await flow.call("", store=store, run_id="run")
        answer = {"done": True}
        assert (await flow.resume("run", store=store)).output == "draft 1"

"""Selectors and judges that a guard stops, or that answer with another library's bool."""

import pytest

from loopwright import BestOf, BranchFlow, ConfigError, Deny, Guard, Panel, StoppedByGuard

pytestmark = pytest.mark.anyio


def guarded(answer):
    return Guard(lambda _: answer, input=lambda text: Deny("It is rude.") if "!" in text else None)


class Scalar:
    """What comparing NumPy's numbers gives: no `bool`, but an array of no dimensions."""

    ndim = 0

    def __init__(self, value):
        self.value = value

    def item(self):
        return self.value

    __bool__ = item


async def test_a_message_that_the_selectors_guard_stops_reaches_no_branch():
    seen = []
    flow = BranchFlow(guarded("a"), {"a": seen.append}, default=seen.append)
    result = await flow.call("go!")
    assert (result.output, result.stopped) == (None, StoppedByGuard("It is rude."))
    assert (result.completed, seen) == (False, [])


async def test_a_stopped_judge_rejects():
    verdict = (await Panel([guarded(True)]).call("go!")).output
    assert (verdict.done, verdict.feedback) == (False, "It is rude.")
    drafts = iter(["go!", "please"])
    best = BestOf(lambda _: next(drafts), 2, judge=guarded(True), concurrency=1)
    assert (await best.call("x")).output == "please"


@pytest.mark.parametrize("passes", [True, False])
async def test_a_scalar_counts_as_the_bool_that_it_holds(passes):
    def judge(_):
        return Scalar(passes)

    assert (await Panel([judge]).call("x")).output.done is passes
    assert (await BestOf(str.upper, 1, judge=judge).call("x")).completed is passes
    with pytest.raises(ConfigError, match="Return None to pass"):
        await Guard(str.upper, output=judge).call("x")

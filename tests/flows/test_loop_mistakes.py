"""A loop with a misplaced critic, or with too few cycles to escalate."""

import pytest

from loopwright import (
    ConfigError,
    CycleFlow,
    Escalate,
    LoopwrightWarning,
    Verdict,
)

pytestmark = pytest.mark.anyio


def reject(draft):
    return Verdict(False, "No.", score=0)


async def test_a_critic_that_is_listed_as_a_step_is_refused_in_the_first_cycle():
    drafts = []
    with pytest.raises(ConfigError, match="observer=critic"):
        await CycleFlow([drafts.append, reject], cycles=2).call("a")
    assert drafts == ["a"]
    await CycleFlow([str, reject], cycles=2, until=lambda verdict: verdict.done).call("a")


async def test_too_few_cycles_to_escalate_warns():
    step = Escalate([lambda _: "cheap", lambda _: "strong"], patience=2)
    with pytest.warns(LoopwrightWarning, match="at least cycles=4"):
        assert (await CycleFlow([step], observer=reject, cycles=3).call("a")).output == "cheap"
    assert (await CycleFlow([step], observer=reject, cycles=4).call("a")).output == "strong"

"""A loop with a misplaced critic, or with too few cycles to escalate."""

import pytest

from loopwright import (
    ConfigError,
    CycleFlow,
    Escalate,
    LoopwrightWarning,
    Verdict,
    as_agent,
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


@pytest.mark.parametrize("until", [lambda draft: {"done": False}, as_agent(lambda _: "No.").call])
async def test_until_refuses_an_answer_that_is_true_whatever_it_says(until):
    with pytest.raises(ConfigError, match="would accept the draft whatever it says"):
        await CycleFlow([str], until=until, cycles=2).call("")

"""Slips that are easy to make when putting a loop together are said aloud."""

import pytest

from loopwright import (
    ConfigError,
    CycleFlow,
    Escalate,
    LoopwrightWarning,
    Race,
    Review,
    Verdict,
)
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.anyio


def reject(draft):
    return Verdict(False, "No.", score=0)


@pytest.mark.parametrize("kind", [Verdict, Review])
def test_a_verdict_is_true_if_it_is_done(kind):
    assert kind(True)
    assert not kind(False, "No.", score=9)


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


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: Race([ScriptedModel(["a"])]), "LLMAgent"),
        (lambda: Race(["openai/gpt-5.6"]), "LLMAgent"),
        (lambda: CycleFlow([str], observer=[reject, reject]), "Panel"),
    ],
)
def test_what_is_no_step_is_refused_with_the_fix(build, fix):
    with pytest.raises(ConfigError, match=fix):
        build()

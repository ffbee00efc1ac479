"""The loop kit on a real, small model. Its judgement is poor, so these check the form alone."""

import pytest

from loopwright import BestOf, Critic, CycleFlow, Escalate, Panel, Verdict, Writer, current_cycle

pytestmark = [pytest.mark.live, pytest.mark.anyio]

CRITERIA = ["It names a city.", "It is one sentence."]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_critic_answers_for_each_criterion(model):
    result = await Critic(model=model, criteria=CRITERIA).call("Paris is the capital of France.")

    review = result.output
    assert [check.name for check in review.checks] == CRITERIA
    assert all(check.reason for check in review.checks) and result.usage.requests >= 1
    assert review.done or review.feedback


async def test_the_kit_revises_escalates_and_is_reviewed(model):
    def third_time(_):
        return Verdict(current_cycle().number == 3, "Say it in one short sentence.")

    writer = Writer(model=model, settings={"max_tokens": 30}, on_truncated="accept")
    step = Escalate([BestOf(writer, 2, judge=len), writer])
    panel = Panel([third_time, Critic(model=model, criteria=CRITERIA[:1])], short_circuit=True)
    result = await CycleFlow([step], observer=panel, cycles=3).call(
        "What is the capital of France?"
    )

    first, second, third = (record.usage for record in result.history)
    assert min(first.requests, second.requests, third.requests) >= 2
    assert [cycle.steps[0].name for cycle in result.steps[::2]] == ["best_of", "best_of", "writer"]
    assert second.input_tokens > first.input_tokens  # it was sent the draft and the feedback
    assert [check.name for check in result.steps[-1].output.checks] == ["third_time", CRITERIA[0]]
    assert result.output.strip() and first + second + third == result.usage

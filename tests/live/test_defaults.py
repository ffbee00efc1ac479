"""The main job as a newcomer writes it: no setting but the model's address, and a budget.

The server samples and no grammar guides it, so these check what must hold whatever the model says.
"""

import math

import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    Critic,
    CycleFlow,
    LLMAgent,
    StoppedByBudget,
    StoppedBySignal,
    StoppedByVerdict,
    Writer,
    partial_result,
)
from loopwright.models import OpenAIModel

pytestmark = [pytest.mark.live, pytest.mark.anyio]

TASK = "What is the capital of France? Answer in one sentence."


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def model(url):
    return OpenAIModel("smollm2", base_url=url)


def check_ending(result, approval, tokens):
    assert 0 < result.usage.total_tokens <= tokens and not result.usage.estimated
    assert result.completed == isinstance(result.stopped, approval)
    assert result.output in [step.output for step in result.steps[::2]] and result.output.strip()
    assert len(result.steps) >= 2 and result.steps[1].usage.requests  # the critic had its turn


async def test_a_writer_and_a_critic_with_a_verdict(model):
    critic = Critic(model=model, criteria=["It names a city."])
    flow = CycleFlow([Writer(model=model)], observer=critic)
    check_ending(await flow.call(TASK, budget=Budget(tokens=4_000)), StoppedByVerdict, 4_000)


async def test_a_writer_and_a_critic_with_a_text_signal(model):
    critic = LLMAgent(model=model, system_prompt='If the sentence is true, reply "Done."')
    flow = CycleFlow([Writer(model=model)], observer=critic)
    check_ending(await flow.call(TASK, budget=Budget(tokens=1_500)), StoppedBySignal, 1_500)


async def test_an_endless_loop_stops_within_its_budget(model):
    flow = CycleFlow([Writer(model=model)], observer=lambda _: "Say more.", cycles=math.inf)
    result = await flow.call(TASK, budget=Budget(tokens=900))
    assert result.stopped == StoppedByBudget() and result.output.strip()
    assert result.usage.total_tokens <= 900


async def test_a_reply_with_no_end_is_cut_where_the_budget_ends(model):
    agent = LLMAgent(model=model, settings={"extra_body": {"ignore_eos": True}})
    with pytest.raises(BudgetExceeded) as raised:
        await agent.call("Tell a story.", budget=Budget(tokens=220))
    usage = partial_result(raised.value).usage
    assert usage.output_tokens >= 16 and usage.total_tokens <= 220

"""Tokens, prices and budgets."""

import json

import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    ConfigError,
    LLMAgent,
    LoopwrightError,
    MapFlow,
    SequentialFlow,
    Usage,
)
from loopwright.models import Price
from loopwright.testing import ScriptedModel, ScriptedReply
from tests.support.provider import Fault, Say

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]

UNLISTED = {"openai": "local", "litellm-openai": "openai/local", "anthropic": "anthropic/local"}


@pytest.mark.parametrize("with_choice", [False, True])
async def test_usage_is_the_providers_own_streamed_or_not(fake, adapter, listener, with_choice):
    fake.script = [Say("Hi there", usage=(1000, 50, 200), usage_with_choice=with_choice)]
    model = fake.model(adapter, price=Price(input=2, output=10, cached=0.5))
    result = await LLMAgent(model=model).call("Hi", on_event=listener)
    assert result.usage == Usage(1000, 50, 200, requests=1, cost=0.0022)


async def test_writing_to_the_cache_has_its_own_price(fake, listener):
    fake.script = [Say("Hi", usage=(1000, 100, 0, 400))]
    model = fake.model("anthropic", price=Price(1, 1, cache_write=2))
    assert (await LLMAgent(model=model).call("Hi", on_event=listener)).usage.cost == 0.0015


async def test_a_listed_model_has_a_price_and_a_window(fake, adapter, listener):
    model = fake.model(adapter)
    result = await LLMAgent(model=model).call("Hi", on_event=listener)
    assert result.usage.cost == pytest.approx(model.price.cost(10, 5))
    assert 1 < model.price.input < model.price.output < 100 and model.context_window > 100_000


async def test_both_adapters_charge_the_higher_rate_for_a_long_prompt(fake):
    fake.script = lambda body: Say("Hi", usage=(300_000, 100))
    direct = fake.model("openai", "gpt-5.4")
    costs = [
        (await LLMAgent(model=model).call("Hi")).usage.cost
        for model in (direct, fake.model("litellm-openai", "openai/gpt-5.4"))
    ]
    assert costs[0] == pytest.approx(costs[1]) and costs[0] > direct.price.cost(300_000, 100)


def answer(usage, **more):
    choice = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    return Fault(200, raw=json.dumps({"choices": [choice], "usage": usage, **more}))


@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
async def test_the_priority_service_tier_has_its_own_price(fake, adapter):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    fake.script = [answer(usage, service_tier="priority", model="gpt-4o")]
    model = fake.model(adapter, settings={"service_tier": "priority"})
    assert (await LLMAgent(model=model).call("Hi")).usage.cost > 1.5 * model.price.cost(1000, 100)


async def test_reasoning_that_is_only_in_the_total_counts_as_output(fake):
    fake.script = [answer({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 915})]
    usage = (await LLMAgent(model=fake.model(price=(1, 1))).call("Hi")).usage
    assert (usage.output_tokens, usage.cost) == (905, 0.000915)


@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
@pytest.mark.parametrize(("size", "service"), [(300_000, None), (100_000, "priority")])
async def test_a_hard_cap_allows_for_higher_rates(fake, adapter, size, service):
    model = fake.model(adapter, "gpt-5.4", settings={"max_tokens": 100, "service_tier": service})
    await model.prepare()
    with pytest.raises(BudgetExceeded):
        budget = Budget(usd=1.2 * model.price.cost(size, 100))
        await LLMAgent(model=model).call("x" * size, budget=budget)
    assert fake.count == 0


async def test_a_budget_lowers_the_largest_limit_and_raises_none():
    model = ScriptedModel(["Hi"], settings={"max_completion_tokens": 10, "max_tokens": 2000})
    await LLMAgent(model=model).call("Hi", budget=Budget(tokens=1000))
    sent = model.requests[0].settings
    assert sent["max_completion_tokens"] == 10 and sent["max_tokens"] < 1000


async def test_a_max_tokens_of_minus_one_is_no_limit(fake):
    fake.script = [Say("Several words of a reply", usage=None)]
    result = await LLMAgent(model=fake.model(), settings={"max_tokens": -1}).call("Hi")
    assert result.usage.output_tokens > 0


async def test_an_unlisted_model_has_no_cost_and_a_usd_budget_refuses_it(fake, adapter, listener):
    agent = LLMAgent(model=fake.model(adapter, UNLISTED[adapter]))
    assert (await agent.call("Hi", on_event=listener)).usage == Usage(10, 5, requests=1, cost=None)
    with pytest.raises(LoopwrightError, match="price"):
        await agent.call("Hi", budget=Budget(usd=1))
    assert fake.count == 1


async def test_usage_that_the_provider_leaves_out_is_marked_as_an_estimate(fake, adapter, listener):
    fake.script = [Say("Several words of a reply", usage=None)]
    usage = (await LLMAgent(model=fake.model(adapter)).call("Hi", on_event=listener)).usage
    assert usage.estimated and usage.input_tokens > 0 and usage.output_tokens > 0 and usage.cost > 0


async def test_agents_that_share_a_model_report_only_their_own_run(fake, adapter):
    fake.script = lambda body: Say("Hi", usage=(7, 3))
    model = fake.model(adapter)
    flow = SequentialFlow([LLMAgent(name=name, model=model) for name in "abc"])
    assert [(await flow.call("Hi")).usage.total_tokens for _ in range(2)] == [30, 30]


async def test_retries_count_against_a_budget_of_requests(fake):
    fake.script = lambda body: Fault(500)
    with pytest.raises(BudgetExceeded):
        await LLMAgent(model=fake.model(attempts=9)).call("Hi", budget=Budget(requests=2))
    assert fake.count == 2


@pytest.mark.parametrize("budget", [Budget(tokens=1000), Budget(usd=0.001)])
async def test_max_tokens_makes_a_budget_a_hard_cap_across_branches(budget):
    reply = ScriptedReply("Hi", usage=Usage(5, 100), delay=0.001)
    model = ScriptedModel(lambda request: reply, price=(1, 1), settings={"max_tokens": 100})
    with pytest.raises(BudgetExceeded):
        await MapFlow(LLMAgent(model=model), concurrency=50).call(["Hi"] * 50, budget=budget)
    assert 0 < len(model.requests) * 105 <= 1000


async def test_a_budget_spent_while_requests_queue_stops_them():
    reply = ScriptedReply("Hi", usage=Usage(5, 95), delay=0.001)
    model = ScriptedModel(lambda request: reply, concurrency=1)
    with pytest.raises(BudgetExceeded):
        await MapFlow(LLMAgent(model=model)).call(["Hi"] * 16, budget=Budget(tokens=460))
    assert len(model.requests) == 3


@pytest.mark.parametrize("price", [3, (1,), (1, -1), ("1", "2"), (1, float("nan")), {"input": 1}])
def test_a_wrong_price_is_refused_with_an_example(price):
    with pytest.raises(ConfigError, match=r"Price\(input=2.50"):
        ScriptedModel([], price=price)

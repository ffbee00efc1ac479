import math

import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    Budget,
    BudgetExceeded,
    ConfigError,
    CycleFlow,
    Fallback,
    LLMAgent,
    MapFlow,
    Result,
    Retry,
    SequentialFlow,
    StoppedByBudget,
    Usage,
    Verdict,
    as_agent,
    partial_result,
)
from loopwright.core.layers.budget import Meter
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]


def model(price=(1000, 1000), delay=0.0):
    """Every request takes 50 tokens and gives 50, which costs ten cents at the default price."""

    def reply(_):
        usage = Usage(input_tokens=50, output_tokens=50)
        return ScriptedReply(f"draft {len(made.requests)}", usage=usage, delay=delay)

    made = ScriptedModel(reply, price=price)
    return made


def writer(served, **settings):
    return LLMAgent(name="writer", model=served, remember=False, settings=settings)


async def hang(_):
    await anyio.sleep_forever()


@pytest.mark.parametrize("budget", [Budget(requests=3), Budget(tokens=450), Budget(usd=0.45)])
@pytest.mark.parametrize("on_the_cycle", [True, False])
async def test_a_cycle_returns_its_draft_and_its_parent_goes_on(budget, on_the_cycle):
    cycle = CycleFlow([writer(model())], cycles=math.inf, budget=budget if on_the_cycle else None)
    flow = SequentialFlow([cycle, str.upper])
    for expected in ("DRAFT 3", "DRAFT 6"):  # each call starts afresh
        result = await flow.call("go", budget=None if on_the_cycle else budget)
        assert (result.output, result.stopped, result.completed) == (expected, None, False)
        assert (result.steps[0].stopped, result.usage.requests) == (StoppedByBudget(), 3)


async def test_a_draft_counts_even_if_the_observer_is_refused():
    served = model()
    flow = CycleFlow([writer(served)], observer=LLMAgent(name="critic", model=served), cycles=5)
    result = await flow.call("go", budget=Budget(requests=1))
    assert (result.output, result.stopped) == ("draft 1", StoppedByBudget())


async def test_with_no_draft_it_raises_and_keeps_the_conversation():
    def ping() -> str:
        """Ping."""
        return "pong"

    served = ScriptedModel(lambda _: tool_call("ping"))
    flow = CycleFlow([LLMAgent(name="agent", model=served, tools=[ping])])
    with pytest.raises(BudgetExceeded, match="requests=3") as raised:
        await flow.call("go", budget=Budget(requests=3))
    work = partial_result(raised.value)
    assert work.usage.requests == len(served.requests) == 3
    assert [m.text for m in work.steps[0].state.messages].count("pong") == 3


async def test_requests_are_exact_across_branches_and_collecting_keeps_the_work():
    served = model(delay=0.001)
    flow = MapFlow(writer(served), concurrency=20, errors="collect")
    result = await flow.call(["x"] * 50, budget=Budget(requests=7))
    assert len(served.requests) == 7
    assert sum(isinstance(item, BudgetExceeded) for item in result.output) == 43
    assert not result.completed


@pytest.mark.parametrize("budget", [Budget(tokens=2000), Budget(usd=2)])
async def test_max_tokens_makes_a_hard_cap_that_is_still_mostly_used(budget):
    flow = MapFlow(writer(model(delay=0.001), max_tokens=50), concurrency=40, errors="collect")
    result = await flow.call(["x" * 50] * 40, budget=budget)
    assert 1500 <= result.usage.total_tokens <= 2000


async def test_the_tighter_of_nested_budgets_binds():
    served = model()
    inner = CycleFlow([writer(served)], cycles=math.inf, budget=Budget(requests=2))
    result = await CycleFlow([inner], cycles=math.inf).call("go", budget=Budget(requests=5))
    assert [step.cycles for step in result.steps] == [2, 2, 1]
    assert result.stopped == StoppedByBudget()


async def test_an_endless_outer_cycle_stops_though_the_inner_one_always_has_a_draft():
    inner = CycleFlow([str], observer=writer(model()), cycles=2)
    result = await CycleFlow([inner], cycles=math.inf).call("go", budget=Budget(requests=3))
    assert (result.stopped, result.cycles) == (StoppedByBudget(), 2)


async def test_an_agent_that_reports_its_own_spending_is_stopped_too():
    async def own_client(n):
        return Result(n + 1, usage=Usage(requests=1, cost=0.4))

    result = await CycleFlow([own_client], cycles=math.inf).call(0, budget=Budget(usd=1))
    assert (result.output, result.stopped) == (3, StoppedByBudget())


async def test_retry_and_fallback_do_not_catch_it():
    served, spare = model(), []
    flow = Fallback([Retry(BroadcastFlow([writer(served)] * 2), wait=0), spare.append])
    with pytest.raises(BudgetExceeded) as raised:
        await flow.call("go", budget=Budget(requests=1))
    assert (spare, len(partial_result(raised.value).steps[0].steps)) == ([], 1)


async def test_seconds_cancel_the_work_and_a_cycle_keeps_its_draft():
    async def judge(n):
        return Verdict(False, str(n)) if n < 2 else await hang(n)

    async def add(n):
        return int(n) + 1

    flow = CycleFlow([add], observer=judge, cycles=9)
    result = await flow.call(0, budget=Budget(seconds=0.2))
    assert (result.output, result.stopped) == (2, StoppedByBudget())
    with pytest.raises(BudgetExceeded, match="seconds") as raised:
        await (as_agent(add) >> hang).call(0, budget=Budget(seconds=0.2))
    assert partial_result(raised.value).output == 1


async def test_dollars_refuse_a_model_with_no_price():
    served = model(price=None)
    with pytest.raises(ConfigError, match="price="):
        await writer(served).call("go", budget=Budget(usd=1))
    assert not served.requests


@pytest.mark.parametrize(
    "limits",
    [{}, {"usd": 0}, {"usd": math.nan}, {"tokens": -1}, {"requests": 1.5}, {"seconds": "3"}],
)
def test_a_wrong_limit_is_refused(limits):
    with pytest.raises(ConfigError):
        Budget(**limits)


async def test_collecting_does_not_hide_a_spent_budget_from_a_cycle():
    panel = BroadcastFlow([writer(model())] * 2, separator="|", errors="collect")
    result = await CycleFlow([panel], cycles=math.inf, budget=Budget(requests=3)).call("go")
    assert (result.stopped, result.cycles) == (StoppedByBudget(), 1)
    assert sorted(result.output.split("|")) == ["draft 1", "draft 2"]


async def test_dollars_refuse_a_step_that_reports_no_cost():
    async def own_client(n):
        return Result(n, usage=Usage(requests=1))

    with pytest.raises(ConfigError, match="cost="):
        await CycleFlow([own_client], cycles=2).call(0, budget=Budget(usd=100))


async def test_a_reply_does_not_wake_every_request_that_waits_for_room(monkeypatch):
    looks, shortfall = [], Meter.shortfall
    monkeypatch.setattr(Meter, "shortfall", lambda *args: looks.append(1) or shortfall(*args))
    model = ScriptedModel(lambda _: ScriptedReply("ok", delay=0.001))
    flow = MapFlow(LLMAgent(model=model, settings={"max_tokens": 60_000}), concurrency=None)
    result = await flow.call(["x"] * 100, budget=Budget(tokens=100_000))
    assert result.usage.requests == 100
    assert len(looks) < 15 * 100

"""`Budget(account=)` and `store.spending`."""

import time
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

import anyio
import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    ConfigError,
    CycleFlow,
    LLMAgent,
    MapFlow,
    Message,
    Paused,
    Result,
    SequentialFlow,
    Usage,
    as_agent,
    ask,
    supervise,
)
from loopwright.core.values.amounts import Amounts
from loopwright.models import Price, Reply
from loopwright.testing import ScriptedModel
from tests.support.stores import process, sql, together

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("empty_store_file")]

ELSEWHERE = '["elsewhere", "", 1, "1", "token"]'  # the owner of a row, on another machine


def chat(replies=100):
    return LLMAgent(model=ScriptedModel(["hello"] * replies), name="chat")


async def test_calls_at_once_share_one_cap(store):
    budget = Budget(requests=5, account="acme")
    ends = await together(*(chat().call("hi", store=store, budget=budget) for _ in range(12)))
    refusals = [end for end in ends if isinstance(end, BudgetExceeded)]
    answered = [end for end in ends if isinstance(end, Result)]
    assert (len(answered), len(refusals)) == (5, 7)
    assert "The account 'acme' (requests=5)" in str(refusals[0])
    spent, tokens = await store.spending("acme"), sum(end.usage.total_tokens for end in answered)
    assert (spent.requests, spent.total_tokens) == (5, tokens)
    assert await store.spending("other") == Usage()


async def test_tokens_are_capped_across_calls(store):
    budget, answered = Budget(tokens=300, account="acme"), 0
    with pytest.raises(BudgetExceeded):
        while True:
            await chat().call("hi " * 20, store=store, budget=budget)
            answered += 1
    assert answered > 1
    assert 0 < (await store.spending("acme")).total_tokens <= 300


async def test_an_account_needs_a_store():
    with pytest.raises(ConfigError, match="Add store="):
        await chat().call("hi", budget=Budget(usd=1, account="acme"))
    with pytest.raises(ConfigError, match="account must be some text"):
        Budget(usd=1, account=7)


async def test_a_replay_is_not_charged_again(store):
    flow = SequentialFlow([chat(), ask])
    with pytest.raises(Paused) as paused:
        await flow.call("hi", store=store, run_id="r", budget=Budget(requests=1, account="acme"))
    await flow.resume("r", store=store, answers={paused.value.questions[0].id: "yes"})
    assert (await store.spending("acme")).requests == 1


async def test_a_refused_run_goes_on_under_another_account(store):
    flow = CycleFlow([chat()], cycles=4)
    first = await flow.call("hi", store=store, run_id="r", budget=Budget(requests=2, account="jan"))
    second = await flow.resume("r", store=store, budget=Budget(requests=2, account="feb"))
    assert (first.usage.requests, second.usage.requests) == (2, 4)
    assert [(await store.spending(month)).requests for month in ("jan", "feb")] == [2, 2]


@pytest.mark.parametrize("how", ["resume", "submit_resume", "fork"])
@pytest.mark.parametrize(("new", "spent"), [(Budget(seconds=600), 2), (Budget(requests=3), 3)])
async def test_a_new_budget_does_not_take_a_run_off_its_account(store, how, new, spent):
    model = ScriptedModel(lambda _: "hello")
    flow = CycleFlow([LLMAgent(model=model, name="chat")], cycles=9)
    await flow.call("hi", store=store, run_id="r", budget=Budget(requests=2, account="acme"))
    if how == "fork":
        await flow.fork("r", store=store, before="cycle 2", budget=new)
    else:
        await getattr(flow, how)("r", store=store, budget=new)
        await supervise([flow], store=store, once=True)
    assert len(model.requests) == (await store.spending("acme")).requests == spent


async def test_nested_budgets_charge_one_account_once(store):
    inner = CycleFlow([chat()], cycles=9, budget=Budget(requests=50, account="acme"))
    result = await inner.call("hi", store=store, budget=Budget(requests=3, account="acme"))
    assert result.usage.requests == (await store.spending("acme")).requests == 3


async def test_a_step_that_reports_its_own_usage_is_charged_and_then_refused(store):
    @as_agent
    async def search(query):
        return Result(query, usage=Usage(requests=1, cost=0.5))

    budget = Budget(usd=1, account="acme")
    await MapFlow(search).call(["a", "b"], store=store, budget=budget)
    assert (await store.spending("acme")).cost == 1
    with pytest.raises(BudgetExceeded):
        await search.call("c", store=store, budget=budget)


async def test_erasing_a_user_erases_no_spending(store):
    budget = Budget(requests=5, account="acme")
    await chat().call("hi", store=store, budget=budget, memory=store.memory("ada"))
    assert await store.erase("ada")
    assert await store.runs() == []
    assert (await store.spending("acme")).requests == 1


async def test_a_call_waits_for_a_reservation_that_another_holds(store):
    other = store.reservation("acme")
    await other.take(Amounts(requests=1), None)
    agent = chat()
    async with agent.start("hi", store=store, budget=Budget(requests=1, account="acme")) as run:
        await anyio.sleep(0.1)
        assert not run.done
        await other.settle(Usage())
        assert (await run.result()).output == "hello"


class Slow:
    """A model that answers when it is told to. Its reply costs $0.0011."""

    name, price = "slow", Price(input=10, output=100)

    def __init__(self):
        self.asked, self.may_answer = anyio.Event(), anyio.Event()

    async def complete(self, request):
        self.asked.set()
        await self.may_answer.wait()
        return Reply(Message("assistant", "hello"), Usage(20, 9, requests=1))


async def cancelled_at_once():
    """Return what the request of `seeming_dead` counts as, if it is cancelled as it starts."""
    model = Slow()
    async with LLMAgent(model=model).start("hi " * 40) as run:
        await model.asked.wait()
        run.abort()
        return replace((await run.result()).usage, output_tokens=0)


@asynccontextmanager
async def seeming_dead(store, location, budget, *, after, ago=1, **settings):
    """Start a request, as another machine whose lease ran out `after` so many seconds of it."""
    model = Slow()
    agent = LLMAgent(model=model, settings=settings)
    async with agent.start("hi " * 40, store=store, budget=budget) as run:
        await model.asked.wait()
        end = time.time() - ago
        times = f"taken = {end - after}, expires = {end}"
        sql(location, f"UPDATE loopwright_reservations SET {times}, owner = '{ELSEWHERE}'")
        yield
        model.may_answer.set()
        await run.result()


@pytest.mark.parametrize(
    ("caps", "settings", "output"),
    [
        ({"usd": 20}, {}, 300),
        ({"usd": 20}, {"max_tokens": 50}, 50),
        ({"requests": 9}, {}, 300),
    ],
)
async def test_a_dead_request_counts_as_a_cancelled_one(store, location, caps, settings, output):
    given = (await cancelled_at_once()).input_tokens
    async with seeming_dead(store, location, Budget(**caps, account="acme"), after=2.5, **settings):
        cost = pytest.approx(given * 1e-5 + output * 1e-4)
        spent = await store.spending("acme")
        assert (spent.input_tokens, spent.output_tokens, spent.cost) == (given, output, cost)
        assert (spent.requests, spent.estimated) == (1, True)
        _, balance = await store.reservation("acme").take(Amounts(), None)
        assert balance == (spent, Amounts())  # the rest is free
    # Its process was only frozen.
    assert await store.spending("acme") == Usage(20, 9, requests=1, cost=0.0011)
    assert sql(location, "SELECT * FROM loopwright_reservations") == []


async def test_a_dead_request_never_counts_as_more_than_it_reserved(store, location):
    async with seeming_dead(store, location, Budget(usd=0.1, account="acme"), after=600):
        [(reserved,)] = sql(location, "SELECT usd FROM loopwright_reservations")
        assert 0.05 < (await store.spending("acme")).cost <= reserved <= 0.1


async def test_an_old_estimate_is_final_and_leaves_no_row(store, location):
    async with seeming_dead(store, location, Budget(usd=20, account="acme"), after=0.5, ago=10**6):
        await store.reservation("acme").take(Amounts(), None)
        assert sql(location, "SELECT * FROM loopwright_reservations") == []
    spent = await store.spending("acme")
    assert (spent.requests, spent.output_tokens, spent.estimated) == (1, 100, True)


SPENDER = """
    import random
    from loopwright import Budget, BudgetExceeded, LLMAgent, Message, Usage
    from loopwright.models import Price, Reply

    dies_at, served = {dies_at}, 0

    class Provider:
        name, price = "billing", Price(input=10, output=100)

        async def complete(self, request):
            global served
            print("billed", flush=True)
            served += 1
            if served == dies_at:
                os._exit(9)
            await asyncio.sleep(0.005)
            return Reply(Message("assistant", "hello"), Usage(10, 9, requests=1))

    agent = LLMAgent(model=Provider(), settings={settings})
    print("ready", flush=True)
    sys.stdin.readline()
    try:
        while True:
            await agent.call("hi", store=store, budget=Budget(usd=0.1, account="acme"))
    except BudgetExceeded:
        print("refused", flush=True)
""".replace("global", "nonlocal")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_kill_does_not_drain_a_small_account(store, location):
    await store.runs()
    with process(location, SPENDER.format(dies_at=1, settings={})) as child:
        child.communicate("\n")
    [(reserved,)] = sql(location, "SELECT usd FROM loopwright_reservations")
    assert reserved > 0.099
    model = Slow()
    model.may_answer.set()
    await LLMAgent(model=model).call("hi", store=store, budget=Budget(usd=0.1, account="acme"))
    assert (await store.spending("acme")).requests == 2


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_eight_processes_of_which_some_are_killed_never_pass_the_cap(store, location):
    await store.runs()
    with ExitStack() as stack:
        deaths = [1, 2, 3, 0, 0, 0, 0, 0]
        bodies = [
            SPENDER.format(dies_at=dies_at, settings={"max_tokens": 16}) for dies_at in deaths
        ]
        children = [stack.enter_context(process(location, body)) for body in bodies]
        assert [child.stdout.readline() for child in children] == ["ready\n"] * 8
        for child in children:
            child.stdin.close()
        outputs = [child.stdout.read() for child in children]
    billed = sum(output.count("billed") for output in outputs) * 0.001
    assert all(output.endswith("refused\n") for output in outputs[3:])
    assert "refused" not in outputs[0]
    assert 0.08 < billed <= (await store.spending("acme")).cost <= 0.1

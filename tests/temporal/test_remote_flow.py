"""A remote flow is an agent like any other."""

import asyncio
from dataclasses import dataclass

import anyio
import pytest

from loopwright import (
    AnswerError,
    BroadcastFlow,
    Budget,
    BudgetExceeded,
    Cache,
    ConfigError,
    CycleFlow,
    LLMAgent,
    MapFlow,
    Paused,
    Result,
    Retry,
    SequentialFlow,
    StoppedByBudget,
    StoppedByLimit,
    ToolCall,
    Usage,
    ask,
    ask_first,
    current_call,
    partial_result,
)
from loopwright.stores import SQLiteStore
from loopwright.temporal import Worker
from loopwright.testing import ScriptedModel, tool_call

pytestmark = [pytest.mark.anyio, pytest.mark.services]

ONE = Usage(3, 4, 0, 1, 0.25)


@dataclass
class Address:
    city: str


async def spend(message):
    return Result(message, usage=ONE)


def times(count):
    return sum([ONE] * count, Usage())


@pytest.fixture
def local(tmp_path):
    with SQLiteStore(tmp_path / "caller.db") as store:
        yield store


async def test_a_batch_is_spread_over_workers_and_its_usage_adds_up(site, fleet):
    served, both = set(), anyio.Event()

    async def locate(city: str) -> Address:
        served.add(current_call().context)
        if len(served) == 2:
            both.set()
        await both.wait()
        return Address(city)

    flow = SequentialFlow([spend, locate], name="flow")
    async with (
        Worker([flow], **site, concurrency=2, context="first"),
        Worker([flow], **site, concurrency=2, context="second"),
    ):
        result = await MapFlow(fleet.flow("flow", returns=Address)).call([*"aabcdefg"])
    assert result.output == [Address(city) for city in "aabcdefg"]
    assert result.usage == times(8)
    assert len({step.run_id for step in result.steps}) == 8


async def test_it_ends_as_the_remote_flow_did_also_in_a_replay(site, fleet, local):
    remote = fleet.flow("loop")
    async with Worker([CycleFlow([spend], cycles=2, name="loop")], **site):
        first = await remote.call("a", store=local, run_id="job")
    for result in first, await remote.resume("job", store=local):
        assert (result.output, result.stopped, result.usage) == ("a", StoppedByLimit(2), times(2))


async def test_an_error_has_its_whole_path_and_a_resume_pays_nothing_twice(site, fleet, local):
    failures = [KeyError("sku")]

    async def fragile(message):
        if failures:
            raise failures.pop()
        return message

    outer = SequentialFlow([fleet.flow("inner")], name="outer")
    async with Worker([SequentialFlow([spend, fragile], name="inner")], **site):
        with pytest.raises(KeyError, match="sku") as caught:
            await outer.call("a", store=local, run_id="job")
        result = await outer.resume("job", store=local)
    assert caught.value.__notes__ == ["in step outer/inner/fragile"]
    assert partial_result(caught.value).usage == result.usage == ONE


async def test_each_attempt_of_a_retry_starts_afresh_with_the_same_keys(site, fleet):
    keys = []

    async def fragile(message):
        keys.append(current_call().key)
        if len(keys) == 1:
            raise ValueError("once")
        return message

    async with Worker([SequentialFlow([spend, fragile], name="flow")], **site):
        result = await Retry(fleet.flow("flow"), wait=0).call("a")
    assert result.usage == times(2)
    assert keys[0] == keys[1]


async def test_what_is_left_of_a_budget_binds_the_run(site, fleet):
    model = ScriptedModel(lambda _: "more")
    writer = LLMAgent(name="writer", model=model)
    flows = [CycleFlow([writer], cycles=50, name="loop"), SequentialFlow([writer] * 5, name="line")]
    async with Worker(flows, **site):
        result = await (spend >> fleet.flow("loop")).call("a", budget=Budget(requests=4))
        assert (result.steps[1].stopped, result.usage.requests) == (StoppedByBudget(), 4)
        with pytest.raises(BudgetExceeded) as caught:
            await (spend >> fleet.flow("line")).call("a", budget=Budget(requests=3))
        assert (caught.value.limit, partial_result(caught.value).usage.requests) == (3, 3)
        with pytest.raises(BudgetExceeded):
            await (spend >> fleet.flow("line")).call("a", budget=Budget(requests=1))
    assert len(model.requests) == 3 + 2


@pytest.mark.parametrize("budget", [Budget(requests=6), Budget(tokens=30_000), Budget(usd=0.3)])
async def test_runs_side_by_side_never_pass_a_budget(site, fleet, budget):
    model = ScriptedModel(lambda _: "word " * 3_000, price=(10, 10))
    loop = CycleFlow([LLMAgent(model=model, remember=False)], cycles=50, name="loop")
    async with Worker([loop], **site):
        result = await BroadcastFlow([fleet.flow("loop")] * 2).call("a", budget=budget)
    assert [step.stopped for step in result.steps] == [StoppedByBudget()] * 2
    assert result.usage.requests == len(model.requests) <= (budget.requests or 50)
    assert budget.requests or result.usage.total_tokens <= 30_000


async def test_a_run_that_needs_more_than_its_share_gets_what_the_others_left(site, fleet):
    agent = LLMAgent(model=ScriptedModel(lambda _: "more"))
    flows = [CycleFlow([agent], cycles=5, name="long"), CycleFlow([agent], cycles=1, name="short")]
    async with Worker(flows, **site):
        both = BroadcastFlow([fleet.flow("long"), fleet.flow("short")])
        result = await both.call("a", budget=Budget(requests=6))
    assert [step.cycles for step in result.steps if step.name == "long"] == [5]
    assert result.usage.requests == 6


async def test_a_step_that_built_on_a_run_cut_at_its_share_is_not_repeated(site, fleet):
    sent, agent = [], LLMAgent(model=ScriptedModel(lambda _: "more"))
    long = SequentialFlow([CycleFlow([agent], cycles=5), sent.append], name="long")
    async with Worker([long, CycleFlow([agent], cycles=1, name="short")], **site):
        both = BroadcastFlow([fleet.flow("long"), fleet.flow("short")])
        result = await both.call("a", budget=Budget(requests=6))
    assert (sent, result.completed) == (["more"], False)


async def test_a_cache_in_replay_mode_refuses_a_remote_flow(fleet, tmp_path):
    with pytest.raises(ConfigError, match="replay mode"):
        await fleet.flow("loop").call("a", cache=Cache(tmp_path, mode="replay"))


async def cancel_by_scope(call, started):
    errors = []

    async def work():
        try:
            await call
        except BaseException as error:
            errors.append(error)
            raise

    async with anyio.create_task_group() as group:
        group.start_soon(work)
        await started.wait()
        group.cancel_scope.cancel()
    return errors[0]


async def cancel_the_task(call, started):
    task = asyncio.create_task(call)
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError) as caught:
        await task
    return caught.value


@pytest.mark.parametrize(
    ("anyio_backend", "cancel"),
    [("asyncio", cancel_by_scope), ("trio", cancel_by_scope), ("asyncio", cancel_the_task)],
)
async def test_cancellation_stops_the_run_and_counts_what_it_spent(
    site, fleet, local, anyio_backend, cancel
):
    started, cleaned = anyio.Event(), []

    async def hang(message):
        if not started.is_set():
            started.set()
            try:
                await anyio.sleep_forever()
            finally:
                cleaned.append(True)
        return message

    outer = SequentialFlow([fleet.flow("inner")])
    async with Worker([SequentialFlow([spend, hang], name="inner")], **site):
        error = await cancel(outer.call("a", store=local, run_id="job"), started)
        assert (cleaned, partial_result(error).usage) == ([True], ONE)
        result = await outer.resume("job", store=local)
    assert (result.output, result.usage, len(await site["store"].runs())) == ("a", ONE, 1)


async def test_an_approval_goes_to_the_callers_human(site, fleet):
    refunds, seen = [], []

    async def refund(order: int) -> str:
        """Refund an order."""
        refunds.append(order)
        return "refunded"

    def human(question):
        seen.append(question.data)
        return True

    model = ScriptedModel([tool_call("refund", order=7), "Done."])
    clerk = LLMAgent(name="clerk", model=model, tools=[refund], permissions=[ask_first("refund")])
    async with Worker([clerk], **site):
        result = await fleet.flow("clerk").call("Refund 7", human=human)
    assert (result.output, result.usage.requests, refunds) == ("Done.", 2, [7])
    assert [(type(call), call.args) for call in seen] == [(ToolCall, {"order": 7})]


async def test_questions_pause_a_stored_caller(site, fleet, local):
    batch = MapFlow(fleet.flow("flow"), concurrency=1)
    async with Worker([SequentialFlow([spend, ask, spend], name="flow")], **site):
        with pytest.raises(Paused) as paused:
            await batch.call(["a?", "b?"], store=local, run_id="job")
        first, second = paused.value.questions
        assert (paused.value.run_id, first.text, second.text) == ("job", "a?", "b?")
        with pytest.raises(Paused) as paused:
            await batch.resume("job", store=local, answers={second.id: "B"})
        assert paused.value.questions == (first,)
        result = await batch.resume("job", store=local, answers={first.id: "A"})
    assert (result.output, result.usage) == (["A", "B"], times(4))


async def test_an_answer_that_the_worker_refuses_is_asked_for_again(site, fleet, local):
    async def where(text):
        return (await ask(text, returns=Address)).city

    remote = fleet.flow("where")
    async with Worker([where], **site):
        with pytest.raises(AnswerError, match="Address"):
            await remote.call("Where?", human=lambda _: 5)
        with pytest.raises(Paused) as paused:
            await remote.call("Where?", store=local, run_id="job")
        with pytest.raises(Paused, match="must be of type Address") as again:
            await remote.resume("job", store=local, answers={paused.value.questions[0].id: 5})
        answers = {again.value.questions[0].id: Address("Oslo")}
        assert (await remote.resume("job", store=local, answers=answers)).output == "Oslo"


async def test_a_remote_loop_has_its_history(site, fleet):
    async with Worker([CycleFlow([spend], cycles=2, name="loop")], **site):
        result = await fleet.flow("loop").call("go")
    assert [(cycle.draft, cycle.usage) for cycle in result.history] == [("go", ONE), ("go", ONE)]

"""A retry loop in user code shares `at_most_once` and approved effects, as a `Retry` does."""

from contextlib import suppress

import anyio
import pytest
import tenacity

from loopwright import (
    END,
    RUN_AGAIN,
    ConfigError,
    CycleFlow,
    Flow,
    Graph,
    LLMAgent,
    MapFlow,
    OutcomeUnknown,
    Paused,
    as_agent,
    ask,
    ask_first,
    current_cycle,
    node,
    route,
    tool,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.core.kernel import retries
from loopwright.datasets import run_rows
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.flows.test_once_across_attempts import Bank, clerk, failing
from tests.support.stores import together

pytestmark = pytest.mark.anyio


@pytest.fixture
def run(tmp_path):
    with SQLiteStore(tmp_path / "runs.db") as store:
        yield {"store": store, "run_id": "run"}


@pytest.fixture(params=["plain", "stored"])
def options(request):
    return request.getfixturevalue("run") if request.param == "stored" else {}


async def retried(call, *arguments, **options):
    for _ in range(2):
        with suppress(ConnectionError, TimeoutError):
            return await call(*arguments, **options)
    return await call(*arguments, **options)


def flow_of(orchestrate):
    return type("Mine", (Flow,), {"orchestrate": staticmethod(orchestrate)})()


def in_a_function(agent):
    return as_agent(lambda order: retried(agent.call, order), blocking=False)


def in_a_thread(agent):
    retrying = tenacity.Retrying(stop=tenacity.stop_after_attempt(3))
    return as_agent(lambda order: retrying(agent.call_sync, order))


def in_a_flow(agent):
    async def orchestrate(context, order):
        return await retried(context.step, agent, order)

    return flow_of(orchestrate)


def in_a_tool(agent):
    async def buy(cents: int) -> str:
        return (await retried(agent.call, cents)).output

    def reply(request):
        return request.messages[-1].text if request.messages[1:] else tool_call("buy", cents=5)

    return LLMAgent(model=ScriptedModel(reply), tools=[buy])


@pytest.mark.parametrize("loop", [in_a_function, in_a_thread, in_a_flow, in_a_tool])
async def test_later_attempts_get_the_first_ones_result(loop, options):
    bank = Bank()
    result = await loop(bank.step >> failing(2)).call(5, **options)
    assert (result.output, bank.paid) == ("receipt 1", [5])


@pytest.mark.parametrize("is_approved", [False, True])
async def test_a_tool_has_paid_before_its_agents_next_request_fails(is_approved, options):
    bank, asked = Bank(), []
    pay = tool(bank.function, at_most_once=not is_approved)
    replies = [tool_call("pay", cents=5), ConnectionError(), tool_call("pay", cents=5), "Paid."]
    agent = clerk(replies, pay, permissions=[ask_first("pay")] * is_approved)

    async def twice(order):
        with suppress(Exception):
            return await agent.call(order)
        return await agent.call(order)

    result = await as_agent(twice).call("Pay", human=lambda q: not asked.append(q), **options)
    assert (result.output, bank.paid, len(asked)) == ("Paid.", [5], is_approved)


async def test_a_success_ends_the_attempts_and_another_message_is_other_work(options):
    bank = Bank()
    checkout = bank.step >> failing(2)

    async def shop(_):
        with suppress(ConnectionError):
            await checkout.call(7)
        return [(await retried(checkout.call, cents)).output for cents in (5, 5, 7)]

    result = await as_agent(shop).call(None, **options)
    assert (result.output, bank.paid) == (["receipt 2", "receipt 3", "receipt 1"], [7, 5, 5])


@pytest.mark.parametrize("apart", ["context", "object", "overlap"])
async def test_equal_calls_for_others_are_no_attempts(apart, options):
    paid = []
    pay = as_agent(lambda _: paid.append(1), name="pay", at_most_once=True, blocking=False)
    has_failed = anyio.Event()

    async def wait_if_second(order, firsts=iter([True])):  # noqa: B008
        if not next(firsts, False):
            await has_failed.wait()
        return 5

    checkout = as_agent(wait_if_second) >> pay >> failing(1)

    async def serve(user):
        message = object() if apart == "object" else 5
        with suppress(ConnectionError):
            await checkout.call(message, context=user if apart == "context" else None)
        has_failed.set()

    async def shop(_):
        if apart == "overlap":
            await together(serve("ann"), serve("bob"))
        else:
            await serve("ann")
            await serve("bob")

    await as_agent(shop).call(None, **options)
    assert len(paid) == 2


@pytest.mark.parametrize("by_call", [False, True])
@pytest.mark.parametrize("group", ["rounds", "items"])
async def test_each_round_and_item_has_attempts_of_its_own(group, by_call, options):
    bank = Bank()
    checkout = bank.step >> failing(4)

    async def job(context, cents):
        with suppress(ConnectionError):
            await (retried(checkout.call, 5) if by_call else retried(context.step, checkout, 5))

    async def orchestrate(context, cents):
        if group == "items":
            await context.parallel([5, 5], job, concurrency=1)
        else:
            for each in context.rounds("round", 2):
                await job(each, 5)

    await flow_of(orchestrate).call(5, **options)
    assert bank.paid == [5, 5]


async def test_the_rows_of_a_batch_are_no_attempts():
    bank = Bank()
    await run_rows(bank.step >> failing(1), [{"cents": 5}] * 2, message="cents", concurrency=1)
    assert bank.paid == [5, 5]


async def test_an_attempt_goes_on_with_the_items_that_the_last_did_not_reach(options):
    bank = Bank()
    await in_a_function(MapFlow(bank.step >> failing(1), concurrency=1)).call([5, 7], **options)
    assert bank.paid == [5, 7]


async def test_a_message_that_the_effect_has_changed_is_not_paid_for_again(options):
    def pay(order):
        order["payments"] += 1
        return "paid"

    order = {"payments": 0}
    with pytest.raises(ConfigError, match="another message"):
        await in_a_function(as_agent(pay, at_most_once=True) >> failing(1)).call(order, **options)
    assert order == {"payments": 1}


@pytest.mark.parametrize("cut", ["before", "after"])
async def test_an_attempt_that_timed_out_gets_further_in_a_resume(cut, run):
    bank, scopes = Bank(), []

    async def slow_once(value):
        if len(scopes) == 1:
            scopes[0].cancel()
            await anyio.sleep_forever()
        return value

    async def confirm(receipt):
        return await ask("Ship?") and receipt

    steps = as_agent(slow_once) >> bank.step if cut == "before" else bank.step >> slow_once
    checkout = steps >> confirm

    async def shop(cents):
        while True:
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                return await checkout.call(cents)

    with pytest.raises(Paused):
        await as_agent(shop).call(5, **run)
    result = await as_agent(shop).call(5, human=lambda _: "yes", **run)
    assert (result.output, bank.paid) == ("receipt 1", [5])


async def test_after_a_failed_start_one_run_again_allows_one_more(run):
    bank = Bank(error=TimeoutError("no answer"))
    shop = in_a_function(bank.step)
    with pytest.raises(TimeoutError):
        await shop.call(5, **run)
    with pytest.raises(OutcomeUnknown) as unknown:
        await shop.call(5, **run)
    assert bank.paid == [5]
    result = await shop.call(5, answers={unknown.value.id: RUN_AGAIN}, **run)
    assert (result.output, bank.paid) == ("receipt 2", [5, 5])


@pytest.mark.parametrize("is_resumed", [False, True])
async def test_an_attempt_is_refused_after_the_rounds_that_are_kept(is_resumed, run, monkeypatch):
    monkeypatch.setattr(retries, "KEPT_ROUNDS", 2)
    monkeypatch.setattr(loop_checkpoints, "CALLS", 1)
    monkeypatch.setattr(loop_checkpoints, "ROUNDS", 1)
    monkeypatch.setattr(loop_checkpoints, "SHARE", 1000)
    bank = Bank()

    async def count(_):
        if (number := current_cycle().number) == 6:
            raise ConnectionError(await ask("Go on?"))
        return number

    shop = in_a_function(CycleFlow([count, bank.step], cycles=9))
    if is_resumed:
        with pytest.raises(Paused):
            await shop.call(0, **run)
    with pytest.raises(ConfigError, match="Use Retry"):
        await shop.call(0, human=lambda _: "no", **(run if is_resumed else {}))
    assert bank.paid == [1, 2, 3, 4, 5]


async def test_a_named_run_that_is_called_again_resumes(run):
    bank = Bank(error=TimeoutError("no answer"))

    async def operate(cents):
        with suppress(TimeoutError):
            await bank.step.call(cents, **run)
        try:
            await bank.step.call(cents, **run)
        except OutcomeUnknown as unknown:
            return await bank.step.call(cents, answers={unknown.id: RUN_AGAIN}, **run)

    assert (await as_agent(operate).call(5)).output == "receipt 2"


async def test_polling_that_is_taken_for_retries_of_one_failure_is_refused(options):
    bank = Bank(error=TimeoutError("no answer"))
    errors = []

    async def poll(cents):
        for _ in range(100):
            try:
                await bank.step.call(cents)
            except TimeoutError as error:
                errors.append(error)

    with pytest.raises(ConfigError, match=r"put an id in its message.*take at_most_once off"):
        await as_agent(poll).call(5, **options)
    assert (bank.paid, len(errors)) == ([5], 1 + retries.MOST_FAILURES)
    assert "put an id in its message" in " ".join(errors[1].__notes__)


async def test_polling_is_refused_although_each_poll_is_in_another_resume(run, monkeypatch):
    monkeypatch.setattr(retries, "MOST_FAILURES", 2)
    bank = Bank(error=TimeoutError("no answer"))

    async def poll(cents):
        for number in range(9):
            with suppress(TimeoutError):
                await (bank.step >> str).call(cents)
            await ask(f"Go on after {number}?")

    answers = {}
    with pytest.raises(ConfigError, match="put an id in its message"):
        for _ in range(4):
            try:
                await as_agent(poll).call(5, answers=answers, **run)
            except Paused as paused:
                answers = {paused.questions[0].id: "yes"}
    assert bank.paid == [5]


async def test_attempts_that_get_past_a_failed_start_may_be_many(options, monkeypatch):
    monkeypatch.setattr(retries, "MOST_FAILURES", 2)
    bank = Bank(error=TimeoutError("no answer"))
    failures = [ConnectionError() for _ in range(5)]

    async def work(cents):
        with suppress(TimeoutError):
            await bank.step.call(cents)
        if failures:
            raise failures.pop()
        return "done"

    async def patient(cents):
        while True:
            with suppress(ConnectionError):
                return await as_agent(work).call(cents)

    assert (await as_agent(patient).call(5, **options)).output == "done"
    assert bank.paid == [5]


async def test_a_graph_keeps_the_starts_of_only_its_first_passes(options, monkeypatch):
    monkeypatch.setattr(retries, "KEPT_ROUNDS", 2)
    paid = []

    @node(output_name="number", at_most_once=True)
    async def pay(number=0):
        paid.append(number)
        return number + 1

    @route(targets=["pay", END])
    async def again(number):
        if number == 6:
            raise ConnectionError
        return "pay"

    with pytest.raises(ConfigError, match="Use Retry"):
        await in_a_function(Graph([pay, again])).call({}, **options)
    assert paid == [0, 1, 2, 3, 4, 5]


async def test_messages_that_refuse_to_be_compared_are_other_work():
    class Tensor:
        def __eq__(self, other):
            raise RuntimeError("ambiguous")

        __hash__ = None

    bank = Bank(error=TimeoutError("no answer"))

    async def shop(_):
        for _ in range(2):
            with suppress(TimeoutError):
                await bank.step.call({"image": Tensor()})

    await as_agent(shop).call(None)
    assert len(bank.paid) == 2

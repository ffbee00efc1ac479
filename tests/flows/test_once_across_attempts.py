"""An `at_most_once` or approved effect starts once, whatever is tried again round it."""

import anyio
import pytest

from loopwright import (
    RUN_AGAIN,
    Allow,
    BestOf,
    ConfigError,
    CycleFlow,
    Fallback,
    LLMAgent,
    MapFlow,
    Memory,
    OutcomeUnknown,
    Paused,
    Race,
    Retry,
    SequentialFlow,
    Timeout,
    Verdict,
    as_agent,
    ask,
    ask_first,
    tool,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


@pytest.fixture
def run(empty_store_file):
    store = SQLiteStore(empty_store_file)
    yield {"store": store, "run_id": "run"}
    store.close()


@pytest.fixture(params=["plain", "stored"])
def options(request, run):
    return run if request.param == "stored" else {}


class Bank:
    def __init__(self, *, seconds=0, error=None):
        self.paid = []

        async def pay(cents: int) -> str:
            self.paid.append(cents)
            receipt = f"receipt {len(self.paid)}"
            await anyio.sleep(seconds)
            if error and len(self.paid) == 1:
                raise error
            return receipt

        self.function = pay
        self.step = as_agent(pay, at_most_once=True)
        self.tool = tool(pay, at_most_once=True)


def failing(times):
    left = iter(range(times))

    async def email(text):
        if next(left, None) is not None:
            raise ConnectionError("down")
        return text

    return email


def clerk(replies, *tools, permissions=()):
    return LLMAgent(model=ScriptedModel(replies), tools=tools, permissions=permissions)


async def test_later_attempts_get_the_first_ones_result(options):
    bank = Bank()
    result = await Retry(bank.step >> failing(2), wait=0).call(5, **options)
    assert (result.output, bank.paid) == ("receipt 1", [5])


async def test_a_failure_is_raised_again_without_a_second_start(options):
    bank = Bank(error=TimeoutError("no answer"))
    with pytest.raises(TimeoutError, match="no answer") as raised:
        await Retry(bank.step, wait=0).call(5, **options)
    assert bank.paid == [5]
    assert "at most once" in " ".join(raised.value.__notes__)


async def test_a_late_result_serves_the_next_attempt(options):
    bank = Bank(seconds=0.4)
    result = await Retry(Timeout(bank.step >> failing(0), 0.3), 9, wait=0).call(5, **options)
    assert (result.output, bank.paid) == ("receipt 1", [5])


async def test_equal_calls_within_one_attempt_are_as_many_effects(options):
    bank = Bank()
    flow = Retry(MapFlow(Retry(bank.step, wait=0)) >> failing(1), wait=0)
    result = await flow.call([5, 5, 7], **options)
    assert sorted(bank.paid) == [5, 5, 7]
    assert len(set(result.output)) == 3


async def test_each_round_of_a_loop_has_its_own_effect(options):
    bank = Bank()
    again = Retry(bank.step >> failing(1) >> (lambda _: 5), wait=0)
    await CycleFlow([again], cycles=3).call(5, **options)
    assert bank.paid == [5, 5, 5]


async def test_objects_that_look_alike_keep_their_own_results():
    class Order:
        pass

    orders, paid = [Order(), Order()], []
    pay = as_agent(lambda order: paid.append(order) or order, at_most_once=True)
    is_down = True

    async def check(order):
        nonlocal is_down
        if order is orders[0] and is_down:
            while not paid:
                await anyio.sleep(0.001)
            is_down = False
            raise ConnectionError
        return order

    result = await Retry(MapFlow(check >> pay), wait=0).call(orders)
    assert (result.output, paid) == (orders, orders[::-1])


async def test_another_message_is_refused(options):
    bank, prices = Bank(), iter([5, 6, 7])
    flow = Retry(SequentialFlow([lambda _: next(prices), bank.step, failing(1)]), wait=0)
    with pytest.raises(ConfigError, match=r"Retry\(write\) >> send"):
        await flow.call("go", **options)
    assert bank.paid == [5]


@pytest.mark.parametrize("kind", ["fallback", "race", "best"])
async def test_rivals_share_one_start(options, kind):
    bank = Bank(seconds=0.01)
    rivals = [bank.step >> failing(1), SequentialFlow([int, bank.step])]
    flow = {
        "fallback": Fallback(rivals),
        "race": Race(rivals),
        "best": BestOf(bank.step, 3, judge=lambda _: Verdict(False, score=1)),
    }[kind]
    result = await flow.call(5, **options)
    assert (result.output, bank.paid) == ("receipt 1", [5])


async def test_a_resume_finds_what_a_later_attempt_started(run):
    bank = Bank()
    flow = Retry(SequentialFlow([failing(1), bank.step, failing(1)]), 2, wait=0)
    with pytest.raises(ConnectionError):
        await flow.call(5, **run)
    assert ((await flow.call(5, **run)).output, bank.paid) == ("receipt 1", [5])


@pytest.mark.parametrize("answer, paid", [("receipt 1", [5]), (RUN_AGAIN, [5, 5])])
async def test_a_person_settles_a_failure_for_all_the_attempts(run, answer, paid):
    bank = Bank(error=TimeoutError())
    flow = Retry(bank.step >> failing(1), wait=0)
    with pytest.raises(TimeoutError):
        await flow.call(5, **run)
    with pytest.raises(OutcomeUnknown) as unknown:
        await flow.call(5, **run)
    result = await flow.call(5, answers={unknown.value.id: answer}, **run)
    assert (result.output, bank.paid) == (f"receipt {len(paid)}", paid)


async def test_another_agents_model_gets_the_result_of_the_same_call(options):
    bank = Bank()
    first = clerk([tool_call("pay", cents=5), RuntimeError()], bank.tool)
    second = clerk([tool_call("look"), tool_call("pay", cents=5), "Paid."], bank.tool)
    result = await Fallback([first, second]).call("Pay.", **options)
    assert (result.state.messages[-2].text, bank.paid) == ("receipt 1", [5])


async def test_a_model_that_asks_for_another_amount_is_told_first(options):
    bank, six = Bank(), tool_call("pay", cents=6)
    agent = clerk([tool_call("pay", cents=5), RuntimeError(), six, six, "Paid."], bank.tool)
    result = await Retry(agent, wait=0).call("Pay.", **options)
    told, paid = (message.text for message in result.state.messages if message.role == "tool")
    assert 'already called pay with {"cents": 5}' in told
    assert (paid, bank.paid) == ("receipt 2", [5, 6])


async def test_a_retry_neither_asks_nor_pays_again(options):
    bank, asked, pay = Bank(), [], tool_call("pay", cents=5)
    rules = [ask_first("pay", editable=True)]
    agent = clerk([pay, RuntimeError(), pay, "Paid."], bank.function, permissions=rules)

    def human(question):
        asked.append(question)
        return Allow(args={"cents": 3})

    result = await Retry(agent, wait=0).call("Pay.", human=human, **options)
    assert (len(asked), bank.paid) == (1, [3])
    assert 'this call to {"cents": 3}' in result.state.messages[-2].text


async def own_permission(call):
    return Allow() if await ask("Sure?", bool) else None


@pytest.mark.parametrize("permission", [ask_first("pay"), own_permission])
async def test_an_approval_allows_one_start(run, permission):
    bank = Bank(error=TimeoutError())
    agent = clerk([tool_call("pay", cents=5), "Paid."], bank.function, permissions=[permission])
    with pytest.raises(TimeoutError):
        await agent.call("Pay.", human=lambda _: True, **run)
    with pytest.raises(OutcomeUnknown) as unknown:
        await agent.call("Pay.", **run)
    result = await agent.call("Pay.", answers={unknown.value.id: "receipt 9"}, **run)
    assert (result.state.messages[-2].text, bank.paid) == ("receipt 9", [5])


async def test_an_approved_tool_can_be_cancelled_and_the_next_attempt_is_told(options):
    bank, pay = Bank(seconds=60), tool_call("pay", cents=5)
    first = clerk([pay], bank.function, permissions=[ask_first("pay")])
    second = clerk([pay, "Unsure."], bank.function, permissions=[ask_first("pay")])

    async def give_up(_):
        while not bank.paid:
            await anyio.sleep(0.001)
        return "late"

    flow = Fallback([Race([first, give_up]) >> failing(1), second])
    result = await flow.call("Pay.", human=lambda _: True, **options)
    assert "may have had its effect" in result.state.messages[-2].text
    assert bank.paid == [5]


async def test_an_approved_agent_can_pause_in_its_turn(run):
    bank = Bank()
    teller = tool(clerk([tool_call("pay", cents=5), "Paid."], bank.function), name="teller")
    boss = clerk([tool_call("teller", message="Pay."), "Ok."], teller, permissions=[ask_first("*")])
    answers = {}
    for _ in range(2):
        with pytest.raises(Paused) as paused:
            await boss.call("Go.", answers=answers, **run)
        answers = {question.id: True for question in paused.value.questions}
    result = await boss.call("Go.", answers=answers, **run)
    assert (result.output, bank.paid, result.usage.requests) == ("Ok.", [5], 4)


def counter():
    model = ScriptedModel(lambda request: str(len(request.messages)))
    return LLMAgent(name="counter", model=model, memory=Memory())


async def test_an_approved_agent_keeps_its_own_memory_across_a_pause(run):
    count = tool_call("counter", message="Count.")
    boss = clerk([count, count, "Ok."], counter(), permissions=[ask_first("counter")])
    answers = {}
    for _ in range(2):
        with pytest.raises(Paused) as paused:
            await boss.call("Go.", answers=answers, **run)
        answers = {question.id: True for question in paused.value.questions}
    result = await boss.call("Go.", answers=answers, **run)
    assert ([step.output for step in result.steps], result.usage.requests) == (["1", "3"], 5)


async def test_a_step_that_a_resume_skips_cannot_use_an_agents_own_memory(run):
    async def send(text):
        return await counter().call(text)

    with pytest.raises(ConfigError, match="a step or as a tool of its own"):
        await as_agent(send, at_most_once=True).call("Go.", **run)

import functools
import pickle
import threading
from dataclasses import dataclass

import anyio
import pydantic
import pytest

from loopwright import (
    BaseAgent,
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    LoopwrightError,
    MapFlow,
    Result,
    Retry,
    SequentialFlow,
    Usage,
    as_agent,
    ask,
    current_call,
    partial_result,
)

pytestmark = pytest.mark.anyio


async def double(n):
    return n * 2


async def paid(message):
    return Result(message, usage=Usage(input_tokens=10, requests=1, cost=0.1))


class Shouter:
    name = "shouter"
    resets = 0

    def call(self, message):
        return message.upper()

    def reset(self):
        self.resets += 1


class Twice(BaseAgent):
    def __init__(self, inner):
        self.inner = as_agent(inner)
        super().__init__(parts=[self.inner])

    async def handle(self, message):
        return await self.inner.call((await self.inner.call(message)).output)


async def test_functions_objects_and_partials_are_steps():
    class Bare:
        async def call(self, message):
            return message + "!"

    flow = SequentialFlow([str.strip, Shouter(), Bare(), functools.partial(str.split, sep="-")])
    result = await flow.call(" a-b ")
    assert result.output == ["A", "B!"]
    assert [step.name for step in result.steps] == ["strip", "shouter", "Bare", "split"]


async def test_as_agent_decorates_and_renames_without_touching_the_original():
    @as_agent(name="plus")
    def add(n):
        return n + 1

    renamed = as_agent(add, name="other").hook(alter_message_after_call=str)
    assert (add.name, (await add.call(1)).output) == ("plus", 2)
    assert (renamed.name, (await renamed.call(1)).output) == ("other", "2")


async def test_a_plain_function_runs_in_a_thread_unless_told_otherwise():
    def where(_):
        return threading.get_ident()

    assert (await as_agent(where).call(0)).output != threading.get_ident()
    assert (await as_agent(where, blocking=False).call(0)).output == threading.get_ident()


async def test_a_lambda_that_returns_a_coroutine_is_awaited():
    result = await as_agent(lambda n: as_agent(double).call(n)).call(2)
    assert (result.output, result.steps[0].name) == (4, "double")


async def test_calls_inside_a_function_or_a_subclass_become_children():
    async def custom(n):
        return (await Twice(double).call(n)).output + 1

    result = await as_agent(custom).call(1)
    assert result.output == 5
    assert result.steps[0].name == "Twice"
    assert [step.output for step in result.steps[0].steps] == [2, 4]


async def test_a_task_that_a_failed_step_left_behind_calls_nothing():
    go, paid = anyio.Event(), []

    async def job():
        await go.wait()
        with pytest.raises(LoopwrightError, match="that 'parent' left behind"):
            await as_agent(paid.append).call("outside the budget")

    async def parent(_):
        tasks.start_soon(job)
        await as_agent(lambda key: {}[key]).call("the first job")

    async with anyio.create_task_group() as tasks:
        with pytest.raises(KeyError):
            await as_agent(parent).call(0)
        go.set()
    assert paid == []


async def test_a_call_that_outlives_its_parent_starts_a_new_root():
    go, paths = anyio.Event(), []

    async def later():
        await go.wait()
        paths.append((await as_agent(lambda _: current_call().path, name="late").call(0)).output)

    async with anyio.create_task_group() as tasks:

        async def parent(_):
            tasks.start_soon(later)

        result = await as_agent(parent).call(0)
        go.set()
    assert (paths, result.steps) == (["late"], [])


async def test_rshift_is_flat_but_keeps_named_and_hooked_flows_whole():
    a = as_agent(double)
    result = await (abs >> a >> double >> (a >> str)).call(-1)
    assert (result.output, len(result.steps)) == ("8", 5)
    named, hooked = SequentialFlow([a, a], name="n"), (a >> a).hook(alter_message_after_call=str)
    result = await (named >> hooked).call(1)
    assert (result.output, len(result.steps)) == ("16", 2)


class Point(pydantic.BaseModel):
    x: int


@dataclass
class Pair:
    left: Point
    right: str


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ("é", "é"), (None, ""), (3, "3"), (Point(x=1), '{"x": 1}'), (["é", None], '["é", null]'),
        (Pair(Point(x=1), "r"), '{"left": {"x": 1}, "right": "r"}'), ({1: {2}}, '{"1": [2]}'),
    ],
)  # fmt: skip
def test_text_is_json_for_structures(output, text):
    assert str(Result(output)) == Result(output).text == text


def test_an_unknown_price_is_never_a_false_zero():
    known = Usage(input_tokens=1, requests=1, cost=0.5)
    assert (Usage() + known).cost == 0.5
    assert (known + Usage(input_tokens=1, requests=1)).cost is None


async def test_usage_is_counted_once_however_it_is_passed_on():
    child = as_agent(paid)

    async def forwards(m):
        return await child.call(m)

    async def rewraps(m):
        return Result(m, usage=(await child.call(m)).usage)

    async def sums(m):
        return Result(m, usage=(await child.call(m)).usage + (await child.call(m)).usage)

    async def adds_its_own(m):
        await child.call(m)
        return await paid(m)

    result = await SequentialFlow([forwards, rewraps, sums, adds_its_own]).call(0)
    assert [step.usage.requests for step in result.steps] == [1, 1, 2, 2]
    assert result.usage == Usage(input_tokens=60, requests=6, cost=0.6)


async def test_an_error_arrives_as_itself_with_one_note_and_the_work_so_far():
    error = KeyError("boom")

    async def writer(n):
        if n == 4:
            raise error
        return await paid(n * 2)

    flow = SequentialFlow([abs, CycleFlow([writer], cycles=5, name="refine")], name="job")
    for _ in range(2):  # the same exception object, raised twice
        with pytest.raises(KeyError) as raised:
            await flow.call(-1)
        assert raised.value is error
        assert error.__notes__ == ["in step job/refine/cycle 3/writer"]
    work = partial_result(error)
    assert (work.output, work.usage.requests, work.completed, work.error) == (4, 2, False, error)
    assert [step.error for step in work.steps[1].steps] == [None, None, error]
    assert partial_result(ValueError()) is None


async def test_a_failure_stays_picklable_whatever_the_work_holds():
    flow = SequentialFlow([lambda _: threading.Lock(), lambda _: 1 / 0])
    with pytest.raises(ZeroDivisionError) as raised:
        await flow.call(0)
    assert pickle.loads(pickle.dumps(raised.value)).__notes__ == ["in step sequence/lambda"]


async def test_runaway_nesting_is_refused():
    @as_agent
    async def again(n):
        return await again.call(n)

    with pytest.raises(LoopwrightError, match="nested over 100 deep"):
        await again.call(0)


async def test_one_flow_serves_simultaneous_calls_with_nothing_shared():
    async def mark(seen):
        await anyio.lowlevel.checkpoint()
        return [*seen, current_call().context]

    flow, results = CycleFlow([mark, SequentialFlow([mark])], cycles=3), {}

    async def serve(user):
        results[user] = (await flow.call([], context=user)).output

    async with anyio.create_task_group() as tasks:
        for user in range(100):
            tasks.start_soon(serve, user)
    assert results == {user: [user] * 6 for user in range(100)}


async def test_a_nested_context_holds_only_beneath_its_call():
    read = as_agent(lambda _: current_call().context)

    async def outer(_):
        return (await read.call(0, context="inner")).output, (await read.call(0)).output

    assert (await as_agent(outer).call(0, context="outer")).output == ("inner", "outer")


async def test_keys_differ_by_run_and_step_but_not_by_attempt():
    keys = []

    async def pay(message):
        keys.append(current_call().key)
        if len(keys) % 3 == 1:
            raise OSError
        return message

    flow = SequentialFlow([Retry(pay, wait=0), pay])
    await flow.call(1)
    await flow.call(1)
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4


async def test_reset_reaches_every_step_and_the_observer():
    step, observer = Shouter(), Shouter()
    SequentialFlow([CycleFlow([BroadcastFlow([MapFlow(Twice(step))])], observer=observer)]).reset()
    assert (step.resets, observer.resets) == (1, 1)


async def generator(message):
    yield message


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: SequentialFlow([]), "at least one step"),
        (lambda: SequentialFlow("double"), "takes a list"),
        (lambda: SequentialFlow([double, "text"]), "not str"),
        (lambda: SequentialFlow([double, None]), "not NoneType"),
        (lambda: SequentialFlow([Shouter]), "Pass an instance"),
        (lambda: SequentialFlow([lambda a, b: a]), "functools.partial"),
        (lambda: SequentialFlow([generator]), "async generator"),
        (lambda: SequentialFlow([double], name=" "), "name must be"),
        (lambda: as_agent(SequentialFlow([double]), at_most_once=True), "Mark that step"),
        (lambda: type("Mine", (BaseAgent,), {"call": double}), "def handle"),
        (lambda: type("Mine", (BaseAgent,), {"handle": abs}), "not async"),
        (lambda: type("Mine", (BaseAgent,), {"_run": double}), "uses itself"),
        (lambda: type("Mine", (CycleFlow,), {"handle": double}), "never call"),
    ],
)
def test_a_wrong_configuration_names_the_fix(build, fix):
    with pytest.raises(ConfigError, match=fix) as raised:
        build()
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"budjet": 1}, "Did you mean 'budget'"),
        ({"budget": 5}, "must be a Budget"),
        ({"memory": {}}, "must be a Memory"),
        ({"run_id": "a"}, "needs a store"),
        ({"store": "runs.db"}, "SQLiteStore"),
        ({"on_event": [1]}, "must be a function"),
        ({"max_iterations": 3}, "no call option"),
    ],
)
async def test_a_wrong_option_names_the_fix(options, fix):
    with pytest.raises(ConfigError, match=fix):
        await as_agent(double).call(1, **options)


def test_current_call_needs_a_call():
    with pytest.raises(LoopwrightError, match="No call is in progress"):
        current_call()


async def test_a_persons_answer_is_not_the_work_so_far():
    async def approve(draft):
        await ask("Publish?", returns=bool)
        raise OSError

    with pytest.raises(OSError) as raised:
        await SequentialFlow([double, approve]).call(2, human=lambda _: True)
    assert partial_result(raised.value).output == 4

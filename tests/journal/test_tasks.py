"""Tasks that make equal calls keep their own results, in whatever order a resume brings them."""

import asyncio
import contextvars
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import anyio
import pytest

from loopwright import Flow, Paused, as_agent, ask, current_call
from loopwright.core.journal import runs, task_log, task_order

pytestmark = pytest.mark.anyio
USERS = ["ann", "bob", "cyd"]
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    """These tasks poll for their turn, which a replay cannot tell from work."""
    monkeypatch.setattr(task_order, "_SHORT_PATIENCE", 0.01)
    monkeypatch.setattr(task_log, "_WORTH_NOTING", 60)


class Vouchers:
    """Serves users in a set `order`, each with an equal call."""

    def __init__(self):
        numbers = count(1)
        self.new_code = as_agent(lambda _: next(numbers), name="new_code", blocking=False)
        self.order = self.served = None

    def expect(self, *order):
        self.order, self.served = order, {}

    async def turn_of(self, user):
        while self.order[len(self.served) :][:1] != (user,):
            await anyio.sleep(0.001)

    async def serve(self, user):
        await self.turn_of(user)
        self.served[user] = (await self.new_code.call("voucher")).output


async def in_a_group(serve):
    async with anyio.create_task_group() as tasks:
        for user in USERS:
            tasks.start_soon(serve, user)


async def in_nested_groups(serve):
    async def through_a_group(user):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(serve, user)

    await in_a_group(through_a_group)


async def beside_their_starter(serve):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve, "ann")
        tasks.start_soon(serve, "bob")
        await serve("cyd")


async def gathered(serve):
    await asyncio.gather(*(asyncio.wait_for(serve(user), 60) for user in USERS))


@pytest.mark.parametrize("start", [in_a_group, in_nested_groups, beside_their_starter, gathered])
async def test_equal_first_calls_after_waits_keep_their_results(start, run, anyio_backend_name):
    if start is gathered and anyio_backend_name == "trio":
        pytest.skip("gather is asyncio's")
    vouchers = Vouchers()
    flow = as_agent(lambda _: start(vouchers.serve), name="all", blocking=False)
    for order in (["bob", "cyd", "ann"], USERS, ["cyd", "ann", "bob"]):
        vouchers.expect(*order)
        await flow.call(None, **run)
        assert vouchers.served == {"bob": 1, "cyd": 2, "ann": 3}


async def cut_off_after_bob(vouchers, flow, run):
    vouchers.expect("bob")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: flow.call(None, **run))
        while not vouchers.served:
            await anyio.sleep(0.001)
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("looks_up", [False, True])
async def test_a_task_that_had_not_called_yet_is_not_given_anothers_result(looks_up, run):
    vouchers, first_has_come = Vouchers(), anyio.Event()

    async def serve(user):
        if looks_up:
            await as_agent(str, blocking=False).call(user)
        if vouchers.order:
            await vouchers.serve(user)
            return
        if user == "bob":
            await first_has_come.wait()
            await anyio.sleep(0.02)
        first_has_come.set()
        vouchers.served[user] = (await vouchers.new_code.call("voucher")).output

    flow = as_agent(lambda _: in_a_group(serve), name="all", blocking=False)
    await cut_off_after_bob(vouchers, flow, run)
    vouchers.expect()
    await flow.call(None, **run)
    assert (vouchers.served["bob"], sorted(vouchers.served.values())) == (1, [1, 2, 3])


@pytest.mark.parametrize("stands_idle", [False, True])
async def test_the_jobs_of_a_pool_may_go_to_other_workers(stands_idle, steps, run, monkeypatch):
    monkeypatch.setattr(task_order, "PATIENCE", 0.02)
    work, jobs, done = steps("work"), deque(), []

    async def worker(is_slow):
        while jobs:
            done.append((await work.call(jobs.popleft())).output)
            while is_slow and jobs:
                await anyio.sleep(0.001)
        if stands_idle:
            await anyio.sleep_forever()

    @as_agent
    async def flow(items):
        jobs.extend(items)
        done.clear()
        async with anyio.create_task_group() as tasks:
            for number in range(2):
                tasks.start_soon(worker, number == slow)
            while len(done) < len(items):
                await anyio.sleep(0.001)
            tasks.cancel_scope.cancel()
        await ask("Send them?")
        return sorted(done)

    slow = 0
    with pytest.raises(Paused) as pause:
        await flow.call(list("abcde"), **run)
    slow = 1
    result = await flow.call(list("abcde"), answers={pause.value.questions[0].id: "yes"}, **run)
    assert (result.output, steps.runs) == ([f"{x} work" for x in "abcde"], Counter(work=5))


async def test_tasks_that_only_the_first_process_starts_shift_no_other(run):
    vouchers, connections = Vouchers(), []

    async def connect():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.lowlevel.checkpoint)

    @as_agent
    async def flow(_):
        connections[:] = connections or [await connect()]
        await in_a_group(vouchers.serve)

    for _ in range(2):
        vouchers.expect(*USERS)
        await flow.call(None, **run)
        assert vouchers.served == {"ann": 1, "bob": 2, "cyd": 3}


async def test_the_branches_of_a_flow_keep_the_results_of_their_own_code(run):
    vouchers = Vouchers()

    class Serving(Flow):
        async def orchestrate(self, context, message):
            await context.parallel(USERS, lambda _, user: vouchers.serve(user))

    for order in (USERS[::-1], USERS):
        vouchers.expect(*order)
        await Serving().call(None, **run)
        assert vouchers.served == {"cyd": 1, "bob": 2, "ann": 3}


def in_threads(function, items):
    def flow(_):
        with ThreadPoolExecutor(len(items)) as pool:
            return list(pool.map(current_call().bind(function), items))

    return as_agent(flow)


async def test_threads_are_known_by_their_arguments(run):
    vouchers, turn = Vouchers(), threading.Condition()

    def serve(user):
        with turn:
            turn.wait_for(lambda: vouchers.order[len(vouchers.served)] == user, 30)
            vouchers.served[user] = vouchers.new_code.call_sync("voucher").output
            turn.notify_all()

    for order in (USERS[::-1], USERS):
        vouchers.expect(*order)
        await in_threads(serve, USERS).call(None, **run)
        assert vouchers.served == {"cyd": 1, "bob": 2, "ann": 3}


async def test_threads_that_nothing_tells_apart_keep_their_output(run):
    new_code = Vouchers().new_code
    flow = in_threads(lambda _: new_code.call_sync("voucher").output, [None] * 3)
    first, second = [(await flow.call(None, **run)).output for _ in range(2)]
    assert (sorted(first), second) == ([1, 2, 3], first)


@on_asyncio
async def test_so_do_tasks_whose_start_was_not_seen(run, anyio_backend):
    vouchers = Vouchers()

    @as_agent
    async def flow(_):
        works = map(vouchers.serve, USERS)
        tasks = [asyncio.create_task(work, context=contextvars.copy_context()) for work in works]
        await asyncio.gather(*tasks)
        return vouchers.served

    for order in (USERS, USERS[::-1]):
        vouchers.expect(*order)
        assert (await flow.call(None, **run)).output == {"ann": 1, "bob": 2, "cyd": 3}


@on_asyncio
@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="new in Python 3.12")
@pytest.mark.parametrize("start", [in_a_group, gathered])
async def test_an_eager_task_factory_makes_no_difference(start, run, anyio_backend):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    try:
        await test_equal_first_calls_after_waits_keep_their_results(start, run, "asyncio")
    finally:
        asyncio.get_running_loop().set_task_factory(None)


@on_asyncio
async def test_the_applications_task_factory_is_used_and_put_back(run, anyio_backend):
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    loop.set_task_factory(factory)
    try:
        await as_agent(lambda _: asyncio.gather(asyncio.sleep(0)), blocking=False).call(0, **run)
        assert ("sleep" in made, loop.get_task_factory()) == (True, factory)
    finally:
        loop.set_task_factory(None)


@on_asyncio
async def test_a_factory_that_wraps_ours_in_one_run_changes_no_later_run(run, anyio_backend):
    loop = asyncio.get_running_loop()
    vouchers = Vouchers()
    flow = as_agent(lambda _: in_a_group(vouchers.serve), name="all", blocking=False)

    async def start_tracing(_):
        found = loop.get_task_factory()
        loop.set_task_factory(lambda *given, **options: found(*given, **options))

    try:
        await as_agent(start_tracing).call(None, store=run["store"])
        vouchers.expect(*USERS)
        await flow.call(None, **run)
    finally:
        loop.set_task_factory(None)
    vouchers.expect(*USERS[::-1])
    await flow.call(None, **run)
    assert vouchers.served == {"ann": 1, "bob": 2, "cyd": 3}


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_trio_keeps_no_instrument_of_ours(run, anyio_backend):
    import trio

    await as_agent(str).call(0, **run)
    with pytest.raises(KeyError):
        trio.lowlevel.remove_instrument(runs._TASKS)


async def test_tasks_that_each_keep_to_one_user_may_repeat_a_call(run):
    new_code = Vouchers().new_code
    served = []

    async def serve(user):
        served[-1][user] = [(await new_code.call("v", context=user)).output for _ in range(2)]

    for _ in range(2):
        served.append({})
        await as_agent(lambda _: in_a_group(serve), name="all", blocking=False).call(None, **run)
    assert served[0] == served[1]


async def test_tasks_keep_their_results_when_their_starter_is_renamed(run):
    vouchers = Vouchers()

    async def renamed(serve):
        async with anyio.create_task_group() as tasks:
            for user in USERS:
                tasks.start_soon(serve, user)

    for start, order in (in_a_group, USERS), (renamed, USERS[::-1]):
        vouchers.expect(*order)
        work = partial(start, vouchers.serve)
        await as_agent(lambda _, work=work: work(), name="all", blocking=False).call(None, **run)
        assert vouchers.served == {"ann": 1, "bob": 2, "cyd": 3}

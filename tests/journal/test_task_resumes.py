"""Right programs resume, though a request id, the order of their jobs or a deploy differs."""

from contextlib import nullcontext
from contextvars import ContextVar
from itertools import count

import anyio
import pytest

from loopwright import Paused, ReplayError, Retry, as_agent, ask, current_call
from loopwright.core.journal import task_order

pytestmark = pytest.mark.anyio
ITEMS = ContextVar("items")  # as from a set: no part of the code, and in any order


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(task_order, "_SHORT_PATIENCE", 0.02)


async def each(serve, items):
    async with anyio.create_task_group() as tasks:
        for item in items:
            tasks.start_soon(serve, item)


async def pause(flow, run):
    with pytest.raises(Paused):
        await flow.call(None, **run)


@as_agent
async def whoami(_):
    return current_call().context


@pytest.mark.parametrize("are_equal", [False, True])
async def test_a_request_id_in_the_context_stops_no_resume(are_equal, steps, run):
    work, requests = steps("work"), count()

    @as_agent
    async def flow(_):
        context = f"request {next(requests)}"
        limit = anyio.Semaphore(2)

        async def serve(item):
            async with limit:
                await work.call("sample" if are_equal else item, context=context)

        await each(serve, "abcd")
        await ask("Go on?")
        await each(serve, "ef")

    await pause(flow, run)
    for _ in range(2):  # the second has the children of two processes
        await flow.call(None, human=str, **run)
    assert steps.runs["work"] == 6


@pytest.mark.parametrize("lock", [nullcontext, anyio.Lock])
async def test_a_user_beside_it_still_tells_equal_calls_apart(lock, run):
    served = []

    @as_agent
    async def flow(_):
        request, turn = len(served), lock()

        async def serve(user):
            async with turn:
                result = await whoami.call("hi", context={"user": user, "request": request})
            served.append((user, result.output["user"], result.output["request"]))

        await each(serve, ITEMS.get())

    for users in (["ann", "bob"], ["bob", "ann"]):
        ITEMS.set(users)
        await flow.call(None, **run)
    assert sorted(served) == [("ann", "ann", 0)] * 2 + [("bob", "bob", 0)] * 2


@pytest.mark.parametrize("bob_has", ["her task", "the lock"])
async def test_bob_is_not_given_anns_result_for_coming_first(bob_has, run):
    served = {}

    def flow(users, first):
        lock = anyio.Lock() if bob_has == "the lock" else nullcontext()
        has_come = anyio.Event()

        async def serve(user):
            if user != first:
                await has_come.wait()
                await anyio.sleep(0.005)
            async with lock:
                has_come.set()
                served[user] = (await whoami.call("hi", context=user)).output
            await ask("Go on?")

        return as_agent(lambda _: each(serve, users), name="all", blocking=False)

    await pause(flow(["ann"], "ann"), run)
    users = ["bob", "ann"] if bob_has == "her task" else ["ann", "bob"]
    await flow(users, "bob").call(None, human=str, **run)
    assert served == {"ann": "ann", "bob": "bob"}


async def test_a_connection_is_no_task_so_a_context_counts_for_nothing(steps, run):
    poll, times = steps("poll"), count()

    @as_agent
    async def flow(port):
        for _ in range(2):
            await (await anyio.connect_tcp("127.0.0.1", port)).aclose()
            await poll.call("ready?", context=next(times))

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        for _ in range(2):
            await flow.call(listener.extra(anyio.abc.SocketAttribute.local_port), **run)
    assert steps.runs["poll"] == 2


def jobs_flow(work, kind, greeting="Hello"):
    """Return a flow that does its jobs in the order of `ITEMS`, and pauses at one of them."""

    async def job(item):
        await work.call(f"{greeting} {item}")
        if item == "b":
            await ask("Go on?")

    async def pool(_):
        jobs = iter(ITEMS.get())

        async def worker(_):
            for item in jobs:
                await job(item)

        await each(worker, [1])

    async def locked(_):
        lock = anyio.Lock()

        async def serve(item):
            async with lock:
                await job(item)

        async with anyio.create_task_group() as tasks:
            for item in ITEMS.get():
                tasks.start_soon(serve, item)
                await anyio.lowlevel.checkpoint()
                await anyio.lowlevel.checkpoint()  # or trio might give the lock to the next

    return as_agent(pool if kind == "pool" else locked)


@pytest.mark.parametrize("kind", ["pool", "lock"])
async def test_jobs_may_come_in_another_order_but_not_with_other_messages(
    kind, steps, run, monkeypatch
):
    work = steps("work")
    ITEMS.set("abcd")
    await pause(jobs_flow(work, kind), run)
    with monkeypatch.context() as patch, pytest.raises(ReplayError, match="no longer calls 'work'"):
        patch.setattr(task_order, "PATIENCE", 0.02)
        await jobs_flow(work, kind, "Hi").call(None, **run)
    assert steps.runs["work"] == 2
    ITEMS.set("dcba")
    await jobs_flow(work, kind).call(None, human=str, **run)
    assert steps.runs["work"] == 4


@pytest.mark.parametrize("kind", ["pool", "lock"])
@pytest.mark.parametrize("wrap", [as_agent, Retry])
async def test_an_at_most_once_job_is_refused_before_it_runs_with_another_message(
    kind, wrap, run, monkeypatch
):
    paid = []
    flow = jobs_flow(wrap(as_agent(paid.append, name="pay", at_most_once=True)), kind)
    ITEMS.set(["a at 9:00", "b"])
    await pause(flow, run)
    ITEMS.set(["a at 9:05", "b"])
    monkeypatch.setattr(task_order, "PATIENCE", 0.02)
    with pytest.raises(ReplayError, match="no longer calls"):
        await flow.call(None, **run)
    assert paid == ["Hello a at 9:00", "Hello b"]


async def test_a_deploy_may_add_a_child_between_two(steps, run):
    def flow(*names):
        async def serve(item):
            for name in names:
                await steps(name).call(item)
            await ask(f"Is {item} done?")

        return as_agent(lambda _: each(serve, "ab"), name="all", blocking=False)

    await pause(flow("draft", "send"), run)
    await flow("draft", "check", "send").call(None, human=str, **run)
    assert steps.runs == {"draft": 2, "check": 2, "send": 2}


async def test_a_sample_that_has_changed_hands_stays_in_the_new_ones(run):
    numbers, samples = count(1), []
    sample = as_agent(lambda _: next(numbers), name="sample", blocking=False)

    def flow(takers):
        async def take(task):
            if task in takers:
                await anyio.sleep(takers.index(task) / 100)
                samples[-1][task] = (await sample.call("q")).output

        async def vote(_):
            samples.append({})
            await each(take, "abc")
            raise ConnectionError

        return as_agent(vote)

    for takers in ("a", "bc", "cb"):
        with pytest.raises(ConnectionError):
            await flow(takers).call(None, **run)
    assert samples == [{"a": 1}, {"b": 1, "c": 2}, {"b": 1, "c": 2}]


async def test_a_new_job_that_holds_the_lock_takes_nothing_of_a_recorded_one(steps, run):
    numbers, sent = count(1), []
    new_code = as_agent(lambda _: next(numbers), name="new_code", blocking=False)
    send = as_agent(sent.append, name="send", blocking=False)

    def flow(users):
        lock, is_locked = anyio.Lock(), anyio.Event()

        async def serve(user):
            if user != users[-1]:
                await is_locked.wait()
            async with lock:
                is_locked.set()
                await steps("look_up").call(user)
                await send.call([user, (await new_code.call("voucher")).output])
            await ask(f"Is {user} content?")

        return as_agent(lambda _: each(serve, users), name="all", blocking=False)

    await pause(flow(["ann"]), run)
    await flow(["ann", "bob"]).call(None, human=str, **run)
    assert sent == [["ann", 1], ["bob", 2]]

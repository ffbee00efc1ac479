"""A request id or another order of jobs loses no run, and a changed message repeats nothing."""

from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count

import anyio
import pytest

from loopwright import RUN_AGAIN, Paused, ReplayError, as_agent, ask, current_call, supervise
from loopwright.core.journal import task_order

pytestmark = pytest.mark.anyio
ITEMS = ContextVar("items")  # as from a set: no part of the code, and in any order


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(task_order, "_SHORT_PATIENCE", 0.02)
    monkeypatch.setattr(task_order, "PATIENCE", 0.1)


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


async def read_all(events):
    return [event async for event in events]


def calling_by(way, work, request):
    """Return a flow that calls `work` in this way with what `request` gives, and then asks."""

    def call_sync(_=None):
        message, context = request()
        work.call_sync(message, context=context)

    def from_its_thread(_):
        call_sync()
        as_agent(ask).call_sync("Go on?")

    async def flow(_):
        if way == "bind":
            await anyio.to_thread.run_sync(current_call().bind(call_sync))
        else:
            message, context = request()
            for _ in range(1):  # so that this code might be a pool's worker
                async with getattr(work, way)(message, context=context) as started:
                    await (started.result() if way == "start" else read_all(started))
        await ask("Go on?")

    return as_agent(from_its_thread if way == "call_sync" else flow)


@pytest.mark.parametrize("way", ["call_sync", "bind", "start", "stream"])
async def test_every_way_of_calling_takes_a_request_id_and_refuses_the_time(way, steps, run):
    work, times = steps("work"), count()
    timed = calling_by(way, work, lambda: (f"It is {next(times)}", None))
    await pause(timed, run)
    with pytest.raises(ReplayError):
        await timed.call(None, human=str, **run)
    assert steps.runs["work"] == 1

    flow = calling_by(way, work, lambda: ("It is 0", f"request {next(times)}"))
    await pause(flow, run | {"run_id": "other"})
    await flow.call(None, human=str, **run | {"run_id": "other"})
    assert steps.runs["work"] == 2


def jobs_flow(work, kind, message="Hello {}".format):
    """Return a flow that does its jobs in the order of `ITEMS`, and pauses at "b"."""

    async def job(item):
        await work.call(message(item))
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


async def test_jobs_behind_a_lock_may_come_in_another_order(steps, run):
    flow = jobs_flow(steps("work"), "lock")
    ITEMS.set("abcd")
    await pause(flow, run)
    ITEMS.set("dcba")
    await flow.call(None, human=str, **run)
    assert steps.runs["work"] == 4


@pytest.mark.parametrize("kind", ["pool", "lock"])
@pytest.mark.parametrize("at_most_once", [False, True])
async def test_a_job_with_the_time_in_its_message_is_not_done_again(kind, at_most_once, run):
    paid = []
    flow = jobs_flow(as_agent(paid.append, name="pay", at_most_once=at_most_once), kind)
    ITEMS.set(["a at 9:00", "b"])
    await pause(flow, run)
    ITEMS.set(["a at 9:05", "b"])
    with pytest.raises(ReplayError, match="no longer calls 'pay'.*the time and random values"):
        await flow.call(None, **run)
    assert paid == ["Hello a at 9:00", "Hello b"]


async def test_a_task_with_its_old_arguments_cannot_pass_for_a_new_job(steps, run, store):
    times = count()
    flow = jobs_flow(steps("work"), "lock", lambda item: f"{item} at {next(times)}")
    ITEMS.set("abcd")
    await pause(flow, run)
    with pytest.raises(ReplayError, match="no longer calls 'work'") as refusal:
        await flow.call(None, **run)
    assert "RUN_AGAIN" not in str(refusal.value)
    assert ([each.kind for each in await store.questions()], steps.runs["work"]) == (
        ["question"],
        2,
    )


@pytest.mark.parametrize("looks_up", [False, True])
async def test_jobs_with_equal_calls_resume_in_another_order(looks_up, steps, run):
    numbers, sent = count(1), []
    new_code = as_agent(lambda _: next(numbers), name="new_code", blocking=False)
    send = as_agent(sent.append, name="send", blocking=False)

    @as_agent
    async def flow(_):
        lock = anyio.Lock()

        async def serve(item):
            async with lock:
                if looks_up:
                    await steps("look_up").call(item)
                code = (await new_code.call("voucher")).output
                await send.call([item, code])
                if code == 2:
                    await ask("Go on?")

        await each(serve, ITEMS.get())

    ITEMS.set("abcd")
    await pause(flow, run)
    ITEMS.set("dbca")
    await flow.call(None, human=str, **run)
    items, codes = zip(*sent, strict=True)
    assert (sorted(items), codes) == (list("abcd"), (1, 2, 3, 4))


async def refused_for_its_order(flow, run):
    """Return the question that a resume with its jobs in another order has left."""
    ITEMS.set("abcd")
    await pause(flow, run)
    ITEMS.set("dcba")
    with pytest.raises(ReplayError, match="another order.*RUN_AGAIN") as refusal:
        await flow.call(None, **run)
    [question] = [each for each in await run["store"].questions() if each.kind != "question"]
    assert question.id in str(refusal.value)
    return question


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_pool_in_another_order_goes_on_once_a_person_says_so(is_nested, steps, run, store):
    flow = pool = jobs_flow(steps("work"), "pool")
    if is_nested:
        flow = as_agent(lambda _: pool.call(None, run_id="in"), name="outer", blocking=False)
    question = await refused_for_its_order(flow, run)
    with pytest.raises(ReplayError):
        await flow.call(None, answers={question.id: "yes"}, **run)
    assert steps.runs["work"] == 2
    await flow.call(None, answers={question.id: RUN_AGAIN}, human=str, **run)
    assert (steps.runs["work"], await store.questions()) == (4, [])


async def test_a_supervisor_takes_that_answer_from_the_store(steps, run, store):
    flow = jobs_flow(steps("work"), "pool")
    question = await refused_for_its_order(flow, run)
    await store.answer(run["run_id"], {question.id: RUN_AGAIN})
    await supervise([flow], store=store, once=True)
    assert [each.text for each in await store.questions()] == ["Go on?"]
    assert steps.runs["work"] == 4


async def test_that_answer_does_not_let_a_later_resume_repeat_anything(steps, run):
    flow = jobs_flow(steps("work"), "pool")
    question = await refused_for_its_order(flow, run)
    with pytest.raises(Paused):
        await flow.call(None, answers={question.id: RUN_AGAIN}, **run)
    ITEMS.set("DCBA")
    with pytest.raises(ReplayError, match="RUN_AGAIN"):
        await flow.call(None, **run)
    assert steps.runs["work"] == 4


def overtaken_pool(serve, first):
    """Return two workers with a lock, which the one that has the job `first` gets first."""

    async def pool(_):
        jobs, lock, is_locked = iter(ITEMS.get()), anyio.Lock(), anyio.Event()

        async def worker(_):
            for item in jobs:
                if item != first:
                    await is_locked.wait()
                async with lock:
                    is_locked.set()
                    await serve(item)
                    await ask("Go on?")

        async with anyio.create_task_group() as tasks:
            for number in range(2):
                tasks.start_soon(worker, number)
                await anyio.sleep(0.001)  # so that the first worker has the first job

    return as_agent(pool)


async def test_a_worker_that_had_no_job_before_does_not_repeat_anothers(steps, run):
    ITEMS.set(["a at 9:00"])
    await pause(overtaken_pool(steps("work").call, "a at 9:00"), run)
    ITEMS.set(["b", "a at 9:05"])
    with pytest.raises(ReplayError, match="no longer calls 'work'"):
        await overtaken_pool(steps("work").call, "a at 9:05").call(None, **run)
    assert steps.runs["work"] == 1


async def test_a_named_worker_does_not_repeat_a_job_that_another_had(steps, run):
    work, times = steps("work"), count()

    def pool(is_resume):
        jobs, lock, has_first, has_last = (
            ["c", "b", "a"],
            anyio.Lock(),
            anyio.Event(),
            anyio.Event(),
        )

        async def serve(job):
            if job == "b":
                await (has_last if is_resume else has_first).wait()
            async with lock:
                if job == "c":
                    has_last.set()
                await work.call(f"c at {next(times)}" if job == "c" else job)
            if job == "a":
                has_first.set()
                await (anyio.wait_all_tasks_blocked() if is_resume else has_last.wait())

        async def worker(name):
            if name == "west":
                await has_first.wait()
            while jobs:
                await serve(jobs.pop())

        async def flow(_):
            await each(worker, ["east", "west"])
            await ask("Go on?")

        return as_agent(flow)

    await pause(pool(is_resume=False), run)
    with pytest.raises(ReplayError):
        await pool(is_resume=True).call(None, human=str, **run)
    assert steps.runs["work"] == 3


async def test_bob_is_not_given_anns_result_for_having_her_worker(run):
    served = {}

    async def serve(user):
        served[user] = (await whoami.call("hi", context=user)).output

    ITEMS.set(["ann"])
    await pause(overtaken_pool(serve, "ann"), run)
    ITEMS.set(["bob", "ann"])
    flow = overtaken_pool(serve, "bob")
    with pytest.raises(ReplayError, match="RUN_AGAIN"):
        await flow.call(None, **run)
    assert served == {"ann": "ann"}
    [question] = [each for each in await run["store"].questions() if each.kind != "question"]
    await flow.call(None, answers={question.id: RUN_AGAIN}, human=str, **run)
    assert served == {"ann": "ann", "bob": "bob"}


async def test_a_child_that_a_deploy_has_renamed_is_not_run_again(steps, run):
    def flow(*names):
        async def serve(item):
            for name in names:
                await steps(name).call(item)
            await ask(f"Is {item} done?")

        return as_agent(lambda _: each(serve, "ab"), name="all", blocking=False)

    await pause(flow("draft", "send"), run)
    with pytest.raises(ReplayError, match="no longer calls 'send'"):
        await flow("draft", "mail").call(None, **run)
    assert steps.runs == {"draft": 2, "send": 2}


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


async def test_a_task_may_be_given_objects_that_only_look_like_records(steps, run):
    class Form:
        model_fields = None

    @dataclass
    class Lazy:
        rows: list = field(init=False)

        def __getattr__(self, name):
            raise RuntimeError("This would read from a server.")

    async def serve(_):
        await steps("work").call("x")

    async def serve_all(_):
        await each(serve, [Form(), Lazy()])

    await as_agent(serve_all).call(None, **run)
    assert steps.runs["work"] == 2


async def test_a_known_task_does_not_repeat_its_clean_up(steps, run):
    async def serve(item):
        try:
            await steps("open").call(item)
            await ask(f"Is {item} done?")
        finally:
            with anyio.CancelScope(shield=True):
                await steps("close").call(item)

    flow = as_agent(lambda _: each(serve, "ab"), name="all", blocking=False)
    await pause(flow, run)
    closed = steps.runs["close"]
    await flow.call(None, human=str, **run)
    assert (closed, steps.runs["close"]) == (2, 2)

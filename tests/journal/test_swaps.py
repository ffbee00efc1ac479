"""However timing deals the jobs, a resume gives each user what they had, or does nothing new."""

import asyncio
import random
import time
from collections import Counter, deque
from contextlib import nullcontext, suppress
from itertools import count
from types import SimpleNamespace

import anyio
import pytest

from loopwright import (
    Flow,
    Memory,
    Message,
    Paused,
    ReplayError,
    StoreError,
    UnknownRunError,
    as_agent,
    ask,
    current_call,
)
from loopwright.core.journal import task_order
from tests.support.journals import Dying, contents
from tests.support.seeds import share

pytestmark = pytest.mark.anyio
USERS = ["ann", "bob", "cyd", "dee", "eve"]


class Program:
    """Gives each user a code, by equal calls from tasks that are started in one of several ways."""

    def __init__(self, seed, backend):
        chance = self.chance = random.Random(seed)
        ways = [self.group, self.pool, self.idle_pool, self.as_they_finish]
        ways += [self.gather, self.as_completed] if backend == "asyncio" else []
        self.start = chance.choice(ways)
        self.looks_up, self.has_context, self.dawdles = (chance.random() < 0.4 for _ in range(3))
        self.sends = chance.random() < 0.8
        self.limits = chance.choice([None, None, None, "job", "send"])
        self.asks = chance.choice([None, None, "all", chance.choice(USERS)])
        self.effects = set()  # their idempotency keys
        self.sent = set()
        numbers = count(1)
        self.look_up = self.step("look_up", str)
        self.new_code = self.step("new_code", lambda _: f"{current_call().context} {next(numbers)}")
        self.send = self.step("send", lambda pair: self.sent.add(tuple(pair)))
        self.flow = as_agent(self.serve_all)

    def step(self, name, work):
        async def step(message):
            self.effects.add(current_call().key)
            output = work(message)
            await anyio.sleep(self.chance.random() / 500)
            return output

        return as_agent(step, name=name)

    async def dawdle(self):
        if self.dawdles:  # which no journal sees
            await anyio.sleep(self.chance.random() / 500)

    async def serve_all(self, _):
        codes = {}
        limit = anyio.Semaphore(2)

        async def serve(user):
            await self.dawdle()
            async with limit if self.limits == "job" else nullcontext():
                if self.looks_up:
                    await self.look_up.call(user)
                context = user if self.has_context else None
                codes[user] = (await self.new_code.call("voucher", context=context)).output
                await self.dawdle()
                if self.asks == user:
                    await ask(f"Send {codes[user]} to {user}?")
                if self.sends:
                    async with limit if self.limits == "send" else nullcontext():
                        await self.send.call([user, codes[user]])

        await self.start(serve)
        if self.asks == "all":
            await ask("Is that all?")
        return codes

    async def arrive(self, user):
        await self.dawdle()
        return (await self.look_up.call([user])).output and user

    async def group(self, serve, items=USERS):
        async with anyio.create_task_group() as tasks:
            for item in items:
                tasks.start_soon(serve, item)

    async def pool(self, serve):
        jobs = deque(USERS)

        async def work(_):
            while jobs:
                await serve(jobs.popleft())

        await self.group(work, range(2))

    async def idle_pool(self, serve):
        put, jobs = anyio.create_memory_object_stream(0)

        async def work():
            async for user in jobs:
                await serve(user)

        with jobs:
            async with anyio.create_task_group() as tasks, put:
                for _ in range(3):
                    tasks.start_soon(work)
                for user in USERS:
                    await put.send(user)

    async def as_they_finish(self, serve):
        async def start(user):
            await put.send(await self.arrive(user))

        put, arrivals = anyio.create_memory_object_stream(len(USERS))
        with put, arrivals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.group, start)
                for _ in USERS:
                    tasks.start_soon(serve, await arrivals.receive())

    async def gather(self, serve):
        await joined([asyncio.create_task(serve(user)) for user in USERS])

    async def as_completed(self, serve):
        tasks = [asyncio.create_task(self.arrive(user)) for user in USERS]
        try:
            for arrival in asyncio.as_completed(tasks[:]):
                tasks.append(asyncio.create_task(serve(await arrival)))
        finally:
            await joined(tasks)


async def joined(tasks):
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def children_of(store, run_id):
    """Count the children that have begun, though a kill may have come before their effects."""
    with suppress(UnknownRunError):
        return sum(row.key.endswith("#task") for row in await store.read(run_id, limit=1000))


async def live(program, store, run_id, tries=1):
    """Kill a run at random points, answer its questions, replay it, and say how that went."""
    outputs, answers, refusals = [], {}, 0
    stores = [Dying(store, program.chance.randrange(2, 14)) for _ in range(2)]
    while len(outputs) < 2 and refusals < tries:
        effects = set(program.effects)
        begun = await children_of(store, run_id)
        options = {"store": stores.pop() if stores else store, "run_id": run_id, "answers": answers}
        try:
            outputs.append((await program.flow.call(None, **options)).output)
        except Paused as pause:
            answers = {question.id: "yes" for question in pause.questions}
        except StoreError as error:
            if "has died" not in str(error):
                return "refused in the first run"
        except ReplayError:
            refusals += 1
            if program.effects != effects and await children_of(store, run_id) != begun:
                return "refused after a new effect"
    pairs = program.sent.union(*(output.items() for output in outputs))
    is_one_each = len(pairs) == len(dict(pairs)) == len({code for _, code in pairs})
    is_their_own = not program.has_context or all(code.startswith(user) for user, code in pairs)
    if not (is_one_each and is_their_own):
        return "swapped"
    return "right" if len(outputs) == 2 else "refused"


async def test_a_resume_swaps_nothing(store, anyio_backend_name, monkeypatch):
    monkeypatch.setattr(task_order, "PATIENCE", 0.1)
    monkeypatch.setattr(task_order, "_SHORT_PATIENCE", 0.05)
    endings = Counter()
    for seed in share(range(24), anyio_backend_name):
        program = Program(seed, anyio_backend_name)
        ending = await live(program, store, f"run-{seed}")
        endings[ending] += 1
        # A call that holds the semaphore goes ahead, so long as no result can have been swapped.
        is_excused = program.limits == "job" and ending == "refused after a new effect"
        assert ending in ("right", "refused") or is_excused, seed
        assert ending == "right" or not program.has_context, seed  # no call is like another
    assert endings["right"] >= 6  # of 12


class Desk:
    """Starts a task for each of its `users`, in an order that each run may have otherwise.

    No journal sees whose each task is, unless it `names_users` in their arguments.
    """

    names_users = False

    def __init__(self):
        numbers = count(1)
        self.users = USERS[:3]
        self.sent = []
        self.new_code = as_agent(lambda _: next(numbers), name="new_code", blocking=False)
        self.send = as_agent(self.sent.append, name="send", blocking=False)

    async def code(self, **options):
        return (await self.new_code.call("voucher", **options)).output

    def has_sent_one_each(self):
        users, codes = zip(*self.sent, strict=True)
        return (sorted(users), sorted(codes)) == (USERS[:3], [1, 2, 3])

    async def each(self, serve):
        served = {}

        async def note(user):
            user = getattr(user, "name", user)
            served[user] = await serve(user)

        async with anyio.create_task_group() as tasks:
            for user in self.users:
                tasks.start_soon(note, user if self.names_users else SimpleNamespace(name=user))
        return served

    def flow(self, serve, finish=lambda served: served):
        async def serve_all(_):
            return finish(await self.each(serve))

        return as_agent(serve_all)


async def steps_in(store):
    return [body for body in (await contents(store)).splitlines() if '"state"' in body]


@pytest.mark.parametrize("is_asked", [False, True])
async def test_a_swap_is_refused_before_any_effect_and_the_run_stays(is_asked, run, store):
    desk = Desk()

    async def serve(user):
        code = await desk.code()
        if is_asked:
            await ask(f"Send {code} to {user}?")
        await desk.send.call([user, code])
        await ask(f"Is {user} content?")

    with pytest.raises(Paused):
        await desk.flow(serve).call(None, **run)
    before = await steps_in(store), desk.sent[:]
    desk.users.reverse()
    with pytest.raises(ReplayError, match="may have swapped the results of equal calls"):
        await desk.flow(serve).call(None, **run)
    assert (await steps_in(store), desk.sent) == before
    desk.users.reverse()
    await desk.flow(serve).call(None, human=str, **run)
    assert desk.has_sent_one_each()


async def test_tasks_that_start_in_another_order_are_known_by_their_arguments(run):
    desk = Desk()
    desk.names_users = True

    async def serve(user):
        code = await desk.code()
        await desk.send.call([user, code])
        await ask(f"Is {user} content with {code}?")

    with pytest.raises(Paused):
        await desk.flow(serve).call(None, **run)
    desk.users = USERS[1:3] + USERS[:1]
    await desk.flow(serve).call(None, human=str, **run)
    assert desk.has_sent_one_each()


async def test_a_changed_message_in_a_task_is_refused_before_it_is_sent(run):
    desk = Desk()

    def flow(greeting):
        async def serve(user):
            await desk.send.call(f"{greeting} {user}")
            await ask(f"Is {user} content?")

        return desk.flow(serve)

    with pytest.raises(Paused):
        await flow("Hello").call(None, **run)
    with pytest.raises(ReplayError, match="no longer calls 'send'"):
        await flow("Hi").call(None, **run)
    assert len(desk.sent) == 3


async def test_a_fix_may_change_the_step_that_failed_after_equal_calls(steps, run):
    desk = Desk()

    def flow(greeting):
        async def serve(user):
            code = await desk.code()
            try:
                return (await steps("greet").call(f"{greeting} {code}")).output
            except ConnectionError:
                with anyio.CancelScope(shield=True):
                    await desk.send.call("sorry")
                raise

        return desk.flow(serve)

    steps.down.add("greet")
    with pytest.raises(ExceptionGroup):
        await flow("Helo").call(None, **run)
    steps.down.clear()
    greetings = (await flow("Hello").call(None, **run)).output.values()
    assert sorted(greetings) == [f"Hello {code} greet" for code in (1, 2, 3)]


async def test_a_new_call_may_hold_the_lock_that_recorded_ones_need(run):
    desk = Desk()
    lock = anyio.Lock()

    async def serve(user):
        if user != first:
            await is_locked.wait()
        async with lock:
            is_locked.set()
            await desk.send.call(user)
        code = await desk.code()
        await ask(f"Is {user} content?")
        return code

    desk.users, first, is_locked = USERS[:2], "ann", anyio.Event()
    with pytest.raises(Paused):
        await desk.flow(serve).call(None, **run)
    desk.users, first, is_locked = USERS[:3], "cyd", anyio.Event()
    served = (await desk.flow(serve).call(None, human=str, **run)).output
    assert (desk.sent, sorted(served.values()), served["cyd"]) == (USERS[:3], [1, 2, 3], 3)


async def test_a_new_call_waits_for_as_long_as_a_task_slept_before(run, monkeypatch):
    monkeypatch.setattr(task_order, "PATIENCE", 0.05)
    monkeypatch.setattr(task_order, "_SHORT_PATIENCE", 0.01)
    desk = Desk()

    async def serve(user):
        code = await desk.code()
        if user == "bob":
            await anyio.sleep(0.15)
            await desk.send.call([user, code])
            await ask("Is that all?")
        elif is_resumed:
            await desk.send.call([user, code])

    is_resumed = False
    with pytest.raises(Paused):
        await desk.flow(serve).call(None, **run)
    is_resumed = True
    await desk.flow(serve).call(None, human=str, **run)
    assert desk.has_sent_one_each()


class Report:
    def __init__(self, served):
        self.served = served
        self.at = time.time()


async def test_a_finished_function_keeps_its_output(run):
    desk = Desk()
    flow = desk.flow(lambda _: desk.code(), lambda served: (served, time.time()))
    first = await flow.call(None, **run)
    desk.users.reverse()
    assert (await flow.call(None, **run)).output == first.output


async def test_so_does_a_flow(run):
    desk = Desk()

    class Serving(Flow):
        async def orchestrate(self, context, message):
            return await desk.each(lambda _: desk.code())

    first = await Serving().call(None, **run)
    desk.users.reverse()
    assert (await Serving().call(None, **run)).output == first.output


async def test_an_output_with_no_json_form_may_differ_only_in_its_times(run):
    desk = Desk()
    flow = desk.flow(lambda _: desk.code(), Report)
    first, second = [(await flow.call(None, **run)).output for _ in range(2)]
    assert first.served == second.served
    desk.users.reverse()
    with pytest.raises(ReplayError, match="returned another output"):
        await flow.call(None, **run)


async def test_an_iterator_is_returned_unused(run):
    desk = Desk()
    flow = desk.flow(lambda _: desk.code(), lambda served: [iter(served)])
    assert sorted((await flow.call(None, **run)).output[0]) == desk.users


@pytest.mark.parametrize("kind", ["context", "stored memory", "memory"])
async def test_calls_for_different_people_are_told_apart(kind, run, store):
    desk = Desk()
    served = []

    async def serve(user):
        options = {"context": {"user": user, "api_key": f"sk-{len(served)}"}}
        if kind == "stored memory":
            options = {"memory": store.memory(user)}
        elif kind == "memory":
            options = {"memory": Memory()}
            await options["memory"].extend("chat", [Message("user", f"I am {user}")])
        served.append((user, await desk.code(**options)))

    for _ in range(2):
        await desk.flow(serve).call(None, **run)
        desk.users.reverse()
    assert sorted(served[:3]) == sorted(served[3:])


async def test_contexts_that_look_alike_are_refused_in_the_first_run(run):
    desk = Desk()
    with pytest.raises(StoreError, match="contexts or memories that the journal cannot tell apart"):
        await desk.flow(lambda _: desk.code(context=object())).call(None, **run)

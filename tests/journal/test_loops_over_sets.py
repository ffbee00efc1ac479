"""Equal calls keep their own results when a loop has its items in another order, as from a set."""

import asyncio
from contextvars import ContextVar
from itertools import count, cycle
from uuid import uuid4
from weakref import WeakSet

import anyio
import pytest

from loopwright import CycleFlow, Paused, ReplayError, as_agent, ask, current_call
from loopwright.core.journal import task_order
from tests.support.one_loop import one_loop

pytestmark = pytest.mark.anyio
USERS = ContextVar("users")  # no part of the code, and in any order


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(task_order, "_SHORT_PATIENCE", 0.02)
    monkeypatch.setattr(task_order, "PATIENCE", 0.1)


class Desk:
    """Each user gets the same message. `told_by` says how its step knows whose it is."""

    def __init__(self, told_by, pauses_after=None):
        self.told_by = told_by
        self.pauses_after = pauses_after
        self.made = []
        self.got = {}
        self.requests = count()

    def request(self, user):
        @as_agent
        async def report(_):
            self.made.append(user)
            return (current_call().context or {"user": user})["user"]

        context = {"user": user, "request": next(self.requests)}
        return report, {"context": context} if self.told_by == "context" else {}

    async def serve(self, user, call=lambda work: work):
        report, options = self.request(user)
        self.got[user] = (await call(report.call("weekly", **options))).output
        if len(self.got) == self.pauses_after:
            await ask("Go on?")

    async def loop(self, _):
        for _, user in enumerate(USERS.get()):
            await self.serve(user)

    async def comprehension(self, _):
        return len([await self.serve(user) for user in USERS.get()])

    async def queue(self, _):
        waiting = USERS.get()[::-1]
        while waiting:
            user = waiting.pop()
            await self.serve(user)

    async def worker(self, _):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.queue, None)

    async def wait_for(self, _):
        for user in USERS.get():
            await self.serve(user, lambda work: asyncio.wait_for(work, 60))

    def thread(self, _):
        for user in USERS.get():
            report, options = self.request(user)
            self.got[user] = report.call_sync("weekly", **options).output
            if len(self.got) == self.pauses_after:
                as_agent(ask).call_sync("Go on?")

    async def run(self, shape, users, **options):
        USERS.set(users)
        self.got = {}
        await as_agent(getattr(self, shape)).call(None, **options)


@pytest.fixture(params=["loop", "comprehension", "queue", "worker", "wait_for", "thread"])
def shape(request, anyio_backend):
    return "loop" if (request.param, anyio_backend) == ("wait_for", "trio") else request.param


async def pause(desk, shape, users, run):
    with pytest.raises(Paused):
        await desk.run(shape, users, **run)


@pytest.mark.either_loop
async def test_each_item_has_its_own_result_again(shape, run):
    desk = Desk("closure", pauses_after=3)
    await pause(desk, shape, ["ann", "bob", "cat"], run)
    await desk.run(shape, ["cat", "ann", "bob", "dan"], human=str, **run)
    assert desk.got == {user: user for user in ("ann", "bob", "cat", "dan")}
    assert desk.made == ["ann", "bob", "cat", "dan"]


@pytest.mark.either_loop
async def test_one_who_comes_first_is_not_given_the_only_recorded_result(shape, run):
    desk = Desk("context", pauses_after=1)
    await pause(desk, shape, ["ann", "bob"], run)
    with pytest.raises(ReplayError, match="another item"):
        await desk.run(shape, ["bob", "ann"], human=str, **run)
    assert (desk.got, desk.made) == ({}, ["ann"])

    await desk.run(shape, ["ann", "bob"], human=str, **run)  # with other request ids
    assert (desk.got, desk.made) == ({"ann": "ann", "bob": "bob"}, ["ann", "bob"])


@pytest.mark.parametrize("shape", ["loop", "worker"])
async def test_a_run_is_refused_once_an_item_comes_whose_result_has_gone(shape, run):
    desk = Desk("closure", pauses_after=1)
    await pause(desk, shape, ["ann", "bob"], run)
    with pytest.raises(ReplayError, match="item"):
        await desk.run(shape, ["bob", "ann"], human=str, **run)
    assert desk.made == ["ann"]


async def test_an_item_of_a_set_is_never_given_anothers_result(run):
    desk = Desk("closure", pauses_after=1)

    @as_agent
    async def flow(_):
        users = set(USERS.get())
        for user in users:
            await desk.serve(user)

    USERS.set([0, 8])  # they share a slot, so the set has them in the order of their coming
    with pytest.raises(Paused):
        await flow.call(None, **run)
    USERS.set([8, 0])
    with pytest.raises(ReplayError, match="Sort a set"):
        await flow.call(None, human=str, **run)
    assert desk.got == {0: 0}


async def test_a_deploy_may_change_the_items_of_finished_calls(run):
    desk = Desk("closure", pauses_after=2)
    await pause(desk, "loop", ["old model", "other model"], run)
    await desk.run("loop", ["new model", "other model"], human=str, **run)
    assert desk.made == ["old model", "other model"]


class Job:
    def __init__(self, number, status="new"):
        self.number = number
        self.status = status


class LazyRow:
    def __getattr__(self, name):
        raise KeyError(name)


async def resumes(run, flow):
    """Pause after the flow's loop, and resume. Its steps must run only once."""
    made = []

    @as_agent
    async def step(message):
        made.append(message)
        if isinstance(job := current_call().context, Job):
            job.status = "paid"
        return len(made)

    @as_agent
    async def outer(_):
        await step.call(await flow(step))
        await ask("Go on?")

    with pytest.raises(Paused):
        await outer.call(None, **run)
    before = list(made)
    await outer.call(None, human=str, **run)
    return made == before


@one_loop
async def test_a_step_may_change_its_item(run):
    async def flow(step):
        for job in [Job(1), Job(2)]:
            await step.call("charge", context=job)
            await step.call("thank", context=job)

    assert await resumes(run, flow)


@one_loop
async def test_an_item_is_not_asked_for_attributes(run):
    async def flow(step):
        for _row in [LazyRow(), (1, LazyRow())]:
            await step.call("charge")

    assert await resumes(run, flow)


@one_loop
async def test_a_sorted_set_is_as_a_list(run):
    async def flow(step):
        users = {"ann", "bob"}
        for user, _file in [(each, uuid4()) for each in sorted(users) if each in users]:
            await step.call(user)

    assert await resumes(run, flow)


@one_loop
async def test_a_rotation_may_have_moved_on(run):
    servers = cycle("abcd")

    async def flow(step):
        outputs = []
        while len(outputs) < 3:
            _server = next(servers)
            outputs.append((await step.call("sample")).output)
        return outputs

    assert await resumes(run, flow)


@one_loop
async def test_a_context_variable_is_no_queue(run):
    async def flow(step):
        USERS.set(uuid4())
        outputs = []
        while len(outputs) < 2:
            request = USERS.get()
            outputs.append((await step.call(len(outputs), context=request)).output)
        return outputs

    assert await resumes(run, flow)


class Private:
    def __init__(self, tenant):
        self._tenant = tenant
        self.session = uuid4().hex

    def whose(self):
        return self._tenant


class Enclosed:
    def __init__(self, tenant):
        self.whose = lambda: tenant


@as_agent
async def whose(_):
    return current_call().context.whose()


async def over_clients(got):
    for client in map(Private, USERS.get()):
        got[client.whose()] = (await whose.call("report", context=client)).output


async def by_index(got):
    for number in range(2):
        client = Private(USERS.get()[number])
        got[client.whose()] = (await whose.call("report", context=client)).output


async def over_a_set(got):
    tenants = set(USERS.get())
    for client in [Enclosed(tenant) for tenant in tenants]:
        got[client.whose()] = (await whose.call("report", context=client)).output


@one_loop
@pytest.mark.parametrize("loop", [over_clients, by_index, over_a_set])
async def test_a_client_for_each_tenant_has_its_own_result_again(loop, run):
    got = {}

    @as_agent
    async def flow(_):
        await loop(got)
        await ask("Go on?")

    USERS.set([0, 8])
    with pytest.raises(Paused):
        await flow.call(None, **run)
    USERS.set([8, 0])
    await flow.call(None, human=str, **run)
    assert got == {0: 0, 8: 8}


async def test_streams_one_after_another_may_have_contexts_that_look_alike(run):
    async def flow(_):
        for tenant in "ab":
            async with whose.stream("report", context=Enclosed(tenant)) as started:
                assert (await started.result()).output == tenant

    await as_agent(flow).call(None, **run)


@one_loop
async def test_a_task_keeps_no_item_alive(run):
    alive = WeakSet()

    async def flow(step):
        for job in map(Job, range(5)):
            alive.add(job)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(step.call, job.number)
        assert len(alive) == 1

    assert await resumes(run, flow)


@one_loop
async def test_a_fork_knows_the_items_of_its_original(run):
    desk = Desk("context")
    USERS.set({"ann", "bob"})
    flow = CycleFlow([desk.loop, str], cycles=2)
    await flow.call(None, **run)
    await flow.fork(run["run_id"], store=run["store"], before="cycle 2", new_id="fork")
    assert sorted(desk.made) == ["ann"] * 3 + ["bob"] * 3

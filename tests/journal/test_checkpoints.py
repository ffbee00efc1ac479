"""A long loop saves its state, so that a resume skips its old cycles and ends as a replay would."""

import math
import time
from dataclasses import dataclass

import pytest

from loopwright import (
    BroadcastFlow,
    Budget,
    Citation,
    ConfigError,
    CycleFlow,
    Fallback,
    Flow,
    LLMAgent,
    MapFlow,
    Memory,
    Paused,
    ReplayError,
    Result,
    Retry,
    SequentialFlow,
    Usage,
    Verdict,
    as_agent,
    ask,
    current_cycle,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.core.journal.checkpoints import read_checkpoint
from loopwright.stores import read_run
from loopwright.testing import ScriptedModel
from tests.support.journals import Wrapped

pytestmark = pytest.mark.anyio
ON_BOTH_STORES = True


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setattr(loop_checkpoints, "CALLS", 5)
    monkeypatch.setattr(loop_checkpoints, "ROUNDS", 5)
    monkeypatch.setattr(loop_checkpoints, "SHARE", 1000)


@pytest.fixture
def short_history(monkeypatch):
    """Have a loop keep 10 cycles and not 100, so that it soon outgrows them."""
    for module in "agents.rounds", "agents.flow_loop", "journal.tree", "journal.stored":
        monkeypatch.setattr(f"loopwright.core.{module}.KEPT_CYCLES", 10)


async def count(n):
    return Result(n + 1, usage=Usage(requests=1))


def asking_at(*numbers):
    async def gate(message):
        if current_cycle().number in numbers:
            await ask("Go on?", returns=bool)
        return message

    return gate


async def through_pauses(flow, message, run, **options):
    answers = {}
    while True:
        try:
            return await flow.call(message, answers=answers, **run, **options)
        except Paused as paused:
            answers = {question.id: True for question in paused.questions}


async def pause(flow, message, run):
    with pytest.raises(Paused) as paused:
        await flow.call(message, **run)
    return {question.id: True for question in paused.value.questions}


async def prune(store):
    """Remove old cycles as `store.prune` does, which would also remove the runs that have ended."""
    await store._retention._prune_cycles(store, time.time())


def gist(result):
    cycles = [(each.number, each.draft, each.feedback, each.usage) for each in result.history]
    return result.output, result.usage, result.completed, result.stopped, result.score, cycles


class Counting(Wrapped):
    rows = 0

    async def read(self, run_id, **options):
        rows = await self.store.read(run_id, **options)
        self.rows += len(rows)
        return rows


@pytest.mark.parametrize(
    "nest",
    [
        lambda loop: loop,
        lambda loop: SequentialFlow([count, Retry(loop), count]),
        lambda loop: BroadcastFlow([loop, loop]),
        lambda loop: CycleFlow([loop], cycles=2),
    ],
    ids=["alone", "retried", "side by side", "nested"],
)
@pytest.mark.usefixtures("short_history")
async def test_a_resume_reads_little_and_gives_the_same_result(store, run, nest):
    flow = nest(CycleFlow([count, asking_at(13, 38)], cycles=40))
    plain = await flow.call(0, human=lambda _: True)
    assert gist(await through_pauses(flow, 0, run)) == gist(plain)

    await prune(store)
    assert gist(await flow.resume("run", store=store)) == gist(plain)
    assert len(await store.read("run")) < 60
    assert (await read_run("run", store=store)).result.usage == plain.usage


async def test_a_resume_does_not_read_old_cycles_that_are_still_there(store, run):
    flow = CycleFlow([count, asking_at(203)], cycles=205)
    answers = await pause(flow, 0, run)
    counting = Counting(store)
    assert (await flow.resume("run", store=counting, answers=answers)).output == 205
    assert counting.rows < 50
    assert len((await read_run("run", store=store)).result.drafts) == 205


@dataclass
class Draft:
    number: int
    tags: set[str]


@pytest.mark.parametrize("options", [{"returns": "best"}, {"revise": "best"}, {"patience": 18}])
@pytest.mark.usefixtures("short_history")
@pytest.mark.either_loop
async def test_the_rules_go_on_from_typed_drafts_and_an_early_best(run, options):
    async def write(_) -> Draft:
        return Draft(current_cycle().number, {"a"})

    async def judge(draft):
        await asking_at(19)(draft)
        return Verdict(False, f"not {draft.number}", score=-abs(draft.number - 3))

    flow = CycleFlow([write], observer=judge, cycles=22, **options)
    assert gist(await through_pauses(flow, "go", run)) == gist(
        await flow.call("go", human=lambda _: True)
    )
    assert (await read_checkpoint(run["store"], "run")).loops["r#loop"]["round"] >= 15


@pytest.mark.usefixtures("short_history")
async def test_a_best_draft_of_one_of_our_classes_comes_back_as_that_class(run):
    foreign = type("Foreign", (type,), {"__module__": property()})  # as psycopg has one

    async def cite(_) -> Citation:
        return Citation(f"page {current_cycle().number}")

    async def judge(draft):
        await asking_at(19)(draft)
        return Verdict(False, score=-current_cycle().number)

    flow = CycleFlow([cite], observer=judge, cycles=22, returns="best")
    assert (await through_pauses(flow, "go", run)).output == Citation("page 1")
    del foreign


@pytest.mark.parametrize("memory", ["none", "the call's", "its own"])
@pytest.mark.either_loop
async def test_conversations_go_on_as_they_were(store, memory):
    async def transcript(name, call):
        model = ScriptedModel(lambda request: f"reply {len(request.messages)}")
        kept = store.memory(name)
        agent = LLMAgent(name="a", model=model, memory=kept if memory == "its own" else None)
        flow = SequentialFlow([agent, CycleFlow([agent, asking_at(7, 19)], cycles=22), agent])
        await call(flow, {"memory": kept} if memory == "the call's" else {})
        said = [each.message for each in await kept.transcript()]
        return [list(each.messages) for each in model.requests], said

    run = {"store": store, "run_id": "run"}
    plain = await transcript("plain", lambda flow, more: flow.call("x", human=bool, **more))
    stored = await transcript("stored", lambda flow, more: through_pauses(flow, "x", run, **more))
    assert stored == plain
    assert await read_checkpoint(store, "run") is not None
    await prune(store)
    assert list((await read_run("run", store=store)).requests[-1].messages) == plain[0][-1]


@pytest.mark.parametrize("memory", ["none", "stored", "in process"])
@pytest.mark.either_loop
async def test_nameless_agents_and_own_memories_go_on_in_a_newly_built_flow(store, run, memory):
    async def heard(name, finish):
        models = [ScriptedModel(lambda request, n=n: f"{n}: {len(request.messages)}") for n in "ab"]
        kept = {"none": None, "stored": store.memory(name), "in process": Memory()}[memory]

        def build():
            first, second = LLMAgent(model=models[0]), LLMAgent(model=models[1], memory=kept)
            return CycleFlow([asking_at(8, 19), first, second], cycles=22)

        if kept is not None:
            await LLMAgent(model=models[1], memory=kept).call("earlier")
        await finish(build)
        said = [] if kept is None else [each.message for each in await kept.transcript()]
        return [[list(each.messages) for each in model.requests] for model in models], said

    async def in_three_lives(build):
        answers = await pause(build(), "x", run)
        assert (await store.prune(older_than=0)).entries > 0
        answers = await pause(build(), "x", run | {"answers": answers})
        assert (await store.prune(older_than=0)).entries > 0
        await build().call("x", answers=answers, **run)

    stored = await heard("stored", in_three_lives)
    assert stored == await heard("plain", lambda build: build().call("x", human=bool))


async def test_a_nameless_agent_never_inherits_the_conversation_of_one_in_a_function(run):
    early = LLMAgent(model=ScriptedModel(lambda _: "private"))
    late = LLMAgent(model=ScriptedModel(lambda request: f"heard {len(request.messages)}"))

    async def at_first(text):
        return await early.call(text) if current_cycle().number == 1 else text

    flow = SequentialFlow([CycleFlow([at_first, asking_at(12)], cycles=12), late])
    assert (await through_pauses(flow, "x", run)).output == "heard 1"


async def test_a_fork_of_a_pruned_loop_leaves_an_agents_own_memory_alone(store, run):
    model = ScriptedModel(lambda request: str(len(request.messages)))
    agent = LLMAgent(name="a", model=model, memory=store.memory("own"))
    flow = CycleFlow([asking_at(14), agent], cycles=15)
    await pause(flow, "x", run)
    await store.prune(older_than=0)
    said = await store.memory("own").transcript()
    result = await flow.fork("run", store=store, before="cycle 13", human=bool)
    assert (result.output, await store.memory("own").transcript()) == ("29", said)


async def test_hooks_messages_and_a_budget_carry_on(store, run):
    async def note(n):
        await as_agent(abs).call(n % 3)

    flow = CycleFlow([count, asking_at(4, 23)], cycles=math.inf)
    flow.hook(alter_message_before_cycle=lambda n: n + 100, after_cycle=note)
    with pytest.raises(Paused) as paused:
        await flow.call(0, budget=Budget(requests=30), **run)
    await store.send("run", "hurry")
    answers = {paused.value.questions[0].id: True}
    with pytest.raises(Paused) as paused:
        await flow.resume("run", store=store, answers=answers)
    await prune(store)

    result = await flow.resume("run", store=store, answers={paused.value.questions[0].id: True})
    assert (result.output, result.usage.requests, result.unread) == (30 * 101, 30, [])
    assert [each.number for each in result.history if each.sent] == [4]


async def test_retry_failed_reaches_behind_a_checkpoint(store, run):
    broken = {2}

    async def fragile(n):
        if n in broken:
            raise ValueError(n)
        return n

    def total(values):
        return [value + 1 if isinstance(value, int) else 50 for value in values]

    flow = CycleFlow([MapFlow(fragile, errors="collect"), total], cycles=30)
    assert (await flow.call([0], **run)).output == [77]
    broken.clear()
    assert (await flow.resume("run", store=store, retry_failed=True)).output == [30]
    assert (await flow.resume("run", store=store)).output == [30]


async def test_an_effect_before_a_checkpoint_is_not_started_by_the_next_attempt(store, run):
    paid = []
    pay = as_agent(lambda n: paid.append(n) or n + 1, name="pay", at_most_once=True)

    async def fail(n):
        if n == 12:
            raise ValueError
        return n

    attempts = [CycleFlow([pay, fail], cycles=12), CycleFlow([asking_at(1), pay], cycles=12)]
    assert (await through_pauses(Fallback(attempts), 0, run)).output == 12
    assert paid == list(range(12))


class Adding(Flow):
    has_checkpoints = True

    async def orchestrate(self, context, message):
        first = await context.step(count, message)
        rounds = context.rounds("round", 30)
        total, n = 0, first.output
        if self.has_checkpoints:
            total, n = await rounds.resume((total, n))
        for each in rounds:
            n = (await each.step(self.parts[0], n)).output
            total += n
            if self.has_checkpoints:
                await rounds.checkpoint((total, n))
        return total


async def test_a_users_loop_carries_its_variables_and_may_give_checkpoints_up(store, run):
    flow = Adding([SequentialFlow([count, asking_at(18, 28)])])
    answers = await pause(flow, 0, run)
    flow.has_checkpoints = False
    answers = await pause(flow, 0, run | {"answers": answers})
    flow.has_checkpoints = True
    result = await flow.resume("run", store=store, answers=answers)
    assert (result.output, result.usage.requests) == (sum(range(2, 32)), 31)

    await prune(store)
    assert (await flow.resume("run", store=store)).output == result.output
    flow.has_checkpoints = False
    with pytest.raises(ReplayError, match="early cycles have been pruned"):
        await flow.resume("run", store=store)


async def test_a_checkpoint_without_a_resume_is_refused():
    class Forgetful(Flow):
        async def orchestrate(self, context, message):
            rounds = context.rounds("round", 2)
            for _ in rounds:
                await rounds.checkpoint()

    with pytest.raises(ConfigError, match=r"await rounds\.resume"):
        await Forgetful().call(0)


async def test_a_fork_starts_from_what_pruning_has_left(store, run):
    flow = CycleFlow([count], cycles=43)
    whole = await flow.call(0, **run)
    assert gist(await flow.fork("run", store=store, before="cycle 12")) == gist(whole)
    await prune(store)
    longer = CycleFlow([count], cycles=60)
    result = await longer.fork("run", store=store, before="cycle 42", new_id="other")
    assert (result.output, result.usage.requests) == (60, 60)
    assert gist(await longer.resume("other", store=store)) == gist(result)
    with pytest.raises(ConfigError, match="pruned"):
        await flow.fork("run", store=store, before="cycle 12")


@pytest.mark.parametrize(
    ("cycles", "numbers"),
    [(3, [201, 202, 203]), (12, range(192, 204)), (range(1, 3), [1, 2]), (range(99, 108),) * 2],
)
@pytest.mark.either_loop
async def test_a_window_reads_only_its_cycles(store, run, cycles, numbers):
    await pause(SequentialFlow([count, CycleFlow([count, asking_at(203)], cycles=300)]), 0, run)
    counting = Counting(store)
    result = (await read_run("run", store=counting, cycles=cycles)).result
    loop = result.steps[1]
    assert [each.number for each in loop.drafts] == list(numbers)
    assert (result.usage.requests, loop.usage.requests) == (204, 203)
    assert counting.rows < 250


async def test_a_window_must_be_a_count_or_a_range(store, run):
    await as_agent(count).call(0, **run)
    with pytest.raises(ConfigError, match="cycles=20"):
        await read_run("run", store=store, cycles=0)


@pytest.mark.parametrize("cycles", [None, 2])
@pytest.mark.parametrize("best", [3, 26])
@pytest.mark.usefixtures("short_history")
async def test_a_killed_loop_reads_as_its_best_draft(store, run, cycles, best):
    seen = []

    async def judge(n):
        if n == 29:  # what another process sees of a run that has no ending
            seen.append((await read_run("run", store=store, cycles=cycles)).result)
        return Verdict(False, "more", score=-abs(n - best))

    async def write(_):
        return current_cycle().number

    await CycleFlow([write], observer=judge, cycles=30, returns="best").call(0, **run)
    assert (seen[0].output, seen[0].score, seen[0].returns) == (best, 0, "best")


async def test_the_runs_inside_pruned_cycles_are_pruned_and_no_others(store, run):
    async def inner(n):
        return (await as_agent(count).call(n, store=store, run_id=f"inner-{n}")).output

    flow = SequentialFlow([inner, CycleFlow([inner, asking_at(13)], cycles=14)])
    answers = await pause(flow, 0, run)
    await store.prune(older_than=0)
    left = [each.run_id for each in await store.runs()]
    assert left == ["run", "inner-0", "inner-11", "inner-12", "inner-13"]
    result = await flow.resume("run", store=store, answers=answers)
    assert (result.output, result.usage.requests) == (15, 15)

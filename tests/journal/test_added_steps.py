"""A loop that gains a step while its run waits takes it from its next cycle on."""

import math
from contextlib import suppress
from datetime import timedelta

import pytest

from loopwright import (
    BroadcastFlow,
    CycleFlow,
    Flow,
    LLMAgent,
    Memory,
    Paused,
    ReplayError,
    Retry,
    SequentialFlow,
    StoreError,
    as_agent,
    ask,
    current_cycle,
    supervise,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.testing import ScriptedModel
from tests.support.journals import Dying, status

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


class Monitor:
    """Steps that note their cycles, and one that asks in every third."""

    def __init__(self, run):
        self.run = run
        self.seen = {}
        self.answers = {}

    def step(self, name, **options):
        async def note(number):
            self.seen.setdefault(name, []).append(current_cycle().number)
            return number + 1

        return as_agent(note, name=name, **options)

    @staticmethod
    async def check(number):
        if current_cycle().number % 3 == 0:
            await ask("Go on?", returns=bool)
        return number

    def loop(self, *names, cycles=math.inf, wrap=list, **options):
        steps = [self.check if name == "check" else self.step(name) for name in names]
        return CycleFlow(wrap(steps), cycles=cycles, name="monitor", **options)

    async def go_on(self, flow, **options):
        with pytest.raises(Paused) as pause:
            await flow.call(0, answers=self.answers, **self.run | options)
        self.answers = {question.id: True for question in pause.value.questions}


@pytest.fixture
def monitor(run):
    return Monitor(run)


@pytest.fixture(params=["replayed", "checkpointed", "pruned"])
def between_deploys(request, monkeypatch, store):
    if request.param != "replayed":
        for name, value in {"CALLS": 1, "ROUNDS": 1, "SHARE": 10**6}.items():
            monkeypatch.setattr(loop_checkpoints, name, value)

    async def tidy():
        if request.param == "pruned":
            await store.prune(older_than=timedelta(0))

    return tidy


@pytest.mark.parametrize("place", [0, 1, 2])
async def test_a_new_step_runs_from_the_next_cycle(place, monitor, between_deploys):
    names = ["probe", "check"]
    await monitor.go_on(monitor.loop(*names))
    for added in ("page", "log"):
        await between_deploys()
        names.insert(place, added)
        for _ in range(2):
            await monitor.go_on(monitor.loop(*names))
    last = 14 if place == 2 else 15
    # Once the cycle before is pruned, nothing says that a step still to come is new.
    assert monitor.seen["page"] in (list(range(4, last + 1)), list(range(3, 15)))
    assert monitor.seen["log"] in (list(range(10, last + 1)), list(range(9, 15)))
    assert monitor.seen["probe"] == list(range(1, 16))


@pytest.mark.parametrize("writes", range(1, 10))
async def test_a_kill_after_the_deploy_does_not_move_the_new_steps_start(writes, monitor, store):
    await monitor.go_on(monitor.loop("probe", "check"))
    flow = monitor.loop("probe", "check", "page")
    with suppress(StoreError, Paused):
        await flow.call(0, answers=monitor.answers, store=Dying(store, writes), run_id="run")
    await monitor.go_on(flow)
    assert sorted(set(monitor.seen["page"])) == [4, 5]


async def test_a_hook_that_asks_between_cycles_brings_no_step_into_the_last(monitor):
    await monitor.go_on(monitor.loop("probe").hook(before_cycle=monitor.check))
    await monitor.go_on(monitor.loop("probe", "page").hook(before_cycle=monitor.check))
    assert monitor.seen["page"] == [3, 4, 5]


@pytest.mark.parametrize(
    "wrap",
    [SequentialFlow, lambda steps: Retry(SequentialFlow(steps))],
    ids=["sequence", "retried sequence"],
)
async def test_so_does_a_new_step_of_a_sequence_in_the_loop(wrap, monitor):
    await monitor.go_on(monitor.loop("probe", "check", wrap=wrap))
    for _ in range(2):
        await monitor.go_on(monitor.loop("page", "probe", "check", wrap=wrap))
    assert monitor.seen == {"probe": list(range(1, 10)), "page": list(range(4, 10))}


async def test_a_loop_that_has_ended_since_replays_as_it_went(monitor, run):
    options = {"cycles": 4, "observer": lambda number: number}
    await monitor.go_on(monitor.loop("check", "probe", **options))
    flow = monitor.loop("check", "probe", "page", **options)
    for _ in range(2):
        assert (await flow.call(0, answers=monitor.answers, **run)).output == 5
    assert monitor.seen == {"probe": [1, 2, 3, 4], "page": [4]}


async def test_a_step_before_the_one_that_failed_the_run_can_mend_it(monitor, run):
    async def fragile(number):
        assert number != 3
        return number

    with pytest.raises(AssertionError):
        await CycleFlow([monitor.step("probe"), fragile], cycles=4).call(0, **run)
    mended = CycleFlow([monitor.step("probe"), monitor.step("mend"), fragile], cycles=4)
    assert (await mended.call(0, **run)).output == 6
    assert monitor.seen["mend"] == [3, 4]


async def test_an_agent_keeps_its_own_memory_behind_a_new_step(monitor, between_deploys):
    def loop(*first):
        model = ScriptedModel(lambda request: str(len(request.messages)))
        agent = LLMAgent(name="diarist", model=model, memory=memory)
        return CycleFlow([*first, monitor.check, str, agent, int], cycles=math.inf)

    memory = Memory()
    await monitor.go_on(loop())
    await between_deploys()
    await monitor.go_on(loop(monitor.step("page")))
    assert [each.text for each in memory["diarist"][1::2]] == ["1", "3", "5", "7", "9"]


async def test_a_supervisor_takes_the_run_on_with_the_new_flow(monitor, store):
    await monitor.go_on(monitor.loop("probe", "check"))
    await store.answer("run", monitor.answers)
    await supervise([monitor.loop("probe", "check", "page")], store=store, once=True)
    assert (await status(store), monitor.seen["page"]) == ("paused", [4, 5])


@pytest.mark.parametrize("wrap", [list, SequentialFlow])
@pytest.mark.parametrize(
    "names", [["check", "log", "probe", "page"], ["check", "probe"], ["check", "probe", "x", "y"]]
)
async def test_moving_removing_or_renaming_a_step_is_still_refused(names, wrap, monitor, run):
    await monitor.go_on(monitor.loop("check", "probe", "log", wrap=wrap))
    with pytest.raises(ReplayError):
        await monitor.loop(*names, wrap=wrap).call(0, answers=monitor.answers, **run)
    assert monitor.seen == {"probe": [1, 2], "log": [1, 2]}


async def test_a_new_step_needs_a_name_of_its_own(monitor, run):
    await monitor.go_on(monitor.loop("probe", "check"))
    with pytest.raises(ReplayError, match="several are named 'probe'. Give the new one a name"):
        await monitor.loop("probe", "probe", "check").call(0, **run)


async def test_the_error_for_another_change_gives_a_way_on(monitor, run):
    def loop(*beside, after=()):
        probes = BroadcastFlow([monitor.step("probe"), *beside])
        return CycleFlow([monitor.check, probes, max, *after], cycles=math.inf)

    await monitor.go_on(loop())
    with pytest.raises(ReplayError, match="A CycleFlow can gain a step"):
        await loop(monitor.step("page")).call(0, **run)
    await monitor.go_on(loop(after=[monitor.step("page")]))
    assert monitor.seen["page"] == [4, 5]


async def test_a_loop_of_ones_own_can_gain_a_step(monitor, between_deploys):
    class Forever(Flow):
        async def orchestrate(self, context, message):
            rounds = context.rounds("round", steps=self.parts)
            message = await rounds.resume(message)
            for each in rounds:
                for step in rounds.steps:
                    message = (await each.step(step, message)).output
                rounds.record(message)
                await rounds.checkpoint(message)

    await monitor.go_on(Forever([monitor.step("probe"), monitor.check]))
    await between_deploys()
    await monitor.go_on(Forever([monitor.step("page"), monitor.step("probe"), monitor.check]))
    assert monitor.seen == {"probe": [1, 2, 3, 4, 5, 6], "page": [4, 5, 6]}

import math

import anyio
import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    ConfigError,
    CycleFlow,
    Flow,
    LLMAgent,
    Memory,
    Paused,
    Race,
    StoppedByAbort,
    as_agent,
    ask,
    draw,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, ScriptedReply

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]


@pytest.fixture
def store(empty_store_file):
    store = SQLiteStore(empty_store_file)
    yield store
    store.close()


def runner(name, log, seconds=0, error=None):
    async def run(message):
        log.append(name)
        try:
            await anyio.sleep(seconds)
        except anyio.get_cancelled_exc_class():
            log.append(f"{name} cancelled")
            raise
        if error:
            raise error
        return name

    return as_agent(run, name=name)


def speaker(name, delay=0):
    model = ScriptedModel(lambda _: ScriptedReply(name, delay=delay), price=(1, 1))
    return LLMAgent(name=name, model=model), model


def unfinished(text):
    return CycleFlow([as_agent(lambda _: text, blocking=False)], until=lambda _: False)


async def test_the_first_success_wins_and_the_rest_are_cancelled():
    log = []
    agents = [runner("slow", log, 60), runner("bad", log, 0, OSError()), runner("ok", log, 0.02)]
    result = await Race(agents).call("x")
    assert (result.output, result.completed) == ("ok", True)
    assert log[-1] == "slow cancelled"


async def test_with_stagger_the_next_starts_only_after_the_wait_or_a_loss():
    log = []
    assert (await Race([runner("a", log), runner("b", log)], stagger=60).call("x")).output == "a"
    assert log == ["a"]

    log.clear()
    agents = [runner("a", log, 0, OSError()), unfinished("draft"), *(runner(n, log) for n in "bc")]
    with anyio.fail_after(10):
        assert (await Race(agents, stagger=60).call("x")).output == "b"
    assert log == ["a", "b"]

    log.clear()
    began = anyio.current_time()
    result = await Race([runner("a", log, 60), runner("b", log)], stagger=0.05).call("x")
    assert (result.output, log) == ("b", ["a", "b", "a cancelled"])
    assert anyio.current_time() - began >= 0.049


async def test_an_unfinished_result_wins_only_if_nothing_succeeds():
    result = await Race([runner("a", [], 0, OSError()), unfinished("b"), unfinished("c")]).call("x")
    assert (result.output, result.completed) == ("b", False)


async def test_an_unfinished_loser_does_not_count_against_a_flow_that_returns_the_output(store):
    class Outputs(Flow):
        async def orchestrate(self, context, message):
            won = await context.race(self.parts, lambda branch, part: branch.step(part, message))
            return won.output

    flow = Outputs([unfinished("draft"), runner("ok", [], 0.1)])
    for _ in range(2):
        result = await flow.call("x", store=store, run_id="r")
        assert (result.output, result.completed) == ("ok", True)


async def test_a_replay_has_the_same_winner_usage_and_conversation_and_sends_nothing(store):
    (slow, slow_model), (early, early_model) = speaker("slow", 60), speaker("early")
    quick, quick_model = speaker("quick", 0.2)
    race, memory = Race([early >> slow, quick]), Memory()
    first = await race.call("x", store=store, run_id="r", memory=memory)
    assert first.usage.requests == 3
    assert list(memory) == ["quick"]
    for _ in range(2):
        replay = await race.resume("r", store=store, memory=(memory := Memory()))
        assert (replay.output, replay.usage) == ("quick", first.usage)
        assert list(memory) == ["quick"]
    assert [len(model.requests) for model in (early_model, slow_model, quick_model)] == [1, 1, 1]


async def test_a_near_tie_replays_as_it_ended(store):
    async def tie(run_id):
        signal = anyio.Event()

        async def one(message):
            await signal.wait()
            return "one"

        async def two(message):
            signal.set()
            return "two"

        race = Race([one, two])
        first = await race.call("x", store=store, run_id=run_id)
        assert (await race.resume(run_id, store=store)).output == first.output

    for number in range(10):
        await tie(f"r{number}")


async def test_of_one_agent_that_races_itself_only_the_winning_turn_is_kept():
    model = ScriptedModel([ScriptedReply("slow", delay=60), "quick"])
    memory, agent = Memory(), LLMAgent(name="writer", model=model)
    await Race([agent, agent], stagger=0.05).call("x", memory=memory)
    assert [message.text for message in memory["writer"]] == ["x", "quick"]


async def test_if_all_fail_the_first_agents_error_is_raised_and_a_resume_tries_them_all(store):
    log = []
    failing = Race([runner("a", log, 0.02, KeyError("a")), runner("b", log, 0, OSError("b"))])
    with pytest.raises(KeyError):
        await failing.call("x", store=store, run_id="r")
    mended = Race([runner("a", log, 0, KeyError("a")), runner("b", log)], stagger=60)
    log.clear()
    assert (await mended.resume("r", store=store)).output == "b"
    assert log == ["a", "b"]


async def test_a_pause_after_the_race_keeps_the_winner_though_the_loser_is_now_quicker(store):
    async def confirm(winner):
        return f"{winner} {await ask('Go on?')}"

    log = []
    with pytest.raises(Paused) as paused:
        flow = Race([runner("a", log, 60), runner("b", log, 0.01)]) >> confirm
        await flow.call("x", store=store, run_id="r")
    log.clear()
    flow = Race([runner("a", log), runner("b", log, 60)]) >> confirm
    answers = {paused.value.questions[0].id: "yes"}
    assert (await flow.resume("r", store=store, answers=answers)).output == "b yes"
    assert log == []


async def test_it_pauses_only_when_every_agent_asks_and_one_answer_decides_it(store):
    race = Race([ask, runner("model", [], 0.1)], stagger=0.05)
    assert (await race.call("Who?", store=store)).output == "model"

    with pytest.raises(Paused) as paused:
        await Race([ask, ask]).call("Who?", store=store, run_id="r")
    _, second = paused.value.questions
    result = await Race([ask, ask]).resume("r", store=store, answers={second.id: "me"})
    assert result.output == "me"


async def test_an_abort_cancels_all_and_leaves_the_work_so_far():
    log = []

    async def abort(message):
        run.abort()
        await anyio.sleep_forever()

    race = Race([runner("draft", log, 0.02) >> abort, runner("slow", log, 60)])
    async with race.start("x") as run:
        result = await run.result()
    assert (result.output, result.stopped, result.completed) == ("draft", StoppedByAbort(), False)
    assert "slow cancelled" in log


async def test_a_budget_is_raised_only_if_nobody_could_win():
    a, b, c = (speaker(name, 0.01)[0] for name in "abc")
    assert (await Race([a, b]).call("x", budget=Budget(requests=1))).completed
    with pytest.raises(BudgetExceeded):
        await (c >> Race([a, b])).call("x", budget=Budget(requests=1))


@pytest.mark.parametrize("stagger", [0, 30])
async def test_a_canned_reply_does_not_win_because_the_budget_refused_a_model(stagger, store):
    a, b = (speaker(name, 0.01)[0] for name in "ab")
    flow = a >> Race([b, runner("canned", [], 0.2)], stagger=stagger)
    with pytest.raises(BudgetExceeded):
        await flow.call("x", store=store, run_id="r", budget=Budget(requests=1))
    result = await flow.resume("r", store=store, budget=Budget(requests=9))
    assert (result.completed, result.usage.requests) == (True, 2)


async def test_nor_because_it_stopped_a_loop():
    loop = CycleFlow([speaker("a", 0.01)[0]], cycles=3)
    race = Race([loop, runner("canned", [])], stagger=30)
    result = await race.call("x", budget=Budget(requests=1))
    assert (result.completed, result.cycles) == (False, 1)


@pytest.mark.parametrize("stagger", [-1, math.nan, "1", None, True])
def test_a_bad_stagger_is_refused(stagger):
    with pytest.raises(ConfigError, match="stagger"):
        Race([str.upper], stagger=stagger)


@pytest.mark.parametrize("agents", [[], "ab", [1]])
def test_bad_agents_are_refused(agents):
    with pytest.raises(ConfigError, match="step|list"):
        Race(agents)


def test_a_diagram_shows_when_each_starts():
    assert "after 2 s" in draw(Race([str.upper, str.lower], stagger=2))

"""Going on from a point of a stored run, as a new run."""

import pytest

from loopwright import (
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    LLMAgent,
    Paused,
    SequentialFlow,
    UnknownRunError,
    Verdict,
    as_agent,
    ask,
    ask_first,
    current_call,
)
from loopwright.stores import fork_points, read_run
from loopwright.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio
ON_BOTH_STORES = True


async def fork(flow, store, before, **options):
    return await flow.fork("run", store=store, before=before, **options)


def refining(**options):
    model = ScriptedModel(lambda request: f"{request.system} {len(request.messages) // 2 + 1}")
    writer = LLMAgent(name="writer", model=model, system_prompt="old", **options)

    def critic(draft):
        return Verdict(False, f"not {draft}")

    return CycleFlow([writer], observer=critic, cycles=4, name="refine"), model


async def test_a_changed_copy_goes_on_and_pays_only_for_what_is_new(store, run):
    flow, model = refining()
    await flow.call("go", memory=store.memory("ann"), tags={"user": "ann"}, **run)
    journal, log = await store.read("run"), await store.read_log("ann")
    model.requests.clear()

    changed = flow.replace({"writer.system_prompt": "new"})
    result = await fork(changed, store, "cycle 3", new_id="other")

    assert [each.draft for each in result.history] == ["old 1", "old 2", "new 3", "new 4"]
    assert len(model.requests) == 2
    assert (await store.read("run"), await store.read_log("ann")) == (journal, log)
    stored = await read_run("other", store=store)
    assert [each.system for each in stored.requests] == ["old", "old", "new", "new"]
    assert (stored.info.status, stored.info.tags) == ("finished", {"user": "ann"})


async def test_a_fork_starts_from_the_memory_as_it_was_and_writes_to_none(store, run):
    own = store.memory("own")
    flow, model = refining(memory=own)
    await flow.call("earlier")
    first = await flow.call("go", **run)
    await flow.call("later")
    log, sent = await store.read_log("own"), model.requests[7]

    for point in ("cycle 1", "cycle 2/critic"):
        assert (await fork(flow, store, point)).output == first.output
        assert list(model.requests[-1].messages) == list(sent.messages)
    assert await store.read_log("own") == log


async def test_every_listed_point_forks_to_the_same_output(store, run):
    async def double(n):
        return n * 2

    inner = CycleFlow([double, double], cycles=2, name="inner")
    flow = SequentialFlow([inner, BroadcastFlow([inner, double]), sum])
    flow.hook(before_step=lambda _: None)
    output = (await flow.call(1, **run)).output
    points = await fork_points("run", store=store)
    assert points[:4] == [
        "inner",
        "inner/cycle 1",
        "inner/cycle 1/double",
        "inner/cycle 1/double #2",
    ]
    assert [(await fork(flow, store, each)).output for each in points] == [output] * len(points)


async def test_the_hooks_of_the_forked_cycle_run_again(store, run):
    seen = []
    flow = CycleFlow([str.strip], cycles=3)
    flow.hook(alter_message_before_cycle=lambda text: seen.append(text) or text + "!")
    await flow.call("a", **run)
    await fork(flow, store, "cycle 3")
    assert seen == ["a", "a!", "a!!", "a!!"]


async def test_an_effect_is_repeated_only_when_asked_and_with_a_new_key(store, run):
    keys = []
    pay = as_agent(lambda m: keys.append(current_call().key) or m, name="pay", at_most_once=True)
    flow = SequentialFlow([str.strip, pay, str.upper])
    await flow.call("a", **run)

    with pytest.raises(ConfigError, match=r"could repeat 'pay'.*repeat_effects=True"):
        await fork(flow, store, "strip")
    await fork(flow, store, "upper")
    assert (len(keys), len(await store.runs())) == (1, 2)
    await fork(flow, store, "pay", repeat_effects=True)
    assert len(set(keys)) == 2


async def test_an_approved_tool_is_not_repeated_and_a_question_is_asked_anew(store, run):
    def refund() -> str:
        """Pay back."""
        return "paid"

    model = ScriptedModel(lambda sent: "done" if sent.messages[1:] else tool_call("refund"))
    agent = LLMAgent(name="desk", model=model, tools=[refund], permissions=[ask_first("refund")])
    flow = SequentialFlow([agent, ask])
    await flow.call("go", human=lambda asked: "yes" if asked.returns is str else True, **run)

    with pytest.raises(ConfigError, match="could repeat 'desk/turn 1/refund'"):
        await fork(flow, store, "desk")
    with pytest.raises(Paused):
        await fork(flow, store, "ask")


async def test_a_turn_without_a_tool_call_is_asked_again(store, run):
    def look() -> str:
        """Look."""
        return "seen"

    model = ScriptedModel([tool_call("look"), "done", "done again"])
    agent = LLMAgent(model=model, tools=[look])
    await agent.call("go", **run)
    assert await fork_points("run", store=store) == ["turn 1", "turn 1/look", "turn 2"]
    result = await fork(agent, store, "turn 2")
    assert (result.output, result.usage.requests) == ("done again", 2)
    assert model.requests[2] == model.requests[1]


async def test_a_bad_point_or_id_is_refused_and_leaves_nothing(store, run):
    flow, _ = refining()
    await flow.call("go", **run)
    with pytest.raises(ConfigError, match="never reached 'cycle 9'.*'cycle 1' to 'cycle 4'"):
        await fork(flow, store, "cycle 9")
    with pytest.raises(ConfigError, match="came to 'critic' 4 times.*'cycle 1/critic'"):
        await fork(flow, store, "critic")
    with pytest.raises(ConfigError, match="before must be a point"):
        await fork(flow, store, 3)
    with pytest.raises(ConfigError, match="already a run 'run'"):
        await fork(flow, store, "cycle 2", new_id="run")
    with pytest.raises(UnknownRunError):
        await flow.fork("nope", store=store, before="cycle 1")
    assert [each.run_id for each in await store.runs()] == ["run"]


async def test_forking_twice_under_one_id_gives_one_run(store, run):
    flow, model = refining()
    await flow.call("go", **run)
    for _ in range(2):
        await fork(flow, store, "refine/cycle 4", new_id="other")
    assert len(model.requests) == 5

"""A flow that hands its message straight to an input guard shows it no more than the guard does."""

import pytest

from loopwright import (
    BestOf,
    BroadcastFlow,
    CallStarted,
    Critic,
    CycleFlow,
    Deny,
    Fallback,
    Graph,
    Guard,
    LLMAgent,
    MapFlow,
    Paused,
    Retry,
    SequentialFlow,
    Timeout,
    Verdict,
    as_agent,
    ask,
    current_cycle,
    node,
    partial_result,
    report,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.stores import SQLiteStore, read_run, read_summary
from loopwright.testing import ScriptedModel

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]
SECRET = "4111-1111"


async def echo(text):
    return text


async def approve(draft):
    return Verdict(True, score=1)


async def mask(text):
    return text.replace(SECRET, "card")


async def deny(text):
    return Deny("No cards.")


ROUND_A_GUARD = {
    "sequence": lambda guard: guard >> echo,
    "retry": Retry,
    "fallback": lambda guard: Fallback([guard]),
    "cycle": lambda guard: CycleFlow([guard], observer=approve, cycles=2),
    "best of": lambda guard: BestOf(guard, judge=approve, n=2),
    "broadcast": lambda guard: BroadcastFlow([guard, guard]),
    "graph": lambda guard: Graph(
        [node(guard, input_name="text", output_name="reply")], output="reply"
    ),
    "graph of all values": lambda guard: Graph([node(guard, input_name="text", output_name="out")]),
    "nested": lambda guard: Timeout(Retry(guard) >> echo, 60),
    "output guard": lambda guard: Guard(guard, output=echo) >> echo,
    "copy": lambda guard: Retry(guard).replace({"attempts": 2}),
}


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as store:
        yield store


@pytest.mark.parametrize("check", [mask, deny])
@pytest.mark.parametrize("build", ROUND_A_GUARD.values(), ids=ROUND_A_GUARD)
async def test_the_unchecked_message_is_shown_nowhere(store, build, check):
    flow, events = build(Guard(echo, input=check)), []
    result = await flow.call(f"my {SECRET}", store=store, run_id="job", on_event=events.append)
    stored = await read_run("job", store=store)
    events += [event async for event in store.follow("job")]

    assert [event for event in events if SECRET in event.to_json()] == []
    assert (stored.message, stored.result.task, result.task) == (None, None, None)
    assert (await read_summary(stored.info, store=store)).message is None
    assert SECRET not in report(result) + report(stored.result)
    assert (await flow.resume("job", store=store)).output == result.output


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", ["reply", "text"])
async def test_a_graph_does_not_return_the_input_that_its_guard_checks(name, is_nested):
    guarded = node(Guard(echo, input=mask), input_name="text", output_name=name)
    graph = Graph([guarded, node(lambda tone: tone, name="style", output_name="voice")])
    if is_nested:
        graph = Graph([node(graph, input_name=("text", "tone"))])
    result = await graph.call({"text": f"my {SECRET}", "tone": "dry"})
    assert result.output == {name: "my card", "tone": "dry", "voice": "dry"}


async def test_nor_does_a_graph_that_fails():
    def crash(reply):
        raise ValueError

    guarded = node(Guard(echo, input=mask), input_name="text", output_name="reply")
    with pytest.raises(ValueError) as caught:
        await Graph([guarded, node(crash, output_name="sent")], output="sent").call(SECRET)
    assert partial_result(caught.value).output == {"reply": "card"}


async def test_a_submitted_run_hides_it_before_it_starts(store):
    await (Guard(echo, input=mask) >> echo).submit(SECRET, store=store, run_id="job")
    assert (await read_run("job", store=store)).message is None


@pytest.mark.parametrize(
    "flow",
    [
        echo >> Guard(echo, input=mask),
        Retry(Guard(echo, output=mask)),
        LLMAgent(model=ScriptedModel(lambda _: "ok"), tools=[Guard(echo, input=mask, name="safe")]),
    ],
    ids=["later step", "output checks", "tool"],
)
async def test_a_message_that_no_input_guard_gets_is_shown(flow):
    events = []
    await flow.call("hello", on_event=events.append)
    assert next(each for each in events if isinstance(each, CallStarted)).message == "hello"


def critic():
    finding = '{"criterion_1": {"reasons": "No.", "passed": false}}'
    model = ScriptedModel(lambda _: finding)
    return Critic(model=model, criteria="It is short."), model


async def template(text):
    return f"Write on: {text.lower()}"


def looping(*steps):
    return lambda judge: CycleFlow(steps, observer=judge, cycles=1)


GUARDED = Guard(echo, input=mask)
JUDGED = {
    "loop": looping(GUARDED),
    "best of": lambda judge: BestOf(GUARDED, 2, judge=judge),
    "best of in a loop": lambda judge: looping(BestOf(GUARDED, 2, judge=judge))(judge),
    "after strip": looping(str.strip, GUARDED),
    "after a template": looping(template, GUARDED),
    "in an output guard": looping(Guard(GUARDED, output=echo)),
}


@pytest.mark.parametrize("name", [*JUDGED, "map"])
async def test_a_judge_gets_the_task_as_it_has_passed(name):
    judge, model = critic()
    if name == "map":
        await looping(MapFlow(GUARDED))(judge).call([f"My {SECRET}", f"Her {SECRET}"])
    else:
        await JUDGED[name](judge).call(f"My {SECRET} ")
    tasks = [each.messages[0].text.partition("</task>")[0] for each in model.requests]
    assert tasks
    assert not any(SECRET in task for task in tasks)
    assert all("My card" in task for task in tasks)


async def test_a_guard_on_a_draft_leaves_the_task_alone():
    judge, model = critic()
    await looping(lambda task: f"On {task}: {SECRET}", GUARDED)(judge).call("cats")
    assert "<task>\ncats\n</task>" in model.requests[0].messages[0].text


@pytest.mark.parametrize("often", [False, True], ids=["replayed", "from a checkpoint"])
@pytest.mark.parametrize("steps", [[GUARDED], [template, Guard(GUARDED, output=echo)]], ids=len)
async def test_the_checked_task_outlasts_a_resume(store, monkeypatch, often, steps):
    for name, value in {"CALLS": 1, "ROUNDS": 1, "SHARE": 1000}.items() if often else ():
        monkeypatch.setattr(loop_checkpoints, name, value)
    tasks = []

    async def judge(_):
        if current_cycle().number == 3:
            await ask("Go on?")
            tasks.append(current_cycle().task)
        return Verdict(False, "again")

    flow = CycleFlow(steps, observer=judge, cycles=3)
    with pytest.raises(Paused):
        await flow.call(f"My {SECRET}", store=store, run_id="job")
    await flow.resume("job", store=store, human=lambda _: "yes")
    assert tasks == ["My card"]


@pytest.mark.parametrize("check", [mask, deny])
@pytest.mark.parametrize("join", [SequentialFlow, lambda steps: looping(*steps)(approve)])
async def test_the_steps_before_a_guard_do_not_report_what_it_took_out(join, check):
    result = await join([str.strip >> as_agent(echo), template, Guard(echo, input=check)]).call(
        SECRET
    )
    assert SECRET not in report(result)
    assert result.output == ("Write on: card" if check is mask else None)

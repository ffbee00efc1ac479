"""A resume repeats nothing that has finished, and tries again what failed."""

import anyio
import pytest

from loopwright import (
    BranchFlow,
    BroadcastFlow,
    CallFinished,
    ConfigError,
    CycleFlow,
    Fallback,
    LLMAgent,
    MapFlow,
    Paused,
    ReplayError,
    Retry,
    SequentialFlow,
    StoreError,
    UnknownRunError,
    as_agent,
    ask,
    current_call,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support.journals import Dying, Wrapped, status

pytestmark = pytest.mark.anyio


async def test_a_finished_run_replays_at_no_cost_and_writes_nothing(steps, store, run):
    flow = CycleFlow([steps("a"), steps("b")], cycles=2)
    first = await flow.call("x", **run)
    rows, events = await store.read("run"), []
    again = await flow.resume("run", store=store, on_event=events.append)
    assert (again.output, again.stopped, again.cycles) == ("x a b a b", first.stopped, 2)
    assert steps.runs == {"a": 2, "b": 2}
    assert await store.read("run") == rows
    assert {event.replayed for event in events if isinstance(event, CallFinished)} == {True}


@pytest.mark.parametrize("way", ["start", "stream"])
async def test_a_handle_resumes_too(steps, run, way):
    flow = steps("a") >> steps("b")
    await flow.call("x", **run)
    async with getattr(flow, way)("x", **run) as handle:
        assert (await handle.result()).output == "x a b"
    assert steps.runs == {"a": 1, "b": 1}


async def test_a_run_id_is_made_up_when_none_is_given(steps, store):
    flow = steps("a") >> steps("b")
    first, second = await flow.call("x", store=store), await flow.call("y", store=store)
    assert (await flow.resume(first.run_id, store=store)).output == "x a b"
    assert (await flow.resume(second.run_id, store=store)).output == "y a b"


async def test_bad_run_ids_are_refused(steps, store):
    with pytest.raises(UnknownRunError, match="no run 'nope'"):
        await steps("a").resume("nope", store=store)
    with pytest.raises(ConfigError, match="run_id must be some text"):
        await steps("a").call("x", store=store, run_id=7)
    assert await store.runs() == []


async def test_a_failed_run_resumes_at_the_failed_step(steps, store, run):
    flow = SequentialFlow([steps("a"), steps("b"), steps("c")])
    steps.down = {"b"}
    with pytest.raises(ConnectionError):
        await flow.call("x", **run)
    assert await status(store) == "failed"
    steps.down = set()
    assert (await flow.resume("run", store=store)).output == "x a b c"
    assert steps.runs == {"a": 1, "b": 2, "c": 1}
    assert await status(store) == "finished"


async def test_branches_that_failed_together_are_all_tried_again(steps, run):
    flow = BroadcastFlow([steps(name) for name in "abcd"])
    steps.down = set("abcd")
    with pytest.raises(ConnectionError):
        await flow.call("x", **run)
    steps.down = set()
    assert (await flow.call("x", **run)).output == ["x a", "x b", "x c", "x d"]


async def test_a_fallback_that_failed_the_run_starts_again_at_its_first_agent(steps, run):
    flow = Fallback([steps("primary"), steps("backup")])
    steps.down = {"primary", "backup"}
    with pytest.raises(ConnectionError):
        await flow.call("x", **run)
    steps.down = {"backup"}
    assert (await flow.call("x", **run)).output == "x primary"


async def test_a_retry_that_failed_the_run_has_all_its_attempts_again(steps, run):
    flow = Retry(steps("a") >> steps("b"), attempts=3, wait=0)
    steps.down = {"b"}
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await flow.call("x", **run)
    assert steps.runs == {"a": 3, "b": 6}


async def test_cleaning_up_after_a_failure_does_not_strand_the_run(steps, run):
    a, b, undo = steps("a"), steps("b"), steps("undo")

    @as_agent
    async def flow(text):
        try:
            text = (await a.call(text)).output
        except ConnectionError as error:
            await undo.call(text)
            raise RuntimeError("gave up") from error
        return await b.call(text)

    steps.down = {"a"}
    with pytest.raises(RuntimeError):
        await flow.call("x", **run)
    steps.down = set()
    assert (await flow.call("x", **run)).output == "x a b"


async def test_cleaning_up_after_a_cancellation_does_not_strand_the_run(steps, run):
    b, undo = steps("b"), steps("undo")

    @as_agent
    async def a(text):
        scope.cancel()
        await anyio.lowlevel.checkpoint()
        return text

    @as_agent
    async def flow(text):
        try:
            await a.call(text)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):
                await undo.call(text)
            raise
        return await b.call(text)

    with anyio.CancelScope() as scope:
        await flow.call("x", **run)
    assert (await flow.call("x", **run)).output == "x b"
    assert steps.runs == {"undo": 1, "b": 1}


async def test_retry_failed_retries_collected_failures_and_what_depends_on_them(steps, store, run):
    async def summarise(outputs):
        steps.runs["summarise"] += 1
        return [x for x in outputs if isinstance(x, str)]

    flow = BroadcastFlow([steps("a"), steps("b")], errors="collect") >> summarise
    steps.down = {"b"}
    assert (await flow.call("x", **run)).output == ["x a"]
    steps.down = set()
    assert (await flow.call("x", **run)).output == ["x a"]
    assert (await flow.resume("run", store=store, retry_failed=True)).output == ["x a", "x b"]
    assert (await flow.call("x", **run)).output == ["x a", "x b"]
    assert steps.runs == {"a": 1, "b": 2, "summarise": 2}


async def test_retry_failed_covers_a_failure_in_a_custom_flows_own_code(steps, run):
    async def check(text):
        result = await steps("a").call(text)
        if "check" in steps.down:
            raise ValueError("bug")
        return result

    flow = MapFlow(check, errors="collect") >> as_agent(lambda xs: str(xs[0]), name="show")
    steps.down = {"check"}
    assert (await flow.call(["x"], **run)).output == "bug"
    steps.down = set()
    assert (await flow.call(["x"], **run, retry_failed=True)).output == "x a"
    assert steps.runs == {"a": 1}


async def test_retry_failed_never_repeats_a_later_at_most_once_step(steps, run):
    flow = BroadcastFlow([steps("a")], errors="collect") >> steps("send", at_most_once=True)
    steps.down = {"a"}
    await flow.call("x", **run)
    steps.down = set()
    with pytest.raises(ReplayError, match="send"):
        await flow.call("x", **run, retry_failed=True)
    assert steps.runs["send"] == 1


async def test_alter_hooks_are_recorded_and_other_hooks_fire_once(steps, run):
    stamps, seen = iter("12"), []
    flow = SequentialFlow([steps("a")]).hook(
        alter_message_before_call=lambda text: text + next(stamps),
        after_step=lambda _: seen.append(current_call().replaying),
    )
    assert [(await flow.call("x", **run)).output for _ in range(2)] == ["x1 a", "x1 a"]
    assert seen == [False]


async def test_a_step_that_runs_for_the_first_time_is_not_replaying(store, run):
    seen = []

    @as_agent
    async def step(text):
        seen.append(current_call().replaying)
        return text

    step.hook(alter_message_before_call=str.strip)
    with pytest.raises(StoreError):
        await step.call("x", store=Dying(store, 2), run_id="run")
    await step.call("x", **run)
    assert seen == [False, False]


async def test_a_custom_flow_is_replaying_until_its_first_new_effect(steps, run):
    seen = []

    @as_agent
    async def flow(text):
        for name in "ab":
            seen.append(current_call().replaying)
            await steps(name).call(text)
        seen.append(current_call().replaying)

    steps.down = {"b"}
    with pytest.raises(ConnectionError):
        await flow.call("x", **run)
    steps.down, seen[:] = set(), []
    await flow.call("x", **run)
    assert seen == [True, True, False]


async def test_gathered_children_find_their_results_in_any_order(steps, run):
    echo, order = steps("echo"), ["p", "q", "p"]

    @as_agent
    async def flow(_):
        outputs = []

        async def one(text):
            outputs.append((text, (await echo.call(text)).output))

        async with anyio.create_task_group() as tasks:
            for text in order:
                tasks.start_soon(one, text)
        return sorted(outputs)

    first = await flow.call("x", **run)
    order.sort()
    assert (await flow.call("x", **run)).output == first.output
    assert steps.runs == {"echo": 3}


async def test_a_plain_function_that_calls_agents_resumes(steps, run):
    a, b = steps("a"), steps("b")
    flow = as_agent(lambda text: b.call_sync(a.call_sync(text).output).output)
    steps.down = {"b"}
    with pytest.raises(ConnectionError):
        await flow.call("x", **run)
    steps.down = set()
    assert (await flow.call("x", **run)).output == "x a b"
    assert steps.runs == {"a": 1, "b": 2}


async def test_the_idempotency_key_lasts_across_attempts_and_resumes(store, run):
    keys = []

    async def pay(_):
        keys.append(current_call().key)
        raise ConnectionError

    flow = Retry(pay, attempts=2, wait=0)
    for run_id in ("run", "run", "other"):
        with pytest.raises(ConnectionError):
            await flow.call("x", store=store, run_id=run_id)
    assert keys == [keys[0]] * 4 + [keys[-1]] * 2
    assert keys[0] != keys[-1]


@pytest.mark.parametrize(
    ("names", "complaint"),
    [("axb", "'sequence/x' no longer fits"), ("ba", "held the function 'a'"), ("b", "held")],
)
async def test_a_changed_flow_is_refused_and_the_run_stays_as_it_was(
    steps, store, run, names, complaint
):
    flow = SequentialFlow([steps("a"), steps("b"), ask])
    with pytest.raises(Paused):
        await flow.call("x", **run)
    rows = await store.read("run")
    with pytest.raises(ReplayError, match=complaint):
        await SequentialFlow([*map(steps, names), ask]).call("x", **run)
    assert (await status(store), await store.read("run")) == ("paused", rows)
    assert steps.runs == {"a": 1, "b": 1}


async def test_another_message_or_flow_or_more_steps_are_refused(steps, run):
    await SequentialFlow([steps("a")]).call("x", **run)
    with pytest.raises(ReplayError, match="another message"):
        await SequentialFlow([steps("a")]).call("y", **run)
    with pytest.raises(ReplayError, match="belongs to the flow 'sequence'"):
        await SequentialFlow([steps("a")], name="other").call("x", **run)
    with pytest.raises(ReplayError, match="other steps"):
        await SequentialFlow([steps("a"), steps("b")]).call("x", **run)


@pytest.mark.parametrize("swallow", [False, True])
async def test_a_custom_flow_that_is_not_repeatable_is_caught(steps, run, swallow):
    clock, a = iter(range(9)), steps("a")

    @as_agent
    async def flow(_):
        try:
            await a.call(next(clock))
        except ReplayError:
            if not swallow:
                raise

    await flow.call("x", **run)
    with pytest.raises(ReplayError, match=r"'flow/a'.*another message"):
        await flow.call("x", **run)
    assert steps.runs == {"a": 1}


async def test_gathered_children_that_have_changed_are_caught_at_the_end(steps, run):
    clock = iter(range(9))

    @as_agent
    async def flow(_):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(steps("a").call, next(clock))

    await flow.call("x", **run)
    with pytest.raises(ReplayError, match="no longer calls 'a'"):
        await flow.call("x", **run)


async def test_a_new_branch_does_not_make_the_chosen_one_start_again(steps, run):
    chosen = steps("pay") >> ask
    with pytest.raises(Paused):
        await BranchFlow(str.lower, {"x": chosen}).call("x", **run)
    await BranchFlow(str.lower, {"new": steps("new"), "x": chosen}).call("x", **run, human=str)
    assert steps.runs == {"pay": 1}


async def test_a_replay_that_fails_leaves_a_finished_run_finished(steps, store, run):
    await CycleFlow([steps("a")]).call("x", **run)
    with pytest.raises(ZeroDivisionError):
        await CycleFlow([steps("a")], until=lambda _: 1 / 0).call("x", **run)
    assert await status(store) == "finished"


async def test_a_tool_call_is_admitted_without_a_write_of_its_own(store, run):
    batches = []

    class Watched(Wrapped):
        async def append(self, lease, entries):
            batches.append(dict(entries))
            return await self.store.append(lease, entries)

    async def look() -> str:
        return "seen"

    agent = LLMAgent(name="a", model=ScriptedModel([tool_call("look"), "done"]), tools=[look])
    await agent.call("Go", store=Watched(store), run_id="run")
    [batch] = [batch for batch in batches if any(":admit" in key for key in batch)]
    assert any("seen" in body for body in batch.values())

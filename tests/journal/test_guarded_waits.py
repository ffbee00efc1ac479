"""Text that only led to a guard leaves the store before its run waits, fails or stops."""

import math
import re
from contextlib import suppress

import anyio
import pytest

from loopwright import (
    END,
    BestOf,
    BranchFlow,
    BroadcastFlow,
    Budget,
    ConfigError,
    CycleFlow,
    Fallback,
    Graph,
    Guard,
    LLMAgent,
    MapFlow,
    Memory,
    Paused,
    ReplayError,
    Retry,
    SequentialFlow,
    StoreError,
    Timeout,
    Verdict,
    as_agent,
    ask,
    current_cycle,
    node,
    partial_result,
    route,
)
from loopwright.stores import fork_points
from loopwright.testing import ScriptedModel
from tests.support.journals import Dying, contents

pytestmark = pytest.mark.anyio
ON_BOTH_STORES = True
CARD = "4111111111111111"


def hide(text):
    """Checking twice would show, as another plus."""
    return "+" + re.sub(r"\d{16}", "[card]", text) if CARD in text else None


async def wait(text):
    await ask("Go on?", returns=bool)
    return text


async def wait_late(text):
    return await wait(text) if current_cycle().number == 3 else text


class Desk:
    """The parts of a flow, which note all that they are given."""

    def __init__(self):
        self.fetched = []
        self.hooked = []
        self.model = ScriptedModel(lambda request: f"heard {len(request.messages)}")
        self.agent = LLMAgent(name="agent", model=self.model)
        self.guard = Guard(self.agent, input=hide)
        self.waiting = Guard(self.agent >> wait, input=hide, output=hide)
        self.fetch = as_agent(self._fetch, name="fetch")

    async def _fetch(self, message):
        self.fetched.append(message)
        return f"ticket {CARD}"

    async def intake(self, message):
        return await self.hand_over((await self.fetch.call(message)).output)

    async def hand_over(self, ticket):
        return (await self.guard.call(ticket)).output

    async def fetch_first(self, message):
        return await self._fetch(message) if current_cycle().number == 1 else "clean"

    async def object(self, draft):
        return Verdict(False, await self.fetch_first(draft))

    async def judge(self, draft):
        self.hooked.append(current_cycle().task)
        return 1

    def note(self, step):
        self.hooked.append((step.name, step.message))

    @property
    def seen(self):
        return self.fetched, self.hooked, self.model.requests


def wired(agent, reads, makes):
    return node(agent, input_name=reads, output_name=makes, name=makes)


def graph(desk, guard, *more, output="reply"):
    makers = [wired(desk.fetch, "go", "ticket"), wired(str.upper, "ticket", "upper")]
    return Graph([*makers, wired(guard, "upper", "reply"), *more], output=output)


AFTER_A_FETCH = {
    "waits after": lambda it: it.fetch >> it.guard >> wait,
    "waits beneath": lambda it: it.fetch >> str.upper >> it.waiting,
    "cycle": lambda it: CycleFlow([it.fetch, it.guard, wait], cycles=2),
    "judge": lambda it: CycleFlow([it.fetch, it.guard], observer=wait, cycles=2),
    "after a model": lambda it: it.agent >> it.fetch >> Timeout(it.waiting, 60),
    "at most once": lambda it: as_agent(it.fetch, at_most_once=True) >> it.waiting,
    "into a loop": lambda it: it.fetch >> CycleFlow([it.guard, wait], cycles=2),
    "retry": lambda it: it.fetch >> Retry(it.guard) >> wait,
    "map": lambda it: it.fetch >> str.split >> MapFlow(it.guard, concurrency=1) >> wait,
    "map at work": lambda it: it.fetch >> str.split >> MapFlow(it.waiting, concurrency=1),
    "broadcast": lambda it: it.fetch >> BroadcastFlow([it.waiting, len]),
    "best of": lambda it: it.fetch >> BestOf(it.waiting, 2, judge=it.judge, concurrency=1),
    "branch": lambda it: it.fetch >> BranchFlow(bool, {True: it.waiting}),
    "graph": lambda it: graph(it, it.waiting),
    "all of a graph's values": lambda it: graph(it, it.waiting, output=None),
    "a value that is rewritten": lambda it: Graph(
        [wired(it.fetch, "go", "a"), node(it.waiting, input_name="a", output_name="a")]
    ),
    "own step": lambda it: SequentialFlow([it.intake, wait, wait]),
    "own step after others": lambda it: it.agent >> it.fetch >> it.hand_over >> wait,
    "into a graph": lambda it: it.fetch >> Graph([wired(it.waiting, "a", "b")], output="b"),
    "hooked": lambda it: it.fetch >> it.waiting.hook(before_call=it.hooked.append),
    "before_step": lambda it: (it.fetch >> it.waiting).hook(before_step=it.note),
    "after_step": lambda it: (it.fetch >> it.guard >> wait).hook(after_step=it.note),
    "a map's step hook": lambda it: (
        it.fetch >> str.split >> MapFlow(it.waiting, concurrency=1).hook(before_step=it.note)
    ),
    "a graph's step hooks": lambda it: graph(it, it.guard, wired(wait, "reply", "seen")).hook(
        before_step=it.note, after_step=it.note
    ),
    "a node with a model": lambda it: Graph(
        [wired(it.agent >> it.fetch, "go", "a"), wired(it.waiting, "a", "b")], output="b"
    ),
    "beneath output checks": lambda it: Guard(it.fetch >> it.waiting, output=hide),
    "output twice": lambda it: Guard(Guard(it.fetch, output=hide) >> wait, output=hide),
    "from a guard": lambda it: Guard(it.fetch, input=str.upper) >> it.waiting,
    "draft": lambda it: CycleFlow([it.guard, wait_late, it.fetch_first], cycles=4),
    "feedback": lambda it: CycleFlow([it.guard, wait_late], observer=it.object, cycles=4),
}
IN_THE_MESSAGE = {
    "first step": lambda it: it.guard >> wait,
    "reshaped": lambda it: as_agent(str.strip) >> it.waiting,
    "a graph's input": lambda it: Graph([wired(it.waiting, "a", "b")], output="b"),
    "task": lambda it: CycleFlow([it.guard, wait], cycles=3),
    "a hooked guard": lambda it: it.waiting.hook(before_call=it.hooked.append),
    "after each step": lambda it: (it.guard >> wait).hook(after_step=it.note),
    # So long that the second hook's entry refers to the first's.
    "altered": lambda it: CycleFlow([it.guard, wait], cycles=2).hook(
        alter_message_before_call=lambda text: text + " please" * 40,
        alter_message_before_cycle=lambda text: f"{text}!",
        before_cycle=it.hooked.append,
    ),
}


async def kept(store):
    """All that the run has in the store, with its events."""
    return await contents(store) + repr([event async for event in store.follow("run")])


def outcome(result):
    cycles = [(each.draft, each.feedback) for each in result.history]
    return result.output, result.completed, result.usage, cycles


@pytest.mark.parametrize("name", AFTER_A_FETCH | IN_THE_MESSAGE)
async def test_a_run_waits_with_no_card_and_goes_on_as_an_unbroken_one(store, run, name):
    build = (AFTER_A_FETCH | IN_THE_MESSAGE)[name]
    message = f" card {CARD}" if name in IN_THE_MESSAGE else "go"
    plain, desk = Desk(), Desk()
    expected = await build(plain).call(message, human=bool)
    answers = {}
    while True:
        try:
            result = await build(desk).call(message, answers=answers, **run)
            break
        except Paused as paused:
            answers = {paused.questions[0].id: True}
            assert CARD not in await kept(store)
    assert answers
    assert (outcome(result), desk.seen) == (outcome(expected), plain.seen)
    assert CARD not in await kept(store)


async def test_a_spent_budget_leaves_no_card_on_disk_and_can_be_raised(store, run, tmp_path):
    plain, desk = Desk(), Desk()
    expected = await CycleFlow([plain.fetch, plain.guard], cycles=3).call("go")
    flow = CycleFlow([desk.fetch, desk.guard], cycles=3)
    for requests in (1, 2):
        assert not (await flow.call("go", budget=Budget(requests=requests), **run)).completed
        assert CARD not in await kept(store)
    assert outcome(await flow.call("go", budget=Budget(requests=3), **run)) == outcome(expected)
    assert desk.seen == plain.seen
    await store.aclose()
    assert not any(CARD.encode() in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("writes", range(2, 9))
async def test_a_kill_at_any_write_leaves_no_card_once_the_run_waits(store, run, writes):
    desk = Desk()
    flow = (
        as_agent(str.strip) >> desk.fetch >> desk.guard >> desk.fetch >> Retry(desk.guard) >> wait
    )
    with suppress(StoreError, Paused):
        await flow.call(f" {CARD}", store=Dying(store, writes), run_id="run")
    with pytest.raises(Paused):
        await flow.call(f" {CARD}", **run)
    assert CARD not in await kept(store)
    assert (await flow.resume("run", store=store, human=bool)).output == "heard 3"
    assert desk.model.requests[-1].messages[-1].text == "+ticket [card]"
    assert len(desk.fetched) + len(desk.model.requests) <= 5  # the one in flight has no record


async def test_a_retry_at_work_keeps_the_message_that_it_sends_again(store, run, steps):
    desk = Desk()
    flow = desk.fetch >> Retry(Guard(SequentialFlow([wait, steps("send")]), input=hide), 2, wait=0)
    steps.down.add("send")
    with pytest.raises(Paused) as paused:
        await flow.call("go", **run)
    with pytest.raises(Paused):
        await flow.call("go", answers={paused.value.questions[0].id: True}, **run)
    steps.down.clear()
    assert (await flow.resume("run", store=store, human=bool)).output == "+ticket [card] send"


@pytest.mark.parametrize("recover", [lambda a: Retry(a, 2, wait=0), lambda a: Fallback([a, a])])
async def test_a_run_that_has_used_up_its_attempts_fails_with_no_card(recover, store, run, steps):
    desk = Desk()
    flow = desk.fetch >> recover(Guard(steps("send"), input=hide))
    steps.down.add("send")
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await flow.call("go", **run)
        assert CARD not in await kept(store)
    steps.down.clear()
    assert (await flow.call("go", **run)).output == "+ticket [card] send"
    assert (steps.runs["send"], desk.fetched) == (5, ["go"])


@pytest.mark.parametrize(("summary", "fetches"), [(str, 2), (len, 1)])
async def test_a_retried_failure_repeats_only_the_steps_whose_message_it_changes(
    summary, fetches, store, run, steps
):
    desk = Desk()
    collecting = MapFlow(steps("look"), errors="collect")
    flow = as_agent(str.split) >> collecting >> summary >> desk.fetch >> desk.waiting
    steps.down.add("look")
    with pytest.raises(Paused):
        await flow.call("a", **run)
    steps.down.clear()
    assert (await flow.resume("run", store=store, retry_failed=True, human=bool)).completed
    assert len(desk.fetched) == fetches
    assert CARD not in await kept(store)


async def test_a_map_keeps_only_the_items_that_retry_failed_will_check_again(store, run, steps):
    desk = Desk()
    other = CARD.replace("4", "5")
    seen = []

    async def check(text):
        seen.append(text)
        if text == other and steps.down:
            raise ConnectionError
        return hide(text)

    async def fetch_all(_):
        return [other, CARD]

    flow = as_agent(fetch_all) >> MapFlow(Guard(desk.agent, input=check), 1, "collect")
    steps.down.add("check")
    assert not (await flow.call("go", **run)).completed
    assert CARD not in await kept(store)
    steps.down.clear()
    result = await flow.resume("run", store=store, retry_failed=True)
    assert (result.output, seen) == (["heard 1", "heard 1"], [other, CARD, other])


async def test_a_map_keeps_an_item_until_after_step_has_seen_it(store, run):
    desk = Desk()
    other = CARD.replace("4", "5")
    guard = Guard(BranchFlow(len, {7: str, 1: wait}), input=lambda text: hide(text) or "?")
    flow = MapFlow(guard, concurrency=1).hook(after_step=desk.note)
    with pytest.raises(Paused):
        await flow.call([CARD, other], **run)
    assert CARD not in await kept(store)
    await flow.resume("run", store=store, human=bool)
    assert desk.hooked == [("guard", CARD), ("guard", other)]


async def test_after_step_gets_the_item_again_when_a_larger_budget_goes_on_with_it(run):
    desk = Desk()
    guard = Guard(CycleFlow([desk.agent], cycles=2), input=hide)
    flow = MapFlow(guard).hook(after_step=desk.note)
    for requests in (1, 2):
        await flow.call([CARD], budget=Budget(requests=requests), **run)
    assert desk.hooked == [("guard", CARD)] * 2


async def test_a_guard_whose_step_hook_asks_can_be_resumed(store, run):
    guard = Desk().guard.hook(before_step=wait)
    with pytest.raises(Paused) as paused:
        await guard.call(CARD, **run)
    with pytest.raises(Paused):
        await guard.call(CARD, answers={paused.value.questions[0].id: True}, **run)
    assert (await guard.resume("run", store=store, human=bool)).output == "heard 1"
    assert CARD not in await kept(store)


@pytest.mark.parametrize("is_in_a_flow", [False, True])
async def test_a_nested_run_keeps_only_turns_that_a_flow_can_go_on_with(is_in_a_flow, store, run):
    desk = Desk()

    @as_agent
    async def wrapper(message):
        inner = desk.fetch >> desk.agent >> desk.fetch >> Guard(str, input=hide)
        return (await inner.call(message, **run)).output

    @as_agent
    async def own_code(message):
        return await desk.agent.call(await wait((await wrapper.call(message)).output))

    outer = wrapper >> wait >> desk.agent if is_in_a_flow else own_code
    with pytest.raises(Paused):
        await outer.call("go", store=store, run_id="outer")
    result = await outer.resume("outer", store=store, human=bool)
    assert result.output == ("heard 3" if is_in_a_flow else "heard 1")
    assert (CARD in await kept(store)) is is_in_a_flow


async def test_a_graph_leaves_out_only_the_values_that_led_to_a_guard_with_its_words():
    guard = Guard(str, input=lambda text: text.replace("1 555", "[phone]"))
    nodes = [wired(lambda order: "call 1 555", "order", "ticket"), wired(guard, "ticket", "reply")]
    flow = Graph([wired(lambda order: 1, "order", "count"), *nodes])
    for message in ("T1", (await flow.call("T1")).output):
        values = (await flow.call(message)).output
        assert values == {"order": "T1", "count": 1, "reply": "call [phone]"}


@pytest.mark.parametrize("name", ["own node", "loop", "after a loop"])
async def test_a_graph_returns_no_card_with_or_without_a_store(store, run, name):
    def build(desk):
        checked = desk.guard >> wait >> wait  # which a replay skips, guard and all

        async def own(ticket):
            return (await checked.call(ticket)).output

        def again(reply):
            return END if reply == "heard 3" else "reply" if name == "after a loop" else "ticket"

        fetch = wired(desk.fetch, "go", "ticket")
        if name == "own node":
            return Graph([fetch, node(own, output_name="reply")])
        targets = ["reply" if name == "after a loop" else "ticket", END]
        return Graph([fetch, wired(checked, "ticket", "reply"), route(again, targets=targets)])

    expected = (await build(Desk()).call("go", human=bool)).output
    assert expected.keys() == {"go", "reply"}
    answers = {}
    while True:
        try:
            result = await build(Desk()).call("go", answers=answers, **run)
            break
        except Paused as paused:
            answers = {paused.questions[0].id: True}
    assert result.output == expected
    assert CARD not in await kept(store)


async def test_a_graph_keeps_a_value_that_a_node_has_yet_to_read(store, run):
    desk = Desk()

    async def join(ticket, reply):
        desk.hooked.append(ticket)

    flow = graph(desk, desk.waiting, node(join))
    with pytest.raises(Paused):
        await flow.call("go", **run)
    assert f"TICKET {CARD}" not in await kept(store)
    await flow.resume("run", store=store, human=bool)
    assert desk.hooked == [f"ticket {CARD}"]


@pytest.mark.parametrize(
    "build",
    [
        lambda it, *more: graph(it, it.waiting, *(wired(each, "ticket", "new") for each in more)),
        lambda it, *more: it.fetch >> BroadcastFlow([it.waiting, *more]),
    ],
)
async def test_a_new_step_is_refused_a_value_that_has_gone(build, run, steps):
    with pytest.raises(Paused):
        await build(Desk()).call("go", **run)
    with pytest.raises(ReplayError):
        await build(Desk(), steps("new")).call("go", human=bool, **run)
    assert not steps.runs


async def test_a_skipped_node_leaves_its_loop_the_task_that_it_checked(run):
    async def task(reply):
        await wait(reply)
        return current_cycle().task

    inner = Graph(
        [
            wired(Guard(str, input=hide) >> Desk().fetch, "card", "ticket"),
            wired(Guard(task, input=hide), "ticket", "reply"),
        ],
        output="reply",
    )
    flow = CycleFlow([inner], cycles=1)
    with pytest.raises(Paused):
        await flow.call(CARD, **run)
    assert (await flow.call(CARD, human=bool, **run)).output == "+[card]"


async def test_a_failed_graph_has_the_same_work_so_far_after_a_resume(store, run, steps):
    desk = Desk()
    flow = graph(desk, desk.guard, wired(steps("send"), "reply", "sent"))
    steps.down.add("send")
    for options in ({}, run, run):
        with pytest.raises(ConnectionError) as failure:
            await flow.call("go", **options)
        work = partial_result(failure.value).output
        assert work == {"go": "go", "ticket": None, "upper": None, "reply": "heard 1"}
    assert CARD not in await kept(store)


async def test_a_guard_round_another_finds_its_reply_after_a_resume(store, run):
    def build():
        agent = LLMAgent(name="agent", model=ScriptedModel([f"card {CARD}"]))
        return Guard(Guard(agent, output=hide) >> wait, output=str.upper)

    plain = Memory()
    await build().call("go", human=bool, memory=plain)
    with pytest.raises(Paused):
        await build().call("go", memory=store.memory("ann"), **run)
    assert CARD not in await kept(store)
    await build().resume("run", store=store, human=bool)
    said = [await memory.transcript() for memory in (plain, store.memory("ann"))]
    assert [[each.message.text for each in one] for one in said] == [["go", "+CARD [CARD]"]] * 2


@pytest.mark.parametrize(
    "build",
    [lambda it: it.fetch >> str.split >> MapFlow(it.guard >> wait), AFTER_A_FETCH["after_step"]],
)
async def test_each_fork_point_that_is_left_leads_to_the_same_output(store, run, build):
    flow = SequentialFlow([build(Desk()), wait])
    expected = await flow.call("go", human=bool)
    with pytest.raises(Paused) as paused:
        await flow.call("go", **run)
    with pytest.raises(Paused):
        await flow.call("go", answers={paused.value.questions[-1].id: True}, **run)
    for point in await fork_points("run", store=store):
        fork = await flow.fork("run", store=store, before=point, human=bool)
        assert fork.output == expected.output


async def test_a_fork_or_a_deploy_cannot_reach_into_sealed_steps(store, run):
    desk = Desk()
    flow = desk.fetch >> str.upper >> desk.guard >> wait
    with pytest.raises(Paused):
        await flow.call("go", **run)
    for point in await fork_points("run", store=store):
        assert (await flow.fork("run", store=store, before=point, human=bool)).output == "heard 1"
    with pytest.raises(ConfigError, match="a guard had not passed"):
        await flow.fork("run", store=store, before="upper")
    with pytest.raises(ReplayError, match="its place held 'upper'"):
        await (desk.fetch >> str.lower >> desk.guard >> wait).call("go", **run)
    with pytest.raises(ReplayError, match=r"fetch' no longer fits .* a guard emptied its entry"):
        await (desk.fetch >> str.upper >> desk.agent >> wait).call("go", **run)


async def test_a_message_that_was_sent_to_a_loop_round_a_guard_is_kept_as_checked(store, run):
    desk = Desk()
    flow = CycleFlow([desk.guard, wait], observer=str.upper, cycles=math.inf)
    answers = {}
    for cycle in (1, 2, 3):
        with pytest.raises(Paused) as paused:
            await flow.call("go", answers=answers, **run)
        answers = {paused.value.questions[0].id: True}
        if cycle == 1:
            await store.send("run", f"and {CARD}")
    assert "and [card]" in repr(desk.model.requests[1].messages)
    assert CARD not in await kept(store)


async def test_a_loop_still_returns_the_draft_that_its_last_guard_was_given():
    desk = Desk()
    flow = CycleFlow([desk.guard, desk.fetch], cycles=3)
    result = await flow.call("go", budget=Budget(requests=2))
    assert [each.draft for each in result.history] == ["+ticket [card]", f"ticket {CARD}"]
    assert result.output == f"ticket {CARD}"


async def test_what_a_guard_passes_goes_if_one_beneath_it_does_not(store, run):
    await Guard(Desk().guard, input=str.strip).call(f" card {CARD}", **run)
    assert CARD not in await kept(store)


async def test_sealed_steps_leave_the_turns_of_another_task_alone(store, run):
    desk = Desk()
    other = LLMAgent(name="other", model=ScriptedModel(lambda it: str(len(it.messages))))

    async def slowly(message):
        await other_has_spoken.wait()
        return message

    @as_agent
    async def both(message):
        async with anyio.create_task_group() as group:
            group.start_soon((as_agent(slowly) >> desk.fetch >> desk.guard).call, message)
            await anyio.wait_all_tasks_blocked()
            await other.call("a")
            other_has_spoken.set()
        return await other.call(await wait("b"))

    other_has_spoken = anyio.Event()
    with pytest.raises(Paused):
        await both.call("go", memory=store.memory("ann"), **run)
    assert CARD not in await kept(store)
    assert (await both.resume("run", store=store, human=bool)).output == "3"

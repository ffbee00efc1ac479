"""Once a guard has ended, a store and a cache keep only the text that it has passed."""

import re
from contextlib import suppress

import anyio
import pytest

from loopwright import (
    BestOf,
    Budget,
    BudgetExceeded,
    Cache,
    Client,
    ConfigError,
    CycleFlow,
    Deny,
    Fallback,
    Graph,
    Guard,
    HandoffFlow,
    LLMAgent,
    MapFlow,
    Memory,
    Paused,
    Race,
    ReplayError,
    Retry,
    SequentialFlow,
    StoppedByGuard,
    StoreError,
    ToolCall,
    Verdict,
    as_agent,
    ask,
    current_call,
    node,
)
from loopwright.stores import fork_points, read_run
from loopwright.testing import ScriptedModel
from tests.support.journals import Dying

pytestmark = pytest.mark.anyio
ON_BOTH_STORES = True
MINE, OTHER = "4111111111111111", "5500000000000004"


def hide(text):
    return re.sub(r"\d{16}", "[card]", text)


def refuse(text):
    return Deny("a card") if hide(text) != text else None


def chatty(reply=f"Your other card is {OTHER}"):
    model = ScriptedModel(lambda request: f"{reply} {len(request.messages)}")
    return LLMAgent(name="agent", model=model), model


def cards_in(folder):
    data = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return [card for card in (MINE, OTHER) if card.encode() in data]


@pytest.mark.parametrize(
    "checks", [(hide, hide), (hide, refuse), (refuse, hide)], ids=["hidden", "reply", "message"]
)
async def test_no_card_stays_on_disk_and_the_run_still_replays(store, run, tmp_path, checks):
    agent, model = chatty()
    guard = Guard(agent, input=checks[0], output=checks[1])
    options = {"cache": Cache(tmp_path / "cache"), "budget": Budget(seconds=60), **run}
    first = await guard.call(f"card {MINE}", memory=store.memory("ann"), **options)
    said, requests = await store.memory("ann").transcript(), len(model.requests)

    again = [await guard.call(f"card {MINE}", **options), await guard.resume("run", store=store)]
    for result in (*again, (await read_run("run", store=store)).result):
        assert (result.output, result.stopped) == (first.output, first.stopped)
        assert (result.usage, result.completed) == (first.usage, first.completed)
    assert isinstance(first.stopped, StoppedByGuard) == (refuse in checks)
    assert (await store.memory("ann").transcript(), len(model.requests)) == (said, requests)
    with pytest.raises(ReplayError, match="another message"):
        await guard.call("card 1234123412341234", **run)
    await store.aclose()
    assert cards_in(tmp_path) == []
    kept = repr([await store.read("run", limit=10_000), [e async for e in store.follow("run")]])
    assert MINE not in kept
    assert OTHER not in kept


async def test_a_paused_run_keeps_its_checked_message_and_conversation(store, run):
    def build():
        agent, model = chatty()
        inner = CycleFlow([Guard(agent, output=hide), ask], cycles=3)
        return Guard(inner, input=hide), model

    flow, plain = build()
    expected = await flow.call(f"card {MINE}", human=lambda _: "more")
    flow, model = build()
    answers = {}
    for _ in range(3):
        with pytest.raises(Paused) as paused:
            await flow.call(f"card {MINE}", answers=answers, **run)
        answers = {paused.value.questions[0].id: "more"}
        assert not re.search(f"{MINE}|{OTHER}", str(await store.read("run")))
    assert (await flow.resume("run", store=store, answers=answers)).usage == expected.usage
    assert model.requests == plain.requests

    points = await fork_points("run", store=store)
    assert not any(point.endswith(("agent", "hide")) for point in points)
    await flow.fork("run", store=store, before="cycle 3", human=lambda _: "more")
    assert model.requests[-1] == plain.requests[-1]


async def test_a_guard_that_a_budget_cut_short_can_still_go_on(run):
    flow = Guard(CycleFlow([chatty("fine")[0]], cycles=3), output=hide)
    assert not (await flow.call("x", budget=Budget(requests=2), **run)).completed
    assert (await flow.call("x", budget=Budget(requests=3), **run)).output == "fine 5"


async def test_a_reply_that_passes_as_it_is_is_cached(tmp_path):
    agent, model = chatty("fine")
    for _ in range(2):
        await Guard(agent, output=hide).call("x", cache=Cache(tmp_path))
    assert len(model.requests) == 1


async def test_an_emptied_effect_is_still_not_repeated_by_a_fork(steps, store, run):
    flow = SequentialFlow(
        [as_agent(str.strip), Guard(steps("pay", at_most_once=True), output=hide)]
    )
    await flow.call("x", **run)
    with pytest.raises(Exception, match="could repeat 'guard/pay'"):
        await flow.fork("run", store=store, before="strip")


async def cards_kept(store, folder):
    """Search the bytes on disk, and for Postgres all that the store gives back."""
    runs = [each.run_id for each in await store.runs()]
    kept = [await store.read(run_id, limit=10_000) for run_id in runs]
    kept += [[event async for event in store.follow(run_id)] for run_id in runs]
    kept.append(await store.memory("ann").transcript())
    await store.aclose()
    return cards_in(folder) + [card for card in (MINE, OTHER) if card in repr(kept)]


async def tidy(text):
    return text.strip().lower()


async def reject(draft):
    return Verdict(False, "again", score=len(draft))


async def look_up(name):
    return f"{name} has {OTHER}"


def fails_first(agent):
    tries = []

    async def send(text):
        tries.append(text)
        if len(tries) == 1:
            raise ConnectionError("no line")
        return text

    return agent >> send


async def stall(text):
    await anyio.sleep_forever()


def outrun(agent):
    has_spoken = anyio.Event()

    async def say_so(text):
        has_spoken.set()
        return text

    async def rival(_):
        await has_spoken.wait()
        return "first"

    return Race([Guard(agent >> say_so >> stall, output=hide), rival])


def with_tool(tool):
    model = ScriptedModel(
        lambda request: "done" if request.messages[1:] else ToolCall(tool.name, {"name": "ann"})
    )
    return LLMAgent(name="desk", model=model, tools=[tool])


def hooked(guard):
    guard.hook(before_call=tidy)
    return guard


ROUND_THE_MESSAGE = {
    "after a step": lambda agent: tidy >> Guard(agent, input=hide),
    "before a step": lambda agent: Guard(agent, input=hide) >> tidy,
    "denied": lambda agent: tidy >> Guard(agent, input=refuse),
    "retry": lambda agent: Retry(Guard(fails_first(agent), input=hide), wait=0),
    "loop": lambda agent: CycleFlow([Guard(agent, input=hide)], observer=reject, cycles=2),
    "checkpoints": lambda _: CycleFlow([tidy, Guard(tidy, input=hide)], cycles=70),
    "best of": lambda agent: BestOf(Guard(agent, input=hide), 2, judge=reject),
    "graph": lambda agent: Graph(
        [
            node(tidy, output_name="clean"),
            node(Guard(agent, input=hide), input_name="clean", output_name="reply"),
        ],
        output="reply",
    ),
    "handoff": lambda agent: tidy >> Guard(HandoffFlow([agent, other_agent()]), input=hide),
    "hook": lambda agent: hooked(Guard(agent, input=hide)),
    "in an output guard": lambda agent: Guard(Guard(agent, input=hide), output=hide),
    "in an input guard": lambda agent: Guard(look_up >> Guard(agent, input=hide), input=hide),
    "in a tool": lambda _: Guard(
        with_tool(SequentialFlow([look_up, Guard(tidy, input=hide)], name="find")), input=hide
    ),
}
ROUND_THE_REPLY = {
    "failed": lambda agent: Retry(Guard(fails_first(agent), output=hide), wait=0),
    "fallback": lambda agent: Fallback([Guard(fails_first(agent), output=hide), tidy]),
    "out of cycles": lambda agent: Guard(
        CycleFlow([agent], observer=reject, cycles=2), output=hide
    ),
    "outrun": outrun,
    "failed candidate": lambda agent: Guard(
        BestOf(fails_first(agent), 2, judge=as_agent(len)), output=hide
    ),
    "shared start": lambda agent: Retry(
        Guard(agent >> as_agent(tidy, at_most_once=True), output=hide)
    ),
    "own memory": lambda agent: Guard(
        LLMAgent(name="own", model=ScriptedModel([f"It is {OTHER}"]), memory=Memory()), output=hide
    ),
}


def other_agent():
    return LLMAgent(name="other", model=ScriptedModel(["never"]))


@pytest.mark.parametrize("name", ROUND_THE_MESSAGE | ROUND_THE_REPLY)
async def test_no_card_outlasts_a_run_wherever_its_guard_is(store, run, tmp_path, name):
    is_input = name in ROUND_THE_MESSAGE
    build = (ROUND_THE_MESSAGE | ROUND_THE_REPLY)[name]
    message = f" Card {MINE} " if is_input else "hello"
    reply = "fine" if is_input else f"It is {OTHER}"
    plain = await build(chatty(reply)[0]).call(message)
    agent, model = chatty(reply)
    flow, memory = build(agent), store.memory("ann")
    first = await flow.call(message, memory=memory, cache=Cache(tmp_path / "cache"), **run)
    said, requests = await memory.transcript(), len(model.requests)

    again = [await flow.call(message, **run), await flow.resume("run", store=store)]
    for result in (plain, *again, (await read_run("run", store=store)).result):
        assert (result.output, result.stopped) == (first.output, first.stopped)
        assert (result.completed, result.cycles) == (first.completed, first.cycles)
        assert [each.draft for each in result.history] == [each.draft for each in first.history]
    assert [result.usage for result in again] == [first.usage] * 2
    assert (await memory.transcript(), len(model.requests)) == (said, requests)
    with pytest.raises(ReplayError, match="another message"):
        await flow.call("another", **run)
    assert await cards_kept(store, tmp_path) == []


async def test_text_that_a_resume_needs_goes_when_the_run_ends(store, run, tmp_path):
    agent, model = chatty()
    flow = tidy >> Guard(fails_first(agent), input=hide, output=hide)
    with pytest.raises(ConnectionError):
        await flow.call(f"card {MINE}", **run)
    assert (await flow.resume("run", store=store)).output == "Your other card is [card] 1"
    assert len(model.requests) == 1
    assert await cards_kept(store, tmp_path) == []


@pytest.mark.parametrize("last", [ask, "failure", "live"])
async def test_an_abort_empties_what_a_guard_has_left(store, run, tmp_path, last):
    async def fail(_):
        raise ConnectionError

    async def abort(_):
        await store.abort("run")
        await anyio.sleep_forever()

    last = {"failure": fail, "live": abort}.get(last, as_agent(lambda _: "Go on?") >> ask)
    flow = tidy >> Guard(chatty()[0] >> last, input=hide, output=hide)
    with suppress(Paused, ConnectionError):
        await flow.call(f"card {MINE}", **run)
    await store.abort("run")
    assert (await read_run("run", store=store)).result.usage.requests == 1
    assert await cards_kept(store, tmp_path) == []


async def test_a_collected_failure_keeps_its_text_until_it_is_retried(store, run, tmp_path):
    flow = Guard(MapFlow(fails_first(chatty()[0]), errors="collect") >> str, output=hide)
    assert "no line" in (await flow.call(["a"], **run)).output
    assert "[card]" in (await flow.resume("run", store=store, retry_failed=True)).output
    assert await cards_kept(store, tmp_path) == []


async def test_a_sent_message_and_a_context_are_kept_only_as_checked(store, run, tmp_path):
    agent, model = chatty("fine")
    flow = Guard(CycleFlow([agent, ask], cycles=2), input=hide)
    with pytest.raises(Paused):
        await flow.call("hello", client=Client(context=(("card", OTHER),)), **run)
    await store.send("run", f"and {MINE}")
    await flow.resume("run", store=store, human=lambda _: "more")
    assert "and [card]" in model.requests[-1].messages[-1].text
    assert await cards_kept(store, tmp_path) == []


async def test_a_sealed_run_gives_a_new_memory_and_a_new_folder_what_it_made(store, run, tmp_path):
    async def save(text):
        (current_call().workspace / "reply.txt").write_text(hide(text))
        return text

    folder, memories = tmp_path / "work", [Memory(), Memory()]
    folder.mkdir()
    flow = Guard(chatty()[0] >> save, output=hide)
    for memory in memories:
        result = await flow.call("x", workspace=folder, memory=memory, **run)
        assert (folder / "reply.txt").read_text() == result.output == "Your other card is [card] 1"
        assert result.changes.files == ("reply.txt",)
        (folder / "reply.txt").unlink()
    first, second = [[each.message for each in await it.transcript()] for it in memories]
    assert len(first) == 2
    assert first == second
    assert await cards_kept(store, tmp_path) == []


async def test_a_fork_may_begin_only_before_what_was_emptied(store, run):
    agent, _ = chatty()
    flow = tidy >> Retry(Guard(fails_first(agent), output=hide), wait=0) >> str.upper
    first = await flow.call("x", **run)
    with pytest.raises(ConfigError, match="a guard had not passed"):
        await flow.fork("run", store=store, before="upper")
    assert (await flow.fork("run", store=store, before="retry")).output == first.output


async def test_the_steps_after_a_sequences_last_guard_can_still_be_read(store, run, tmp_path):
    guard = Guard(tidy, input=hide)
    await SequentialFlow([guard, look_up, guard, chatty("fine")[0]]).call(f"Card {MINE}", **run)
    stored = await read_run("run", store=store)
    passed = "card [card] has [card]"
    assert [step.output for step in stored.result.steps] == [None, None, passed, "fine 1"]
    assert [sent.messages[0].text for sent in stored.requests] == [passed]
    assert await cards_kept(store, tmp_path) == []


async def test_a_check_that_only_reshapes_a_message_costs_no_fork(store, run):
    flow = look_up >> Guard(tidy, input=str.upper) >> str.title
    first = await flow.call("ann", **run)
    assert (await flow.fork("run", store=store, before="title")).output == first.output


async def test_a_run_that_was_out_of_seconds_goes_on_before_it_is_emptied(store, run, tmp_path):
    is_slow = True

    async def judge(_):
        await anyio.sleep(60 if is_slow else 0)
        return Verdict(True)

    flow = tidy >> Guard(CycleFlow([chatty()[0]], observer=judge), input=hide, output=hide)
    with suppress(BudgetExceeded):
        assert not (await flow.call(f"card {MINE}", budget=Budget(seconds=0.3), **run)).completed
    is_slow = False
    assert (await flow.resume("run", store=store, budget=Budget(seconds=60))).completed
    assert await cards_kept(store, tmp_path) == []


async def test_a_run_that_fails_after_it_was_emptied_resumes_from_its_seal(store, run, monkeypatch):
    async def full(*_, **__):
        raise StoreError("The disk is full.")

    async def fill_up(text):
        monkeypatch.setattr(store, "write_log", full)
        return text

    agent, model = chatty("fine")
    flow, memory = tidy >> Guard(agent, input=hide) >> fill_up, store.memory("ann")
    with pytest.raises(StoreError, match="full"):
        await flow.call(f"card {MINE}", memory=memory, **run)
    assert MINE not in repr(await store.read("run"))
    monkeypatch.undo()
    assert (await flow.resume("run", store=store)).output == "fine 1"
    assert [each.message.text for each in await memory.transcript()] == ["card [card]", "fine 1"]
    assert len(model.requests) == 1


@pytest.mark.parametrize("writes", range(3, 12))
async def test_no_card_outlasts_a_run_that_was_killed_at_any_write(writes, store, run):
    flow = CycleFlow([Guard(tidy, input=hide)], observer=reject, cycles=2)
    with suppress(StoreError):
        await flow.call(f"card {MINE}", store=Dying(store, writes), run_id="run")
    assert (await flow.call(f"card {MINE}", **run)).cycles == 2
    assert MINE not in repr(await store.read("run"))


async def test_an_inner_guard_that_only_adds_to_its_message_costs_no_steps(run):
    inner = Guard(tidy, input=lambda text: f"{text}!")
    flow = CycleFlow([Guard(inner, output=hide)], cycles=2)
    for _ in range(2):
        assert len((await flow.call("Hello", **run)).steps) == 2


async def test_an_abort_empties_a_run_that_ends_before_it_hears_of_it(store, run):
    async def abort_and_cancel(_):
        await store.abort("run")
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await (tidy >> Guard(abort_and_cancel, input=hide)).call(f"card {MINE}", **run)
    assert MINE not in repr(await store.read("run"))

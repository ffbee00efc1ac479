"""A message that is sent to a run is taken once by its outermost loop, or is left unread."""

import json
import math
import subprocess

import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    Deny,
    Fallback,
    Flow,
    Guard,
    Image,
    InboxFullError,
    LLMAgent,
    Memory,
    Message,
    Paused,
    Race,
    Retry,
    RunFinishedError,
    SequentialFlow,
    TextDelta,
    Timeout,
    UnknownRunError,
    Verdict,
    as_agent,
    ask,
    current_cycle,
    partial_result,
    read_result,
)
from loopwright.models import ModelError
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.fork_server import PYTHON

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend"), pytest.mark.steady_clock]


@pytest.fixture
def store(empty_store_file):
    with SQLiteStore(empty_store_file) as store:
        yield store


@pytest.fixture(params=["plain", "watched", "stored", "sent to the store"])
def steer(request, store):
    """`await steer(flow)` runs it, and its steps can `await steer.send(message)`."""

    async def steer(flow, message="task"):
        options = {"watched": {"on_event": lambda _: None}, "plain": {}}.get(request.param)
        async with flow.start(message, **{"store": store} if options is None else options) as run:
            steer.send = run.send
            if request.param == "sent to the store":
                steer.send = lambda message: store.send(run.run_id, message)
            result = await run.result()
        if run.run_id:
            replayed = await flow.resume(run.run_id, store=store)
            assert (replayed.output, replayed.unread) == (result.output, result.unread)
            assert (await read_result(run.run_id, store=store)).unread == result.unread
        return result

    return steer


def sending(steer, *messages, then=lambda given: given):
    """A step that sends the messages the first time that it runs."""
    waiting = list(messages)

    async def step(given):
        while waiting:
            await steer.send(waiting.pop(0))
        return then(given)

    return step


def said(result):
    return [message.text for message in result.state.messages if message.role == "user"]


def more(draft):
    return Verdict("shorter" in draft, "More.")


async def test_an_endless_cycle_takes_it_with_its_next_feedback(steer):
    cycle = CycleFlow([sending(steer, "shorter", "now")], observer=more, cycles=math.inf)
    result = await steer(SequentialFlow([Retry(cycle)]))
    assert (result.output, result.unread) == ("More.\n\nshorter\n\nnow", [])


async def test_a_cycle_with_no_observer_keeps_its_draft_and_shows_the_message(steer):
    def note(seen):
        return [*seen, [current_cycle().feedback, list(current_cycle().sent)]]

    result = await steer(CycleFlow([sending(steer, "shorter", then=note)], cycles=3), [])
    assert result.output == [[None, []], ["shorter", ["shorter"]], [None, ["shorter"]]]


async def test_a_model_in_a_cycle_gets_it_once_and_from_the_cycle(steer):
    reply = sending(steer, "shorter", then=lambda _: "draft")
    for observer, expected in (more, "More.\n\nshorter"), (None, "draft\n\nshorter"):
        writer = LLMAgent(name="writer", model=ScriptedModel(reply))
        result = await steer(CycleFlow([writer], observer=observer, cycles=2))
        assert said(result.steps[1 + bool(observer)]) == ["task", expected]
        reply = sending(steer, "shorter", then=lambda _: "draft")


async def test_a_message_outweighs_earlier_scores_and_a_stall(steer):
    async def write(_):
        if current_cycle().number == 2:
            await steer.send("shorter")
        return f"draft {current_cycle().number}"

    def score(draft):
        return Verdict(False, score=-int(draft[-1]))

    flow = CycleFlow([write], observer=score, cycles=9, patience=1, returns="best", revise="best")
    result = await steer(flow)
    assert (result.output, result.cycles) == ("draft 3", 4)


async def test_a_model_agent_takes_it_before_its_next_turn(steer):
    picture = Message.user("and this", images=[Image("data:image/png;base64,AAAA")])

    async def look() -> str:
        await steer.send(picture)
        return "looked"

    model = ScriptedModel([tool_call("look"), "Done."])
    await steer(LLMAgent(model=model, tools=[look]))
    assert [m.role for m in model.requests[1].messages] == ["user", "assistant", "tool", "user"]
    assert model.requests[1].messages[-1] == picture


async def test_a_message_during_the_answer_gets_an_answer_too(steer):
    reply = sending(steer, "second", then=lambda request: f"re {request.messages[-1].text}")
    result = await steer(LLMAgent(model=ScriptedModel(reply)))
    assert (result.output, result.completed, result.unread) == ("re second", True, [])


@pytest.mark.parametrize(
    "build",
    [
        lambda step, model: SequentialFlow([step]),
        lambda step, model: CycleFlow([step], observer=model, break_signals=()),
        lambda step, model: step >> Race([model]),
    ],
)
async def test_what_no_loop_can_use_is_unread(steer, build):
    model = LLMAgent(model=ScriptedModel(["Fine."]))
    result = await steer(build(sending(steer, "late", {"n": 1}), model))
    assert result.unread == ["late", {"n": 1}]


async def test_only_one_of_two_loops_side_by_side_takes_it(steer):
    agents = [LLMAgent(name=name, model=ScriptedModel(["Fine."])) for name in "ab"]
    result = await steer(sending(steer, "once") >> BroadcastFlow(agents))
    assert sorted(map(said, result.steps[1].steps)) == [["task"], ["task", "once"]]


async def test_a_failed_attempt_gives_its_messages_to_the_next(steer):
    agent = LLMAgent(model=ScriptedModel([ModelError("down"), "Fine."]))
    result = await steer(sending(steer, "keep me") >> Retry(agent, wait=0))
    assert (said(result.steps[1]), result.unread) == (["task", "keep me"], [])


@pytest.mark.parametrize("late", [False, True])
async def test_an_attempt_that_is_undone_after_its_loop_ended_gives_them_back(steer, late):
    async def spoil(_):
        await anyio.sleep(60 * late)
        raise ValueError("no good")

    def agent(name):
        return LLMAgent(name=name, model=ScriptedModel(lambda request: request.messages[-1].text))

    first = Timeout(agent("first") >> spoil, 0.3 if late else 60)
    result = await steer(sending(steer, "keep me") >> Fallback([first, agent("second")]))
    assert (result.output, result.unread) == ("keep me", [])
    result = await steer(sending(steer, "keep me") >> Fallback([first, str.upper]))
    assert (result.output, result.unread) == ("TASK", ["keep me"])


async def test_a_message_is_unread_once_though_the_store_never_heard_it_was_fetched(store):
    class Slow:
        def __getattr__(self, name):
            return getattr(store, name)

        async def acknowledge(self, lease, through):
            run.abort()
            await anyio.sleep_forever()

    async def send(message):
        await store.send("run", "once")
        return message

    flow = CycleFlow([send], cycles=2)
    async with flow.start("task", store=Slow(), run_id="run") as run:
        assert (await run.result()).unread == ["once"]
    assert (await read_result("run", store=store)).unread == ["once"]


@pytest.mark.parametrize("ruling", [None, Deny("no")])
async def test_the_check_of_a_message_is_not_the_work_of_the_loop(steer, ruling):
    class Listening(Flow):
        async def orchestrate(self, context, message):
            take = context.claim_messages()
            await context.step(self.parts[0], message)
            await take()
            if ruling is None:
                raise ValueError("no good")
            return "done"

    flow = Listening([sending(steer, "sent", then=lambda _: "draft")])
    guard = Guard(flow, input=[lambda text: ruling if text == "sent" else None])
    if ruling is None:
        with pytest.raises(ValueError) as failure:
            await steer(guard)
        assert partial_result(failure.value).output == "draft"
    else:
        assert (await steer(guard)).completed


async def test_a_message_that_stays_in_the_conversation_is_not_unread_too():
    def look() -> str:
        return "looked"

    model, memory = ScriptedModel([tool_call("look"), ModelError("down")]), Memory()
    async with LLMAgent(name="a", model=model, tools=[look]).start("task", memory=memory) as run:
        run.send("once")
        with pytest.raises(ModelError) as failure:
            await run.result()
    assert [message.text for message in memory["a"]] == ["task", "once", "", "looked"]
    assert partial_result(failure.value).unread == []


async def test_a_failed_or_aborted_run_keeps_its_unread_messages():
    async with as_agent(int).start("x") as run:
        run.send("one")
        with pytest.raises(ValueError) as failure:
            await run.result()
    assert partial_result(failure.value).unread == ["one"]
    async with as_agent(anyio.sleep).start(60) as run:
        run.send("two")
        run.abort()
        assert (await run.result()).unread == ["two"]


async def test_a_resume_takes_a_new_message_only_after_what_it_replays(store):
    async def write(feedback):
        if current_cycle().number == 3:
            await ask("Go on?")
        return feedback

    flow = CycleFlow([write], observer=more, cycles=9)
    with pytest.raises(Paused) as pause:
        await flow.call("task", store=store, run_id="run")
    await store.send("run", "shorter")
    answers = {pause.value.questions[0].id: "yes"}
    async with flow.start(store=store, run_id="run", answers=answers) as run:
        run.send("please")
        result = await run.result()
    assert (result.output, result.cycles) == ("More.\n\nplease\n\nshorter", 4)


async def test_a_resume_can_be_streamed(store):
    flow = ask >> LLMAgent(model=ScriptedModel(["Hello there"]))
    with pytest.raises(Paused) as pause:
        await flow.call("Name?", store=store, run_id="run")
    answers = {pause.value.questions[0].id: "Ann"}
    async with flow.stream(store=store, run_id="run", answers=answers) as run:
        assert "".join([e.text async for e in run if isinstance(e, TextDelta)]) == "Hello there"
    with pytest.raises(ConfigError, match="Pass a message"):
        async with flow.stream(store=store):
            pass


async def test_a_step_that_steers_a_run_of_its_own_replays(store):
    agent = LLMAgent(model=ScriptedModel(["Fine."]))

    async def outer(message):
        async with agent.start(message) as run:
            run.send("inner")
            result = await run.result()
        return [said(result), result.unread]

    for _ in range(2):
        result = await as_agent(outer).call("task", store=store, run_id="run")
        assert result.output == [["task", "inner"], []]


async def test_a_flow_of_ones_own_claims_and_screens_messages(steer):
    class Screening(Flow):
        async def orchestrate(self, context, message):
            async def shout(text):
                return text.upper()

            context.screen_messages(shout)
            take = context.claim_messages()
            inner = await context.step(self.parts[0], message)
            return [said(inner), await take()]

    agent = LLMAgent(model=ScriptedModel(sending(steer, "mine", then=lambda _: "Fine.")))
    assert (await steer(Screening([agent]))).output == [["task"], ["MINE"]]


async def test_what_cannot_be_sent_is_refused(store):
    async with as_agent(anyio.sleep).start(60, store=store) as run:
        with pytest.raises(ConfigError, match="cannot be sent"):
            run.send(object())
        for number in range(100):
            run.send(number)
        with pytest.raises(InboxFullError, match="100 unread"):
            run.send("one more")
        run.abort()
        assert (await run.result()).unread == list(range(100))
        with pytest.raises(RunFinishedError):
            run.send("late")
    with pytest.raises(UnknownRunError):
        await store.send("nobody", "hello")


def test_under_sigkill_each_message_is_taken_once_or_unread(tmp_path, anyio_backend):
    command = [*PYTHON, "-m", "tests.support.steered", tmp_path, anyio_backend, "loops"]
    logs = json.loads(subprocess.check_output(command))
    outcomes = set()
    for log in logs:
        _, conversation, unread = log[-1]
        for text in (line[1] for line in log if line[0] == "sent"):
            places = [text in conversation[0], text in conversation[1:], text in unread]
            assert " ".join(conversation + unread).count(text) == 1, log
            outcomes.add(places.index(True))
        for request in (line[1] for line in log if line[0] == "request"):
            assert request == conversation[: len(request)], log
    assert len(logs) > 15 and outcomes == {0, 1, 2}


def test_under_sigkill_a_guarded_handoff_leaks_nothing_and_says_all_once(tmp_path, anyio_backend):
    command = [*PYTHON, "-m", "tests.support.steered", tmp_path, anyio_backend, "desk"]
    logs = json.loads(subprocess.check_output(command))
    for log in logs:
        _, output, said, unread = log[-1]
        sent = [line[1] for line in log if line[0] == "sent"]
        assert sorted(text for text in said + unread if text in sent) == sorted(sent), log
        handoff = ["", "The conversation is now with billing."]
        rest = [text for text in said if text not in sent]
        assert rest == ["my ####", *handoff, "", "looked", output], log
        assert output == "It is ####." and "SECRET" not in str(log)
    assert len(logs) > 10 and any("<" in "".join(log[-1][2]) for log in logs)

"""What keeps a turn loop from ending with nothing: cuts, notices and a last turn."""

import pytest

from loopwright import (
    BestOf,
    ConfigError,
    CycleFlow,
    LLMAgent,
    Memory,
    Retry,
    State,
    StoppedByLimit,
    ToolError,
    Verdict,
    as_agent,
    default_loop,
    loop,
    waiting_for_user,
    wrap_up_loop,
)
from loopwright.models import ContextOverflowError, EmptyReplyError, TruncatedReplyError
from loopwright.models.estimate import request_tokens
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call
from tests.support.conversations import (
    assert_valid,
    by_position,
    is_summary,
    read_page,
    reader,
    results,
    scripted,
    texts,
)

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


async def fetch(size: int):
    return "start " + "x" * size + " end"


def fetcher(*batches, fits=32_000, **options):
    left = list(batches)

    def script(request):
        if request_tokens(request) > fits:
            return ContextOverflowError("Too long.")
        if is_summary(request):
            return "The gist."
        return [tool_call("fetch", size=size) for size in left.pop(0)] if left else "Done."

    return ScriptedModel(script, **options)


@pytest.mark.parametrize("window", [32_000, None, 100_000])  # known, unknown and wrong
@pytest.mark.parametrize("earlier", [[], [[20_000]]])
async def test_results_that_together_overflow_are_cut_to_fit(window, earlier, empty_store_file):
    model = fetcher(*earlier, [25_000] * 6 + [10], context_window=window)
    async with SQLiteStore(empty_store_file) as store:
        options = {"store": store, "run_id": "r"}
        result = await LLMAgent(model=model, tools=[fetch]).call("Go.", **options)
        replay = await scripted(tools=[fetch]).resume("r", store=store)
    *long, short = texts(results(result))[-7:]
    assert (result.output, short) == ("Done.", await fetch(10))
    for text in long:
        assert "was cut from 25,010" in text and len(text) > 10_000
        assert text.startswith("start") and text.endswith("end")
    assert result.state.messages[:-1] == list(model.requests[-1].messages)
    assert replay.state.messages == result.state.messages
    assert window != 32_000 or max(map(request_tokens, model.requests)) <= 32_000


async def test_results_that_a_summary_makes_room_for_stay_whole():
    model = fetcher([25_000] * 3, [25_000] * 3, context_window=32_000)
    plain = loop(until=waiting_for_user, limit=5)(think_and_act)
    result = await LLMAgent(model=model, tools=[fetch], loop=plain).call("Go.")
    assert texts(results(result)) == [await fetch(25_000)] * 3


async def think_and_act(agent, state):
    await agent.think(state)
    await agent.use_tools(state)


def obedient(**options):
    def script(request):
        is_free = request.settings["tool_choice"] == "auto"
        return "Done." if is_free else tool_call("fetch", size=1)

    return ScriptedModel(script, **options)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "fetch"}}]
)
@pytest.mark.parametrize("on_the_model", [False, True])
async def test_a_forced_tool_choice_is_lifted_after_the_first_call(choice, on_the_model):
    forced = {"settings": {"tool_choice": choice}}
    model = obedient(**forced) if on_the_model else obedient()
    agent = LLMAgent(model=model, tools=[fetch], **({} if on_the_model else forced))
    memory = Memory()
    for _ in range(2):
        assert (await agent.call("Go.", memory=memory)).output == "Done."
    assert [r.settings["tool_choice"] for r in model.requests] == [choice, "auto"] * 2


async def test_a_forced_tool_choice_stays_where_something_else_can_end_the_loop():
    def submit(state: State): ...

    for tools, turn in (([fetch, submit], default_loop.turn), ([fetch], think_and_act)):
        model = obedient(settings={"tool_choice": "required"})
        three = loop(until=waiting_for_user, limit=3)(turn)
        await LLMAgent(model=model, tools=tools, loop=three).call("Go.")
        assert [r.settings["tool_choice"] for r in model.requests] == ["required"] * 3


async def test_a_summary_is_not_told_to_call_a_tool():
    model = reader(12, context_window=1500)
    await LLMAgent(model=model, tools=[read_page], settings={"tool_choice": "required"}).call("Go.")
    assert {str(r.settings) for r in model.requests if is_summary(r)} == {"{}"}


async def test_the_third_same_failure_brings_a_notice(empty_store_file):
    outcomes = iter([False] * 5 + [True, False])

    def flaky(n: int):
        if not next(outcomes):
            raise ToolError("No.")

    calls = [tool_call("flaky", n=n) for n in (1, 2, 1, 1, 1, 1, 1)]
    agent = LLMAgent(model=by_position(*calls, "Done."), tools=[flaky])
    async with SQLiteStore(empty_store_file) as store:
        messages = (await agent.call("Go.", store=store, run_id="r")).state.messages
        assert (await agent.resume("r", store=store)).state.messages == messages
    notices = {at: m.text for at, m in enumerate(messages) if m.role == "notice"}
    assert list(notices) == [9, 12]
    assert "flaky has now failed 3 times" in notices[9] and "4 times" in notices[12]
    assert_valid(messages)


async def test_the_last_turn_asks_for_an_answer_with_no_tools():
    model = ScriptedModel(lambda r: tool_call("fetch", size=1) if r.tools else "7")
    settings = {"parallel_tool_calls": False}
    agent = LLMAgent(
        model=model, tools=[fetch], output_type=int, loop=wrap_up_loop(3), settings=settings
    )
    result = await agent.call("Go.")
    assert (result.output, result.stopped, result.completed) == (7, StoppedByLimit(3), False)
    assert [bool(r.settings) for r in model.requests] == [True, True, False]
    assert "last turn" in model.requests[-1].messages[-1].text


async def test_an_answer_before_the_last_turn_is_completed():
    agent = scripted(tool_call("fetch", size=1), "Done.", tools=[fetch], loop=wrap_up_loop(3))
    assert (await agent.call("Go.")).completed


async def test_a_tool_call_in_the_last_turn_does_not_run():
    call = tool_call("fetch", size=1)
    result = await scripted(call, "Done.", tools=[fetch], loop=wrap_up_loop(1)).call("Go.")
    assert (result.output, texts(results(result))) == ("Done.", ["This call was not run."])
    assert_valid(result.state.messages)
    with pytest.raises(EmptyReplyError, match="a tool call, not an answer"):
        await scripted(call, call, call, tools=[fetch], loop=wrap_up_loop(1)).call("Go.")


CUT_OFF = ScriptedReply("Once upon a", finish="length")


async def test_a_cut_off_text_can_be_kept_as_an_unfinished_answer(empty_store_file):
    agent = scripted(CUT_OFF, CUT_OFF, on_truncated="accept")
    async with SQLiteStore(empty_store_file) as store:
        stored = await agent.call("Go.", store=store, run_id="r")
        replay = await agent.resume("r", store=store)
    for result in (stored, replay, await agent.call("Go.", on_event=lambda _: None)):
        assert (result.output, result.completed, result.usage.requests) == ("Once upon a", False, 1)
        assert result.stopped == StoppedByLimit(result.usage.output_tokens)


@pytest.mark.parametrize("finish", [State.finish, lambda state: state.finish(state.answer)])
async def test_finish_does_not_make_a_cut_off_answer_whole(finish):
    @loop(until=waiting_for_user, limit=2)
    async def turn(agent, state):
        await agent.think(state)
        finish(state)

    assert not (await scripted(CUT_OFF, on_truncated="accept", loop=turn).call("Go.")).completed


@pytest.mark.parametrize(
    "reply",
    [
        ScriptedReply(reasoning="Let me see", finish="length"),
        ScriptedReply("Fetching.", tool_calls=[tool_call("fetch", size=1)], finish="length"),
    ],
)
async def test_a_cut_off_reply_that_is_no_answer_still_raises(reply):
    with pytest.raises(TruncatedReplyError):
        await scripted(reply, tools=[fetch], on_truncated="accept").call("Go.")


def test_only_text_can_be_accepted_cut_off():
    with pytest.raises(ConfigError, match="is for text"):
        scripted(on_truncated="accept", output_type=int)
    with pytest.raises(ConfigError, match="on_truncated"):
        scripted(on_truncated="keep")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda writer: [writer],
        lambda writer: [writer, str.upper],
        lambda writer: [Retry(writer) >> as_agent(str.upper)],
        lambda writer: [BestOf(writer, 1, judge=len)],
        lambda writer: [CycleFlow([writer], observer=lambda draft: Verdict(False))],
    ],
)
@pytest.mark.parametrize("judge", [{"observer": lambda draft: Verdict(True)}, {"until": bool}])
async def test_an_approval_does_not_make_a_cut_off_draft_whole(wrap, judge, empty_store_file):
    def flow(reply):
        return CycleFlow(wrap(scripted(reply, on_truncated="accept")), cycles=2, **judge)

    async with SQLiteStore(empty_store_file) as store:
        live = await flow(CUT_OFF).call("Go.", store=store, run_id="r")
        for result in live, await flow("unused").resume("r", store=store):
            assert (result.output.lower(), result.completed) == ("once upon a", False)
            assert result.stopped == StoppedByLimit(result.usage.output_tokens)
    assert (await flow("The end.").call("Go.")).completed

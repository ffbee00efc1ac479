"""What a client is sent of a run, and what it is not."""

import base64
import json
import logging
import re

import pytest
from fastapi import FastAPI

from loopwright import (
    BranchFlow,
    BroadcastFlow,
    Budget,
    CallFinished,
    CallStarted,
    ConfigError,
    CycleFlow,
    Deny,
    Flow,
    Guard,
    LLMAgent,
    Message,
    ModelError,
    Retry,
    SequentialFlow,
    Traits,
    Verdict,
    current_call,
)
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call
from tests.support.serving import Chat, Reply, user_says

pytestmark = pytest.mark.anyio


def agent(*replies, name="helper", **options):
    return LLMAgent(name=name, model=ScriptedModel(replies), **options)


class Overloaded(ModelError):
    retryable = True


def look_up(key: str) -> str:
    return f"found {key}"


def kinds(reply):
    found = [event["type"] for event in reply.events]
    return [kind for kind, before in zip(found, [None, *found], strict=False) if kind != before]


async def test_a_tool_loop_streams_reasoning_calls_and_text(app):
    first = ScriptedReply(tool_calls=[tool_call("look_up", key="a")], reasoning="I will look.")
    flow = agent(first, "It is here.", first, "It is here.", tools=[look_up])
    assert "I will" not in (await Chat(app(flow), thread="plain").say("Find a")).raw
    chat = Chat(app(flow, show=lambda event: event.type == "reasoning_delta"))
    reply = await chat.say("Find a")
    assert " ".join(kinds(reply)) == (
        "RUN_STARTED REASONING_START REASONING_MESSAGE_START REASONING_MESSAGE_CONTENT "
        "REASONING_MESSAGE_END REASONING_END TOOL_CALL_START TOOL_CALL_ARGS TOOL_CALL_END "
        "TOOL_CALL_RESULT TEXT_MESSAGE_START TEXT_MESSAGE_CONTENT TEXT_MESSAGE_END "
        "MESSAGES_SNAPSHOT RUN_FINISHED"
    )
    assert json.loads(reply.of("TOOL_CALL_ARGS")[0]["delta"]) == {"key": "a"}
    assert chat.said == ["Find a", "found a", "It is here."]
    result = {"output": "It is here.", "completed": True, "stopped": "StoppedByUntil", "unread": 0}
    assert reply.last["result"] == result


@pytest.mark.parametrize(
    ("output", "text"),
    [({"a": 1}, '{"a": 1}'), (Message("assistant", "Hi"), "Hi"), ("half \ud83d", "half \ud83d")],
    ids=["json", "message", "surrogate"],
)
async def test_a_functions_output_is_the_reply(app, output, text):
    chat = Chat(app(lambda message: output))
    assert (await chat.say("Go")).text == text
    assert chat.said == ["Go", text]


async def test_a_cycles_draft_is_replaced_in_place_and_its_feedback_stays_inside(app):
    def critic(draft):
        return Verdict(done=draft == "Second draft", feedback="SECRET", score=len(draft))

    chat = Chat(app(CycleFlow([agent("First draft", "Second draft")], observer=critic, cycles=3)))
    reply = await chat.say("Write")
    drafts = reply.of("ACTIVITY_SNAPSHOT")
    assert len({each["messageId"] for each in drafts}) == 1
    assert drafts[0]["content"]["text"].strip() == "First"
    assert drafts[-1]["content"] == {"text": "Second draft", "cycle": 2, "score": 12}
    assert (reply.text, chat.said) == ("Second draft", ["Write", "Second draft"])
    assert "SECRET" not in reply.raw
    assert len(reply.of("STEP_STARTED")) == len(reply.of("STEP_FINISHED")) == 4


@pytest.mark.parametrize("by", ["model", "flow"])
async def test_a_retried_reply_is_taken_back(app, by):
    error = Overloaded("SECRET") if by == "model" else ValueError("SECRET")
    helper = agent(ScriptedReply("Half a", error=error), "Whole.")
    chat = Chat(app(helper if by == "model" else Retry(helper, wait=0)))
    reply = await chat.say("Go")
    broken, _ = reply.of("TEXT_MESSAGE_START")
    [retracted] = reply.of("ACTIVITY_SNAPSHOT")
    assert (retracted["messageId"], retracted["content"]) == (broken["messageId"], {})
    assert chat.said == ["Go", "Whole."]
    assert "SECRET" not in reply.raw


def inner(name="inner"):
    calls = ScriptedReply(
        "SECRET", tool_calls=[tool_call("look_up", key="SECRET")], reasoning="SECRET"
    )
    return agent(calls, "SECRET", name=name, tools=[look_up])


async def calling_inner(message):
    await inner("helper").call("SECRET")
    return "Done."


def constant(text):
    return lambda _: text


def in_two_roles(inside):
    """One agent has the user's message in one branch, and an inner prompt in the other."""
    shared = agent("Done.")
    return BranchFlow(constant("inside"), {"chat": shared, "inside": inside(shared)})


def called_by_function(shared):
    async def prompting(_):
        return await shared.call("SECRET")

    return prompting


class Prompting(Flow):
    traits = Traits(wraps=True)

    async def orchestrate(self, context, message):
        await context.step(self.parts[0], f"SECRET {message}")
        return await context.step(self.parts[0], "SECRET again")


INNER = {
    "two roles": lambda: in_two_roles(lambda shared: SequentialFlow([constant("SECRET"), shared])),
    "two roles, by a function": lambda: in_two_roles(called_by_function),
    "one name": lambda: BranchFlow(
        agent("SECRET", name=None), {"SECRET": Retry(agent("Done.", name=None))}
    ),
    "sequence": lambda: SequentialFlow([inner(), agent("Done.")]),
    "function": lambda: calling_inner,
    "broadcast": lambda: BroadcastFlow([inner("a"), inner("b")]) >> constant("Done."),
    "selector": lambda: BranchFlow(inner(), {"SECRET": agent("Done.")}),
    "observer": lambda: CycleFlow([agent("Done.")], observer=inner(), cycles=1),
    "cycle": lambda: CycleFlow([inner()], cycles=1) >> constant("Done."),
    "failed tool": lambda: agent(
        tool_call("sub", message="Go"),
        "Done.",
        tools=[Guard(inner(), output=no_secrets, name="sub")],
    ),
    "tool": lambda: agent(
        tool_call("sub", message="Go"),
        "Done.",
        tools=[SequentialFlow([inner(), constant("fine")], name="sub")],
    ),
}


@pytest.mark.filterwarnings("ignore::loopwright.LoopwrightWarning")
@pytest.mark.parametrize("shape", INNER)
async def test_inner_agents_stay_inside(app, shape):
    chat = Chat(app(INNER[shape]()))
    reply = await chat.say("Go")
    assert (reply.text, chat.said[0], chat.said[-1]) == ("Done.", "Go", "Done.")
    assert "SECRET" not in reply.raw + (await chat.look()).raw


async def test_a_wrappers_prompts_stay_inside(app):
    chat = Chat(app(Prompting([agent("First.", "Done.")])))
    assert "SECRET" not in (await chat.say("Go")).raw
    assert chat.said == ["Go", "Done."]


@pytest.mark.parametrize("wrap", [lambda flow: flow, lambda flow: Retry(flow, attempts=1)])
@pytest.mark.parametrize(("drafts", "said"), [((), ["Go"]), (("Draft",), ["Go", "Draft"])])
async def test_a_failed_cycle_leaves_a_draft_but_no_inner_output(app, wrap, drafts, said):
    steps = [agent("SECRET", "SECRET", name="planner"), agent(*drafts, ValueError())]
    chat = Chat(app(wrap(CycleFlow(steps, cycles=2))))
    assert ((await chat.say("Go")).code, chat.said) == ("failed", said)


@pytest.mark.parametrize("side", ["input", "output"])
async def test_a_guarded_flow_with_no_conversation_keeps_the_users_message(app, side):
    chat = Chat(app(Guard(CycleFlow([agent("Done.")]), **{side: no_secrets})))
    await chat.say("Go")
    assert chat.said == ["Go", "Done."]


async def test_the_application_can_show_them(app):
    reply = await Chat(app(INNER["sequence"](), show=lambda e: "inner" in e.path)).say("Go")
    assert reply.text == "SECRETSECRETDone."
    assert reply.of("TOOL_CALL_RESULT")[0]["content"] == "found SECRET"
    raw = [event["event"] for event in reply.of("RAW")]
    assert (raw[0]["type"], raw[0]["message"]) == (CallStarted.type, "Go")
    assert raw[-1]["type"] == CallFinished.type


async def test_a_failure_is_an_id_that_the_log_has(app, caplog):
    chat = Chat(app(agent(ScriptedReply("Half a", error=ValueError("SECRET")), "Again.")))
    with caplog.at_level(logging.ERROR, "loopwright"):
        reply = await chat.say("Go")
    assert (reply.last["type"], reply.code) == ("RUN_ERROR", "failed")
    assert "SECRET" not in reply.raw and "ValueError" not in reply.raw
    assert re.search("[0-9a-f]{12}", reply.last["message"])[0] in caplog.text
    assert "ValueError: SECRET" in caplog.text
    assert chat.said == ["Go"]
    assert (await chat.send()).code == "failed"  # a refresh
    assert (await chat.send(forwardedProps={"regenerate": True})).text == "Again."
    assert chat.said == ["Go", "Again."]


async def test_an_exception_that_is_collected_into_the_output_loses_its_text(app):
    def fail(_):
        raise Overloaded("SECRET")

    note = {"type": "note", "message": "Kept"}
    reply = await Chat(app(BroadcastFlow([fail, constant(note)], errors="collect"))).say("Go")
    assert reply.last["result"]["output"] == [
        {"type": "Error", "message": "The call failed."},
        note,
    ]
    assert "SECRET" not in reply.raw


async def test_an_exception_that_is_collected_into_a_draft_loses_its_text(app):
    def fail(_):
        raise Overloaded("SECRET")

    reply = await Chat(app(CycleFlow([BroadcastFlow([fail], errors="collect")]))).say("Go")
    assert "ACTIVITY_SNAPSHOT" in reply.raw and "SECRET" not in reply.raw


async def test_a_loop_that_was_cut_short_says_so_without_its_error(app):
    writer = agent("Draft", ValueError("SECRET"))
    flow = CycleFlow([writer], observer=lambda _: Verdict(False, "More"), cycles=3, errors="stop")
    reply = await Chat(app(flow)).say("Go")
    assert (reply.last["result"]["completed"], reply.text) == (False, "Draft")
    assert reply.last["result"]["stopped"] == "StoppedByError"
    assert "SECRET" not in reply.raw


def no_secrets(text):
    return Deny(f"It says {text}") if "SECRET" in text else None


GUARDED = {
    "agent": lambda: Guard(inner(), output=no_secrets),
    "cycle": lambda: Guard(CycleFlow([inner()], cycles=1), output=no_secrets),
    "step": lambda: SequentialFlow([str, Guard(inner(), output=no_secrets)]),
    "in a cycle": lambda: CycleFlow([Guard(inner(), output=no_secrets)], cycles=1),
    "later": lambda: CycleFlow([inner()], cycles=1) >> Guard(str, input=no_secrets),
}


@pytest.mark.parametrize("shape", GUARDED)
async def test_text_that_a_guard_stops_never_reaches_the_client(app, shape):
    show = None if shape == "later" else bool  # all that the guard holds, at the least
    chat = Chat(app(GUARDED[shape](), show=show))
    reply = await chat.say("Go")
    assert reply.code == "stopped_by_guard"
    assert "SECRET" not in reply.raw + (await chat.look()).raw


async def test_a_guard_shows_which_tools_ran_and_the_reply_that_passed(app):
    chat = Chat(app(Guard(inner(), output=lambda text: text.replace("SECRET", "***"))))
    reply = await chat.say("Go")
    assert (reply.text, chat.said) == ("***", ["Go", "***"])
    assert reply.of("TOOL_CALL_START")[0]["toolCallName"] == "look_up"
    assert "SECRET" not in reply.raw


async def test_a_message_that_a_guard_stops_leaves_the_history(app):
    chat = Chat(app(Guard(agent("Hello."), input=no_secrets)))
    reply = await chat.say("A SECRET")
    assert (reply.code, "SECRET" in reply.raw) == ("stopped_by_guard", False)
    await chat.say("Hi")
    assert chat.said == ["Hi", "Hello."]


@pytest.mark.parametrize("is_model", [True, False])
async def test_a_picture_reaches_the_flow_and_comes_back_in_the_history(app, is_model):
    data = base64.b64encode(b"\x89PNG picture").decode()
    picture = {"type": "image", "source": {"type": "data", "value": data, "mimeType": "image/png"}}
    content = [{"type": "text", "text": "See"}, picture]
    model = ScriptedModel(lambda request: request.messages[-1].images[0].url)
    chat = Chat(app(LLMAgent(model=model) if is_model else lambda message: message.images[0].url))
    await chat.say(content)
    assert chat.said == [content, f"data:image/png;base64,{data}"]


async def test_the_user_is_the_context_unless_the_options_say_otherwise(app, store):
    def whose(_):
        return current_call().context

    async def later(request):
        return 7

    assert (await Chat(app(whose, identify=later)).say("Go")).text == "7"
    options = {"budget": Budget(requests=1), "tags": {"plan": "free"}}
    chat = Chat(app(whose, options=lambda user: options | {"context": user.upper()}))
    assert (await chat.say("Go")).text == "ADA"
    assert len(await store.runs(tags={"plan": "free", "user": "ada"})) == 1


async def test_it_mounts_in_fastapi(app):
    site = FastAPI()
    site.mount("/chat", app(str.upper))
    site.add_route("/exact", app(str.upper), methods=["POST"])
    chat = Chat(site)
    async with chat.client() as client:
        for path in ("/chat/", "/exact"):
            assert Reply(await client.post(path, json=chat.body(user_says("hi")))).text == "HI"


def test_mistakes_in_setting_it_up_are_named(app):
    async def never(_):
        return False

    for name, value in {
        "identify": "ada",
        "may_answer": never,
        "show": never,
        "max_body": 0,
        "client_tools": "show_*",
        "on_disconnect": "wait",
        "options": {},
    }.items():
        with pytest.raises(ConfigError, match=name):
            app(str, **{name: value})

import copy
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel

from loopwright import (
    Budget,
    BudgetExceeded,
    ConfigError,
    CycleFlow,
    Image,
    InvalidOutputError,
    LLMAgent,
    Memory,
    Message,
    Retrying,
    SequentialFlow,
    StoppedByUntil,
    StoppedByVerdict,
    ToolCall,
    Usage,
    Verdict,
    current_call,
    current_cycle,
    partial_result,
)
from loopwright.models import EmptyReplyError
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call
from tests.support.conversations import assert_valid, scripted, texts

pytestmark = pytest.mark.anyio
PICTURE = Image.from_bytes(b"\x89PNG....")


class City(BaseModel):
    name: str
    people: int


@dataclass
class Point:
    x: int


class Tree(BaseModel):
    children: list["Tree"] = []


def ping():
    return "pong"


async def test_it_answers_and_says_why_it_stopped():
    model = ScriptedModel(["Hello."])
    agent = LLMAgent(model=model, system_prompt="Be brief.", settings={"max_tokens": 9})
    result = await agent.call("Hi")
    assert (result.output, result.completed) == ("Hello.", True)
    assert result.stopped == result.state.stopped == StoppedByUntil("waiting_for_user")
    assert result.state.messages == [Message.user("Hi"), Message("assistant", "Hello.")]
    [request] = model.requests
    assert (request.system, request.settings) == ("Be brief.", {"max_tokens": 9})
    assert texts(request.messages) == texts(request.messages[-1:]) == ["Hi"]
    assert copy.deepcopy(request.messages) == [Message.user("Hi")]


@pytest.mark.parametrize(
    ("message", "sent"),
    [
        (7, Message.user("7")),
        ({"a": [1]}, Message.user('{"a": [1]}')),
        (Point(1), Message.user('{"x": 1}')),
        (" ", Message.user("(no text)")),
        (None, Message.user("(no text)")),
        (PICTURE, Message.user("", images=[PICTURE])),
        (["What is it?", PICTURE], Message.user("What is it?", images=[PICTURE])),
        (Message("assistant", "Mine", tool_calls=(ToolCall("x"),)), Message.user("Mine")),
    ],
)
async def test_any_value_is_a_message(message, sent):
    assert (await scripted("Ok").call(message)).state.messages[0] == sent


async def test_a_prompt_function_runs_once_a_call_and_sees_the_cycle():
    seen = []

    async def prompt():
        seen.append(current_cycle().number)
        return f"{current_call().context} asked for {current_cycle().task}"

    model = ScriptedModel([tool_call("ping"), "No", Verdict(False, "more"), Verdict(True)])
    critic = LLMAgent(model=model, system_prompt=prompt, output_type=Verdict, tools=[ping])
    result = await CycleFlow([str.upper], observer=critic, cycles=5).call("tea", context="Ada")
    assert (result.output, result.stopped, seen) == ("MORE", StoppedByVerdict(), [1, 2])
    assert {request.system for request in model.requests} == {"Ada asked for tea"}


async def test_a_prompt_function_must_return_text():
    with pytest.raises(ConfigError, match="must return text, not NoneType"):
        await scripted(system_prompt=lambda: None).call("Hi")


@pytest.mark.parametrize(
    ("kind", "reply", "output"),
    [
        (City, '{"name": "Oslo", "people": 7}', City(name="Oslo", people=7)),
        (Point, 'Here:\n```json\n{"x": 1}\n```', Point(1)),
        (list[Point], '{"value": [{"x": 1}]}', [Point(1)]),
        (list[int], "[1, 2]", [1, 2]),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (Literal["yes", "no"], "yes", "yes"),
        (bool, '{"value": false}', False),
        (Point | None, '{"value": null}', None),
        (Tree, '{"value": {"children": [{}]}}', Tree(children=[Tree()])),
    ],
)
async def test_typed_output(kind, reply, output):
    model = ScriptedModel([reply])
    result = await LLMAgent(model=model, output_type=kind).call("Go.")
    assert (result.output, result.completed) == (output, True)
    assert model.requests[0].output_schema["type"] == "object"


async def test_an_invalid_reply_goes_back_with_its_errors():
    events = []
    agent = scripted(tool_call("ping"), {"x": "one"}, {"x": 1}, output_type=Point, tools=[ping])
    result = await agent.call("Go.", on_event=events.append)
    assert (result.output, result.usage.requests) == (Point(1), 3)
    assert "x: Input should be a valid integer" in result.state.messages[-2].text
    assert [event.attempt for event in events if isinstance(event, Retrying)] == [1]


@pytest.mark.parametrize(("reply", "error"), [("{", InvalidOutputError), (" ", EmptyReplyError)])
async def test_bad_replies_end_after_two_repairs(reply, error):
    with pytest.raises(error, match="try 3 of 3") as info:
        await LLMAgent(model=ScriptedModel(lambda _: reply), output_type=Point).call("Go.")
    partial = partial_result(info.value)
    assert (partial.output, partial.usage.requests, len(partial.state.messages)) == (None, 3, 5)


async def test_calls_without_ids_of_their_own_are_given_some():
    reply = Message("assistant", tool_calls=(ToolCall("ping", id="a"), ToolCall("ping", id="a")))
    assert_valid((await scripted(reply, "Ok", tools=[ping]).call("Go.")).state.messages)


async def test_a_spent_budget_leaves_the_conversation_and_the_usage():
    agent = LLMAgent(model=ScriptedModel(lambda _: tool_call("ping")), tools=[ping])
    with pytest.raises(BudgetExceeded) as info:
        await agent.call("Go.", budget=Budget(requests=3))
    partial = partial_result(info.value)
    assert (partial.usage.requests, len(partial.state.messages)) == (3, 7)


async def test_agents_that_share_a_model_count_their_own_usage():
    model = ScriptedModel(lambda _: ScriptedReply("Ok", usage=Usage(6, 4)))
    flow = SequentialFlow([LLMAgent(name=name, model=model) for name in "abc"])
    assert [(await flow.call("Go.")).usage.total_tokens for _ in range(2)] == [30, 30]


async def test_a_break_signal_in_a_tool_result_ends_no_cycle():
    def look():
        return "done"

    observer = scripted(*[tool_call("look"), "more"] * 2, tools=[look])
    result = await CycleFlow([str.upper], observer=observer, cycles=2).call("a")
    assert result.cycles == 2
    assert result.steps[1].state.messages[2].text == "done"


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"system_prompt": 7}, "a text, or a function"),
        ({"system_prompt": lambda message: ""}, "no arguments"),
        ({"output_type": "json"}, "output_type must be a type"),
        ({"output_type": type("Odd", (), {})}, "not Odd"),
        ({"memory": {}}, r"memory=Memory\(\)"),
        ({"memory": Memory(), "remember": False}, "Drop one"),
        ({"settings": "hot"}, "must be a dict"),
        ({"settings": {"tools": []}}, "Remove 'tools'"),
        ({"tools": "ping"}, "list of functions"),
        ({"tools": [7]}, "must be a function"),
        ({"permissions": [lambda: None]}, "one argument"),
        ({"loop": lambda agent, state: None}, "must be async"),
    ],
)
def test_a_wrong_setup_is_refused(options, fix):
    with pytest.raises(ConfigError, match=fix):
        scripted(**options)

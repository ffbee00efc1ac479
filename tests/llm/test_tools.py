import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated

import anyio
import pytest
from pydantic import Field

from loopwright import (
    ConfigError,
    Image,
    LLMAgent,
    Message,
    Result,
    State,
    StoppedByFinish,
    ToolCall,
    ToolCalled,
    ToolError,
    ToolReturned,
    Usage,
    as_agent,
    current_call,
    default_loop,
    loop,
    partial_result,
    tool,
    waiting_for_user,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import assert_valid, results, scripted, texts

pytestmark = pytest.mark.anyio


@dataclass
class Point:
    x: int


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Both are whole.

    Args:
        a: The first.
    """
    return a + b


async def used(tools, *batch, **options):
    return results(await scripted(list(batch), "Done.", tools=tools, **options).call("Go."))


def test_the_schema_comes_from_hints_and_the_docstring():
    spec = tool(add).spec
    assert (spec.name, spec.description) == ("add", "Add two numbers.\n\nBoth are whole.")
    assert spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "properties": {
            "a": {"type": "integer", "description": "The first."},
            "b": {"type": "integer", "default": 1},
        },
        "required": ["a"],
    }
    assert tool(add)(2, 3) == 5


def test_tools_with_like_parameters_keep_their_own_defaults_and_descriptions():
    def described(default):
        def like_add(a: int, b: int = default): ...

        return tool(like_add).spec.parameters["properties"]

    tool(add)
    assert described(1)["a"] == {"type": "integer"}
    assert [repr(described(each)["b"]["default"]) for each in (1, True)] == ["1", "True"]


async def test_arguments_arrive_as_their_types_whatever_their_names():
    def plan(
        json: Point,
        /,
        _day: "date",
        model_config: Annotated[int, Field(gt=0)],
        note: str = Field("none", description="A note."),
    ):
        return [repr(json), _day.year, model_config, note]

    args = {"json": {"x": 1}, "_day": "2030-01-02", "model_config": 2}
    good, bad = await used(
        [plan], ToolCall("plan", args), ToolCall("plan", args | {"model_config": 0})
    )
    assert good.text == '["Point(x=1)", 2030, 2, "none"]'
    assert "model_config: Input should be greater than 0" in bad.text


async def test_methods_partials_and_callable_objects_are_tools():
    class Counter:
        total = 10

        @tool(name="more")
        async def increase(self, by: int):
            return self.total + by

        def __call__(self):
            """Read it."""
            return self.total

    counter = Counter()
    batch = tool_call("more", by=1), tool_call("Counter"), tool_call("add", a=1)
    tools = [counter.increase, counter, partial(add, b=5)]
    assert texts(await used(tools, *batch)) == ["11", "10", "6"]
    assert await counter.increase(2) == 12
    assert tool(counter).spec.description == "Read it."
    assert (await used(tools, tool_call("add", a=1, b=0)))[0].is_error
    with pytest.raises(ConfigError, match="Take it from an instance"):
        scripted(tools=[Counter.increase])


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (tool_call("note", a="one"), "a: Input should be a valid integer"),
        (tool_call("note", c=2), "c: Extra inputs"),
        (tool_call("note", p0=2), "p0"),
        (tool_call("notes"), "no tool 'notes'. Did you mean 'note'?"),
        (ToolCall("note", malformed='{"a": 1'), "not a valid JSON object"),
    ],
)
async def test_a_bad_call_goes_back_to_the_model_and_does_not_run(call, told):
    ran = []

    def note(a: int = 0):
        ran.append(a)

    [result] = await used([note], call)
    assert (told in result.text, result.is_error, ran) == (True, True, [])


async def test_results_become_text_and_pictures():
    picture = Image.from_bytes(b"GIF8")
    values = [None, "", Point(1), ["A cat", picture], ToolError("No such file.")]

    def give(n: int):
        if isinstance(values[n], Exception):
            raise values[n]
        return values[n]

    given = await used([give], *(tool_call("give", n=n) for n in range(5)))
    assert texts(given) == ["Done.", "(empty)", '{"x": 1}', "A cat", "No such file."]
    assert (given[3].images, given[4].is_error) == ((picture,), True)


@pytest.mark.parametrize(("options", "size"), [({}, 30_000), ({"max_result_chars": 100}, 100)])
async def test_an_oversized_result_is_cut_and_the_model_is_told(options, size):
    big = tool(lambda: f"start{'.' * 50_000}end", name="big", **options)
    [result] = await used([big], tool_call("big"))
    head, notice, tail = result.text.split("\n")
    assert (head[:5], tail[-3:], len(head + tail)) == ("start", "end", size)
    assert f"cut from 50,008 characters to {size:,}" in notice


async def test_calls_run_at_once_and_their_results_keep_the_models_order():
    second_ran = anyio.Event()

    async def first(state: State):
        await second_ran.wait()
        state.add_message(Message.notice("from first"))
        return 1

    async def second(state: State):
        state.add_message(Message.notice("from second"))
        second_ran.set()
        return 2

    agent = scripted([tool_call("first"), tool_call("second")], "Done.", tools=[first, second])
    messages = (await agent.call("Go.")).state.messages
    assert texts(messages[2:]) == ["1", "2", "from first", "from second", "Done."]


async def test_sequential_calls_run_in_order_beside_the_others():
    log, read_ran = [], anyio.Event()

    @tool(sequential=True)
    async def write(n: int):
        log.append(("start", n))
        await read_ran.wait()
        await anyio.lowlevel.checkpoint()
        log.append(("end", n))

    async def read():
        read_ran.set()

    await used([write, read], tool_call("write", n=1), tool_call("write", n=2), tool_call("read"))
    assert log == [("start", 1), ("end", 1), ("start", 2), ("end", 2)]


async def test_a_plain_tool_runs_in_a_thread_unless_it_does_not_block():
    def on_loop():
        return threading.current_thread() is threading.main_thread()

    tools = [on_loop, tool(on_loop, name="quick", blocking=False)]
    assert texts(await used(tools, tool_call("on_loop"), tool_call("quick"))) == ["False", "True"]


async def test_any_other_exception_ends_the_run_with_a_valid_conversation():
    def broken():
        raise KeyError("secret")

    batch = [tool_call("wait"), tool_call("broken")]
    wait = tool(anyio.sleep_forever, name="wait")
    with pytest.raises(KeyError) as info:
        await scripted(batch, name="bot", tools=[wait, broken]).call("Go.")
    assert info.value.__notes__ == ["in step bot/turn 1/broken"]
    partial = partial_result(info.value)
    assert_valid(partial.state.messages)
    assert results(partial)[1].text == "This call failed with KeyError."


async def test_a_tool_can_finish_the_run():
    def submit(x: int, state: State):
        state.finish(Point(x))

    agent = scripted([tool_call("submit", x=1), tool_call("submit", x=2)], tools=[submit])
    result = await agent.call("Go.")
    assert (result.output, result.completed) == (Point(1), True)
    assert result.stopped == StoppedByFinish(Point(1))
    assert list(tool(submit).spec.parameters["properties"]) == ["x"]


async def test_a_tool_call_is_a_child_call():
    def where():
        here = current_call()
        return Result(f"{here.path} {here.context}", usage=Usage(requests=5))

    events = []
    agent = scripted(tool_call("where"), "Done.", name="bot", tools=[where])
    result = await agent.call("Go.", context="ada", on_event=events.append)
    called, returned = (e for e in events if isinstance(e, ToolCalled | ToolReturned))
    assert (called.call.name, called.path) == ("where", "bot/turn 1/where")
    assert returned.text == result.steps[0].output == "bot/turn 1/where ada"
    assert result.usage.requests == 7


async def test_an_agent_is_a_tool():
    @as_agent
    def mirror(point: Point) -> Point:
        """Flip a point."""
        return Point(-point.x)

    helper = scripted("42", name="deep thought", system_prompt="Secret.")
    batch = [tool_call("deep_thought", message="Why?"), tool_call("mirror", point={"x": 1})]
    model = ScriptedModel([batch, "Done."])
    result = await LLMAgent(model=model, tools=[helper, mirror]).call("Go.")
    assert (texts(results(result)), result.usage.requests) == (["42", '{"x": -1}'], 3)
    assert [spec.description for spec in model.requests[0].tools] == [
        "Send a message to the agent 'deep thought', and get its answer.",
        "Flip a point.",
    ]


async def test_an_agent_that_was_cut_short_says_so():
    short = loop(until=waiting_for_user, limit=1)(default_loop.turn)
    helper = scripted(tool_call("add", a=1), name="helper", tools=[add], loop=short)
    [result] = await used([helper], tool_call("helper", message="Go."))
    assert result.text == "helper did not finish, because the limit of 1 was reached."


def takes_a_socket(n: int, link: socket.socket): ...
def takes_a_function(then: Callable[[], None]): ...
def takes_anything(*values): ...
def takes_a_ghost(it: "Ghost"): ...  # noqa: F821
def generates():
    yield


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: tool(takes_a_socket), "'link' of the tool 'takes_a_socket'.*functools.partial"),
        (lambda: tool(takes_a_function), "'then' of the tool"),
        (lambda: tool(takes_anything), "Name each parameter"),
        (lambda: tool(takes_a_ghost), "'Ghost'.*cannot be found"),
        (lambda: tool(generates), "is a generator"),
        (lambda: tool(add, name="a b"), "letters, digits"),
        (lambda: tool(add, sequencial=True), "Did you mean 'sequential'"),
        (lambda: tool(add, max_result_chars=0), "whole number"),
        (lambda: scripted(tools=[add, partial(add, b=2)]), "Two tools.*'add'.*Rename"),
    ],
)
def test_a_wrong_tool_is_refused(build, fix):
    with pytest.raises(ConfigError, match=fix):
        build()


async def test_an_unfinished_result_that_a_function_passes_on_is_no_answer():
    once = loop(until=waiting_for_user, limit=1)(default_loop.turn)
    helper = scripted(tool_call("nothing"), name="helper", loop=once)

    async def delegate():
        return await helper.call("Go.")

    [told] = results(await scripted(tool_call("delegate"), "Ok", tools=[delegate]).call("Go."))
    assert told.is_error and told.text.startswith("delegate did not finish, because")


async def test_a_result_can_always_be_sent():
    def names():
        return "caf\udce9.txt, café.txt"

    result = await scripted(tool_call("names"), "Ok", tools=[names]).call("Go.")
    assert texts(results(result)) == ["caf\\udce9.txt, café.txt"]


async def test_a_tool_may_mention_a_variable_that_is_assigned_later():
    def repeat(times: int):
        return agent.name * times

    agent = scripted(tool_call("repeat", times="2"), "Ok", name="ha", tools=[repeat])
    assert texts(results(await agent.call("Go."))) == ["haha"]

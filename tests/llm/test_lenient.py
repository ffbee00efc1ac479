"""Replies that can mean only one thing are taken, and others go back to the model."""

import json
import random
from dataclasses import dataclass

import pytest

from loopwright import Deny, LLMAgent, Message, ToolCall
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import results, scripted, texts
from tests.support.one_loop import one_loop

pytestmark = pytest.mark.anyio


@dataclass
class Point:
    x: int


@dataclass
class Shape:
    name: str
    points: list[Point] | None = None
    closed: bool = False


@pytest.mark.parametrize(
    ("kind", "reply", "output"),
    [
        (Point, '```json {"x": 1}```', Point(1)),
        (Point, '```JSON\n{"x": 1}', Point(1)),
        (Point, '~~~\n{"x": 1}\n~~~', Point(1)),
        (Point, '\ufeff{"x": 1}', Point(1)),
        (Point, 'Here it is: {"x": 1}', Point(1)),
        (Point, 'Sure.\n\n{"x": 1}\n\nAnything else?', Point(1)),
        (Point, '{"x": 1,}', Point(1)),
        (Point, '{"value": {"x": 1}}', Point(1)),
        (Point, json.dumps('{"x": 1}'), Point(1)),
        (
            Shape,
            """{'name': 'it\\'s "True",]', 'closed': True}""",
            Shape('it\'s "True",]', None, True),
        ),
        (Shape, '{"name": "two\nlines"}', Shape("two\nlines")),
        (Shape, json.dumps({"name": "[1]", "points": '[{"x": 1}]'}), Shape("[1]", [Point(1)])),
        (Shape, json.dumps({"name": "a", "points": ['{"x": 1}']}), Shape("a", [Point(1)])),
        (list[int], '{"value": "[1, 2]"}', [1, 2]),
        (list[int], "The numbers:\n[1, 2,]", [1, 2]),
        (int, "`7`", 7),
        (str | list[int], '{"value": "[1, 2]"}', "[1, 2]"),
    ],
)
@pytest.mark.either_loop
async def test_typed_output_that_has_one_meaning(kind, reply, output, empty_store_file):
    agent = scripted(reply, output_type=kind)
    async with SQLiteStore(empty_store_file) as store:
        assert (await agent.call("Go.", store=store, run_id="r")).output == output
        assert (await agent.resume("r", store=store)).output == output


@pytest.mark.parametrize(
    "reply",
    [
        '{"x": 1}\n{"x": 2}',
        '```json\n{"x": 1}\n```\nor\n```json\n{"x": 2}\n```',
        'First:\n{"x": 1}\nNo, rather:\n{"x": ',
        'I cannot say {"x": 1}',
        'Like this: {"x": 1} is only an example.',
        '{"x": 1',
        "{'x': 1, 'x': 2}",
        '[{"x": 1}, {"x": 2}]',
        pytest.param("[" * 5000 + "]" * 5000, id="deep"),
        pytest.param('"' + '\\"' * 100_000, id="unclosed"),
    ],
)
async def test_typed_output_that_would_need_a_guess_goes_back(reply):
    result = await scripted(reply, {"x": 9}, output_type=Point).call("Go.")
    assert (result.output, result.usage.requests) == (Point(9), 2)


@one_loop
async def test_no_text_is_changed_by_the_way_it_was_quoted():
    dice = random.Random(1)
    pieces = ["'", '"', "\\", ",]", ",}", "True", "None", "\n", "{", "é", "```", " "]
    for _ in range(200):
        name = "".join(dice.choices(pieces, k=6))
        for reply in (repr({"name": name}), f'Here:\n{{"name": {json.dumps(name)},}}'):
            assert (await scripted(reply, output_type=Shape).call("Go.")).output == Shape(name)


def draw(points: list[Point] | None = None, style: dict[str, int] | None = None, label: str = ""):
    return repr((points, style, label))


@pytest.mark.parametrize(
    ("call", "given"),
    [
        (ToolCall("draw", malformed="null"), (None, None, "")),
        (ToolCall("draw", malformed="```json\n{'label': 'a',}\n```"), (None, None, "a")),
        (ToolCall("draw", malformed=json.dumps('{"label": "a"}')), (None, None, "a")),
        (tool_call("draw", points='[{"x": 1}]', label="[1]"), ([Point(1)], None, "[1]")),
        (tool_call("draw", points=json.dumps(['{"x": 1}'])), ([Point(1)], None, "")),
        (tool_call("draw", style='{"width": 2}'), (None, {"width": 2}, "")),
        (tool_call("functions.draw"), (None, None, "")),
    ],
)
async def test_arguments_that_have_one_meaning(call, given):
    result = await scripted(call, "Done.", tools=[draw]).call("Go.")
    assert texts(results(result)) == [repr(given)]


@pytest.mark.parametrize(
    "call",
    [
        ToolCall("draw", malformed='{"label": "a"}{"label": "b"}'),
        ToolCall("draw", malformed="[1]"),
        tool_call("draw", points='{"x": 1}'),
        tool_call("draw", points='[{"x": 1}'),
        tool_call("other.draw"),
    ],
)
async def test_arguments_that_would_need_a_guess_do_not_run(call):
    [result] = results(await scripted(call, "Done.", tools=[draw]).call("Go."))
    assert "did not run" in result.text


async def test_a_permission_judges_the_list_and_not_its_text():
    agent = scripted(
        tool_call("draw", points='[{"x": 1}]'),
        "Done.",
        tools=[draw],
        permissions=[lambda call: Deny(repr(call.args["points"]))],
    )
    assert texts(results(await agent.call("Go."))) == ["Not allowed: [{'x': 1}]"]


@pytest.mark.parametrize("stored", [False, True])
async def test_what_no_store_could_keep_is_an_error_to_the_model(stored, empty_store_file):
    def echo(value):
        return "ran"

    nan, deep = float("nan"), json.loads("[" * 120 + "]" * 120)
    calls = [ToolCall("echo", {"value": v}, provider_data={"p": nan}) for v in (deep, [nan], 1)]
    reply = Message("assistant", tool_calls=tuple(calls), provider_data={"logprob": nan, "d": deep})
    agent = LLMAgent(name="a", model=ScriptedModel([reply, "Done."]), tools=[echo])
    async with SQLiteStore(empty_store_file) as store:
        options = {"store": store, "memory": store.memory("m")} if stored else {}
        too_deep, not_finite, fine = texts(results(await agent.call("Go.", **options)))
    assert "nested over 90 deep" in too_deep and "not a finite number" in not_finite
    assert fine == "ran"

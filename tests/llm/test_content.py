"""All that a model is given reaches it, and what it writes reaches listeners."""

import io
import json
import signal
from array import array
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from loopwright import (
    ConfigError,
    File,
    Image,
    LLMAgent,
    Message,
    PartialOutput,
    ReasoningDelta,
    Result,
    as_agent,
    read_result,
    tool,
)
from loopwright.models import UnavailableError
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call
from tests.support.conversations import results, scripted

pytestmark = pytest.mark.anyio
PDF, PICTURE = File.from_bytes(b"%PDF-1.7", name="a.pdf"), Image.from_bytes(b"GIF8")


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (PDF, Message.user("", files=[PDF])),
        (["Read.", PDF, PICTURE], Message.user("Read.", files=[PDF], images=[PICTURE])),
        (Message.user("Read.", files=[PDF]), Message.user("Read.", files=[PDF])),
    ],
)
async def test_a_file_is_a_message(given, sent):
    assert (await scripted("Ok.").call(given)).state.messages[0] == sent


async def test_a_file_is_stored_as_a_message_and_as_a_result(tmp_path):
    agent = scripted(tool_call("get"), "Ok.", tools=[tool(lambda: PDF, name="get")])
    async with SQLiteStore(tmp_path / "runs.db") as store:
        first = await agent.call(PDF, store=store, run_id="r")
        replay = await agent.resume("r", store=store)
    assert [(m.text, m.files) for m in results(first)] == [("See the file.", (PDF,))]
    assert replay.state.messages == first.state.messages


async def test_a_list_of_texts_and_files_is_stored(tmp_path):
    given = ["Read.", PDF, PICTURE, File("https://example.com/a.pdf")]
    flow = as_agent(lambda pieces: [*pieces, "Be brief."]) >> scripted("Ok.")
    async with SQLiteStore(tmp_path / "runs.db") as store:
        first = await flow.call(given, store=store, run_id="r")
        replays = [
            await flow.resume("r", store=store),
            await flow.call(given, store=store, run_id="r"),
        ]
        assert (await read_result("r", store=store)).output == "Ok."
    for replay in replays:
        assert replay.steps[0].output == [*given, "Be brief."]
        assert replay.steps[1].state.messages == first.steps[1].state.messages


@dataclass
class Scan:
    source: Path
    page: object


class Upload(BaseModel):
    scans: list[File]


class Table:
    """Clipped when printed, as a DataFrame is."""

    def __repr__(self):
        return "n\n0\n..."

    def to_csv(self):
        return "n\n0\n1\n2\n"


class Clipped:
    def __repr__(self):
        return "Clipped([0, ..., 9])"


ILLEGIBLE = [
    (b"%PDF\xff", "not UTF-8"),
    ({"scan": [bytearray(b"\x89PNG")]}, "Image.from_bytes"),
    (["Read.", io.BytesIO(b"%PDF")], "an open file"),
    ((n for n in range(3)), "Make a list"),
    (Scan(Path("a"), map(str, [1])), "Make a list"),
    (object(), "__str__"),
    ([Clipped()], "type Clipped"),
]
AMBIGUOUS = [
    (Path("notes.txt"), r"str\(path\)"),
    (["Read.", Path("scan.PNG")], "File.from_file"),
    ({"file": Path("a.pdf")}, "File.from_file"),
    ([Message.user("Hi.")], "Memory"),
]


@pytest.mark.parametrize(("given", "fix"), ILLEGIBLE + AMBIGUOUS)
async def test_a_message_that_would_be_misread_is_refused_before_any_request(given, fix):
    model = ScriptedModel([])
    with pytest.raises(ConfigError, match=fix):
        await LLMAgent(model=model).call(given)
    assert not model.requests


@pytest.mark.parametrize(("given", "fix"), ILLEGIBLE)
async def test_so_is_such_a_result_of_a_tool(given, fix):
    agent = scripted(tool_call("get"), tools=[tool(lambda: given, name="get")])
    with pytest.raises(ConfigError, match=f"'get' returned.*{fix}|{fix}.*'get' returned"):
        await agent.call("Go.")


@pytest.mark.parametrize(
    ("given", "text", "files"),
    [
        ("é".encode(), "é", ()),
        (Table(), "n\n0\n1\n2\n", ()),
        ({"rows": Table()}, r'{"rows": "n\n0\n1\n2\n"}', ()),
        ([array("i", range(2000))], json.dumps([list(range(2000))]), ()),
        ({"a": 1}.values(), "[1]", ()),
        (Result([b"done"]), '["done"]', ()),
        ({"scan": PDF}, '{"scan": "[file 1]"}', (PDF,)),
        ([PDF, ["Too:", PDF]], '["Too:", "[file 2]"]', (PDF, PDF)),
        (Scan(Path("a.pdf"), PDF), '{"source": "a.pdf", "page": "[file 1]"}', (PDF,)),
        (Upload(scans=[PDF]), '{"scans": ["[file 1]"]}', (PDF,)),
        ([date(2026, 1, 2), Decimal("1.5"), signal.SIGINT], '["2026-01-02", "1.5", 2]', ()),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_a_value_reaches_the_model_whole(given, text, files):
    agent = scripted(tool_call("get"), "Ok.", tools=[tool(lambda: given, name="get")])
    task, _, returned, _ = (await agent.call(given)).state.messages
    assert (task.text, task.files) == (returned.text, returned.files) == (text, files)


async def test_a_path_that_a_tool_returns_is_a_name():
    agent = scripted(tool_call("get"), "Ok.", tools=[tool(lambda: [Path("a.pdf")], name="get")])
    assert (await agent.call("List.")).steps[0].output == '["a.pdf"]'


@pytest.mark.parametrize(
    "given", [{"files": ["a.pdf"]}, {"files": PDF}, {"images": "a.png"}, {"images": [b"GIF8"]}]
)
def test_a_message_refuses_what_is_no_list_of_files(given):
    with pytest.raises(ConfigError, match=r"from_file\(path\)"):
        Message.user("Read.", **given)


DOCSTRINGS = {
    "google": "Args:\n    path (str): The\n        file.\n\nNever twice.\n\nNotes:\n    No undo.",
    "google, tight": "Args:\n    path: The file.\nNever twice.\nWarning:\n    No undo.",
    "numpy": "Parameters\n----------\npath : str\n    The file.\n\nNever twice.\n\n"
    "Notes\n-----\nNo undo.",
    "sphinx": ":param str path: The file.\n:returns: None.\n\nNever twice.\n\n.. note:: No undo.",
    "epydoc": "@param path: The file.\n@type path: str\n@note: Never twice. No undo.",
}


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_a_description_has_all_but_the_parameters(style):
    def delete(path: str): ...

    delete.__doc__ = f"Delete a file.\n\n{DOCSTRINGS[style]}"
    spec = tool(delete).spec
    assert spec.parameters["properties"]["path"]["description"].split() == ["The", "file."]
    assert spec.description.startswith("Delete a file.\n\n")
    assert "Never twice." in spec.description and "No undo." in spec.description
    assert not any(word in spec.description for word in ("path", "Args", "Parameters"))


async def partials(*replies, kind):
    events = []
    result = await scripted(*replies, output_type=kind).call("Go.", on_event=events.append)
    return result.output, [event.output for event in events if isinstance(event, PartialOutput)]


async def test_a_typed_output_is_announced_as_it_grows():
    reply = ScriptedReply(chunks=['```json\n{"name": "Os', 'lo", "peo', 'ple": 7', "00}\n```"])
    output, seen = await partials(reply, kind=dict[str, str | int])
    assert seen == [{"name": "Os"}, {"name": "Oslo"}, output]
    assert output == {"name": "Oslo", "people": 700}


async def test_partial_outputs_have_no_wrapper_and_start_again_with_each_attempt():
    broken = ScriptedReply(chunks=['{"value": [9, '], error=UnavailableError("Gone."))
    reply = ScriptedReply(chunks=['{"val', 'ue": [1,', " 2]}"])
    assert await partials(broken, reply, kind=list[int]) == ([1, 2], [[9], [1], [1, 2]])
    assert await partials('{"a": 1}', kind=str) == ('{"a": 1}', [])


async def test_partial_outputs_add_up_to_a_multiple_of_the_output():
    text = json.dumps({"value": list(range(3000))})
    output, seen = await partials(text, kind=list[int])
    assert seen[-1] == output and len(seen) > 50
    assert sum(map(len, seen)) < 40 * len(output)


async def test_scripted_reasoning_is_streamed_and_counted_but_is_no_output():
    events = []
    model = ScriptedModel([ScriptedReply("Four.", reasoning="Two and two.")])
    result = await LLMAgent(model=model).call("Sum?", on_event=events.append)
    assert [e.text for e in events if isinstance(e, ReasoningDelta)] == ["Two", " and", " two."]
    assert (result.output, result.state.messages[-1].reasoning) == ("Four.", "Two and two.")
    assert result.usage.reasoning_tokens == 3 < result.usage.output_tokens

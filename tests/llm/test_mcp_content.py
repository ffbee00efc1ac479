"""What an MCP server offers and returns reaches the model. Run as a script, this is the server."""

import anyio
import pytest

from loopwright import LLMAgent, MCPTools
from loopwright.testing import ScriptedModel, tool_call
from tests.support.fork_server import PYTHON_FOR_SERVERS

LETTERS = {"type": "string", "pattern": r"^\p{L}+$"}
WORD = {"type": "object", "properties": {"default": LETTERS, "id": {"pattern": "^[0-9]$"}}}
TAGS = {"type": "object", "properties": {"tags": {"anyOf": [{"type": "array"}, {"type": "null"}]}}}
LONG = ["a" * 64 + "_get", "a" * 64 + "_set"]


def text(words):
    return {"type": "text", "text": words}


def resource(name, kind):
    return {"type": "resource", "resource": {"uri": name, "mimeType": kind, "blob": "AAAA"}}


LINK = {"type": "resource_link", "uri": "db://7", "name": "Q3", "description": "Revenue"}
RESULTS = {
    "summary": {"content": [text("Found 2 rows.")], "structuredContent": {"rows": [1, 2]}},
    "same": {"content": [text('{\n"rows": [1]}')], "structuredContent": {"rows": [1]}},
    "wrapped": {"content": [text("a"), text("b")], "structuredContent": {"result": ["a", "b"]}},
    "link": {"content": [LINK]},
    "embedded": {
        "content": [
            resource("file:///a.png", "image/png"),
            resource("file:///a.pdf", "application/pdf"),
            resource("file:///a.zip", "application/zip"),
        ]
    },
}


async def serve():
    from mcp import types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

    async def list_tools(context, params):
        names = [*RESULTS, *LONG, "x.y", "x_y"]
        tools = [types.Tool(name=name, input_schema=TAGS) for name in names]
        word = types.Tool(name="word", input_schema=WORD, output_schema=WORD)
        return types.ListToolsResult(tools=[*tools, word])

    async def call_tool(context, params):
        echo = {"content": [text(params.name)], "structuredContent": params.arguments or None}
        return types.CallToolResult.model_validate(RESULTS.get(params.name, echo))

    server = Server(
        "test", instructions="Call summary first.", on_list_tools=list_tools, on_call_tool=call_tool
    )
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


@pytest.mark.anyio
async def test_nothing_of_a_server_is_lost():
    async def use(*calls):
        model = ScriptedModel([list(calls), "Done."])
        await LLMAgent(model=model, tools=[tools], system_prompt="Be brief.").call("Go.")
        return model.requests[1], model.requests[1].messages[2:]

    async with MCPTools([*PYTHON_FOR_SERVERS, "-m", __name__]) as tools:
        request, (summary, same, wrapped, link, embedded) = await use(*map(tool_call, RESULTS))
        assert request.system.startswith("Be brief.\n\n")
        assert request.system.endswith("Call summary first.")
        assert summary.text == 'Found 2 rows.\n{"rows": [1, 2]}'
        assert (same.text, wrapped.text) == ('{\n"rows": [1]}', "a\nb")
        assert link.text == "[a link to db://7 (Q3: Revenue)]"
        assert embedded.images[0].url == "data:image/png;base64,AAAA"
        assert [(f.name, f.media_type) for f in embedded.files] == [("a.pdf", "application/pdf")]
        assert "application/zip content file:///a.zip" in embedded.text

        specs = {spec.name: spec for spec in request.tools}
        alike = [name for name in specs if name.startswith(("aaa", "x_y"))]
        assert alike[0].endswith("_get") and alike[3] == "x_y" and max(map(len, alike)) == 64
        assert [m.text for m in (await use(*map(tool_call, alike)))[1]] == [*LONG, "x.y", "x_y"]

        assert r"\p{L}" in specs["word"].parameters["properties"]["default"]["description"]
        _, (word, wrong, tags) = await use(
            tool_call("word", default="é"), tool_call("word", id="x"), tool_call("x_y", tags="[1]")
        )
        assert (word.text, wrong.is_error) == ('word\n{"default": "é"}', True)
        assert tags.text == 'x_y\n{"tags": [1]}'


if __name__ == "__main__":
    anyio.run(serve)

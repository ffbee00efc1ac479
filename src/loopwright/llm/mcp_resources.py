"""The resources and prompts of an MCP server, for a program and for a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..core.values.messages import File, Image, Message
from ..models.protocol import ToolSpec
from .mcp_connection import Connection
from .mcp_session import all_pages
from .mcp_tool import piece_of
from .parameters import ToolParameters
from .toolbox import Arguments, Rules, Usable


@dataclass(frozen=True, slots=True)
class MCPResource:
    """Something that an MCP server can be asked to read.

    Attributes:
        uri: Its address. A template's has gaps to fill in, as in `orders://{id}`.
    """

    uri: str
    name: str
    description: str = ""
    mime_type: str = ""
    is_template: bool = False


@dataclass(frozen=True, slots=True)
class MCPPrompt:
    """A prompt that an MCP server can be asked to fill in.

    Attributes:
        arguments: The description of each, by name.
        required: The names of those that must be given.
    """

    name: str
    description: str
    arguments: dict[str, str]
    required: tuple[str, ...]


async def list_resources(connection: Connection) -> list[MCPResource]:
    if connection.session.capabilities.resources is None:
        return []

    async def request(client: Any) -> list[Any]:
        from mcp import MCPError
        from mcp.types import METHOD_NOT_FOUND

        found = await all_pages(client.list_resources, "resources")
        try:
            return found + await all_pages(client.list_resource_templates, "resource_templates")
        except MCPError as error:
            if error.code != METHOD_NOT_FOUND:  # no capability says whether it has templates
                raise
        return found

    return list(map(_resource, await connection.send("the listing of its resources", request)))


def _resource(listed: Any) -> MCPResource:
    is_template = hasattr(listed, "uri_template")
    uri = listed.uri_template if is_template else listed.uri
    description = listed.description or ""
    return MCPResource(str(uri), listed.name, description, listed.mime_type or "", is_template)


async def read_resource(connection: Connection, uri: str) -> list[Any]:
    """Return the resource's contents, as the SDK has them."""
    result = await connection.send("the reading of a resource", lambda c: c.read_resource(uri))
    return list(result.contents)


def whole_piece(content: Any) -> str | Image | File:
    """Like `piece_of`, but a program also gets the kinds of file that no model reads."""
    piece = piece_of(content)
    if not isinstance(piece, str) or not hasattr(content, "blob"):
        return piece
    kind = content.mime_type or "application/octet-stream"
    return File(f"data:{kind};base64,{content.blob}", str(content.uri).rpartition("/")[2])


async def list_prompts(connection: Connection) -> list[MCPPrompt]:
    if connection.session.capabilities.prompts is None:
        return []
    listed = await connection.send(
        "the listing of its prompts", lambda client: all_pages(client.list_prompts, "prompts")
    )
    return list(map(_prompt, listed))


def _prompt(listed: Any) -> MCPPrompt:
    arguments = listed.arguments or ()
    described = {each.name: each.description or "" for each in arguments}
    required = tuple(each.name for each in arguments if each.required)
    return MCPPrompt(listed.name, listed.description or "", described, required)


async def get_prompt(connection: Connection, name: str, arguments: dict[str, str]) -> Message:
    """Return a prompt as one message. If it has both roles, each part says whose it is."""
    result = await connection.send(f"the prompt {name!r}", lambda c: c.get_prompt(name, arguments))
    has_replies = any(message.role != "user" for message in result.messages)
    pieces: list[str | Image | File] = []
    for message in result.messages:
        if has_replies:
            pieces.append(f"[{message.role}]")
        pieces.append(piece_of(message.content))
    return _as_message(pieces)


def _as_message(pieces: list[str | Image | File]) -> Message:
    return Message.user(
        "\n\n".join(piece for piece in pieces if isinstance(piece, str)),
        images=[piece for piece in pieces if isinstance(piece, Image)],
        files=[piece for piece in pieces if isinstance(piece, File)],
    )


class _ResourceTool(Usable):
    """A tool by which a model reaches a server's resources."""

    name: str
    description: str
    fields: Mapping[str, tuple[Any, Any]] = {}

    def __init__(self, name: str, rules: Rules, connection: Connection) -> None:
        self._parameters = ToolParameters(name, self.fields, {})
        self._connection = connection
        self.spec = ToolSpec(name, self.description, self._parameters.schema)
        self.rules = rules._replace(at_most_once=False)

    def check(self, args: dict[str, Any]) -> Arguments:
        return self._parameters.check(args)


class ListResources(_ResourceTool):
    name = "list_resources"
    description = "List the resources that can be read. A template's uri has {gaps} to fill in."

    async def use(self, values: dict[str, Any], supplied: Mapping[type, object]) -> Any:
        listed = map(asdict, await list_resources(self._connection))
        return [{field: value for field, value in each.items() if value} for each in listed]


class ReadResource(_ResourceTool):
    name = "read_resource"
    description = "Read the resource with this uri."
    fields: Mapping[str, tuple[Any, Any]] = {"uri": (str, ...)}

    async def use(self, values: dict[str, Any], supplied: Mapping[type, object]) -> Any:
        contents = await read_resource(self._connection, values["uri"])
        return _as_message(list(map(piece_of, contents)))

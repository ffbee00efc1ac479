"""One tool of an MCP server: its name and schema, the check of its arguments, and its results."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any
from zlib import crc32

from ..core.values.messages import File, Image, Message
from ..core.values.text import shorten, to_text
from ..models.protocol import ToolSpec
from .content import content_of
from .errors import Invalid, Location, ToolError
from .lenient import validated
from .mcp_connection import Connection
from .toolbox import Arguments, Rules, Usable, legal_name

_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_DOCUMENTS = ("application/pdf", "text/")


def distinct_names(names: Iterable[str]) -> list[str]:
    """Return a legal name for each. Those that would be alike get a checksum of their own."""
    legal = {name: legal_name(name) for name in names}
    uses = Counter(legal.values())
    for name, usual in legal.items():
        if uses[usual] > 1 and name != usual:  # the end is kept, since that is where they differ
            head, tail = (name, "") if len(name) <= 55 else (name[:44], f"_{name[-10:]}")
            legal[name] = legal_name(f"{head}_{crc32(ascii(name).encode()):08x}{tail}")
    return list(legal.values())


class RemoteTool(Usable):
    def __init__(self, name: str, rules: Rules, connection: Connection, listed: Any) -> None:
        schema = {"type": "object", "properties": {}, **listed.input_schema}
        self.spec = ToolSpec(name, listed.description or "", schema)
        self.rules = rules
        self._connection = connection
        self._own_name = listed.name

    def check(self, args: dict[str, Any]) -> Arguments:
        """Check the arguments here, or a server that reads "yes" as true outwits a permission."""
        try:
            args = validated(self._validate, args)
        except Invalid as why:
            raise ToolError(f"The arguments are invalid: {why}.") from None
        defaults = {
            name: described["default"]
            for name, described in self.spec.parameters["properties"].items()
            if isinstance(described, dict) and "default" in described
        }
        return Arguments(deepcopy(args), deepcopy(defaults | args))

    def _validate(self, args: dict[str, Any]) -> dict[str, Any]:
        from jsonschema import validators  # type: ignore[import-untyped]
        from referencing import Registry

        schema = self.spec.parameters
        try:
            # With a registry of its own it fetches no $ref from the network.
            found = list(
                validators.validator_for(schema)(schema, registry=Registry()).iter_errors(args)
            )
        except Exception as error:  # a broken schema can raise nearly anything
            raise ToolError(f"The server's schema for {self.spec.name} is unusable.") from error
        if found:
            listed = "; ".join(f"{e.json_path}: {shorten(e.message, 200)}" for e in found[:10])
            raise Invalid(listed, _mistyped(found))
        return args

    async def use(self, values: dict[str, Any], supplied: Mapping[type, object]) -> Message:
        name = self._own_name
        result = await self._connection.send(repr(name), lambda c: c.call_tool(name, values))
        pieces = list(map(piece_of, result.content))
        texts = [piece for piece in pieces if isinstance(piece, str)]
        if (data := result.structured_content) is not None and not _is_told(data, texts):
            texts.append(to_text(data))
        text = "\n".join(filter(None, texts))
        if result.is_error:
            raise ToolError(text)
        attached = [piece for piece in pieces if not isinstance(piece, str)]
        return content_of([text, *attached] if attached else text)


def _mistyped(errors: Iterable[Any]) -> Iterator[Location]:
    for error in errors:
        if error.validator == "type":
            yield list(error.absolute_path)
        yield from _mistyped(error.context)  # of each choice in an anyOf


def _is_told(data: Any, texts: list[str]) -> bool:
    """Say whether the texts repeat the structured content, as most servers make them."""
    values = []
    for text in texts:
        try:
            values.append(json.loads(text))
        except (ValueError, RecursionError):
            values.append(text)
    forms = [*texts, *values, texts, values] if texts else []
    return any(data in (form, {"result": form}) for form in forms)  # Python's SDK wraps it so


def piece_of(block: Any) -> str | Image | File:
    """Return what a model is given for a block of content, or for the contents of a resource."""
    form = getattr(block, "type", "binary")
    if form == "resource_link":
        about = ": ".join(filter(None, [block.title or block.name, block.description]))
        return f"[a link to {block.uri} ({about})]"
    source = getattr(block, "resource", block)
    if (text := getattr(source, "text", None)) is not None:
        return str(text)
    kind = getattr(source, "mime_type", None) or ""
    uri = str(getattr(source, "uri", ""))
    if data := getattr(source, "data", None) or getattr(source, "blob", None):
        if kind in _PICTURES:
            return Image(f"data:{kind};base64,{data}")
        if kind.startswith(_DOCUMENTS):
            return File(f"data:{kind};base64,{data}", uri.rpartition("/")[2])
    return f"[{' '.join(filter(None, [kind or form, 'content', uri]))}, which cannot be shown]"

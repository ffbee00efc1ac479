"""Reading an AG-UI request. Of the history that it carries, only what is new counts."""

from __future__ import annotations

import json
import re
from base64 import b64decode
from collections.abc import Awaitable, Callable, Container, Sequence
from fnmatch import fnmatchcase
from hashlib import sha256
from itertools import islice, takewhile
from typing import Any

from ag_ui import core as ui
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.requests import Request

from loopwright import Client, ClientResult, File, Image, Message
from loopwright.models import ToolSpec

from .service import Refusal

LONGEST_ID = 200
MOST_CONTEXT = 250_000  # bytes of context, state, forwardedProps and tools together
IMPORTED = "imported:"  # begins the id of a user's message that the application has imported
# The metadata of a user's message in a snapshot that also has its reply.
ANSWERED = {"loopwright": {"answered": True}}
_MOST_NAMES = 20  # of one run's pictures, since a run has room for only 64 tags
_LEFT_OUT = "(An attachment could not be read.)"
_THREAD_ID = re.compile(rb'"threadId"\s*:\s*("(?:[^"\\]|\\.){1,1200}")')


class ChatRequest:
    """A request that is well formed.

    Attributes:
        sent: The user's message that it ends with, if it does.
        client: What it brings beside messages, with the tools that match the `allowed` patterns.
    """

    def __init__(self, given: ui.RunAgentInput, allowed: Sequence[str], max_body: int) -> None:
        self.thread_id = given.thread_id
        self.run_id = given.run_id
        self.messages = given.messages
        self.resume: Sequence[ui.ResumeEntry] = given.resume or ()
        self._max_body = max_body
        trailing = takewhile(lambda each: each.role == "user", reversed(given.messages))
        self._latest_first = [each for each in trailing if isinstance(each, ui.UserMessage)]
        self.sent = next(iter(self._latest_first), None)
        for each in (self.thread_id, self.run_id, *(each.id for each in self._latest_first)):
            if not 0 < len(each) <= LONGEST_ID:
                raise _invalid(f"An id has 1 to {LONGEST_ID} characters.")
        if len({entry.interrupt_id for entry in self.resume}) < len(self.resume):
            raise _invalid("An interrupt is answered twice.")
        self.client = _client(given, allowed)
        self._props = given.forwarded_props if isinstance(given.forwarded_props, dict) else {}

    def asks_to(self, action: str) -> bool:
        """Say whether it names an action that AG-UI has no word for, in `forwardedProps`."""
        return self._props.get(action) is True

    @property
    def is_for_suggestions(self) -> bool:
        """CopilotKit asks for them in a thread of their own, by forcing a tool."""
        forced = {"type": "function", "function": {"name": "copilotkitSuggest"}}
        return self._props.get("toolChoice") == forced

    @property
    def has_dropped_reply(self) -> bool:
        """Whether the client had a reply to its last message, and has taken that away."""
        metadata = (self.sent and self.sent.metadata) or {}
        return metadata.get("loopwright") == ANSWERED["loopwright"]

    def unsent(self, known: Container[str]) -> list[ui.UserMessage]:
        """Return the user's last messages that the thread lacks. An earlier one was refused."""

        def is_new(message: ui.UserMessage) -> bool:
            return message.id not in known and not message.id.startswith(IMPORTED)

        return list(takewhile(is_new, self._latest_first))[::-1]

    def content_of(self, messages: Sequence[ui.UserMessage]) -> Message:
        """Join messages into one."""
        if len(to_json(messages)) > self._max_body:
            raise _too_large("A message has", self._max_body)
        return joined([_message(each.content) for each in messages])

    def result_of(self, call_id: str) -> ClientResult | None:
        """Return what the client says of the latest call with this id."""
        for message in reversed(self.messages):
            if isinstance(message, ui.ToolMessage) and message.tool_call_id == call_id:
                said = _message(message.content)
                error = message.error
                return ClientResult(error or said.text, bool(error), said.images, said.files)
            if any(call.id == call_id for call in getattr(message, "tool_calls", None) or ()):
                break
        return None


def check_is_json(request: Request) -> None:
    # Another site's page can post a form here with the user's cookies, but not JSON.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "invalid_input", "Send the request as application/json.")


async def read_input(
    request: Request, max_body: int, size_of_thread: Callable[[str], Awaitable[int]]
) -> ui.RunAgentInput:
    """Clients send the whole thread back, so a body may be larger than `max_body` by that much."""
    check_is_json(request)
    length = request.headers.get("content-length", "")
    declared = int(length) if length.isdigit() else 0
    body = bytearray()
    held = None
    async for chunk in request.stream():
        body += chunk
        if (size := max(declared, len(body))) <= max_body:
            continue
        if held is None and (thread_id := _thread_id(body)) is not None:
            held = await size_of_thread(thread_id)
        if len(body) > max_body if held is None else size > max_body + held:
            raise _too_large("Beside the thread's history, a request has", max_body)
    try:
        return ui.RunAgentInput.model_validate_json(body)
    except ValidationError as error:
        message = f"This is not a RunAgentInput: {_first_problem(error)}."
        raise Refusal(400, "invalid_input", message) from None


def _first_problem(error: ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    place = ".".join(map(str, first["loc"]))
    return f"{place}: {first['msg']}".removeprefix(": ")[:300]


def _thread_id(start: bytearray) -> str | None:
    found = _THREAD_ID.search(start)
    try:
        return str(json.loads(found[1])) if found else None
    except ValueError:
        return None


def _client(given: ui.RunAgentInput, allowed: Sequence[str]) -> Client | None:
    context = given.context or []
    tools = given.tools or []
    if not (context or tools or given.state or given.forwarded_props):
        return None
    if len(to_json([context, tools, given.state, given.forwarded_props])) > MOST_CONTEXT:
        raise _too_large("Together, context, state, forwardedProps and tools have", MOST_CONTEXT)
    specs = {
        each.name: ToolSpec(each.name, each.description, _schema(each.parameters))
        for each in tools
        if any(fnmatchcase(each.name, pattern) for pattern in allowed)
    }
    return Client(
        context=tuple((each.description, each.value) for each in context),
        state=given.state,
        forwarded_props=given.forwarded_props,
        tools=tuple(specs.values()),
    )


def _schema(parameters: Any) -> dict[str, Any]:
    """A tool with no arguments may come with no schema, which providers refuse."""
    given = parameters if isinstance(parameters, dict) else {}
    return {"properties": {}, **given, "type": "object"}


def joined(messages: Sequence[Message]) -> Message:
    return Message.user(
        "\n\n".join(each.text for each in messages if each.text),
        images=[image for each in messages for image in each.images],
        files=[file for each in messages for file in each.files],
    )


def words_of(message: ui.Message) -> str:
    """Return a message's text, without its attachments."""
    content = getattr(message, "content", None)
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    return "\n\n".join(part.text for part in content if isinstance(part, ui.TextPart))


def _message(content: str | Sequence[Any]) -> Message:
    return Message.user(content) if isinstance(content, str) else joined(list(map(_part, content)))


def _part(part: Any) -> Message:
    """A part that cannot be used is skipped: the client would send it with every later message."""
    if isinstance(part, ui.TextPart):
        return Message.user(part.text)
    # Some adapters fetch a URL themselves, from inside the application's network.
    if not isinstance(part, ui.ImagePart | ui.DocumentPart):
        return Message.user(_LEFT_OUT)
    if not isinstance(source := part.source, ui.DataSource):
        return Message.user(_LEFT_OUT)
    try:
        data = b64decode(source.value, validate=True)
        if isinstance(part, ui.ImagePart):
            return Message.user("", images=[Image.from_bytes(data)])
        kind = source.mime_type or None  # a browser gives none for a kind that it does not know
        file = File.from_bytes(data, name=_file_name(part), media_type=kind)
        return Message.user("", files=[file])
    except ValueError:
        return Message.user(_LEFT_OUT)


def _file_name(part: ui.ImagePart | ui.DocumentPart) -> str:
    given = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return given[:255] if isinstance(given, str) else ""


def picture_names(messages: Sequence[ui.UserMessage]) -> dict[str, str]:
    """Return the pictures' names as tags for their run, since an `Image` has no name."""
    parts = [part for each in messages if isinstance(each.content, list) for part in each.content]
    named = (part for part in parts if isinstance(part, ui.ImagePart) and _file_name(part))
    return {
        picture_tag(image): _file_name(part)
        for part in islice(named, _MOST_NAMES)
        for image in _part(part).images
    }


def picture_tag(image: Image) -> str:
    return f"picture {sha256(image.url.encode()).hexdigest()[:12]}"


def _invalid(message: str) -> Refusal:
    return Refusal(422, "invalid_input", message)


def _too_large(what: str, limit: int) -> Refusal:
    return Refusal(413, "too_large", f"{what} at most {limit:,} bytes.")

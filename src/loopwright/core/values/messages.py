"""The pieces of a conversation, in no provider's shape.

They live in the core because `Memory`, events and stop reasons hold them. They are stored as
they are: a field may be added, with a default, but never renamed or removed.
"""

from __future__ import annotations

import os
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from .errors import ConfigError
from .value import Value

_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_PDF = "application/pdf"
_OFFICE = "application/vnd.openxmlformats-officedocument"
ROLES = ("user", "assistant", "tool", "notice")
NOT_RUN = "This call was not run."  # how the result of such a tool call begins
# What a memory holds for a call while it runs, and so for good if its process is killed.
NO_RESULT_YET = (
    "This call has started, and no result is recorded. It may have had its effect: find out "
    "before you call it again."
)
_MEDIA_TYPES = {
    ".pdf": _PDF,
    ".txt": "text/plain",
    ".md": "text/markdown",
    ".csv": "text/csv",
    ".htm": "text/html",
    ".html": "text/html",
    ".doc": "application/msword",
    ".xls": "application/vnd.ms-excel",
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
}


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Image(Value):
    """A picture in a message: a `data:` URL, or a web address that the provider fetches."""

    url: str

    def __post_init__(self) -> None:
        if not isinstance(self.url, str) or not self.url.startswith(("data:", "http:", "https:")):
            raise ConfigError(
                "Image(url) takes an http, https or data URL. "
                "For a local picture use Image.from_file(path) or Image.from_bytes(data)."
            )

    @classmethod
    def from_bytes(cls, data: bytes) -> Image:
        """Embed a PNG, JPEG, GIF or WebP picture."""
        for signature, kind in _SIGNATURES.items():
            if data.startswith(signature) and (kind != "webp" or data[8:12] == b"WEBP"):
                return cls(f"data:image/{kind};base64,{b64encode(data).decode()}")
        raise ConfigError("This is not a PNG, JPEG, GIF or WebP picture. Convert it to one first.")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Image:
        """Embed the picture in a file."""
        with open(path, "rb") as file:
            return cls.from_bytes(file.read())

    def __repr__(self) -> str:
        return f"Image({_brief(self.url)!r})"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class File(Value):
    """A document in a message: a `data:` URL, or a web address that the provider fetches.

    The model is told the `name`. Every model reads text files; PDFs and other kinds need a
    provider that takes them.
    """

    url: str
    name: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.url, str) or not self.url.startswith(("data:", "http:", "https:")):
            raise ConfigError(
                "File(url) takes an http, https or data URL. "
                "For a local document use File.from_file(path) or File.from_bytes(data)."
            )

    @classmethod
    def from_bytes(cls, data: bytes, *, name: str = "", media_type: str | None = None) -> File:
        """Embed a document. Without `media_type`, its content or its `name` must show its kind."""
        if not isinstance(data, bytes | bytearray):
            raise ConfigError("File.from_bytes takes bytes. For a path use File.from_file(path).")
        if not data:
            raise ConfigError(f"{name or 'The document'} is empty. Leave it out, or save it again.")
        if media_type is None and data.startswith(b"%PDF-"):
            media_type = _PDF
        kind = media_type or _media_type(name) or "text/plain"
        if kind.startswith("text/"):
            try:
                is_text = "\0" not in data.decode()
            except UnicodeDecodeError:
                is_text = False
            if not is_text:
                raise ConfigError(
                    f"{name or 'The document'} is not UTF-8 text. Save it as UTF-8 or, if it is "
                    "another kind of file, pass its media_type=."
                )
        return cls(f"data:{kind};base64,{b64encode(data).decode()}", name)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, media_type: str | None = None) -> File:
        """Embed the document in a file, under the file's name."""
        with open(path, "rb") as file:
            return cls.from_bytes(file.read(), name=os.path.basename(path), media_type=media_type)

    @property
    def media_type(self) -> str:
        """The document's kind. A web address with no known ending is taken for a PDF."""
        if self.url.startswith("data:"):
            return self.url[5 : self.url.find(",")].partition(";")[0] or "text/plain"
        return _media_type(self.name) or _media_type(self.url.partition("?")[0]) or _PDF

    def __repr__(self) -> str:
        return f"File({_brief(self.url)!r}, name={self.name!r})"


def _brief(url: str) -> str:
    return url if len(url) <= 80 else url[:40] + "..."


def _media_type(name: str) -> str | None:
    # Not the mimetypes module, whose answers differ from one machine to the next.
    return _MEDIA_TYPES.get(os.path.splitext(name)[1].lower())


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Citation(Value):
    """A source that a model gave for `message.text[start:end]`.

    `quote` is the passage in the source, and `page` its first page, counted from 1. Providers
    differ in what they give; the rest is empty.
    """

    title: str = ""
    url: str = ""
    quote: str = ""
    page: int | None = None
    start: int | None = None
    end: int | None = None


@dataclass(frozen=True, slots=True, repr=False)
class ToolCall(Value):
    """A model's request to run the tool `name` with `args`.

    When the model's arguments were not a JSON object, `args` is empty and `malformed` holds
    what it sent; such a call never runs. `provider_data` goes back to the provider unchanged.
    """

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    malformed: str | None = field(default=None, repr=False)
    provider_data: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True, repr=False)
class Message(Value):
    """One entry of a conversation.

    A `"notice"` is the application speaking, not the user. A `"tool"` message is the result of
    the call whose id is `call_id`. `reasoning` is what the model showed of its thoughts, and is
    never a part of `text`. `provider_data` holds reasoning blocks and signatures.
    """

    role: Literal["user", "assistant", "tool", "notice"]
    text: str = ""
    images: tuple[Image, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    is_error: bool = False
    provider_data: dict[str, Any] = field(default_factory=dict, repr=False)
    files: tuple[File, ...] = ()
    reasoning: str = field(default="", repr=False)
    citations: tuple[Citation, ...] = field(default=(), repr=False)

    @classmethod
    def user(
        cls, text: str, *, images: Sequence[Image] = (), files: Sequence[File] = ()
    ) -> Message:
        """What the user says."""
        for name, given, kind in (("images", images, Image), ("files", files, File)):
            if isinstance(given, str | os.PathLike | Image | File):
                raise ConfigError(f"{name} takes a list: {name}=[{kind.__name__}.from_file(path)].")
        images = tuple(images)
        files = tuple(files)
        if any(isinstance(each, str | bytes | os.PathLike) for each in (*images, *files)):
            raise ConfigError(
                "images and files take Image and File objects, not paths, addresses or bytes. "
                "Use File.from_file(path), File(url) or File.from_bytes(data), or Image likewise."
            )
        return cls("user", text, images, files=files)

    @classmethod
    def notice(cls, text: str) -> Message:
        """A word from the application to the model, such as a warning that turns run out."""
        return cls("notice", text)

    def __str__(self) -> str:
        return self.text


def message_to_json(message: Message) -> dict[str, Any]:
    """Return a message as plain JSON values, leaving out empty fields."""
    fields: dict[str, Any] = {"role": message.role}
    if message.text:
        fields["text"] = message.text
    if message.images:
        fields["images"] = [image.url for image in message.images]
    if message.tool_calls:
        fields["tool_calls"] = list(map(_call_to_json, message.tool_calls))
    if message.call_id:
        fields["call_id"] = message.call_id
    if message.is_error:
        fields["is_error"] = message.is_error
    if message.provider_data:
        fields["provider_data"] = message.provider_data
    if message.files:
        fields["files"] = list(map(asdict, message.files))
    if message.reasoning:
        fields["reasoning"] = message.reasoning
    if message.citations:
        fields["citations"] = list(map(asdict, message.citations))
    return fields


def _call_to_json(call: ToolCall) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": call.name, "args": call.args, "id": call.id}
    if call.malformed is not None:
        fields["malformed"] = call.malformed
    if call.provider_data:
        fields["provider_data"] = call.provider_data
    return fields


def message_from_json(data: Mapping[str, Any]) -> Message:
    """The reverse of `message_to_json`."""
    role = data["role"]
    text = data.get("text", "")
    if role not in ROLES or not isinstance(text, str):
        raise ValueError("a message has an unknown role, or a text that is not a string")
    return Message(
        role,
        text,
        tuple(map(Image, data.get("images", ()))),
        tuple(ToolCall(**call) for call in data.get("tool_calls", ())),
        data.get("call_id"),
        data.get("is_error", False),
        data.get("provider_data", {}),
        tuple(File(**file) for file in data.get("files", ())),
        data.get("reasoning", ""),
        tuple(Citation(**citation) for citation in data.get("citations", ())),
    )

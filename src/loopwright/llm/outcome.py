"""All that came of a tool call, in the form that a stored run keeps."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from ..core.journal.format.codec import Codec
from ..core.values.messages import (
    File,
    Image,
    Message,
    ToolCall,
    message_from_json,
    message_to_json,
)
from ..core.values.stops import StoppedByFinish, StoppedByPermission
from .content import content_of, cut
from .dialogue import Changes


@dataclass(slots=True)
class ToolOutcome:
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    changes: Changes = field(default_factory=Changes)
    files: tuple[File, ...] = ()

    @classmethod
    def of(cls, returned: Any, limit: int, tool: str) -> ToolOutcome:
        """Return the outcome of a tool that returned this value."""
        if isinstance(returned, ToolOutcome):
            return returned
        content = content_of(returned, tool=tool)
        text = content.text
        images = content.images
        files = content.files
        if not text.strip():  # providers refuse a blank result
            blank = "Done." if returned is None else "(empty)"
            text = "See the picture." if images else "See the file." if files else blank
        return cls(cut(text, limit), images=images, files=files)

    def as_result(self, asked: ToolCall) -> Message:
        return Message(
            "tool", self.text, self.images, (), asked.id, self.is_error, files=self.files
        )


def outcome_codec(asked: ToolCall, answers: Codec, limit: int) -> Codec:
    """`answers` stores what `finish` was given. A plain result is stored as its text."""

    def to_json(value: Any) -> Any:
        outcome = ToolOutcome.of(value, limit, asked.name)  # a person may have supplied the value
        ending = outcome.changes.ending
        more = {
            "is_error": outcome.is_error,
            "images": [image.url for image in outcome.images],
            "files": list(map(asdict, outcome.files)),
            "added": list(map(message_to_json, outcome.changes.added)),
            "stop": isinstance(ending, StoppedByPermission) and ending.permission,
            "finish": isinstance(ending, StoppedByFinish)
            and (ending.answer is ... or answers.encode(ending.answer, None)[0]),
        }
        more = {name: value for name, value in more.items() if value}
        return {"text": outcome.text, **more} if more else outcome.text

    def from_json(data: Any) -> ToolOutcome:
        if isinstance(data, str):
            return ToolOutcome(data)
        changes = Changes(list(map(message_from_json, data.get("added", ()))))
        if finish := data.get("finish"):  # true for `finish()` with no answer
            changes.ending = StoppedByFinish(
                ... if finish is True else answers.decode(finish, None)
            )
        elif "stop" in data:
            changes.ending = StoppedByPermission(asked, data["stop"])
        images = tuple(map(Image, data.get("images", ())))
        files = tuple(File(**each) for each in data.get("files", ()))
        return ToolOutcome(data["text"], data.get("is_error", False), images, changes, files)

    return Codec.converting(to_json, from_json)

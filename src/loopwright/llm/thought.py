"""All that came of one request, in the form that a stored run keeps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core.journal.format.codec import Codec, Unstorable
from ..core.values.messages import Message, message_from_json, message_to_json
from .errors import Invalid
from .output import OutputType

_OPTIONAL = ("problem", "truncated", "cut", "notice")  # stored only when they are set


@dataclass(slots=True, eq=False, repr=False)
class Thought:
    """A reply, and each choice that was made about it. A replay must not choose differently."""

    message: Message
    input_tokens: int = 0
    problem: str = ""  # why the reply goes back to the model
    truncated: int = 0  # the tokens after which the reply was cut off, if it was
    cut: int = 0  # the characters to which the latest results were cut, for this request
    notice: str = ""  # what was added to the conversation, for this request
    answer: Any = None


def thought_codec(output: OutputType) -> Codec:
    return Codec.converting(_to_json, partial(_from_json, output))


def _to_json(thought: Thought) -> dict[str, Any]:
    data = {"message": message_to_json(thought.message), "input_tokens": thought.input_tokens}
    return data | {name: value for name in _OPTIONAL if (value := getattr(thought, name))}


def _from_json(output: OutputType, data: dict[str, Any]) -> Thought:
    optional = {name: data[name] for name in _OPTIONAL if name in data}
    thought = Thought(message_from_json(data["message"]), data["input_tokens"], **optional)
    if not thought.problem and not thought.message.tool_calls:
        try:
            thought.answer = output.read(thought.message.text)
        except Invalid as why:
            raise Unstorable(f"its reply is no longer a valid {output.name} ({why})") from None
    return thought

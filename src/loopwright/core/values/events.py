"""What a run tells its listeners."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

from .changes import FileChanges
from .messages import Message, ToolCall
from .request import Request
from .result import Result
from .span import Role
from .text import to_plain
from .traits import Shape
from .usage import NOTHING_SPENT, Usage

if TYPE_CHECKING:
    from .question import Question

_INTERNAL = {"is_internal": True}  # marks a field that `to_json` leaves out


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """The base of all events. `call_id` tells apart simultaneous calls that share a `path`.

    `replayed` is true when a resume only goes over what an earlier run has done. `position`
    is set by `store.follow`, whose `after` takes it.
    """

    type: ClassVar[str]
    path: str
    call_id: int = field(default=0, repr=False)
    replayed: bool = field(default=False, repr=False)
    position: int = field(default=0, compare=False, repr=False, metadata=_INTERNAL)

    def to_json(self) -> str:
        """Return one line of JSON, with the event's `type` tag and its fields.

        Such lines often go to browsers, so a model's request and the ids of stored data stay out.
        """
        sent = (each.name for each in fields(self) if not each.metadata.get("is_internal"))
        values = {name: _plain(getattr(self, name)) for name in sent}
        return json.dumps({"type": self.type, **values})


def _plain(value: Any) -> Any:
    if not isinstance(value, Result):
        return to_plain(value)
    stopped = value.stopped and {"type": type(value.stopped).__name__, **to_plain(value.stopped)}
    return {"output": to_plain(value.output), "stopped": stopped, "completed": value.completed}


@dataclass(frozen=True, slots=True)
class CallStarted(Event):
    """An agent was called.

    `kind` is a word such as `"function"`, `"cycle"` or `"llm"`. `label` is its place in its
    parent, such as `"cycle 3"`. `total` is its number of cycles or items, when that is known.

    `shape` and `role` are as for a `Result`. A flow that declares no shape shows one only as it
    runs its children, so `parent_shape` is what is known of the parent by now. `run_id` and
    `memory_id` are set on the call that opens a stored run or a stored memory.
    """

    type = "call_started"
    name: str
    message: Any
    kind: str
    parent_id: int | None = None
    label: str = ""
    total: int | None = None
    shape: Shape = field(default=Shape.FUNCTION, compare=False, repr=False)
    role: Role = field(default=Role.WORK, compare=False, repr=False)
    parent_shape: Shape | None = field(default=None, compare=False, repr=False, metadata=_INTERNAL)
    run_id: str | None = field(default=None, compare=False, repr=False, metadata=_INTERNAL)
    memory_id: str | None = field(default=None, compare=False, repr=False, metadata=_INTERNAL)


@dataclass(frozen=True, slots=True, init=False)
class CallFinished(Event):
    """A call ended with its `result` or its `error`; with neither, it was cancelled.

    `replayed` is true when all its work came from the journal.
    """

    type = "call_finished"
    name: str
    result: Result[Any] | None
    error: Exception | None = None
    usage: Usage = NOTHING_SPENT
    duration: float = 0.0

    __match_args__ = ("name", "result", "error", "usage", "duration", "replayed")

    def __init__(
        self,
        name: str,
        result: Result[Any] | None,
        error: Exception | None = None,
        usage: Usage = NOTHING_SPENT,
        duration: float = 0.0,
        replayed: bool = False,  # this event alone also takes it by position
        *,
        path: str,
        call_id: int = 0,
        position: int = 0,
    ) -> None:
        values = (path, call_id, replayed, position, name, result, error, usage, duration)
        for attribute, value in zip(_OF_CALL_FINISHED, values, strict=True):
            object.__setattr__(self, attribute, value)


_OF_CALL_FINISHED = [each.name for each in fields(CallFinished)]


@dataclass(frozen=True, slots=True)
class CycleFinished(Event):
    """A cycle ended, with the steps' `draft` and the observer's `feedback` and `score`.

    With a workspace, `changes` has the cycle's files.
    """

    type = "cycle_finished"
    number: int
    draft: Any
    feedback: Any = None
    score: float | None = None
    changes: FileChanges | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class RequestStarted(Event):
    """One attempt at a request to `model` began.

    `provider` is who serves it, if that is known. `sampling` holds the settings that shape the
    reply, such as `max_tokens` and `temperature`, and no others. `request` is what the model is
    sent, with no setting that could hold a key, and is `None` where a guard withholds it. `server`
    is the host and port that it goes to, if they are known.
    """

    type = "request_started"
    model: str
    provider: str | None = field(default=None, compare=False)
    sampling: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    request: Request | None = field(default=None, compare=False, repr=False, metadata=_INTERNAL)
    server: tuple[str, int] | None = field(
        default=None, compare=False, repr=False, metadata=_INTERNAL
    )


@dataclass(frozen=True, slots=True)
class RequestFinished(Event):
    """That attempt ended, having spent `usage`. `error` is set if it failed.

    If a reply came, `finish` is `"stop"`, `"tool_calls"`, `"length"` or `"filtered"`, and
    `response_id` and `response_model` are what the provider called it and its model. `reply` is
    its message, unless a guard withholds that.
    """

    type = "request_finished"
    model: str
    usage: Usage
    error: Exception | None = None
    finish: str | None = field(default=None, compare=False)
    response_id: str | None = field(default=None, compare=False)
    response_model: str | None = field(default=None, compare=False)
    reply: Message | None = field(default=None, compare=False, repr=False, metadata=_INTERNAL)


@dataclass(frozen=True, slots=True)
class TextDelta(Event):
    """A model wrote some more text."""

    type = "text_delta"
    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta(Event):
    """A model showed some more of its reasoning, which is no part of its answer."""

    type = "reasoning_delta"
    text: str


@dataclass(frozen=True, slots=True)
class ToolArgumentsDelta(Event):
    """A model wrote some more of the JSON arguments for the tool `name`.

    `id` is that of the `ToolCall` which follows once the reply is whole.
    """

    type = "tool_arguments_delta"
    id: str
    name: str
    text: str


@dataclass(frozen=True, slots=True)
class PartialOutput(Event):
    """A typed output grew. `output` is all of it so far, as plain JSON values, not validated."""

    type = "partial_output"
    output: Any


@dataclass(frozen=True, slots=True)
class ToolCalled(Event):
    """A model asked for a tool."""

    type = "tool_called"
    call: ToolCall


@dataclass(frozen=True, slots=True)
class ToolReturned(Event):
    """A tool call has its result: the `text` that the model will see."""

    type = "tool_returned"
    call: ToolCall
    text: str
    is_error: bool = False


@dataclass(frozen=True, slots=True)
class Retrying(Event):
    """Attempt number `attempt` failed, and another follows in `wait` seconds.

    Discard the text that the failed attempt streamed, at this path and beneath it.
    """

    type = "retrying"
    attempt: int
    error: Exception
    wait: float = 0.0


@dataclass(frozen=True, slots=True)
class QuestionAsked(Event):
    """The run needs a person's answer."""

    type = "question_asked"
    question: Question


@dataclass(frozen=True, slots=True)
class Emitted(Event):
    """A step called `current_call().emit(data)`."""

    type = "emitted"
    data: Any

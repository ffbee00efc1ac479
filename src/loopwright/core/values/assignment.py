"""A flow's task, as the writers and judges beneath it read it without importing the flow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .changes import FileChanges
from .history import CycleRecord
from .messages import Message
from .text import to_text


@dataclass(slots=True, eq=False, repr=False)
class Assignment:
    """A loop as one of its children sees it, or a flow such as `BestOf` that has only a `task`.

    Attributes:
        number: The round in progress.
        history: The cycles before it.
        draft: The draft to revise.
        feedback: The feedback on that draft, with the messages that were sent after it.
        sent: What has been sent to the run so far. It adds to the task.
        is_revising: Whether the child is to revise that draft. A judge never is.
        is_judged: Whether a judge gives the feedback.
        went_back: Whether that draft is an earlier and better one than the latest.
        changes: That draft's files, if there is a workspace.
        notes: For a flow that is no loop, what a loop has in `LoopState.notes`.
    """

    task: Any
    is_loop: bool = False
    number: int = 1
    history: tuple[CycleRecord, ...] = ()
    draft: Any = None
    feedback: Any = None
    sent: tuple[Any, ...] = ()
    is_revising: bool = False
    is_judged: bool = False
    went_back: bool = False
    changes: FileChanges | None = None
    notes: dict[str, Any] = field(default_factory=dict, compare=False)

    def is_feedback(self, message: Any) -> bool:
        """Say whether `message` is the feedback, or the part of it that a `MapFlow` hands out."""
        feedback = self.feedback
        parts = feedback if isinstance(feedback, list | tuple) else ()
        is_sent = self.is_revising and self.is_judged
        return is_sent and any(is_same(message, each) for each in (feedback, *parts))

    def is_to_revise(self, message: Any) -> bool:
        """Say whether `message` is what this loop hands on for revising: feedback, or the draft."""
        return self.is_feedback(message) or (self.is_revising and is_same(message, self.draft))


class CheckedInput:
    """Marks a flow that checks its agent's message. Its agent must not read an outer task."""


def whole_task(flows: Sequence[Assignment]) -> list[Any]:
    """Return the task of the innermost of nested flows, after those that it cannot do without.

    A loop's task stands alone, unless it is only what a loop round it sends to be revised. A flow
    that is no loop does its part of the task of the loop round it. What was sent comes last.
    """
    tasks: list[Any] = []
    for index, flow in enumerate(flows):
        is_revision = any(outer.is_to_revise(flow.task) for outer in flows[index + 1 :])
        if flow.is_loop or not is_revision:
            tasks = [flow.task, *(task for task in tasks if not is_same(task, flow.task))]
        if flow.is_loop and not is_revision:
            break
    return [*tasks, *(message for flow in flows for message in flow.sent)]


def with_messages(feedback: Any, messages: Sequence[Any]) -> Any:
    """Return the feedback, if there is any, and the messages after it as one value."""
    is_blank = feedback is None or (isinstance(feedback, str) and not feedback)
    parts = list(messages) if is_blank else [feedback, *messages]
    if len(parts) == 1:
        return parts[0]
    text = "\n\n".join(map(to_text, parts))
    images = [image for part in parts if isinstance(part, Message) for image in part.images]
    files = [file for part in parts if isinstance(part, Message) for file in part.files]
    return Message.user(text, images=images, files=files) if images or files else text


def is_same(a: Any, b: Any) -> bool:
    """Say whether two values are one object or equal texts. Other values may refuse `==`."""
    return a is b or (type(a) is type(b) is str and a == b)

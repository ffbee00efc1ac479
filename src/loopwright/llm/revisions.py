"""A model agent as the writer of a cycle, where its message is the observer's feedback."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from ..core.agents.current_cycle import surroundings
from ..core.values.assignment import Assignment, CheckedInput, is_same, whole_task
from ..core.values.errors import ConfigError
from ..core.values.messages import Message
from ..core.values.text import to_text
from .content import as_message, content_of, is_blank
from .dialogue import Changes
from .markers import joined, marked

REVISE_PROMPT = (
    "Revise the draft so that it does the task and follows the feedback. If there is a "
    "message, work from that too. Reply with the whole new version and nothing else."
)
EDIT_PROMPT = (
    "The files now have the changes above. If they do not yet do the task, edit them with your "
    "tools, and follow the feedback. Then reply with what you have done."
)
ABOUT_FILES = "These are the project's files. Give your tools paths like these, with no / in front."
_REVISE = (
    "Your draft was not accepted, and no reason was given. Revise it so that it does the task "
    "better, and reply with the whole new version."
)
_GO_BACK = "Your latest draft was worse than this one. Revise this one instead, as told below."
_FILES_WENT_BACK = "The files have been put back as they were before. They have these changes:"


def assignments(until: Any = Changes) -> Iterator[Assignment]:
    """Yield the assignments of the flows round this call, the innermost first.

    A tool hides those above it, because its agents get what a model chose to send them.
    """
    for shared in surroundings():
        if isinstance(shared, until):
            return
        if isinstance(shared, Assignment):
            yield shared


def with_assignments(name: str, compose: Callable[[list[Assignment]], Message]) -> Message:
    """Return the message that is composed of the assignments, unless it would bypass a guard."""
    every = list(assignments())
    checked = list(assignments(until=(Changes, CheckedInput)))
    message = compose(every)
    if len(checked) < len(every) and compose(checked) != message:
        raise ConfigError(
            f"{name!r} would be sent the task of a flow outside its Guard, which the input checks "
            "have not seen. Put the Guard round the whole flow: Guard(CycleFlow(...), input=[...])."
        )
    return message


def in_words(message: Any) -> Any:
    """Return `message`, with what a model must be told if it is an observer's feedback."""
    for cycle in assignments():
        if cycle.is_revising and not cycle.is_judged and cycle.feedback is not None:
            return joined(message, cycle.feedback)  # sent to the run
        if cycle.is_feedback(message):
            message = _REVISE if is_blank(content_of(message)) else message
            if cycle.went_back:  # the model would apply it to its latest draft
                pieces = [] if cycle.draft is None else [_GO_BACK, marked("draft", cycle.draft)]
                if cycle.changes is not None:
                    pieces += [_FILES_WENT_BACK, marked("changes", cycle.changes.excerpt())]
                return joined(*pieces, message)
            break
    return message


def revision_request(message: Any, prompt: str, flows: list[Assignment]) -> Message:
    """Return the task, the draft and the feedback, or only the message in a first cycle."""
    inner = list(takewhile(lambda flow: not flow.is_revising, flows))
    flows = flows[len(inner) :]
    if not flows:
        return as_message(message)
    if any(_starts_new_work(flow, flows[0]) for flow in inner):
        sent = [each for flow in flows for each in flow.sent]
        return joined(message, *sent) if sent else as_message(message)
    task = whole_task(flows)
    draft = flows[0].draft
    feedback = flows[0].feedback
    changes = flows[0].changes
    pieces = [marked("task", joined(*task))]
    if draft is not None or changes is None:  # the files at the start have no text
        pieces.append(marked("draft", draft))
    if changes is not None:
        pieces.append(marked("changes", changes.excerpt(), beside=("task", "feedback")))
    if not is_blank(content_of(feedback)):
        pieces.append(marked("feedback", feedback))
    if not any(is_same(message, known) for known in (*task, draft, feedback)):
        pieces.append(marked("message", message))
    return joined(*pieces, prompt)


def _starts_new_work(flow: Assignment, outer: Assignment) -> bool:
    """Say whether a loop in its first cycle has a task of its own, and no part in a revision.

    A loop that only repeats, as one that polls does, has its last output for a draft. That is
    other work, perhaps another customer's. A judge's feedback must reach the writer, though,
    whatever the steps between them have made of it.
    """
    has_feedback = outer.is_judged and not is_blank(content_of(outer.feedback))
    return flow.is_loop and not has_feedback and not outer.is_to_revise(flow.task)


def lacks_what_to_revise(message: Any, told: str) -> bool:
    """Say whether `message` is feedback, and all that a model is `told` lacks the task or draft."""
    for loop in assignments():
        if loop.is_feedback(message):
            words = f" {_words(told)} "
            needed = (_words(loop.task), _words(loop.draft))
            return not all(each and f" {each} " in words for each in needed)
    return False


def _words(value: Any) -> str:
    """Return a value's words alone, so that quoting or escaping a text does not hide it."""
    return " ".join(re.findall(r"\w+", to_text(value).replace("\\n", " ")))

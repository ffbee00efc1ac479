"""What guards have made of the values that a flow round them keeps.

That is in the flow's notes, as JSON, so that it outlasts a checkpoint and the guard's own steps.
The values are its task (0), each message that was sent to it (from 1), and its latest `draft` and
`feedback`.
"""

from __future__ import annotations

from typing import Any

from ..values.approval import Deny
from ..values.text import to_text
from .format.codec import Unstorable

# These names are stored.
_CHECKED = "checked"
_TASK_CHANGES = f"{_CHECKED} times"  # how often guards have changed the task or a sent message


def _key(which: int | str) -> str:
    return f"{_CHECKED} {which}"


def note_checked(notes: dict[str, Any], which: int | str, checked: Any) -> None:
    from .format.untyped import UntypedSeries

    try:
        stored = None if isinstance(checked, Deny) else UntypedSeries().encode(checked)
    except Unstorable:
        stored = to_text(checked)
    notes[_key(which)] = stored


def as_checked(
    notes: dict[str, Any], which: int | str, given: Any, *, is_last_use: bool = False
) -> Any:
    """Return what a guard has made of a value, or the `given` one if none has changed it."""
    if (key := _key(which)) not in notes:
        return given
    from .format.untyped import UntypedSeries

    return UntypedSeries().decode(notes.pop(key) if is_last_use else notes[key])


def has_checked_task(notes: dict[str, Any]) -> bool:
    return _key(0) in notes


def count_task_change(notes: dict[str, Any]) -> None:
    notes[_TASK_CHANGES] = notes.get(_TASK_CHANGES, 0) + 1


def changed_notes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return the notes that have changed, for a seal.

    What guards have checked is there in any case: a rival that a replay skips may have noted it.
    """
    return {name: new[name] for name in new if new[name] != old.get(name) or _CHECKED in name}


def restore_notes(notes: dict[str, Any], changes: dict[str, Any]) -> None:
    """Make a seal's changes, but keep what a guard in another branch has checked since."""
    is_outdated = changes.get(_TASK_CHANGES, 0) < notes.get(_TASK_CHANGES, 0)
    for name, value in changes.items():
        if not (is_outdated and _CHECKED in name):
            notes[name] = value

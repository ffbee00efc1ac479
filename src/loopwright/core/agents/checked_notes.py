"""What guards have made of the values that a flow round them keeps.

That is in the flow's notes, as JSON, so that it outlasts a checkpoint and the guard's own steps.
The values are its task (0), each message that was sent to it (from 1), and its latest `draft` and
`feedback`.
"""

from __future__ import annotations

from typing import Any

from ..journal.format.codec import Unstorable
from ..values.approval import Deny
from ..values.text import to_text


def note_checked(notes: dict[str, Any], which: int | str, checked: Any) -> None:
    from ..journal.format.untyped import UntypedSeries

    try:
        stored = None if isinstance(checked, Deny) else UntypedSeries().encode(checked)
    except Unstorable:
        stored = to_text(checked)
    notes[f"checked {which}"] = stored


def as_checked(
    notes: dict[str, Any], which: int | str, given: Any, *, is_last_use: bool = False
) -> Any:
    """Return what a guard has made of a value, or the `given` one if none has changed it."""
    if (key := f"checked {which}") not in notes:
        return given
    from ..journal.format.untyped import UntypedSeries

    return UntypedSeries().decode(notes.pop(key) if is_last_use else notes[key])

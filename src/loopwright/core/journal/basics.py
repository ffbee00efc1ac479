"""What any call asks of the journal, stored or not. Asking loads nothing that stores a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..kernel.call import Call
from ..kernel.scope import Key
from ..values.result import Result
from ..values.stops import StoppedByGuard

if TYPE_CHECKING:
    from ..values.client import Client
    from .store import Store

STORE: Key[Store | None] = Key(None)
CLIENT: Key[Client | None] = Key(None)
# Whether the loops beneath a call are to keep all their records, and queued runs to store them.
WANTS_HISTORY: Key[bool] = Key(False)

STORED_MESSAGE: Any = type("StoredMessage", (), {"__repr__": lambda _: "STORED_MESSAGE"})()


def recorded_ending(call: Call) -> Result[None] | None:
    """Return how the call ended in an earlier run, if it did."""
    if call.recorder is None or not call.recorder.has_ended:
        return None
    from .format.entries import restore_ending
    from .record import record_of

    record = record_of(call)
    assert record is not None and record.entry is not None
    ending = Result(None)
    restore_ending(ending, record.entry)
    return ending


def went_on(call: Call) -> bool:
    """Say whether the call replays one that finished, and that no step's bad ending cut short.

    Up to 0.2.0 flows went on past rejected work and denials. Those runs keep their results.
    """
    ending = recorded_ending(call)
    return ending is not None and not (
        ending.rejected or isinstance(ending.stopped, StoppedByGuard)
    )

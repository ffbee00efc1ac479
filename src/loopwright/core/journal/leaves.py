"""Replaying a plain step with no recorder, which is most of what a long resume does.

A recorder serves calls that may yet write, wait or have children. A step whose entry holds only
its value does none of that, and making it one would take half the time of its replay.
"""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

from ..kernel.call import Call
from ..kernel.protocols import Codec
from ..values.snapshot import capture
from ..values.span import Span
from .effect import decoded
from .format.entries import Entry
from .record import CallRecord
from .replay import is_done_with

# Any other field has something to count or to restore, and takes a recorder.
_PLAIN = frozenset("state name kind at took label outer check value hint form shared".split())  # noqa: SIM905


def replay_leaf(
    call: Call, span: Span, parent: CallRecord, segment: str, entry: Entry
) -> Awaitable[Any] | None:
    """Return what gives the recorded output, or `None` if the call needs a recorder."""
    codec = call.leaf_codec
    if codec is None or not _PLAIN.issuperset(entry):
        return None
    base, check = capture(call.message, parent.journal.redactions.rewrite)
    if not (
        is_done_with(entry, check)
        and entry["name"] == call.agent.name
        and entry["kind"] == span.kind
    ):
        return None
    parent.activity.count_child()
    span.note_recorded_time(entry["at"], entry.get("took", 0.0))
    return _output(call, parent, segment, codec, entry, base)


async def _output(
    call: Call, parent: CallRecord, segment: str, codec: Codec, entry: Entry, base: Any
) -> Any:
    parent.journal.check()
    output = decoded(parent.journal, call, codec, entry, base)
    parent.latest = parent.latest[1], (segment, output)
    return output

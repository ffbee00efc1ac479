"""Noticing that a loop takes another way through a call than it did in an earlier run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from ..values.messages import Message
from ..values.snapshot import fingerprint
from .format.entries import is_replaceable
from .record import CallRecord


async def check_move(record: CallRecord, move: str, added: Sequence[Message]) -> Callable[[], None]:
    """Compare the call's next move with the recorded one, and return what records it.

    A call's effects are keyed by number, so without this a replay would hand a reply to a loop
    that has said something else, or end the call before an approved tool has run.
    """
    journal = record.journal
    key = f"{record.key}#{record.keys.numbered('move')}"
    check = _hash_of(move, added, journal.redactions.rewrite) if added else _hash_alone(move)
    last = move == "end"
    earlier = await journal.find(key)
    why = "its loop takes another way than before, or adds other messages"
    if earlier is not None:
        journal.advance_revision(earlier)
        if earlier["check"] == check:
            return _nothing
        if record.has_ended or "last" not in earlier:
            journal.raise_if_binding(record.call, earlier, why)
    elif last and (unreached := journal.unreached_of(record.key)):  # format 1 has no moves
        skipped = await journal.peek(unreached)
        if skipped and not is_replaceable(skipped):
            journal.raise_if_binding(record.call, skipped, why)
    if earlier is None and record.has_ended:
        return _nothing
    return partial(journal.note, key, {"check": check} | ({"last": True} if last else {}))


def _hash_of(move: str, added: Sequence[Message], rewrite: Callable[[Any], Any] | None) -> str:
    # Notices may be worded anew, as a prompt may: they often tell the time or the turns left.
    said = [message for message in added if message.role == "user"]
    return fingerprint([move, said, len(said) < len(added)], rewrite)[:16]


@cache
def _hash_alone(move: str) -> str:
    return _hash_of(move, (), None)


def _nothing() -> None:
    pass

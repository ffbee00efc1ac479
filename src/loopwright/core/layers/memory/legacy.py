"""Reading what only earlier releases wrote of a memory. Nothing here is ever written anew.

tests/fixtures/ has a sample of each. A store's memory that is one whole text is a saved memory,
which `StoredLog` turns into rows at its first write.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...values.messages import message_to_json
from ...values.snapshot import fingerprint
from .log import Contents, LegacyReceipts, Mark, Messages, Receipt, digest_of


def read_legacy_receipts(saved: Mapping[str, Any]) -> list[LegacyReceipts]:
    """Return the change that holds a saved memory's receipts of format 1, if it has any."""
    receipts: dict[str, Sequence[Any]] = {}
    for writer, (length, digest, outcome, compacted) in saved.get("receipts", {}).items():
        receipts[writer] = (int(length), digest, outcome, compacted)
    return [LegacyReceipts(receipts)] if receipts else []


def upgraded_receipt(
    contents: Contents, writer: str, agent: str, said: Messages, digests: list[str], outcome: str
) -> Receipt:
    """Return what a receipt of format 1 means for a replay that has `said` these messages.

    It has no marks, but only the number of messages and one digest of them all. A mark that
    cannot be worked out from those is left blank, and so matches nothing.
    """
    length, digest, old_outcome, compacted = contents.legacy_receipts[writer]
    blanks = [""] * length
    last = contents.conversations.get(agent, [])[-length:]
    is_still_last = digest_of([entry.message for entry in last]) == digest
    ids = [entry.id for entry in last] if is_still_last else blanks
    marks = list(map(Mark, digests if digest_of(said[:length]) == digest else blanks, ids))
    # Its outcome has a digest of the last reply, where today's has one of the last turn.
    revision = outcome.partition(" ")[0]
    reply = [message for message in said if message.role == "assistant"][-1:]
    is_replay = old_outcome == f"{revision} {digest_of(reply)}"
    return Receipt(writer, marks, outcome if is_replay else "", compacted)


def referenced(entry: Mapping[str, Any], now: Mapping[str, Messages]) -> dict[str, Messages]:
    """Return the conversations that a journal's entry gives as only a length and a digest.

    One that has been cleared or summarised since is left out. The run had finished, and so needs
    it for no request.
    """
    found = {}
    for name, (length, digest) in entry.get("references", {}).items():
        start = now.get(name, ())[:length]
        if fingerprint(list(map(message_to_json, start))) == digest:
            found[name] = start
    return found

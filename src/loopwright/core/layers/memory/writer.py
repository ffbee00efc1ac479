"""Adding a call's turns to a log just once, however often they are offered.

A call offers all that it has said so far: as tools finish, again when it stops, and again in every
resume of a stored run. Appending each offer would repeat turns. Writing only at the end would hide
a paid refund from the next call, if this one is killed or never resumed.

So each entry names its *writer*, which is the same in every resume, and has a digest of its
message. An offer is compared with the marks that its writer has left, and only the difference is
written. An offer can also contradict the marks, as when an attempt ran a tool and later failed.
Then the outdated entries are taken back.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from operator import is_
from typing import NamedTuple

from ...values.messages import NO_RESULT_YET, NOT_RUN, Message, message_to_json
from ...values.snapshot import fingerprint
from .forks import History
from .legacy import upgraded_receipt
from .log import (
    Change,
    Contents,
    LogEntry,
    Mark,
    Messages,
    Receipt,
    Removal,
    Selection,
    Stage,
    digest_of,
    new_id,
)

_GOES_ON = "open"  # as the outcome in a receipt: a call that had ended is at work again


class Author(NamedTuple):
    """A call of a stored run."""

    id: str  # the same in every resume
    revision: int  # rises when a resume goes another way, as with `retry_failed`
    run_id: str
    redact: Callable[[Message], Message]  # takes out the keys that it quotes from an exception


class TurnWriter:
    """Works out the changes that bring one call's part of one conversation up to date."""

    def __init__(self, agent: str, author: Author | None) -> None:
        self.id = fingerprint([author.id, agent])[:16] if author else new_id()
        self._agent = agent
        self._run_id = author.run_id if author else None
        self._redact: Callable[[Message], Message] = author.redact if author else lambda same: same
        self._seen: set[str] = set()  # the ids of entries that its own offers have matched or added
        self._provisional: set[str] = set()  # those of them that only stand in, until a turn ends
        self._offered: Messages = ()
        self._digests: list[str] = []  # of those, so that each message is hashed once

    @property
    def has_written(self) -> bool:
        return bool(self._seen)

    def changes(
        self, contents: Contents, history: History, stage: Stage, author: Author | None
    ) -> list[Change]:
        """Return the changes for one offer."""
        said = _recordable(history.added, stage)
        digests = self._digests_of(said)
        outcome = f"{author.revision} {digest_of(_last_reply(said))}" if author else ""
        marks = contents.marks.get(self.id, [])
        receipt = contents.receipts.get(self.id)
        if self.id in contents.legacy_receipts:
            receipt = upgraded_receipt(contents, self.id, self._agent, said, digests, outcome)
            marks = list(receipt.marks)
        if not self._is_news(marks, receipt, digests, outcome, stage):
            return []

        entries = contents.conversations.get(self._agent, [])
        kept = _count_unchanged(marks, digests, said)
        can_revise = _can_revise(entries, marks, receipt)
        if can_revise:
            changes = self._revise(entries, marks, kept)
        else:
            changes = self._repeat_question(entries, marks, said, kept)

        # An entry that is only written again keeps its id, which a front end may have shown.
        old_ids = {mark.digest: mark.id for mark in marks[kept:]} if can_revise else {}
        ids = [mark.id for mark in marks[:kept]]
        for message, digest in zip(said[kept:], digests[kept:], strict=True):
            ids.append(old_ids.pop(digest, "") or new_id())
            changes.append(self._entry(ids[-1], message, digest))
        self._seen.update(ids)
        self._provisional = set(ids[len(ids) - _count_provisional(said) :])

        compacted = stage.is_last and history.messages != history.origin + said
        if compacted and can_revise:
            changes += self._summarise(_of_others(entries, marks), history, ids)
        if author and said and (stage.is_last or receipt):
            compacted |= bool(receipt and receipt.compacted)
            outcome = outcome if stage.is_last else _GOES_ON
            changes.append(Receipt(self.id, list(map(Mark, digests, ids)), outcome, compacted))
        return changes

    def _is_news(
        self,
        marks: list[Mark],
        receipt: Receipt | None,
        digests: list[str],
        outcome: str,
        stage: Stage,
    ) -> bool:
        """Say whether an offer should change what this writer has in the log."""
        written = [mark.digest for mark in marks]
        if digests == written:  # only a summary or the receipt may be missing
            return stage.is_last and (receipt is None or receipt.outcome == _GOES_ON)
        if digests[: len(written)] == written:  # it has gone on from where it was
            return True
        firm = [mark.digest for mark in marks if mark.id not in self._provisional]
        if digests[: len(firm)] == firm and len(digests) >= len(written):
            return True  # only what stood in for a reply or a result differs
        # From here on, the offer lacks or contradicts something that was written.
        if all(mark.id in self._seen for mark in marks):  # by an attempt or a branch that lost
            return stage is not Stage.WORKING
        # If the call had ended, this may be a mere replay that words a notice anew.
        if receipt and (receipt.outcome == outcome or stage is Stage.WORKING):
            return False
        # Only a resume that went another way, under a later revision, can have unsaid it all.
        if receipt and not digests and receipt.outcome.split()[:1] == outcome.split()[:1]:
            return False
        # A resume that is still replaying has said less than the earlier run, and must undo none.
        return stage.has_caught_up or len(digests) >= len(marks)

    def _revise(self, entries: list[LogEntry], marks: list[Mark], kept: int) -> list[Change]:
        """Take back all but the first `kept` entries, and move those behind what others said."""
        changes: list[Change] = []
        if outdated := [mark.id for mark in marks[kept:]]:
            changes.append(Removal(self._agent, self.id, outdated))
        if kept and not _ends_with(entries, marks):
            order = [entry.id for entry in _of_others(entries, marks)]
            order += [mark.id for mark in marks[:kept]]
            changes.append(Selection(self._agent, order))
        return changes

    def _repeat_question(
        self, entries: list[LogEntry], marks: list[Mark], said: Messages, kept: int
    ) -> list[Change]:
        """Tell the model again what `said[kept]` answers, if that is not just before it."""
        follows_on = kept == len(marks) and _ends_with(entries, marks[-1:])
        if follows_on or kept == len(said):
            return []
        question = _last_index(said[: kept + 1], "user")
        return [self._hidden_entry(message) for message in said[max(question, 0) : kept]]

    def _summarise(self, earlier: list[LogEntry], history: History, ids: list[str]) -> list[Change]:
        """Make the conversation what the call's compaction left of it."""
        if tuple(entry.message for entry in earlier) != history.origin:
            return []  # someone else has spoken, or it was cleared, and the summary knows neither
        all_ids = [entry.id for entry in earlier] + ids
        id_of = dict(zip(map(id, history.origin + history.added), all_ids, strict=True))
        changes: list[Change] = []
        for message in history.messages:
            if id(message) not in id_of:
                changes.append(summary := self._hidden_entry(message))
                id_of[id(message)] = summary.id
        return [*changes, Selection(self._agent, [id_of[id(each)] for each in history.messages])]

    def _entry(self, entry_id: str, message: Message, digest: str) -> LogEntry:
        message = self._redact(message)
        return LogEntry(
            entry_id, time.time(), self._agent, message, self._run_id, False, self.id, digest
        )

    def _hidden_entry(self, message: Message) -> LogEntry:
        message = self._redact(message)
        return LogEntry(new_id(), time.time(), self._agent, message, self._run_id, is_hidden=True)

    def _digests_of(self, said: Messages) -> list[str]:
        is_continued = all(map(is_, said, self._offered))
        digests = self._digests[: len(said)] if is_continued else []
        for message in said[len(digests) :]:
            digests.append(fingerprint([self.id, message_to_json(self._redact(message))])[:16])
        self._offered = said
        self._digests = digests
        return digests


def _recordable(said: Messages, stage: Stage) -> Messages:
    """Leave out a last reply whose tools have yet to run, such as one that awaits an approval."""
    if stage.is_last:
        return said
    results = _last_reply(said)[1:]
    if results and all(each.is_error and each.text.startswith(NOT_RUN) for each in results):
        return said[: _last_index(said, "assistant")]
    return said


def _count_provisional(said: Messages) -> int:
    """Count the last messages that await a reply, or stand for the result of a running tool."""
    count = 0
    for message in reversed(said):
        if message.role == "assistant" or (
            message.role == "tool" and message.text != NO_RESULT_YET
        ):
            break
        count += 1
    return count


def _can_revise(entries: list[LogEntry], marks: list[Mark], receipt: Receipt | None) -> bool:
    """Say whether a writer's entries may still be taken back or moved.

    They may not once they have gone into a summary, or someone has spoken after the call ended.
    """
    if _ends_with(entries, marks):
        return not (receipt and receipt.compacted)
    are_all_there = len(_of_others(entries, marks)) + len(marks) == len(entries)
    return are_all_there and receipt is None


def _count_unchanged(marks: list[Mark], digests: list[str], said: Messages) -> int:
    """Count the messages that are already written, without parting a tool call from its result."""
    count = 0
    for mark, digest in zip(marks, digests, strict=False):
        if mark.digest != digest:
            break
        count += 1
    while 0 < count < len(said) and said[count].role == "tool":
        count -= 1
    return count


def _of_others(entries: list[LogEntry], marks: list[Mark]) -> list[LogEntry]:
    own = {mark.id for mark in marks}
    return [entry for entry in entries if entry.id not in own]


def _ends_with(entries: list[LogEntry], marks: Sequence[Mark]) -> bool:
    return not marks or [e.id for e in entries[-len(marks) :]] == [mark.id for mark in marks]


def _last_index(said: Messages, role: str) -> int:
    return next((n for n in reversed(range(len(said))) if said[n].role == role), -1)


def _last_reply(said: Messages) -> list[Message]:
    """Return the last reply and its tool results."""
    start = max(_last_index(said, "assistant"), 0)
    return [message for message in said[start:] if message.role in ("assistant", "tool")]

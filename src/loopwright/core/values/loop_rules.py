"""The rules of a loop: when to stop, what to revise and what to return.

`add_reply` says what a judge's reply means for its cycle's record. Every other rule is a pure
function of the loop's records, oldest first. So a running loop, `what_if` on recorded drafts and a
report all come to the same answer.

A record is `done` if its draft was accepted, `rejected` if it was turned down, and neither if it
only got advice. `sent` are the user's messages that came after it. With a workspace the drafts are
files, and a record's `start` is the unedited folder, which competes with them as cycle 0.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from . import checks
from .assignment import with_messages
from .drafts import is_unchanged
from .errors import ConfigError
from .history import CycleRecord
from .stops import Stopped, StoppedByLimit, StoppedByStall, StoppedByVerdict
from .value import Value
from .verdict import Verdict, verdict_in

Returns = Literal["steps", "observer", "best"]
Revise = Literal["latest", "best"]
_RETURNS = get_args(Returns)
_REVISE = get_args(Revise)
_APPROVAL_FIELDS = ("done", "is_done", "approved", "is_approved", "accepted", "passed")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class LoopRules(Value):
    """A loop's settings, as `CycleFlow` describes them, and what follows from them."""

    cycles: float = math.inf
    patience: int | None = None
    returns: Returns = "steps"
    revise: Revise = "latest"

    def __post_init__(self) -> None:
        if self.patience is not None:
            checks.count("patience", self.patience)
        if self.returns not in _RETURNS or self.revise not in _REVISE:
            checks.choice("returns", self.returns, _RETURNS)
            checks.choice("revise", self.revise, _REVISE)

    @property
    def uses_best(self) -> bool:
        """Whether an earlier cycle may be returned or revised."""
        return "best" in (self.returns, self.revise)

    def stop_reason(self, records: Sequence[CycleRecord]) -> Stopped | None:
        """Return why the loop stops after these cycles, or `None` if it goes on."""
        latest = records[-1]
        if latest.done:
            return latest.approval or StoppedByVerdict()
        if self.patience is not None and has_stalled(records, self.patience):
            return StoppedByStall()
        if latest.number >= self.cycles:
            return StoppedByLimit(latest.number)
        return None

    def to_revise(self, records: Sequence[CycleRecord]) -> CycleRecord:
        """Return the cycle whose draft and feedback the next one works from."""
        if self.revise == "best":
            return best_cycle(records) or records[-1]
        return records[-1]

    def to_return(self, records: Sequence[CycleRecord]) -> CycleRecord:
        """Return the cycle whose draft is the output. An accepted draft beats any score."""
        latest = records[-1]
        if self.returns != "best" or latest.done:
            return latest
        best = best_cycle(records)
        # Edits that were never judged, or that touched a protected file and so score -inf, are
        # not known to be better than no edit.
        is_unproven = latest.interrupted if best is None else best.score == -math.inf
        if is_unproven and latest.start is not None:
            return latest.start
        return best or latest


def add_reply(record: CycleRecord, reply: Any) -> None:
    """Put a judge's reply in a record.

    Of several judges none may reject, and advice adds up. The last score counts, but that of an
    approval never replaces that of a rejection. A text neither accepts nor rejects.
    """
    record.interrupted = False
    verdict = verdict_in(reply)
    feedback = reply if verdict is None else verdict.feedback
    if record.feedback is None or record.done:
        record.feedback = feedback
    elif not verdict:
        record.feedback = with_messages(record.feedback, [feedback])
    if verdict is None:
        return
    is_overruled = verdict.done and record.rejected and record.score is not None
    if verdict.score is not None and not is_overruled:
        record.score = verdict.score
    if not verdict.done:
        record.reject()
    elif not record.rejected:
        record.accept(StoppedByVerdict())


def looks_like_verdict(reply: Any) -> bool:
    """Say whether a reply is no `Verdict` but may be meant as one, as `{"done": False}` is.

    Other structured replies, such as a list of problems, are ordinary feedback.
    """
    if isinstance(reply, (Verdict, str)):
        return False
    if isinstance(reply, list | tuple):
        return any(isinstance(item, bool) or _is_judgement(item) for item in reply)
    if isinstance(reply, Mapping) and any(map(_is_judgement, reply.values())):
        return True
    return _is_judgement(reply)


def _is_judgement(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(isinstance(value.get(field), bool) for field in _APPROVAL_FIELDS)
    return isinstance(value, Verdict) or any(
        isinstance(getattr(value, field, None), bool) for field in _APPROVAL_FIELDS
    )


def unclear_reply(judge: str, reply: Any) -> ConfigError:
    """Return the refusal of a reply that `looks_like_verdict`."""
    return ConfigError(
        f"{judge} returned a {type(reply).__name__} that looks like a verdict, but could never "
        "end the loop or reject a draft. Return one Verdict(done, feedback): give a model "
        "output_type=Verdict, and join several judges with Panel([...]). If it is only advice, "
        "return it as text."
    )


def best_cycle(records: Sequence[CycleRecord]) -> CycleRecord | None:
    """Return the cycle with the highest score, and of equals the latest. It may be a `start`."""
    best = None
    highest = -math.inf
    for record in reversed(records):
        if record.sent:  # see `_since_last_message`
            break
        if record.score is not None and (best is None or record.score > highest):
            best = record
            highest = record.score
        if (start := record.start) and start.score is not None and start.score > highest:
            best = start
            highest = start.score
    return best


def has_stalled(records: Sequence[CycleRecord], patience: int) -> bool:
    """Say whether so many cycles in a row made no progress."""
    if len(records) < patience:  # which spares reading them all
        return False
    return idle_cycles(records) >= patience


def idle_cycles(records: Sequence[CycleRecord]) -> int:
    """Return how many of the latest cycles in a row made no progress.

    Progress is a score above all earlier ones: with 1, 3, 2, 3 the last two cycles are idle. For a
    cycle with no score it is a changed draft or, with a workspace, changed files.
    """
    records = _since_last_message(records)
    highest = None
    peak = 0  # the latest cycle that raised the score, or else the first, which is never idle
    for index, record in enumerate(records):
        if record.score is not None and (highest is None or record.score > highest):
            highest = record.score
            peak = index
    # Comparing drafts can be slow, so go backwards and stop at the first change.
    idle = 0
    for index in range(len(records) - 1, peak, -1):
        record = records[index]
        if record.score is None and _has_changed(records[index - 1], record):
            break
        idle += 1
    return idle


def _has_changed(before: CycleRecord, after: CycleRecord) -> bool:
    if before.changes is not None and after.changes is not None:
        return before.changes.snapshot != after.changes.snapshot
    return not is_unchanged(before.draft, after.draft)


def without_old_cycles(records: Sequence[CycleRecord], keep: int) -> list[CycleRecord]:
    """Return the latest `keep` records, after the best of the older ones.

    That is all that the rules need while `patience` is below `keep`, so that an endless loop can
    run in constant memory.
    """
    best = best_cycle(records[:-keep])
    latest = list(records[-keep:])
    return latest if best is None else [best, *latest]


def _since_last_message(records: Sequence[CycleRecord]) -> Sequence[CycleRecord]:
    """A message from `run.send` changes the goal, so the cycles before it no longer count."""
    steered = [index for index, record in enumerate(records) if record.sent]
    return records[steered[-1] + 1 :] if steered else records

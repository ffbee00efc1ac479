"""The decision that every effect of a stored run meets: replay it, run it or refuse.

The problem is that a resume runs the flow's code again, and that code may have changed. The
invariant is that no finished effect happens twice, and that no recorded outcome is handed to a
step that was given something else. Replaying whatever lies under the key would break the second
half, and refusing every difference would make it impossible to fix a bug and resume.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from ..layers.budget import METERS
from .format.entries import Entry, is_replaceable
from .record import CallRecord


class Action(Enum):
    RUN = auto()
    REOPEN = auto()  # run it, and let what follows differ from the journal
    REPLAY_VALUE = auto()
    REPLAY_FAILURE = auto()
    ASK_OUTCOME = auto()
    REFUSE_NEW = auto()
    REFUSE_CHANGED = auto()


@dataclass(slots=True)
class Case:
    """An effect that is about to happen, and the outcome that an earlier run left for it."""

    record: CallRecord
    entry: Entry  # empty if there is none
    check: str  # the hash of what the effect is given now
    at_most_once: bool = False
    is_own_work: bool = True  # and not one of the effects that the call makes on the way

    def is_new_and_too_late(self) -> bool:
        record = self.record
        if self.entry or (self.is_own_work and record.calls_agents):
            return False
        if self.at_most_once:
            return record.is_in_the_past
        return record.has_ended or record.replays_old_round or record.is_out_of_place

    def is_new(self) -> bool:
        return not self.entry

    def differs(self) -> bool:
        return bool(self.entry["check"] != self.check)

    def differs_from_binding(self) -> bool:
        entry = self.entry
        return self.differs() and not is_replaceable(entry) and self.record.journal.holds(entry)

    def is_done_with_this_input(self) -> bool:
        return self.entry.get("check") == self.check and self.entry["state"] == "done"

    def has_failed(self) -> bool:
        return self.entry["state"] in ("failed", "collected")

    def deserves_another_try(self) -> bool:
        asked = self.entry["state"] == "collected" and self.record.journal.retry_failed
        return self.has_failed() and (asked or self._has_larger_budget())

    def may_have_happened(self) -> bool:
        return bool(self.entry.get("once"))

    def _has_larger_budget(self) -> bool:
        if "refusal" not in self.entry:
            return False
        resource, limit, height = self.entry["refusal"]
        call = self.record.call
        meters = (meter for meter in METERS.of(call) if meter.depth == call.depth - height)
        limits = (getattr(meter.budget, resource) for meter in meters if not meter.is_renewed)
        return not any(now is not None and now <= limit for now in limits)


# The first row that fits decides. What fits none was cut off or has been reopened, and runs.
REPLAY_TABLE: tuple[tuple[Callable[[Case], bool], Action], ...] = (
    (Case.is_done_with_this_input, Action.REPLAY_VALUE),
    # That part of the run finished without it. A step added to a loop would run for every cycle.
    (Case.is_new_and_too_late, Action.REFUSE_NEW),
    (Case.is_new, Action.RUN),
    # The recorded outcome belongs to another input, and later steps have built on it.
    (Case.differs_from_binding, Action.REFUSE_CHANGED),
    # It failed its run or never finished, or a retried failure before it has changed its input.
    (Case.differs, Action.RUN),
    # The resume has `retry_failed=True`, or the budget that refused it has been raised.
    (Case.deserves_another_try, Action.REOPEN),
    # The flow went on from this failure, so it must meet the same one again.
    (Case.has_failed, Action.REPLAY_FAILURE),
    # An at-most-once effect started and left no outcome. Only a person can find out.
    (Case.may_have_happened, Action.ASK_OUTCOME),
)


def decide(case: Case) -> Action:
    for fits, action in REPLAY_TABLE:
        if fits(case):
            return action
    return Action.RUN

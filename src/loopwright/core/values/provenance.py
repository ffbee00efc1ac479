"""A loop's rounds and a contest's candidates, as they are read from the steps of a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Complex, Number, Real
from typing import TYPE_CHECKING, Any

from .assignment import is_same
from .history import CycleRecord
from .loop_rules import add_reply
from .span import UNPLANNED, Place, Role
from .traits import Shape
from .usage import NOTHING_SPENT, Usage
from .verdict import Verdict, standing

if TYPE_CHECKING:
    from .result import Result


@dataclass(frozen=True, slots=True)
class Draft:
    """The calls behind one draft: a round of a loop, or a candidate of a contest.

    Attributes:
        number: Which round or candidate it is, from 1.
        steps: All its calls, in order.
        writer: The last of them that did work. Its output is the draft, unless it is `interrupted`.
        judge: The last of them that judged the work, if any did.
    """

    number: int
    steps: tuple[Result[Any], ...]
    writer: Result[Any]
    judge: Result[Any] | None

    @property
    def judgement(self) -> Verdict | float | None:
        """What the judge said, if that was a verdict, a bool or a number."""
        if self.judge is None or self.judge.interrupted:
            return None
        return judgement_in(self.judge.output)

    @property
    def usage(self) -> Usage:
        return sum((step.usage for step in self.steps), NOTHING_SPENT)

    def to_record(self) -> CycleRecord:
        """Return the cycle that these calls show. A loop's own record also knows of `until`."""
        took = sum(step.time_taken for step in self.steps)
        record = CycleRecord(self.number, self.writer.output, usage=self.usage, duration=took)
        for step in self.steps:
            if step.role is Role.JUDGE and step.interrupted:
                record.interrupt()
            elif step.role is Role.JUDGE:
                add_reply(record, step.output)
        return record


def judgement_in(reply: Any) -> Verdict | float | None:
    if isinstance(reply, Verdict):
        return reply
    if isinstance(reply, bool):
        return Verdict(reply)
    # Asked without importing `decimal`, which most programs never need.
    is_decimal = isinstance(reply, Number) and not isinstance(reply, Complex)
    return float(reply) if is_decimal or isinstance(reply, Real) else None


def drafts_of(result: Result[Any]) -> tuple[Draft, ...]:
    if result.shape not in (Shape.LOOP, Shape.CONTEST):
        return ()
    drafts = []
    for number, steps in sorted(_numbered_steps(result).items()):
        work = [step for step in steps if step.role is Role.WORK]
        judges = [step for step in steps if step.role is Role.JUDGE]
        if work:
            drafts.append(Draft(number, tuple(steps), work[-1], judges[-1] if judges else None))
    return tuple(drafts)


def _numbered_steps(result: Result[Any]) -> dict[int, list[Result[Any]]]:
    """Return a flow's steps by their round or branch.

    A flow may open several groups, such as branches and then rounds, and each numbers from 1.
    The drafts are in the latest group that has a judge, or else in the latest of all.
    """
    groups: dict[tuple[Place, ...], dict[int, list[Result[Any]]]] = {}
    latest = judged = None
    for step in result.steps:
        places = (*step.span.outer, step.span.place)
        depth = next((depth for depth, place in enumerate(places) if place[1]), None)
        if depth is None or step.span.place[2] == UNPLANNED:
            continue
        latest = groups.setdefault(places[:depth], {})
        latest.setdefault(places[depth][1], []).append(step)
        if step.role is Role.JUDGE:
            judged = latest
    return judged or latest or {}


def winner_among(candidates: Sequence[Draft], output: Any) -> Draft | None:
    """Return the candidate that a contest returned, or the best so far if it returned none."""
    written = [each for each in candidates if not each.writer.interrupted]
    returned = [each for each in written if is_same(each.writer.output, output)]
    return max(
        returned or written, key=lambda each: standing(each.judgement, each.writer), default=None
    )


def source_of(result: Result[Any]) -> Result[Any] | None:
    if result.output is None or result.shape is Shape.MODEL:  # whose reply may quote a tool's
        return None
    steps = result.steps
    if result.shape is Shape.CONTEST:  # several candidates may be equal
        winner = winner_among(result.drafts, result.output)
        steps = [winner.writer] if winner else []
    written = [step for step in steps if step.role is Role.WORK and not step.interrupted]
    passed_on: list[Result[Any]] = [step for step in written if is_same(step.output, result.output)]
    return passed_on[-1] if passed_on else None

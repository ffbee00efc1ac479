"""The part of a report that says whether later cycles helped, and what they cost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.values.history import CycleRecord
from ...core.values.loop_rules import best_cycle, idle_cycles
from ...core.values.provenance import Draft
from ...core.values.request import SentRequest
from ...core.values.result import Result
from ...core.values.traits import Shape
from ...core.values.usage import NOTHING_SPENT
from ...core.values.verdict import Check
from ..authors import author, lineage
from ..formatting import format_cost, format_count, format_duration, format_score
from ..status import ending
from .candidates import Contest, checks_of, contest_of
from .plot import Plot, plot_of

_FIRST, _LAST = 10, 40  # the cycles of a long loop whose drafts are shown, besides the best


class CycleView(NamedTuple):
    record: CycleRecord
    before: CycleRecord | None  # the cycle before it, if that is known
    skipped: int  # how many cycles just before it are not shown
    is_best: bool
    is_written: bool
    author: str
    contests: list[Contest]
    checks: Sequence[Check]
    requests: list[SentRequest]


class LoopView:
    """One call of a loop. With a `window`, only the cycles whose steps were read are shown."""

    def __init__(self, path: str, loop: Result[Any], *, window: bool = False) -> None:
        self.path = path
        self.is_root = "/" not in path
        self.task = loop.task
        self.reason = ending(loop).reason
        self._drafts = {draft.number: draft for draft in loop.drafts}
        known = _cycles(loop, self._drafts)
        self._known = {cycle.number: cycle for cycle in known}
        self.records = known
        if window and self._drafts:
            self.records = [cycle for cycle in known if cycle.number in self._drafts]
        self.total = max([loop.cycles, *self._known])
        self.is_partial = window and len(self.records) < self.total
        self._best = None if self.is_partial else best_cycle(known)  # it may be on another page

    @property
    def finding(self) -> str:
        written = [cycle for cycle in self.records if not _is_unwritten(cycle, self._drafts)]
        if (best := self._best) is not None and best.number == 0:
            return (
                f"The files at the start scored {format_score(best.score)}, and every edit less. "
                f"{format_count(len(self.records), 'cycle')} took {_price(self.records)}."
            )
        return _finding(self.records, written)

    @property
    def plot(self) -> Plot:
        return plot_of(self.records, self._best)

    @property
    def cycles(self) -> Iterator[CycleView]:
        skipped = 0
        for index, cycle in enumerate(self.records):
            if _FIRST <= index < len(self.records) - _LAST and cycle is not self._best:
                skipped += 1
            else:
                yield self._cycle(cycle, skipped)
                skipped = 0

    def _cycle(self, cycle: CycleRecord, skipped: int) -> CycleView:
        draft = self._drafts.get(cycle.number)  # a history may reach further back than the steps
        writer = None if draft is None or draft.writer.interrupted else draft.writer
        steps = draft.steps if draft else ()
        requests = [sent for step in steps for _, call in step.walk() for sent in call.requests]
        return CycleView(
            record=cycle,
            before=self._known.get(cycle.number - 1),
            skipped=skipped,
            is_best=cycle is self._best,
            is_written=not _is_unwritten(cycle, self._drafts),
            author=author(writer) if writer else "",
            contests=[contest_of(call) for call in lineage(writer) if call.shape is Shape.CONTEST],
            checks=checks_of(draft.judgement) if draft else (),
            requests=sorted(requests, key=lambda sent: sent.at),
        )


def _cycles(loop: Result[Any], drafts: Mapping[int, Draft]) -> list[CycleRecord]:
    """Return the loop's history, and any other cycles that its steps still show."""
    cycles = {number: draft.to_record() for number, draft in drafts.items()}
    cycles |= {record.number: record for record in loop.history}
    return [cycles[number] for number in sorted(cycles)]


def _is_unwritten(cycle: CycleRecord, drafts: Mapping[int, Draft]) -> bool:
    return cycle.number in drafts and drafts[cycle.number].writer.interrupted


def _finding(cycles: Sequence[CycleRecord], written: Sequence[CycleRecord]) -> str:
    if len(cycles) == 1 or not written:
        return f"One cycle, which took {_price(cycles)}."
    scored = [cycle for cycle in written if cycle.score is not None]
    compared = scored or written
    first = compared[0]
    last_gain = compared[-1 - idle_cycles(compared)]
    high = format_score(last_gain.score)
    if last_gain.score is None:
        gain = f"The draft last changed in cycle {last_gain.number:,}"
    elif last_gain is first:
        gain = f"The best score, {high}, came in cycle {first.number:,}"
    elif any(cycle.sent for cycle in compared):  # a message changed the goal, and so the scale
        gain = f"The score came to {high} in cycle {last_gain.number:,}"
    else:
        low = format_score(first.score)
        gain = f"The score rose from {low} to {high} in cycle {last_gain.number:,}"
    useful = [cycle for cycle in cycles if first.number < cycle.number <= last_gain.number]
    # A cycle that is still under way, or was cut short, has not had its chance.
    later = [each for each in written if each.number > last_gain.number and not each.interrupted]
    finding = f"{gain}, for a further {_price(useful)}." if useful else f"{gain}."
    if later:
        waste = "did not beat it" if scored else "changed nothing"
        finding += f" {format_count(len(later), 'later cycle')} {waste}, and took {_price(later)}."
    return finding


def _price(cycles: Sequence[CycleRecord]) -> str:
    usage = sum((cycle.usage for cycle in cycles), NOTHING_SPENT)
    time = format_duration(sum(cycle.duration for cycle in cycles))
    if usage.cost:
        return f"{format_cost(usage.cost)} and {time}"
    return f"{usage.total_tokens:,} tokens and {time}" if usage.total_tokens else time

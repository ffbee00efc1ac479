"""The files of a loop that runs in a workspace, which follow its drafts."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ..kernel.call import Call, Lane
from ..values.history import CycleRecord, LoopState
from ..values.loop_rules import LoopRules, best_cycle
from ..values.result import Result
from ..values.span import Place
from ..values.usage import NOTHING_SPENT
from ..values.verdict import Verdict
from .start import Start

if TYPE_CHECKING:
    from ..workspace.tree import WorkingTree


class LoopFiles:
    """Records each cycle's files, and puts back those of the cycle that the rules choose.

    Attributes:
        tree: The workspace, or a branch's copy of it.
        start: The files that the loop began with, if they compete with its drafts.
        is_settled: Whether the loop has left the files that it ends with.
    """

    def __init__(self, lane: Lane, tree: WorkingTree, rules: LoopRules, keeps_all: bool) -> None:
        self.tree = tree
        self.start = Start(lane, tree) if rules.uses_best or keeps_all else None
        self.is_settled = False
        self._call = lane.call
        self._rules = rules

    def record(self, state: LoopState) -> None:
        """Put the files as they are now in the latest record."""
        record = state.records[-1]
        record.changes = self.tree.record(f"cycle {state.number}")
        if self.tree.broken_protection():
            record.reject()  # so that `until` cannot accept it either
        if self.start is not None and self.start.is_edited and _lacks_a_score(state):
            record.start = CycleRecord(0, None, changes=self.start.changes)

    async def judge_start(
        self, record: CycleRecord, judge: Call, reply: Result[Any], outer: tuple[Place, ...]
    ) -> None:
        """Have a judge that has scored an edit, and not accepted it, score the start too."""
        start = record.start
        verdict = reply.output
        assert self.start is not None and start is not None
        if not isinstance(verdict, Verdict) or verdict.score is None or verdict.done:
            return
        start.score = None  # an earlier judge's, on another scale
        if not self.start.matters_to(judge.agent):
            return
        if not self._rules.uses_best and reply.usage != NOTHING_SPENT:
            start.interrupt()  # only `what_if` would ask, and it must add nothing to the cost
            return
        _, number, index = judge.span.place
        outer = (*outer, ("", 0, number), ("", 0, index + 1))  # in no round, and unique
        found = await self.start.judged_by(judge.agent, judge.message, outer)
        if found is None or not isinstance(found.output, Verdict) or found.output.score is None:
            return
        start.score = found.output.score
        start.feedback = (
            f"The edit lowered the score from {start.score:g} to {verdict.score:g}, so it was "
            f"taken back.\n\nWith it:\n{verdict.feedback}\n\nWithout it:\n{found.output.feedback}"
        )

    def go_back_to_revise(self, records: list[CycleRecord]) -> None:
        """Put back the files that the next cycle works from."""
        if (record := self._rules.to_revise(records)) is not records[-1]:
            self.tree.bring_back(record.changes)

    def leave(self, record: CycleRecord) -> None:
        """Put back the files of the cycle that the flow ends with."""
        self.is_settled = True
        if self.start is not None and record.number == 0 and record.score is None:
            self.start.go_back()
        self.tree.bring_back(record.changes)
        self.tree.kept.pop(self._call, None)


def _lacks_a_score(state: LoopState) -> bool:
    """Say whether the start is still the best that is known. After that, later drafts are."""
    best = best_cycle(state.records)
    return not state.sent and (best is None or best.score == -math.inf)

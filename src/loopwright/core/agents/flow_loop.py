"""What the core does with a loop: run its judges, show it to its steps, and report on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..journal.basics import recorded_ending
from ..journal.checked_notes import note_checked
from ..kernel.call import Call
from ..values.assignment import Assignment, is_same
from ..values.changes import FileChanges
from ..values.errors import ReplayError
from ..values.history import KEPT_CYCLES
from ..values.loop_rules import add_reply, looks_like_verdict, unclear_reply
from ..values.result import Result, is_denied
from ..values.withheld import TakenOut
from .loop_tree import is_planned, round_of
from .rounds import FIRST_MESSAGE, Round, Rounds
from .start import START_PLACE

if TYPE_CHECKING:
    from ..kernel.retries import Failures
    from .loop_files import LoopFiles
    from .unfinished import UnderReview


class FlowLoop(Rounds[Round]):
    """`Rounds`, with the methods that are no part of the public API."""

    __slots__ = ("_failures",)
    _failures: Failures  # of the latest round that was asked for them

    # For its context

    def note_first_message(self, message: Any) -> None:
        if self.state.task is FIRST_MESSAGE:
            self.state.task = message

    def is_new_draft(self, follows_judge: bool) -> bool:
        """Say whether a judge's draft needs a record. Judges in a row add to the same one."""
        return self._record is None or (self._has_reply and not follows_judge)

    @property
    def under_review(self) -> UnderReview:
        return self._open_review()

    async def review(self, judge: Call, keep_going: bool) -> Result[Any]:
        """Run a judge, and put its reply in the latest record. `FlowContext.judge` calls it."""
        record = self.state.records[-1]
        try:
            result = await judge.begin()
            if record.start is not None and self._files is not None:
                await self._files.judge_start(record, judge, result, self._outer)
        except BaseException:
            record.interrupt()
            raise
        self._has_reply = True
        self.state.is_judged = True
        self._revision = None
        self._keeps_going = keep_going
        if is_denied(result):
            record.interrupt()
            return result
        add_reply(record, result.output)
        # A run that has finished keeps its result.
        if looks_like_verdict(result.output) and recorded_ending(self._call) is None:
            self._unclear = unclear_reply(f"The judge {result.name!r}", result.output)
        return result

    # For the calls beneath it

    def goes_round(self, child: Call | None) -> bool:
        """Say whether the loop is going round this child of its flow, or the flow's own code."""
        if not self._is_in_round:
            return False
        if child is None or not is_planned(child.result):
            return self._lane is self._call
        span = child.span
        if span.place == START_PLACE:  # a judge of the start has no round, but needs the task
            return span.outer[: len(self._outer)] == self._outer
        if not round_of(child.result, self._outer):
            return False
        # Rounds that only line up judges, as a `Panel`'s do, must not hide the loop round them.
        return span.is_work or any(step.span.is_work for step in self._call.result.steps)

    def note_checked(self, given: Any, checked: Any) -> None:
        """Note what a guard has made of the last cycle's draft or feedback, if it was given that.

        The loop may yet return that draft, so the record changes only once there is a newer one.
        """
        records = self.state.records
        is_read_later = self._uses_best or self.rules.patience is not None or self._keeps_all
        if is_read_later or not records or records[-1].number == self.state.number:
            return
        for name, value in (("draft", self.draft), ("feedback", records[-1].feedback)):
            if is_same(value, given) and TakenOut(given, checked):
                note_checked(self.state.notes, name, checked)

    def failures_round(self, child: Call) -> Failures | None:
        """Return the failures of the round that this child of its flow is in, if it is in one."""
        from ..kernel.retries import Failures

        if not (self.goes_round(child) or round_of(child.result, self._outer)):
            return None
        if not hasattr(self, "_failures") or self._failures.round_number != self.state.number:
            self._failures = Failures(self.state.number)
        return self._failures

    def assignment(self, child: Call | None) -> Assignment:
        """Return the loop as this child of its flow sees it."""
        state = self.state
        is_work = child is not None and child.span.is_work and is_planned(child.result)
        # A judge sees the cycles before its own. A step after the judge acts on what it said.
        records = state.records
        if records and records[-1].number == state.number and not is_work:
            records = records[:-1]
        draft, feedback = self._to_revise(records)
        return Assignment(
            self.task,
            is_loop=True,
            number=state.number,
            history=tuple(records[-KEPT_CYCLES:]),
            draft=draft,
            feedback=feedback,
            sent=state.sent,
            is_revising=is_work and bool(records) and not records[-1].done,
            is_judged=state.is_judged,
            went_back=bool(records) and self.rules.to_revise(records) is not records[-1],
            changes=self.rules.to_revise(records).changes if records else None,
        )

    # For its flow's result

    def keep_draft(self) -> None:
        """Leave the loop's draft as the work so far of a flow that was cut short in a round."""
        self._end_round()
        if self._call.span.is_kept or self._has_later_work():
            return
        record, draft = self._to_return()
        if self._files is not None:
            self._files.leave(record)
        self._call.keep(draft)
        self._call.span.keep_output()
        self._call.result.score = record.score
        self._call.result.rejected = self._awaits_approval(record)

    def keep_start(self) -> None:
        """Take back the edits of a flow that keeps its best, and was cut short before any draft."""
        start = None if self._files is None else self._files.start
        if start is not None and self.files_to_leave() is not None and start.is_edited:
            start.go_back()
            self._call.keep(None)
            self._call.span.keep_output()

    def files_to_leave(self) -> FileChanges | None:
        """Return the files that the loop would leave if it were cut short, if it has a say."""
        if (files := self._files) is None:
            return None
        is_over = files.is_settled or self._call.span.is_kept or self._has_later_work()
        if is_over or not self._is_the_flows_own or self._is_withheld:
            return None
        if self.state.records:
            return self.rules.to_return(self.state.records).changes
        return files.start.changes if files.start and self.rules.returns == "best" else None

    def refuse_to_end_early(self) -> None:
        """Raise if a replay has left out cycles. Later steps may have acted on their draft."""
        recorded = recorded_ending(self._call)
        cycles = self.state.records[-1].number
        # A flow that has taken on a child's ending has that child's count.
        if recorded is not None and recorded.cycles > cycles and not self._call.result.cycles:
            raise ReplayError(
                f"The loop of {self._call.path!r} finished after {recorded.cycles} cycles in this "
                f"run, but now ends after {cycles}. Resume with the limit and rules that it had, "
                "or fork the run to try the new ones."
            )

    def report(self, output: Any) -> None:
        """Tell of the loop in the result of its flow, which has ended with this output."""
        self._end_round()
        records = self.state.records
        result = self._call.result
        self._call.span.note_task(self.task)
        self._call.span.keep_history(self.history, self.rules.returns)
        result.cycles = records[-1].number
        for record in records:
            if record.feedback is not None:
                result.feedback = record.feedback
        if self._files is not None and not self._files.is_settled:
            self._leave_files_of(self._files, output)
        # A flow that ends its loop by hand need not say again what its judge has said.
        if output is self.draft and output is not None:
            if result.score is None:
                result.score = records[-1].score
            if records[-1].rejected and not self._call.has_ending:
                # A run that an earlier release called completed keeps its result.
                recorded = recorded_ending(self._call)
                result.completed = recorded is not None and recorded.completed
            if not result.completed and self._awaits_approval(records[-1]):
                result.rejected = True

    def _leave_files_of(self, files: LoopFiles, output: Any) -> None:
        """Put back the files of an earlier draft that the flow's own code has chosen to return."""
        if output is None or output is self.draft:
            return
        chosen = [record for record in self.state.records if record.draft is output]
        if chosen and not self._has_later_work():
            files.leave(chosen[-1])

    def _has_later_work(self) -> bool:
        steps = (step for step in reversed(self._call.result.steps) if is_planned(step))
        latest = next((step for step in steps if step.span.place != START_PLACE), None)
        return latest is not None and not round_of(latest, self._outer)

    @property
    def is_the_flows_history(self) -> bool:
        return self._is_the_flows_history


def take_history_loop(call: Call) -> FlowLoop[Any] | None:
    """Return the loop that the result of a flow tells of: the last of its own that has cycles.

    The flow has ended. Its loops refer to its call, so it lets go of them to be freed at once.
    """
    loops: tuple[FlowLoop[Any], ...] = call.loops
    call.loops = ()
    for loop in loops[::-1]:
        if loop.is_the_flows_history:
            return loop
    return None

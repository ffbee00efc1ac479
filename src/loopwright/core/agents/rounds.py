"""A loop in progress: its rounds, the records of its cycles, and how it ends.

Every loop that `FlowContext.rounds` starts has one `Rounds`, in `CycleFlow` as in a user's flow.
It holds the state and asks `LoopRules` what follows from it. This is the part that a flow uses;
`flow_loop.py` adds what the core does with it. `loop_files.py` keeps a workspace in step with the
drafts, `stored_loop.py` saves the loop, and `loop_tree.py` finds a round's steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from ..journal.basics import WANTS_HISTORY
from ..journal.checked_notes import as_checked
from ..kernel.call import Call, Lane
from ..kernel.results import TRIM_ABOVE, trim
from ..layers import events
from ..layers.events.channels import CHANNELS
from ..layers.inbox import INBOX
from ..layers.withholding import WITHHELD
from ..values.assignment import with_messages
from ..values.drafts import can_be_copied, copy_of
from ..values.errors import BudgetExceeded, ConfigError, holder_depth
from ..values.history import KEPT_CYCLES, CycleRecord, LoopState
from ..values.loop_rules import LoopRules, without_old_cycles
from ..values.result import Result
from ..values.snapshot import SCALARS
from ..values.span import Place
from ..values.stops import (
    Stopped,
    StoppedByBudget,
    StoppedByError,
    StoppedByLimit,
)
from ..values.usage import NOTHING_SPENT, spent_since
from ..workspace import files_of
from . import features
from .held import rejection_of
from .loop_tree import (
    cut_off_source,
    has_rejected,
    loops_round,
    steps_of_round,
    unfinished_steps,
    with_children,
)
from .unfinished import UnderReview, UnfinishedWork

if TYPE_CHECKING:
    from .base import BaseAgent
    from .loop_files import LoopFiles
    from .stored_loop import StoredLoop

Round = TypeVar("Round", covariant=True, default=Any)

FIRST_MESSAGE: Any = object()  # as a task: whatever the loop's first step is given
_IS_REJECTED = attrgetter("rejected")
_SURPLUS = 100  # old records are dropped in batches of this many


class Rounds(Generic[Round]):
    """What `FlowContext.rounds` gives. Iterate over it for the context of each round.

    A round becomes a cycle of the history when it has a draft judged, or records one.

    Attributes:
        rules: The loop's settings.
        state: All that it carries from one round to the next.
        steps: Those of the loop's `steps` that this round runs: in an old one, not those that a
            deploy has added since. `resume` and `checkpoint` look that up.
        draft: The latest draft itself, and not a copy.
        has_draft: Whether any cycle has given one.
        can_go_on: Whether the loop has a round left, and has not been told to stop.
        has_checkpoints: Whether `resume` has found that `checkpoint` has anything to do.
    """

    # Every cycle reads most of these, which is fastest from slots.
    __slots__ = (
        *("rules", "state", "steps", "draft", "has_draft", "can_go_on", "has_checkpoints"),
        # Where it runs
        *("_lane", "_call", "_payer", "_outer", "_open_round", "_unfinished", "_files"),
        *("_is_the_flows_own", "_is_resumed", "_is_withheld", "_is_watched"),
        # What it keeps
        *("_keeps_all", "_uses_best", "_kept", "_stored", "_has_resumed"),
        # The round in progress
        *("_iterator", "_is_in_round", "_record", "_spent", "_clock", "_has_reply", "_revision"),
        # How it is to end
        *("_amended", "_must_stop", "_unclear", "_keeps_going", "_under_review"),
    )

    def __init__(
        self,
        lane: Lane,
        outer: tuple[Place, ...],
        open_round: Callable[[Any, int], Round],
        unfinished: UnfinishedWork,
        rules: LoopRules,
        task: Any,
    ) -> None:
        self.rules = rules
        self.state = LoopState(task)
        self.steps: Sequence[BaseAgent[Any, Any]] = ()
        self.draft: Any = None
        self.has_draft = False
        self.can_go_on = rules.cycles > 0
        self.has_checkpoints = False
        self._lane = lane
        self._call = call = lane.call
        self._payer: Result[Any] | Lane = call.result if lane is call else lane
        self._outer = outer  # the places round its rounds
        # Whether the loop lies in no round or branch of its own flow.
        self._is_the_flows_own = not (outer and any(number for _, number, _ in outer))
        self._open_round = open_round
        self._unfinished = unfinished
        self._under_review = UnderReview(unfinished, unfinished.held) if unfinished.held else None
        self._has_reply = False  # whether a judge has seen the latest record's draft
        self._iterator: Iterator[Round] | None = None
        self._is_in_round = False
        self._record: CycleRecord | None = None  # of the round in progress, once it has a draft
        self._is_resumed = call.replaying
        self._is_withheld = False  # by its own flow, so its drafts reach no event and no result
        self._is_watched = CHANNELS in call.scope
        self._keeps_all = WANTS_HISTORY.of(lane)
        self._uses_best = rules.uses_best
        self._kept = max(KEPT_CYCLES, (rules.patience or 0) + 1)
        self._spent = NOTHING_SPENT  # by its payer, when the round in progress began
        self._clock = 0.0  # likewise
        self._amended: tuple[CycleRecord, Any] | None = None
        self._revision: tuple[CycleRecord, Any, Any] | None = None  # see `_to_revise`
        self._must_stop: Stopped | None = None
        self._unclear: ConfigError | None = None  # about a reply that the rules cannot read
        self._keeps_going = False  # as its latest judge was told to
        self._stored: StoredLoop | None = None
        self._has_resumed = False
        self._files: LoopFiles | None = None
        if (tree := files_of(lane)) is not None:
            from .loop_files import LoopFiles

            self._files = LoopFiles(lane, tree, rules, self._keeps_all)
        if task is not FIRST_MESSAGE and lane is call:
            call.span.note_task(task)
        if rules.returns != "steps" and self._is_the_flows_own:
            call.span.keep_history((), rules.returns)  # for a reader, in case the process dies

    # Going round

    def __iter__(self) -> Iterator[Round]:
        state = self.state
        call = self._call
        span = call.span
        number = state.number
        limit = self.rules.cycles
        open_round = self._open_round
        if call.recorder is not None and not (self._stored and self._stored.checkpoints):
            from ..journal.loop_checkpoints import forgo_checkpoint

            forgo_checkpoint(call, self._outer)
        call.loops += (self,)
        self._spent = self._payer.usage
        self._clock = perf_counter()
        try:
            while number < limit:
                if self._files is not None and state.records:
                    self._files.go_back_to_revise(state.records)
                state.number = number = number + 1
                if number >= limit:
                    self.can_go_on = False
                self._is_in_round = True
                yield open_round(self, number)
                self._end_round()
                if span.descendants > TRIM_ABOVE or not number % _SURPLUS:
                    self._forget_the_oldest()
        finally:  # also after a `break`, a `return` or an exception in the flow's own loop
            self._end_round()
            if self._under_review is not None:
                self._under_review.end_loop()
            if state.records and self._ends_with_rejected_draft():
                self._hold_back(self.draft)
            # The flow still needs a loop that its result tells of, or whose edits it may take back.
            has_start = self._files is not None and self._files.start is not None
            if not (self._is_the_flows_history or (has_start and self._is_the_flows_own)):
                call.loops = tuple(loop for loop in call.loops if loop is not self)

    def __next__(self) -> Round:
        self._iterator = self._iterator or iter(self)
        return next(self._iterator)

    def _ends_with_rejected_draft(self) -> bool:
        latest = self.state.records[-1]
        if latest.rejected or latest.done or not self.state.is_judged:
            return latest.rejected
        return has_rejected(
            unfinished_steps(self._call, self._outer, self.state.number), self.draft
        )

    def _hold_back(self, draft: Any) -> None:
        """Keep a rejected draft from the steps after the loop, as a `CycleFlow`'s would be."""
        records = self.state.records
        ending = rejection_of(draft)
        ending.stopped = self._must_stop or self.rules.stop_reason(records)
        self._unfinished.note(ending, self.task, keep_going=self._keeps_going)

    def _open_review(self) -> UnderReview:
        self._under_review = self._under_review or UnderReview(self._unfinished)
        return self._under_review

    def _end_round(self) -> None:
        if not self._is_in_round:
            return
        self._is_in_round = False
        spent = self._payer.usage
        now = perf_counter()
        if (record := self._record) is not None:
            self._record = None
            if self._under_review is not None:
                self._under_review.end_cycle(record, self.draft)
            if spent is not self._spent:
                record.usage = spent_since(self._spent, spent)
            if self._is_resumed:  # a replay takes no time, so count what the steps took at first
                steps = steps_of_round(self._call, self._outer, self.state.number)
                record.duration = sum(step.time_taken for step in steps)
            else:
                record.duration = now - self._clock
            if self._is_watched and not (record.interrupted or self._is_withheld):
                events.announce_cycle(self._call, record)
        self._spent = spent
        self._clock = now

    def _forget_the_oldest(self) -> None:
        """Drop old results and records, so that the loop runs in constant memory."""
        trim(self._call.result)
        records = self.state.records
        if len(records) > self._kept + _SURPLUS and not self._keeps_all:
            records[:] = without_old_cycles(records, self._kept)

    # Recording

    def record(self, draft: Any, is_checked: bool = False) -> CycleRecord:
        """Make the round in progress a cycle with this draft, and return its record.

        `judge` does so by itself. Call this in a loop that has no judge, or before a judge that
        is given more than the draft. If the flow's own code will accept or reject the draft, it
        `is_checked`: it may then be rejected work, and is `interrupted` until that code decides.
        """
        if not self._is_in_round:
            raise ConfigError(
                f"{self._call.path!r} records a draft outside a round. Call record inside "
                "`for round in rounds`."
            )
        state = self.state
        records = state.records
        record = CycleRecord(state.number, draft if type(draft) in SCALARS else copy_of(draft))
        if state.notes and records:
            self._keep_only_checked()
        if self._record is not None:  # the round's earlier draft
            records.pop()
        elif not records:
            state.task = self.task  # which is still open if it began with branches or a judge
        elif self._uses_best and record.draft is records[-1].draft:
            self._refuse_to_lose_the_best(draft)
        records.append(record)
        self._record = record
        if WITHHELD in self._lane.scope and not _is_withheld_above(self._call):
            self._is_withheld = True
        self.draft = draft
        self._has_reply = False
        if not self.has_draft:  # None is no draft if it is all that a step cut short has left
            last = None
            if draft is None:
                last = next(steps_of_round(self._call, self._outer, state.number), None)
            self.has_draft = last is None or last.completed
        if is_checked:
            record.interrupted = True
            if self._unfinished.held:
                self._open_review().add(self._unfinished.take_out(draft))
        if self._files is not None:
            self._files.record(state)
        return record

    def _keep_only_checked(self) -> None:
        """Put in the latest record what a guard has made of it. See `FlowLoop.note_checked`."""
        state = self.state
        record = state.records[-1]
        record.draft = as_checked(state.notes, "draft", record.draft, is_last_use=True)
        record.feedback = as_checked(state.notes, "feedback", record.feedback, is_last_use=True)
        if record.sent and not self._uses_best:  # or the loop may send them again
            sent = [as_checked(state.notes, n, each) for n, each in enumerate(state.sent, 1)]
            if (inbox := INBOX.of(self._call)) is not None:
                inbox.note_checked(record.sent, sent[-len(record.sent) :])
            state.sent = tuple(sent)
            record.sent = state.sent[-len(record.sent) :]
        self._revision = None

    def _refuse_to_lose_the_best(self, draft: Any) -> None:
        if not can_be_copied(draft):
            raise ConfigError(
                f"{self._call.agent.name!r} keeps its best draft, but every cycle gives the same "
                f"{type(draft).__name__}, which cannot be copied. Return a new one in each cycle."
            )

    def amend(self, output: Any) -> None:
        """Have the loop return this in place of the latest draft, which stays in the history."""
        self._amended = self.state.records[-1], output

    def steer(self, messages: list[Any]) -> None:
        """Add messages from `claim_messages` to the feedback on the latest draft, and to the task.

        They change the goal, so the draft's approval and earlier scores no longer count.
        """
        if not messages:
            return
        record = self.state.records[-1]
        record.sent += tuple(messages)
        record.done = False
        self.state.sent += tuple(messages)
        self._revision = None

    # Checkpoints

    async def resume(self, carried: Any = None) -> Any:
        """Skip the rounds that a stored run has a checkpoint for. Await it before the first round.

        Returns what the flow gave to that `checkpoint`, or else `carried`.
        """
        if self._has_resumed or self.state.number:
            raise ConfigError(
                f"{self._call.path!r} resumes a loop that has begun. Await rounds.resume() once, "
                "before `for round in rounds`."
            )
        self._has_resumed = True
        if self._call.recorder is None or (record := features.record_of(self._call)) is None:
            return carried
        from .stored_loop import StoredLoop

        stored = self._stored = StoredLoop(record, self._outer, self._files)
        # A guard needs every step beneath it, and an evaluation every record.
        needs_all = WITHHELD in self._lane.scope or self._keeps_all
        if self._is_the_flows_own and not needs_all:
            self.has_checkpoints = True
            carried = await stored.skip_saved_rounds(self, carried)
        if self.steps and self._is_resumed and self._lane is self._call:
            self.has_checkpoints = True
            await stored.allow_for_added_steps(self)
        return carried

    async def checkpoint(self, carried: Any = None) -> None:
        """End a round that the loop goes on from. Now and then, a stored run saves the loop here.

        `carried` is all that the flow's own variables take into the next round.
        """
        if not self._has_resumed:
            raise ConfigError(
                f"{self._call.path!r} makes a checkpoint that no resume would use. Before "
                "`for round in rounds`, write `carried = await rounds.resume(carried)`."
            )
        if (stored := self._stored) is None:
            return
        if self.state.number < self.rules.cycles:
            await stored.look_up_steps(self)
        held = self._unfinished.held
        if self._under_review is not None:
            self._end_round()
            held = held + self._under_review.unsettled
        if stored.is_due(self, carried, held):
            self._end_round()
            await stored.save(self, carried, self._amended, self._kept)

    def restore(self, state: LoopState) -> None:
        """Go on after the last round of a saved state. Call it before the first round."""
        self.state = state
        self.can_go_on = state.number < self.rules.cycles
        if state.records:
            self.draft = copy_of(state.records[-1].draft)
            self.has_draft = True

    # Asking the rules

    @property
    def task(self) -> Any:
        """What the loop is to do: its `task=`, or else the message of its first step."""
        return self._call.given if self.state.task is FIRST_MESSAGE else self.state.task

    @property
    def history(self) -> tuple[CycleRecord, ...]:
        """The latest 100 cycles, oldest first."""
        records = self.state.records
        return tuple(records if self._keeps_all else records[-KEPT_CYCLES:])

    @property
    def feedback(self) -> Any:
        """What the next cycle should act on: the feedback on the draft that it is to revise."""
        return self._to_revise(self.state.records)[1]

    def stop(self, reason: Stopped) -> None:
        """Make this the reason to stop after the cycle in progress, unless that is accepted."""
        self._must_stop = reason
        self.can_go_on = False

    def stop_reason(self) -> Stopped | None:
        """Return why the loop should stop after its latest cycle, or `None` if it should go on."""
        if self._unclear is not None:
            raise self._unclear
        records = self.state.records
        if not records or (self._must_stop is not None and not records[-1].done):
            return self._must_stop
        return self.rules.stop_reason(records)

    def remember(self, cycles: int) -> None:
        """Keep at least this many of the latest records in `state`."""
        self._kept = max(self._kept, cycles)

    def _to_revise(self, records: list[CycleRecord]) -> tuple[Any, Any]:
        """Return the draft and the feedback to work from after these cycles.

        All who ask in one cycle get the same objects, by which a writer knows its message.
        """
        if not records:
            return None, None
        if self._revision is None or self._revision[0] is not records[-1]:
            record = self.rules.to_revise(records)
            is_at_hand = record is self.state.records[-1]
            draft = self.draft if is_at_hand else copy_of(record.draft)
            feedback = record.feedback
            if record.sent:  # the words of an approval that they overtook are no advice
                feedback = with_messages(None if record.approval else feedback, record.sent)
            self._revision = records[-1], draft, feedback
        return self._revision[1:]

    def _to_return(self) -> tuple[CycleRecord, Any]:
        record = self.rules.to_return(self.state.records)
        if self._amended is not None and self._amended[0] is record:
            return self._amended
        if record.number == self.state.number:
            return record, self.draft
        return record, copy_of(record.draft)  # a later cycle may have changed it in place

    # Ending

    def finish(self, error: Exception | None = None, *, needs_approval: bool | None = None) -> Any:
        """End the flow for the loop's reason to stop, and return the draft that the rules choose.

        Args:
            error: A failure or a spent budget that the flow has caught, and that ends the loop.
            needs_approval: Whether using all the cycles leaves the work unfinished. By default it
                does if a judge took part. After a rejection it always does.
        """
        self._end_round()
        records = self.state.records
        if not records:
            raise error or ConfigError(
                f"The loop of {self._call.agent.name!r} has no draft to return. In each round, "
                "call round.judge(judge, draft) or rounds.record(draft)."
            )
        if needs_approval is None:
            needs_approval = self.state.is_judged
        stopped = self._reason_for(error)
        unfinished = unfinished_steps(self._call, self._outer, self.state.number)
        if error is not None or not records[-1].done:
            # With no approval, only a loop that was meant to use all its cycles is completed.
            is_enough = not (needs_approval or unfinished or any(map(_IS_REJECTED, records)))
            completed = is_enough and (stopped is None or isinstance(stopped, StoppedByLimit))
        elif (cut_off := cut_off_source(unfinished)) is not None:
            stopped = cut_off.stopped
            completed = False
        else:
            completed = self.has_draft
        record, output = self._to_return()
        if self._files is not None:
            self._files.leave(record)
        if self._under_review is not None and self._under_review.has(output):
            completed = False
            is_rejected = True
        else:
            is_rejected = not completed and (
                self._awaits_approval(record) or has_rejected(unfinished, output)
            )
        if is_rejected:
            self._hold_back(output)
        self._call.end(stopped, completed=completed, rejected=is_rejected)
        self._call.result.score = record.score
        return output

    def _awaits_approval(self, record: CycleRecord) -> bool:
        """Whether a draft lacks an approval that its loop asks for, as one with advice does not."""
        if record.done:
            return False
        records = self.state.records
        return records[0].interrupted or any(each.rejected or each.approval for each in records)

    def _reason_for(self, error: Exception | None) -> Stopped | None:
        if error is None:
            return self.stop_reason()
        if not isinstance(error, BudgetExceeded):
            return StoppedByError(error)
        # The loops round this one that the same budget binds could not pay for a cycle either.
        for call, child in with_children(self._call):
            if call.depth >= holder_depth(error):
                for loop in loops_round(call, child):
                    loop.stop(StoppedByBudget())
        return StoppedByBudget()

    @property
    def _is_the_flows_history(self) -> bool:
        """Whether the flow's result tells of this loop: it has cycles, and is in no other round."""
        return bool(self.state.records) and self._is_the_flows_own and not self._is_withheld


def _is_withheld_above(call: Call) -> bool:
    return call.parent is not None and WITHHELD.of(call.parent)

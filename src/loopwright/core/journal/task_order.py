"""Replaying the children of a call's tasks in their recorded order, and nothing new before them.

Timing may decide which task serves whom, as in a pool, so a resume may give Ann the result of an
equal call that was Bob's. That does no harm until something rests on which got which. If something
does, such as `send(Bob, code)`, nobody asks for that recorded child now.

So a new child waits until the recorded ones have been asked for. One that an earlier run began is
not new. If the others never come, there are three cases:

- An equal call has handed out a recorded result. The run is refused as it was.
- A task has turned away from a recorded child. Its message has changed, as with the time in it, or
  else a pool has its jobs in another order. Likewise, until a person says which:
  `task_refusals.py`.
- Otherwise the new child goes ahead, since it may hold a lock or a worker that the others need.

`return_order.py` repeats the order of the earlier run, so that it seldom comes to this.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NoReturn

from ..kernel.call import Call
from ..runtime.task_code import is_in_a_loop
from ..runtime.task_waits import Wait
from ..values.errors import RUN_ERRORS
from ..values.snapshot import fingerprint
from .equal_calls import Claim
from .format.entries import Entry, is_replaceable
from .lines import UNSEEN, Line, name_in
from .record import CallRecord
from .return_order import ReturnOrder
from .task_log import TaskLog
from .task_refusals import Refusals
from .task_watch import TaskWatch
from .waiters import Waiters

# How many seconds a replay may stand still, beyond what a task's own code took in the earlier run.
PATIENCE = 10.0
_SHORT_PATIENCE = 0.5  # where giving up costs little


class _Swaps:
    """Whether calls that could stand in for each other have handed out a recorded result."""

    def __init__(self) -> None:
        self.is_possible = False
        self.has_equal_calls = False
        self.replayed: set[str] = set()  # the groups that have handed one out: see `Line.group`
        self._wanted: Counter[str] = Counter()  # how often each group has been asked for
        self._logged: Counter[str] = Counter()  # and how often in the earlier runs
        self._group_of: dict[str, str] = {}  # by segment, as it was logged

    def note_logged(self, entry: Entry) -> None:
        group = self._group_of[entry["child"]] = name_in(entry["child"]) + entry.get("for", "")
        self._logged[group] += 1
        self.has_equal_calls |= self._logged[group] > 1

    def note_wanted(self, group: str) -> None:
        self._wanted[group] += 1
        self.has_equal_calls |= self._wanted[group] > 1
        self.is_possible |= group in self.replayed

    def note_result(self, group: str, segment: str) -> None:
        if (logged := self._group_of.pop(segment, None)) is not None:
            self.replayed.add(group)
            self.is_possible |= self._wanted[group] > 1 or self._logged[logged] > 1


class _Unmet:
    """The recorded children that are yet to be asked for.

    Attributes:
        entries: Their log entries, by segment.
        has_workers: Whether some task came back to its first agent, as for the next job of a pool.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.has_workers = False
        self._by_origin: dict[str, dict[str, Entry]] = {}
        self._first_agents: dict[str, str | None] = {}  # by segment, that of the task which made it

    def add(self, entry: Entry) -> None:
        segment = entry["child"]
        self.entries[segment] = entry
        self._by_origin.setdefault(entry["from"], {})[segment] = entry
        first_agent = self._first_agents.get(entry["from"])
        self.has_workers |= first_agent is not None and first_agent == entry.get("name")
        self._first_agents[segment] = first_agent or entry.get("name")

    def remove(self, segment: str) -> None:
        if (entry := self.entries.pop(segment, None)) is not None:
            del self._by_origin[entry["from"]][segment]

    def has_had(self, origin: str) -> bool:
        return origin in self._by_origin

    def was_logged(self, segment: str) -> bool:
        return segment in self._first_agents

    def has_one_from(self, origin: str) -> bool:
        return bool(self._by_origin.get(origin))

    def given_up(self, watch: TaskWatch) -> list[str]:
        return [
            segment
            for origin, entries in self._by_origin.items()
            for segment in entries
            if watch.is_given_up(origin, name_in(segment))
        ]


class TaskOrder:
    """The order of the children of one root line, and of the tasks that it starts."""

    def __init__(self, record: CallRecord, root: Line) -> None:
        self.label = root.origin and fingerprint(root.origin)[:8]
        self.log = TaskLog(record, self.label)
        self._record = record
        self._journal = record.journal
        self._root = root
        # The rest is for a resume.
        self._waiters = Waiters(record, self._look)
        self.watch = TaskWatch(record, root, self._waiters)
        self._unmet = _Unmet()
        self._swaps = _Swaps()
        self._refusals = Refusals(record, self.log)
        self._returns = ReturnOrder(self._unmet.entries, self._waiters)
        self._claims: dict[Call, Claim] = {}  # who waits to see whether a recorded child is theirs
        self._held: dict[Call, bool] = {}  # the new children that wait; true if it is no new job
        self._is_open = False  # new children have had to go ahead
        self._keeps_its_places: bool | None = None  # each child has come from its own origin
        self._is_patient = True  # until a wait for an owner has been in vain

    @property
    def has_caught_up(self) -> bool:
        return not self._unmet.entries

    def note_wanted(self, line: Line) -> None:
        self.watch.follow(line)
        self.log.has_begun |= not line.is_root
        if not self._journal.is_new:
            self._swaps.note_wanted(line.group)

    async def load(self, call: Call) -> None:
        """Expect the children that the log has."""
        if self._journal.is_new:
            return
        logged = await self.log.read_on()
        for entry in await self.log.read_earlier(call):
            self._expect(entry)
        self._returns.expect([each for each in logged if self._expect(each)])
        self.watch.has_unseen_tasks |= any(each["from"].startswith(UNSEEN) for each in logged)
        self.watch.is_on = bool(self._unmet.entries or self._returns)

    def _expect(self, entry: Entry) -> bool:
        segment = entry["child"]
        if segment in self._unmet.entries or self._record.keys.has_given(segment):
            return False
        self._unmet.add(entry)
        self._swaps.note_logged(entry)
        self.watch.jobs.note_recorded(entry)
        return True

    def recognise(self, line: Line) -> None:
        """Work out, as a task comes with a call, whether it is known to have its old job."""
        watch = self.watch
        watch.recognise_jobs()
        if not line.has_called:
            line.is_known = watch.is_on and watch.jobs.has_recorded_job(line)
        line.is_known = line.is_known and not is_in_a_loop(line.task)

    def is_past_its_children(self, claim: Claim) -> bool:
        """Say whether a known task has had all that were recorded for it."""
        line = claim.line
        if not line.is_known or self._unmet.has_one_from(line.origin):
            return False
        origin = claim.origin_of_match
        return origin is None or self._unmet.has_one_from(origin)  # nobody expects a clean-up

    def starts_afresh(self, claim: Claim) -> bool:
        """Say whether a task's first call shows that no earlier run has begun its job."""
        line = claim.line
        if line.is_root or self._unmet.has_workers:
            return False
        return not (claim.equals.markers or self._unmet.has_had(line.origin))

    def is_sequel(self, claim: Claim) -> bool:
        """Say whether the recorded child that a call matches has followed another in its task."""
        origin = claim.origin_of_match
        return origin is not None and self._unmet.was_logged(origin)

    async def wait_for_owner(self, call: Call, claim: Claim) -> None:
        """Wait until it is clear whether a recorded child is this call's."""
        # With every job in another task, a standstill for each would take quadratic time.
        if not (self._is_patient or self._swaps.has_equal_calls) and claim.has_a_match:
            claim.settle(is_due=True)
            return
        self._claims[call] = claim
        try:
            await self._waiters.wait(call)
        finally:
            self._claims.pop(call, None)

    async def admit(self, call: Call, line: Line, segment: str) -> bool:
        """Wait until a child may start, and say whether it is new."""
        if self._journal.is_new:
            return True
        if (entry := self._unmet.entries.get(segment)) is not None:
            is_own = entry["from"] == line.origin
            line.is_known &= is_own
            if self._keeps_its_places is not False:
                self._keeps_its_places = is_own
            self._meet(segment)
            return False
        if await self._journal.look(f"{self._record.key}/{segment}") is not None:
            return False
        await self._refusals.look_for_answer()
        may_use_a_swap = self._swaps.is_possible and not line.is_fresh
        may_repeat = self._unmet.has_one_from(line.origin) and not self._refusals.has_new_jobs
        if self._unmet.entries and (may_use_a_swap or may_repeat or not self._is_open):
            line.is_held = True
            self._held[call] = may_repeat and line.is_known
            try:
                await self._waiters.wait(call)
            finally:
                line.is_held = False
                self._held.pop(call, None)
        self._refusals.withdraw_question()
        return True

    async def run(
        self, call: Call, line: Line, segment: str, work: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Run a child, and hand on its output or its failure when its turn has come."""
        task = self._journal.current_task()
        group = line.group
        self.watch.running[task] = call
        try:
            output = await work()
        except Exception as error:
            if not isinstance(error, RUN_ERRORS):
                line.note_failure()
                self._root.note_failure()
                await self._return(call, line, segment)
                if not line.is_known:
                    self._swaps.note_result(group, segment)
            raise
        else:
            await self._return(call, line, segment)
            if output is not None and not line.is_known:
                self._swaps.note_result(group, segment)
            return output
        finally:
            self.watch.running.pop(task, None)
            self.log.forget(segment)
            self.pass_over(segment)

    async def _return(self, call: Call, line: Line, segment: str) -> None:
        await self._returns.wait_for_turn(call, segment)
        line.since = monotonic()
        self.log.note_return(segment)

    def pass_over(self, segment: str) -> None:
        """Wait no more for a child's coming, nor for its return."""
        if not self._journal.is_new:
            self._returns.forget(segment)
            self._meet(segment)

    def _meet(self, segment: str) -> None:
        self._unmet.remove(segment)
        self._waiters.note_progress()
        self._returns.advance()
        if not self._unmet.entries:
            self._release_held()

    def _release_held(self) -> None:
        for call in self._held:
            self._waiters.wake(call)
        self._held.clear()

    async def _look(self, seconds: float) -> None:
        """End the wait that costs least to end, if nothing else can move or has for too long."""
        settled = [call for call, claim in self._claims.items() if claim.settle()]
        for call in settled:
            self._end_claim(call)
        watch = self.watch
        if settled or not seconds:
            watch.note_movement()
            return
        watch.recognise_jobs()
        watch.look()
        late = seconds - self._time_to_allow()
        is_short_over = watch.is_still or late >= _SHORT_PATIENCE
        renewed = (call for call, claim in self._claims.items() if self._is_renewed(claim))
        if is_short_over and (first := next(renewed, None)):
            self._end_claim(first)
        elif is_short_over and self._held and Wait.LOCK in watch.kinds and not self._doubtful():
            self._go_ahead()
        elif self._returns.waiting:
            self._end_wait_for_turn(late)
        elif self._claims:
            self._end_wait_for_owner(late)
        elif watch.is_deadlock or late >= PATIENCE:
            await self._refuse_or_go_ahead()
        elif (watch.is_still or (is_short_over and self._is_order_idle)) and not self._doubtful():
            self._go_ahead()

    def _is_renewed(self, claim: Claim) -> bool:
        return claim.has_another_context and not claim.may_take_anothers(self._claims.values())

    def _end_wait_for_turn(self, late: float) -> None:
        # A child may take long to replay, and among equal calls the order is worth that wait.
        is_worth_it = self._returns.awaits_a_return and self._swaps.has_equal_calls
        if self.watch.is_still or late >= (PATIENCE if is_worth_it else _SHORT_PATIENCE):
            self._returns.give_up()

    def _end_wait_for_owner(self, late: float) -> None:
        watch = self.watch
        is_likely_free = self._record.has_ended or watch.is_still or self._is_order_idle
        patience = _SHORT_PATIENCE if is_likely_free else PATIENCE
        if watch.is_deadlock or late >= patience or not self._is_patient:
            self._is_patient &= watch.is_deadlock
            self._end_claim(next(iter(self._claims)))

    def _end_claim(self, call: Call) -> None:
        claim = self._claims.pop(call)
        if claim.segment is None and self._is_new_job_ahead_of_owner(claim):
            claim.segment = ""
        elif claim.segment is None:
            if not claim.may_take_anothers(self._claims.values()):
                claim.accept_another_context(trusts_origins=not self._unmet.given_up(self.watch))
            claim.settle(is_due=True)
        self._waiters.wake(call)

    def _is_new_job_ahead_of_owner(self, claim: Claim) -> bool:
        """Say whether it has only come to a lock before the job that made the recorded call."""
        line = claim.line
        watch = self.watch
        return (
            Wait.LOCK in watch.kinds
            and watch.jobs.has_new_job(line)
            and not is_in_a_loop(line.task)
        )

    @property
    def _has_queued_jobs(self) -> bool:
        """Whether calls may be waiting their turn, out of sight and in an order of their own."""
        return self._unmet.has_workers or not self.watch.kinds.isdisjoint((Wait.LOCK, Wait.SIGNAL))

    @property
    def _is_order_idle(self) -> bool:
        """Whether which task makes which call is likely to differ, and unlikely to matter."""
        return self._has_queued_jobs and not self._swaps.has_equal_calls

    def _time_to_allow(self) -> float:
        """Return twice the time that the code which is now at work took to come to a child."""
        # Such a call may be Bob's, in the task that served Ann, who is on her way in another.
        renewed = {each.line.origin for each in self._claims.values() if each.has_another_context}
        longest = 0.0
        for entry in self._unmet.entries.values():
            if (seconds := entry.get("after", 0)) <= longest:
                continue
            if self.watch.wait_at(entry["from"]) is Wait.OTHER:
                longest = seconds
            elif entry["from"] in renewed:  # but it may have spent minutes in a semaphore's queue
                longest = max(longest, min(seconds, _SHORT_PATIENCE))
        return 2 * longest

    def _doubtful(self) -> list[str]:
        """Return the unmet children for which a new one may be standing in."""
        if self._swaps.is_possible:
            return list(self._unmet.entries)
        if self._record.skips_code or self._refusals.has_new_jobs:
            return []
        watch = self.watch
        # A worker that has yet to call may have any job, unless each task is seen to keep its own.
        may_be_pool = not self._keeps_its_places or watch.has_workers()
        if may_be_pool and watch.has_worker_on_its_way():
            return list(self._unmet.entries)
        return self._unmet.given_up(watch)

    def _go_ahead(self) -> None:
        self._is_open = True
        self._release_held()

    async def _refuse_or_go_ahead(self) -> None:
        """Refuse the run, unless a deploy may change all the children that nobody asks for."""
        journal = self._journal
        record = self._record
        unmet = self._unmet.entries
        # A child that left no entry may have had its effect all the same. That matters if it had an
        # equal call's result, and a task that is stuck elsewhere may be about to make such a call.
        may_be_swap = self._swaps.is_possible or (
            self._swaps.replayed and not self.watch.is_deadlock
        )
        has_failed = record.entry is not None and is_replaceable(record.entry)  # and is being fixed
        for segment in self._doubtful():
            entry = await journal.peek(f"{record.key}/{segment}")
            if segment not in unmet or not self._held:
                return
            if entry is None:
                if may_be_swap and not has_failed and journal.binds(unmet[segment]):
                    await self._refuse("a step that was under way")
            elif not is_replaceable(entry) and journal.holds(entry):
                await self._refuse(repr(entry["name"]))
            self.pass_over(segment)
        self._go_ahead()

    async def _refuse(self, recorded: str) -> NoReturn:
        if self._swaps.is_possible:
            self._refusals.refuse_swap(recorded)
        may_be_new = not any(self._held.values())
        new = next(iter(self._held)).agent.name
        await self._refusals.refuse_change(new, recorded, may_be_new=may_be_new)

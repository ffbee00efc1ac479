"""Replaying the children of a call's tasks in their recorded order, and nothing new before them.

Timing may decide which task serves whom, as in a pool, so a resume may give Ann the result of an
equal call that was Bob's. That does no harm until something rests on which got which. If something
does, such as `send(Bob, code)`, nobody asks for that recorded child now.

The invariant is that no new child starts beside a recorded one that is yet to be asked for, once an
equal call has handed out a recorded result. Nor does one whose task has turned away from a recorded
child, which shows a changed message. A new child waits, and if the others never come, the run is
refused as it was. Any other may go ahead at a standstill, since it may hold a lock that they need.
A child that an earlier run began is not new: it has that run's message.

A log has the children that came, and when they returned. `return_order.py` repeats that order, so
that it seldom comes to a refusal.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from ..kernel.call import Call
from ..runtime.task_waits import Wait, wait_of
from ..values.errors import RUN_ERRORS, ReplayError
from ..values.snapshot import fingerprint
from .format.entries import Entry, is_replaceable, load
from .history import began_in_an_old_format
from .lines import UNSEEN, Line, name_in
from .record import CallRecord, record_of
from .return_order import ReturnOrder
from .waiters import Waiters

# How many seconds a replay may stand still, beyond what a task's own code took in the earlier run.
PATIENCE = 10.0
_SHORT_PATIENCE = 0.5  # where giving up costs little
_WORTH_NOTING = 0.1  # seconds of a task's own code


class TaskOrder:
    """The order of the children of one root line, and of the tasks that it starts."""

    def __init__(self, record: CallRecord, root: Line) -> None:
        self.label = root.origin and fingerprint(root.origin)[:8]
        self._record = record
        self._journal = record.journal
        self._root = root
        self._series = f"tasks{self.label}"
        self._tick = 0  # counts comings and returns, through all the runs
        self._has_tasks = False  # with children; until then `order.py` is enough
        self._has_returned = False
        self._unreturned: dict[str, tuple[str, Entry]] = {}  # by segment, its key and log entry
        self._running: dict[object, Call] = {}  # by task
        # The rest is for a resume.
        self._has_loaded = False
        self._unmet: dict[str, Entry] = {}  # by segment, the logged children yet to be asked for
        self._unmet_from: Counter[str] = Counter()  # how many of those each origin has
        self._lines: dict[str, Line] = {root.origin: root}  # who has had each origin
        self._live: dict[Line, None] = {root: None}
        self._group_of: dict[str, str] = {}  # of each logged child: see `Line.group`
        self._replayed: set[str] = set()  # the groups that have handed out a recorded result
        self._wanted: Counter[str] = Counter()  # how often each group has been asked for
        self._logged: Counter[str] = Counter()  # and how often in the earlier runs
        self._last_waits: dict[Line, Wait] | None = None
        self._may_have_swapped = False
        self._has_unseen_tasks = False
        self._is_open = False  # new children have had to go ahead
        self._is_patient = True  # until a wait for an owner has been in vain
        self._waiters = Waiters(record, self._look)
        self._returns = ReturnOrder(self._unmet, self._waiters)
        self._claiming: dict[Call, Callable[[bool], str | None]] = {}  # who waits for an owner
        self._held: dict[Call, None] = {}  # the new children that wait

    def follow(self, line: Line) -> None:
        """Note where a line now stands, for as long as a replay needs to know."""
        if not self._journal.is_new and (self._unmet or self._returns or not self._has_loaded):
            self._lines[line.origin] = line
            self._live[line] = None
            self._waiters.note_progress()

    def note_wanted(self, line: Line) -> None:
        self.follow(line)
        self._has_tasks |= not line.is_root
        if not self._journal.is_new:
            self._wanted[line.group] += 1
            self._may_have_swapped |= line.group in self._replayed

    def is_given_up(self, origin: str, name: str) -> bool:
        """Say whether the line that made a recorded call from this origin has gone another way."""
        owner = self._lines.get(origin)
        return owner is not None and owner.has_turned_from(origin, name)

    async def load(self, call: Call) -> None:
        """Read on in the log. A loop that has resumed from a checkpoint may have moved on in it."""
        if self._journal.is_new:
            return
        counts = self._record.keys.counts
        found: list[Entry] = []
        while True:
            number = counts.get(self._series, 0) + 1
            key = f"{self._record.key}#{self._series}-{number}"
            if (entry := await self._journal.find(key)) is None:
                break
            counts[self._series] = number
            if entry:
                found.append(entry)
                self._tick = max(self._tick, entry["came"], entry.get("returned", 0))
                if "returned" not in entry:
                    self._unreturned[entry["child"]] = key, entry
        if not self._has_loaded and (found or began_in_an_old_format(self._record.call)):
            await self._expect_unlogged(call, is_any=not found)
        self._has_loaded = True
        if found:
            self._has_tasks = True
            self._returns.expect([each for each in found if self._expect(each)])

    async def _expect_unlogged(self, call: Call, *, is_any: bool) -> None:
        """Expect the children from before the log began, which `order.py` has marked."""
        journal = self._journal
        if self.label or not self._record.calls_agents:  # a flow's markers have its branches' too
            return
        number = call.span.place[1]
        while body := await journal.look(key := f"{self._record.key}#{number}"):
            if marker := load(journal.run_id, key, body):
                if not (marker["in_order"] or is_any):
                    return
                if marker["in_order"] != is_any:
                    self._expect({"child": marker["child"], "from": UNSEEN if is_any else ""})
            number += 1

    def _expect(self, entry: Entry) -> bool:
        segment = entry["child"]
        if segment in self._unmet or self._record.keys.has_given(segment):
            return False
        self._unmet[segment] = entry
        self._unmet_from[entry["from"]] += 1
        self._group_of[segment] = group = name_in(segment) + entry.get("for", "")
        self._logged[group] += 1
        self._has_unseen_tasks |= "came" in entry and entry["from"].startswith(UNSEEN)
        return True

    async def wait_for_owner(self, call: Call, take: Callable[[bool], str | None]) -> str:
        """Return a segment, once it is clear whether a recorded one is this call's."""
        self._claiming[call] = take
        try:
            return str(await self._waiters.wait(call))
        finally:
            self._claiming.pop(call, None)

    async def admit(self, call: Call, line: Line, segment: str) -> bool:
        """Wait until a child may start, and say whether it is new."""
        if self._journal.is_new:
            return True
        if segment in self._unmet:
            self._meet(segment)
            return False
        if await self._journal.look(f"{self._record.key}/{segment}") is not None:
            return False
        is_doubtful = self._may_have_swapped or self._unmet_from[line.origin]
        if self._unmet and (is_doubtful or not self._is_open):
            line.is_held = True
            self._held[call] = None
            try:
                await self._waiters.wait(call)
            finally:
                line.is_held = False
                self._held.pop(call, None)
        return True

    async def log(self, call: Call, line: Line, segment: str, marker: Entry) -> None:
        """Record that a new child has come."""
        if not self._has_tasks:
            return
        keys = self._record.keys
        key = f"{self._record.key}#{keys.numbered(self._series)}"
        self._tick += 1
        entry = marker | {"child": segment, "came": self._tick}
        if (seconds := monotonic() - line.since) >= _WORTH_NOTING:
            entry["after"] = round(seconds, 1)
        self._journal.note(key, entry)
        self._unreturned[segment] = key, entry
        if (cause := line.cause_to_clean_up) is not None:
            keys.tasks.clean_ups[call.span.place[1]] = key, cause
        if self._has_returned:  # it may use that result, which a kill must not leave unknown
            await self._journal.writer.flush()

    async def run(
        self, call: Call, line: Line, segment: str, work: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Run a child, and hand on its output or its failure when its turn has come."""
        task = self._journal.current_task()
        self._running[task] = call
        try:
            output = await work()
        except Exception as error:
            if not isinstance(error, RUN_ERRORS):
                line.note_failure()
                self._root.note_failure()
                await self._return(call, line, segment, error)
            raise
        else:
            await self._return(call, line, segment, output)
            return output
        finally:
            self._running.pop(task, None)
            self._unreturned.pop(segment, None)
            self.pass_over(segment)

    async def _return(self, call: Call, line: Line, segment: str, outcome: Any) -> None:
        await self._returns.wait_for_turn(call, segment)
        line.since = monotonic()
        self._has_returned = True
        if (group := self._group_of.pop(segment, None)) and outcome is not None:
            self._replayed.add(group)
            self._may_have_swapped |= max(self._wanted[group], self._logged[group]) > 1
        if segment in self._unreturned and not self._record.has_ended:
            key, entry = self._unreturned[segment]
            self._tick += 1
            self._journal.note(key, entry | {"returned": self._tick})

    def pass_over(self, segment: str) -> None:
        """Wait no more for a child's coming, nor for its return."""
        if not self._journal.is_new:
            self._returns.forget(segment)
            self._meet(segment)

    def _meet(self, segment: str) -> None:
        if (entry := self._unmet.pop(segment, None)) is not None:
            self._unmet_from[entry["from"]] -= 1
        self._waiters.note_progress()
        self._returns.advance()
        if not self._unmet:
            self._release_held()

    def _release_held(self) -> None:
        for call in self._held:
            self._waiters.wake(call)
        self._held.clear()

    async def _look(self, seconds: float) -> None:
        """End the wait that costs least to end, if nothing else can move or has for too long."""
        for call, take in list(self._claiming.items()):
            if segment := take(False):
                self._hand_over(call, segment)
                seconds = 0
        if not seconds:
            self._last_waits = None
            return
        waits = self._waits()
        # One look may fall between the end of a task and the waking of whoever waits for it.
        has_moved = waits != self._last_waits
        self._last_waits = waits
        kinds = set(waits.values()) | ({Wait.OTHER} if self._has_unseen_work() else set())
        is_still = Wait.OTHER not in kinds and not has_moved
        is_deadlock = is_still and kinds <= {Wait.TASKS}
        late = seconds - self._time_to_allow(waits)
        is_short_over = is_still or late >= _SHORT_PATIENCE
        if self._held and Wait.LOCK in kinds and is_short_over and not self._doubtful():
            self._go_ahead()
        elif self._returns.waiting:
            # A child may take long to replay, and among equal calls the order is worth that wait.
            is_worth_it = self._returns.awaits_a_return and max(self._logged.values()) > 1
            if is_still:
                self._returns.skip()
            elif late >= (PATIENCE if is_worth_it else _SHORT_PATIENCE):
                self._returns.give_up()
        elif self._claiming:
            is_likely_free = self._record.has_ended or (is_still and Wait.LOCK not in kinds)
            patience = _SHORT_PATIENCE if is_likely_free else PATIENCE
            if is_deadlock or late >= patience or not self._is_patient:
                self._is_patient &= is_deadlock
                call, take = next(iter(self._claiming.items()))
                self._hand_over(call, str(take(True)))
        elif is_deadlock or late >= PATIENCE or (is_still and not self._doubtful()):
            await self._refuse_or_go_ahead(has_seen_all=is_deadlock)

    def _waits(self) -> dict[Line, Wait]:
        """Return what each line waits for, other than its turn or a person."""
        self._live = {line: None for line in self._live if not line.has_ended}
        ours = self._waiters.tasks()
        for task, call in self._running.items():
            if (record := record_of(call)) is not None and record.activity.is_idle:
                ours.add(task)
        others = (line for line in self._live if line.task not in ours)
        return {line: wait_of(line.task) if line.task else Wait.OTHER for line in others}

    def _has_unseen_work(self) -> bool:
        activity = self._record.activity
        at_work = any(each.call not in self._waiters for each in activity.running)
        return at_work or activity.branches > 0 or self._has_unseen_tasks

    def _time_to_allow(self, waits: dict[Line, Wait]) -> float:
        """Return twice the time that the code which is now at work took to come to a child."""
        longest = 0.0
        for entry in self._unmet.values():
            if entry.get("after", 0) > longest:
                origin = entry["from"]
                while origin not in self._lines and "/" in origin:  # its task is yet to start
                    origin = origin.rpartition("/")[0]
                if origin in self._lines and waits.get(self._lines[origin]) is Wait.OTHER:
                    longest = entry["after"]
        return 2 * longest

    def _doubtful(self) -> list[str]:
        """Return the unmet children for which a new one may be standing in."""
        if self._may_have_swapped:
            return list(self._unmet)
        if self._record.skips_code:
            return []
        origins = ((segment, entry["from"]) for segment, entry in self._unmet.items())
        return [each for each, origin in origins if self.is_given_up(origin, name_in(each))]

    def _hand_over(self, call: Call, segment: str) -> None:
        del self._claiming[call]
        self._waiters.wake(call, segment)

    def _go_ahead(self) -> None:
        self._is_open = True
        self._release_held()

    async def _refuse_or_go_ahead(self, *, has_seen_all: bool) -> None:
        """Refuse the run, unless a deploy may change all the children that nobody asks for."""
        journal = self._journal
        record = self._record
        # A child that left no entry may have had its effect all the same. That matters if it had an
        # equal call's result, and a task that is stuck elsewhere may be about to make such a call.
        may_be_swap = self._may_have_swapped or (bool(self._replayed) and not has_seen_all)
        has_failed = record.entry is not None and is_replaceable(record.entry)  # and is being fixed
        for segment in self._doubtful():
            entry = await journal.peek(f"{record.key}/{segment}")
            if segment not in self._unmet or not self._held:
                return
            if entry is None:
                if may_be_swap and not has_failed and journal.binds(self._unmet[segment]):
                    self._refuse("a step that was under way")
            elif not is_replaceable(entry) and journal.holds(entry):
                self._refuse(repr(entry["name"]))
            self.pass_over(segment)
        self._go_ahead()

    def _refuse(self, child: str) -> None:
        journal = self._journal
        call = self._record.call
        why = f"it no longer calls {child} with the recorded message, context and memory"
        if not self._may_have_swapped:
            journal.fail(journal.replay_error(call, why))
        journal.fail(
            ReplayError(
                f"{call.path!r} may have swapped the results of equal calls in run "
                f"{journal.run_id!r}: {why}. If its code is unchanged, timing has given its tasks "
                "other jobs, so resume again. To rule that out, add something plain to each "
                "message, such as an id, or use a MapFlow."
            )
        )

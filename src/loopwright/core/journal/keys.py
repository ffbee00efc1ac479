"""Numbering a call's effects, and the children that user code awaits, alike in every run."""

from __future__ import annotations

from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any, NoReturn

import anyio.lowlevel

from ..kernel.call import Call
from ..runtime.semaphore import Semaphore
from ..runtime.tasks import is_own_task
from ..values.cached import cached_property
from ..values.errors import ReplayError, StoreError
from ..values.snapshot import SCALARS, fingerprint, identity
from .idle import Activity
from .lines import LINE, Line, without_names, without_numbers

if TYPE_CHECKING:
    from .journal import Journal
    from .record import CallRecord

# How many seconds a call waits for another task to claim an equal one that is recorded.
PATIENCE = 10.0
_SHORT_PATIENCE = 0.5  # once jobs have been seen to change hands, or in a call that has finished
_MARK = "#task"
_UNKNOWN = "?"  # the origin of a task whose start was not seen
_ADD_AN_ID = "Add something plain to the message, such as an id, or use a MapFlow."


class ChildKeys:
    """Hands out the numbered segments beneath one call.

    An awaited child is keyed by its name and its message. Those that agree in both are told apart
    by a number, which is the order of their coming unless the call has several tasks.
    """

    def __init__(self, record: CallRecord) -> None:
        self._record = record
        self.counts: dict[str, int] = {}
        self._passed_over: set[str] = set()  # segments that are ahead of their name's count
        self._has_tasks = False

    def numbered(self, name: str) -> str:
        self.counts[name] = number = self.counts.get(name, 0) + 1
        segment = f"{name}-{number}"
        while segment in self._passed_over:
            self._passed_over.remove(segment)
            self.counts[name] = number = number + 1
            segment = f"{name}-{number}"
        return segment

    def pass_over(self, segment: str) -> None:
        """Count a segment as given, because the code that would ask for it is skipped."""
        if not self._is_counted(segment):
            self._passed_over.add(segment)
        elif self._has_tasks:
            self.tasks.unclaimed(segment).pop(segment, None)

    def has_given(self, segment: str) -> bool:
        if self._has_tasks and segment in self.tasks.unclaimed(segment):
            return False
        return self._is_counted(segment) or segment in self._passed_over

    def _is_counted(self, segment: str) -> bool:
        name, _, number = segment.rpartition("-")
        return self.counts.get(name, 0) >= int(number)

    def next_segment(self, call: Call, given_hash: str) -> str:
        return self.numbered(_child_hash(self._record.journal, call, given_hash))

    async def next_segment_in_order(self, call: Call, given_hash: str) -> str:
        """Like `next_segment`, for a child that may be in a task of its own."""
        record = self._record
        name = _child_hash(record.journal, call, given_hash)
        if not self._has_tasks and record.journal.current_task() is record.task:
            return self.numbered(name)
        return await self.tasks.segment_for(call, name)

    @cached_property
    def tasks(self) -> TaskKeys:
        self._has_tasks = True
        return TaskKeys(self._record, self)


class TaskKeys:
    """Gives each of a call's tasks the segments that it had before, in whatever order they come.

    A marker beside each child has the origin of its line: see `lines.py`. But a pool may hand its
    jobs to other workers next time, so a recorded child is only reserved for that line. Another
    that makes an equal call waits to see. If the first comes for it, the two are different calls.
    If the first does something else, the job has changed hands.

    The first may also do nothing, as an idle worker does, or have gone with a change of code. Where
    one of those is likely, the child goes to the other after a wait, and the run fails if its line
    does come. Any other wait ends in a refusal. A pool whose jobs make equal calls would defeat all
    this, since each worker finds a child of its own. So that is refused in the first run.
    """

    def __init__(self, record: CallRecord, keys: ChildKeys) -> None:
        self._record = record
        self._journal = record.journal
        self._keys = keys
        self._main = Line(record.call, "")
        self._main.run_in(record.task)
        self._recorded: dict[str, dict[str, str]] = {}  # by name, each unclaimed segment's origin
        self._by_origin: dict[tuple[str, str], list[str]] = {}  # the same, by name and origin
        self._loading = Semaphore(1)
        self._lines: dict[str, Line] = {}  # in a resume, who has had each origin
        self._ways: set[str] = set()  # in a resume, the origins of new lines, without numbers
        self._given_away: set[tuple[str, str]] = set()  # by name, and origin without names
        self._is_patient = True  # until a wait has been in vain
        self._jobs_change_hands = False
        self._queue: list[tuple[int, int, str, Line, list[str | None]]] = []  # a heap
        self._lookalikes: dict[tuple[str, str], Line] = {}  # by name and origin
        # By name: a line, its message's identity, and the message, lest another get its address.
        self._first: dict[str, tuple[Line, str, Any]] = {}
        self._callers: dict[str, int | None] = {}  # by name, its line's serial; `None` if several
        self._jobs: set[str] = set()  # the names that a line may have called for another job

    def unclaimed(self, segment: str) -> dict[str, str]:
        return self._recorded.get(segment.rpartition("-")[0], {})

    def current_line(self) -> Line:
        line = LINE.get()
        return line if line is not None and line.call is self._record.call else self._main

    def start_line(self, how: str) -> Line:
        """Return the line of a task that the code in progress is starting."""
        line = self.current_line().start(how)
        self._note_origin(line)
        if self._journal.lease.epoch > 1:
            self._ways.add(without_numbers(line.origin))
        return line

    def _note_origin(self, line: Line) -> None:
        if self._record.entry is not None and self._journal.lease.epoch > 1:
            self._lines[line.origin] = line

    async def segment_for(self, call: Call, name: str) -> str:
        line = self.current_line()
        task = self._journal.current_task()
        # A task of ours, such as that of `start` or `call_sync`, works for the line that made it.
        if task is not self._record.task and not is_own_task(task) and not line.is_run_by(task):
            line = Line(line.call, _UNKNOWN, line)
            line.may_have_twins = True
            line.run_in(task)
            LINE.set(line)
        line.wanted = name
        self._note_origin(line)
        await self._load(name)
        await self._refuse_if_mistakable(call, name, line)
        if self._given_away and (name, without_names(line.origin)) in self._given_away:
            self._cannot_tell(call, "it came so late that another task was given that result")
        if task is self._record.task or line.has_called:
            segment = self._take(name, line)
        else:
            segment = await self._in_order_of_start(call, name, line)
        segment = segment or await self._after_its_owner(call, name, line)
        line.note_call(call, name, segment)
        self._note_origin(line)
        return segment

    async def _load(self, name: str) -> None:
        """Count the segments of this name that earlier runs gave to tasks, and reserve them."""
        counts = self._keys.counts
        async with self._loading:
            while True:
                number = counts.get(name, 0) + 1
                segment = f"{name}-{number}"
                is_given = self._keys.has_given(segment)
                marker = await self._journal.find(f"{self._record.key}/{segment}{_MARK}")
                if marker is None and not is_given:
                    return
                counts[name] = number
                if marker is not None and not is_given:
                    self._recorded.setdefault(name, {})[segment] = marker["from"]
                    self._by_origin.setdefault((name, marker["from"]), []).append(segment)

    def _take(self, name: str, line: Line) -> str | None:
        """Return the line's segment, unless it is too early to tell."""
        recorded = self._recorded.get(name)
        if not recorded:
            segment = self._keys.numbered(name)
            self._journal.note(f"{self._record.key}/{segment}{_MARK}", {"from": line.origin})
            return segment
        own = self._by_origin.get((name, line.origin), [])
        while own:
            if recorded.pop(segment := own.pop(0), None) is not None:
                return segment
        segment, origin = next(iter(recorded.items()))
        owner = self._lines.get(origin)
        if owner is None or not (owner.has_ended or owner.has_turned_from(origin, name)):
            return None
        self._jobs_change_hands = True
        del recorded[segment]
        return segment

    async def _in_order_of_start(self, call: Call, name: str, line: Line) -> str | None:
        """Have tasks that start together take their segments in that order.

        They get here in no fixed order: trio shuffles them, and any call may have yielded first.
        Runs of formats 1 and 2 have no markers, and rest on this alone.
        """
        mine: list[str | None] = []
        heappush(self._queue, (line.serial, call.span.place[1], name, line, mine))
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()  # by now, one that yielded first is in the queue too
        while not mine:
            _, _, its_name, its_line, theirs = heappop(self._queue)
            theirs.append(self._take(its_name, its_line))
        return mine[0]

    async def _after_its_owner(self, call: Call, name: str, line: Line) -> str:
        """Return a segment, once it is clear whether the recorded one is this line's."""
        activity = Activity(call, self._record.activity)  # or the run could pause without it
        since = anyio.current_time()
        try:
            while (segment := self._take(name, line)) is None:
                waited = anyio.current_time() - since
                if segment := self._take_if_due(call, name, line, waited):
                    break
                await anyio.sleep(min(0.001 + waited, 0.1))
        finally:
            activity.leave()
        return segment

    def _take_if_due(self, call: Call, name: str, line: Line, waited: float) -> str | None:
        """Return a segment whose line has not come for it, or refuse, once the wait is over."""
        recorded = self._recorded[name]
        segment, origin = next(iter(recorded.items()))
        is_pool = self._jobs_change_hands or line.is_worker(call.agent.name, name)
        is_new_code = origin not in self._lines and without_numbers(origin) not in self._ways
        has_ended = self._record.has_ended  # so that none of its calls is new
        may_take = is_pool or is_new_code or has_ended
        patience = _SHORT_PATIENCE if self._jobs_change_hands or has_ended else PATIENCE
        if waited < patience and (self._is_patient or not may_take):
            return None
        if not may_take:
            self._cannot_tell(call, f"the task that made it has not come in {PATIENCE:g} seconds")
        self._is_patient = False
        if is_new_code:  # a function that was renamed still starts its tasks in the same order
            mine = without_names(line.origin)
            alike = [each for each, its in recorded.items() if without_names(its) == mine]
            if alike:
                del recorded[alike[0]]
                return alike[0]
            if len(set(recorded.values())) > 1 and not is_pool:
                self._cannot_tell(call, "the tasks that made such calls were started by other code")
        self._given_away.add((name, without_names(origin)))
        del recorded[segment]
        return segment

    def _cannot_tell(self, call: Call, why: str) -> NoReturn:
        self._journal.fail(
            ReplayError(
                f"{call.path!r} cannot tell whether an equal call in run {self._journal.run_id!r} "
                f"was its own: {why}. Resume again, with the code that began the run. {_ADD_AN_ID}"
            )
        )

    async def _refuse_if_mistakable(self, call: Call, name: str, line: Line) -> None:
        """Refuse calls with one hash, from lines that a replay could not tell apart."""
        if line.may_have_twins and not line.has_called:
            other = self._lookalikes.get((name, line.origin), line)
            self._lookalikes[name, line.origin] = line
            # Calls of a bound function that do not overlap come in the order of the caller's code.
            is_twin = other is not line and not other.has_returned
            # An earlier release has let them through, and its run must still resume.
            if is_twin and not await self._journal.peek(f"{self._record.key}/{name}-2"):
                self._refuse(call, "threads or tasks that the journal cannot tell apart")
        if type(call.message) not in SCALARS and line.has_called:
            mine = identity(call.message)
            other, its, _ = self._first.setdefault(name, (line, mine, call.message))
            if other is not line and its != mine:
                self._refuse(call, "tasks with messages that the journal cannot tell apart")
        if self._callers.setdefault(name, line.serial) != line.serial:
            self._callers[name] = None
        if line.may_be_at_another_job(call, name):
            self._jobs.add(name)
        if name in self._jobs and self._callers[name] is None and not self._recorded.get(name):
            # Again, an earlier release has let such a call through.
            following = f"{self._record.key}/{name}-{self._keys.counts.get(name, 0) + 1}"
            if not await self._journal.peek(following):
                self._refuse(call, "tasks that repeat it, as the workers of a pool would")

    def _refuse(self, call: Call, callers: str) -> NoReturn:
        self._journal.fail(
            StoreError(
                f"{call.path!r} is called from several {callers}, so a resume could swap their "
                f"results. {_ADD_AN_ID}"
            )
        )


def _child_hash(journal: Journal, call: Call, given_hash: str) -> str:
    return fingerprint(
        [call.agent.name, given_hash, *call.hook_trigger], journal.redactions.rewrite
    )[:16]

"""One node of the call tree, and the path that every call takes."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from itertools import count
from time import perf_counter
from typing import Any, Protocol

from ..runtime.tasks import pace
from ..runtime.trampoline import flattened
from ..values.checks import MAY_HOLD_COROUTINES, refuse_coroutines
from ..values.errors import LoopwrightError
from ..values.result import Result, work_so_far
from ..values.snapshot import SCALARS
from ..values.span import NOWHERE, UNPLANNED, Place, Role, Span
from ..values.stops import Stopped
from ..values.traits import Shape, Traits
from ..values.usage import Usage
from .failure import mark_failure
from .protocols import Canceller, Recorder, Resource, UsageListener
from .results import is_counted
from .scope import Handler, Key, Scope

MAX_DEPTH = 100
_NATIVE_DEPTH = 12  # below this, calls in their layers keep off Python's stack

CURRENT: ContextVar[Call | None] = ContextVar("loopwright.call", default=None)
# Set while a hook runs: the call that it is attached to, and what triggered it. A journal knows
# what the hook calls by that trigger, so an approval of one step never stands for another.
IN_HOOK: ContextVar[tuple[Call | None, Any]] = ContextVar("loopwright.hook", default=(None, None))

USAGE_LISTENERS: Key[tuple[UsageListener, ...]] = Key(())
CANCELLER: Key[Canceller | None] = Key(None)

_ROOT_SCOPE = Scope()
_ids = count(1)
if hasattr(os, "register_at_fork"):  # the parent's call goes on in the parent, on its event loop
    os.register_at_fork(after_in_child=lambda: CURRENT.set(None))
_new = object.__new__


class Interceptor(Protocol):
    """Wraps the calls of one agent, and the steps that those calls run."""

    def around_call(self, call: Call) -> Awaitable[Any]:
        """Run `call.run(message)`, and return the output."""

    def around_step(self, child: Call) -> Awaitable[Result[Any]]:
        """Run `child.invoke()`."""


class Ledger(Protocol):
    """A flow's account of the steps that were not completed."""

    def note(self, step: Result[Any], given: Any, *, keep_going: bool) -> None:
        """Take note of such a step, or raise to end the flow."""


class HeldWork(Protocol):
    """The unfinished work of a call's children, which its output may turn out to be."""

    def settle(self, call: Call, output: Any) -> None:
        """Give the call the ending that this output deserves."""


class Callee:
    """What the kernel needs of an agent. Other modules reach these members through `Call`."""

    name: str = ""
    _call_traits = Traits(kind="function", shape=Shape.FUNCTION)
    _interceptor: Interceptor | None = None
    _at_most_once = False
    _may_retry_steps = False  # whether a user's code runs its steps
    _holds_guard = False  # at any depth, but for a model's tools
    _parts: tuple[Callee, ...] = ()

    def fingerprint(self) -> str:
        """Return a hash of its code and its settings, or nothing if it has none."""
        return ""

    def _run(self, call: Call, message: Any) -> Awaitable[Any]:
        """Return the output, or a child's `Result` to end as that child did."""
        raise NotImplementedError

    def _work_so_far(self, call: Call) -> Any:
        """Return the output of an interrupted call."""
        return work_so_far(call.result)

    def _total(self, message: Any) -> int | None:
        """Return the number of rounds or items ahead, for a progress display."""
        return None


class Lane(Protocol):
    """One line of a call's work: the call itself, or one of its parallel branches."""

    scope: Scope
    prefix: str  # keeps apart the decisions and effects of a call's lanes

    @property
    def call(self) -> Call: ...

    @property
    def usage(self) -> Usage: ...


class Call:
    """All the state of one call of one agent. Its `result` fills in as it goes."""

    # Every call sets these, and slots are the cheapest way to hold them.
    __slots__ = (
        *("agent", "message", "parent", "depth", "scope", "handler", "recorder", "result"),
        *("done", "on_end", "__dict__", "__weakref__"),
    )
    agent: Callee
    message: Any
    parent: Call | None
    depth: int
    scope: Scope
    handler: Handler | None  # its scope's, with the layers of its own options
    recorder: Recorder | None
    result: Result[Any]
    done: bool
    on_end: tuple[Callable[[Call], object], ...]  # told once its result is final
    # A default on the class is free to set up but slower to read: it suits what few calls use.
    _id = 0
    _path = ""
    options: Mapping[str, Any] = {}  # given to this very call
    resource: Resource | None = None
    local: Any = None  # the agent's own state, which descendants can find by `lineage`
    held: HeldWork | None = None
    given: Any = None  # a flow's message, as its hooks have left it
    loops: tuple[Any, ...] = ()  # a flow's `Rounds`, which descendants find likewise
    on_idle: tuple[Callable[[], object], ...] = ()  # told once all of it waits for a person
    hook_trigger: tuple[Any, ...] = ()  # if a hook made this call; see `IN_HOOK`
    has_ending = False  # whether the agent has set `stopped` and `completed` itself
    prefix = ""  # as a `Lane`
    side_by_side = 0  # its running children that branches or user code have started
    unplanned = 0  # how many children user code has awaited
    # For `retries.py`:
    attempt: Any = None  # what it is to its parent, once an effect beneath it has asked
    failures: Any = None  # of its children
    has_separate_children = False  # none of which is another's retry, as with a dataset's rows
    is_named_run = False  # whether its caller gave it a `run_id`
    # What `idempotency_key` reads:
    nonce = ""
    shares_key = False  # with the other attempts of its series
    identity: Any = None  # stands for a message that holds something incidental

    @staticmethod
    def here(agent: Callee, message: Any) -> Call:
        """Make a child of the call in progress, or a new root if there is none any more."""
        parent = CURRENT.get()
        if parent is None or parent.done:
            # Only code that awaits agents has such jobs. Any other task, as a listener's, is free.
            if parent is not None and parent.unplanned and parent.span.interrupted:
                raise _left_behind(agent, parent)
            return new_call(agent, message, None, NOWHERE, _ROOT_SCOPE)
        parent.unplanned += 1
        child = new_call(agent, message, parent, ("", parent.unplanned, UNPLANNED), parent.scope)
        parent.count_side_by_side(child)
        hooked, trigger = IN_HOOK.get()
        if hooked is parent:
            child.span.take_role(Role.HOOK)
            child.hook_trigger = (trigger,)
        return child

    def count_side_by_side(self, child: Call) -> None:
        """Count, until it ends, a child that may run beside others. A budget splits among them."""
        self.side_by_side += 1
        child.on_end += (self._count_one_less,)

    def _count_one_less(self, child: Call) -> None:
        self.side_by_side -= 1

    def step(self, agent: Callee, message: Any, place: Place) -> Awaitable[Result[Any]]:
        """Run a child at a place that is the same in every run of this flow."""
        return new_call(agent, message, self, place, self.scope).begin()

    def begin(self) -> Awaitable[Result[Any]]:
        """Run this call as a step of its parent."""
        parent = self.parent
        if parent is None or parent.agent._interceptor is None or not self.span.is_step:
            return self.invoke()
        return parent.agent._interceptor.around_step(self)

    async def invoke(self, ledger: Ledger | None = None) -> Result[Any]:
        """Run the call. Every call passes through here, and with no layer it costs only this.

        The `ledger` is told if the call returns work that is not completed.
        """
        if (started := perf_counter()) > pace.due:
            await pace.rest()
            started = perf_counter()
        result = self.result
        if result._span is None:
            result._started = started
        else:
            result._span.started = started
        token = CURRENT.set(self)
        try:
            if self.depth >= _NATIVE_DEPTH:
                output = await self._run_deep()
            elif self.handler is None and self.agent._interceptor is None:
                output = await self.agent._run(self, self.message)
            else:
                output = await (self.handler or run_agent)(self)
            if type(output) not in SCALARS:
                if isinstance(output, Result):
                    output = self.adopt(output)
                if type(output) in MAY_HOLD_COROUTINES:
                    refuse_coroutines(output, self.agent.name)
            result.output = output
        except BaseException as error:
            self.interrupt(error)
            raise
        finally:
            CURRENT.reset(token)
            result.duration = perf_counter() - started
            self.done = True
            if (parent := self.parent) is not None and not parent.done:
                above = parent.result._span or parent.span
                (above.children or parent.result.steps).append(result)
                above.descendants += 1 if result._span is None else result._span.descendants + 1
            if self.on_end:
                for callback in self.on_end:
                    callback(self)
        if not result.completed and ledger is not None:
            ledger.note(result, self.message, keep_going=False)
        return result

    def _run_deep(self) -> Awaitable[Any]:
        if self.depth > MAX_DEPTH:
            raise LoopwrightError(
                f"Calls are nested over {MAX_DEPTH} deep at {self.agent.name!r}. An agent probably "
                "calls itself without end: give it a way to stop, or repeat it with a CycleFlow."
            )
        return flattened((self.handler or run_agent)(self))

    def run(self, message: Any) -> Awaitable[Any]:
        """Do the agent's own work."""
        return self.agent._run(self, message)

    def lineage(self) -> Iterator[Call]:
        """Yield this call, its parent, and so on up to the root."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent

    @property
    def span(self) -> Span:
        return self.result._span or self.result.span

    @property
    def call(self) -> Call:
        return self

    @property
    def usage(self) -> Usage:
        return self.result.usage

    @property
    def traits(self) -> Traits:
        return self.agent._call_traits

    @property
    def parts(self) -> tuple[Callee, ...]:
        return self.agent._parts

    @property
    def interceptor(self) -> Interceptor | None:
        return self.agent._interceptor

    @property
    def at_most_once(self) -> bool:
        return self.agent._at_most_once

    @property
    def holds_guard(self) -> bool:
        return self.agent._holds_guard or self.traits.hides_message

    @property
    def starts_rounds_with_guard(self) -> bool:
        """For a loop, whether a guard checks each round's message before any step is given it.

        That cannot be known of a user's loop, whose code may run its steps in any order.
        """
        return self.traits.hides_message and not self.may_retry_steps

    @property
    def may_retry_steps(self) -> bool:
        return self.agent._may_retry_steps

    @property
    def total(self) -> int | None:
        return self.agent._total(self.message)

    @property
    def path(self) -> str:
        if not self._path:
            parent = self.parent
            label = self.span.label
            name = self.agent.name
            above = "" if parent is None else parent._path or parent.path
            own = f"{label}/{name}" if label else name
            self._path = f"{above}/{own}" if above else own
        return self._path

    @property
    def id(self) -> int:
        if not self._id:
            self._id = next(_ids)
        return self._id

    @property
    def replaying(self) -> bool:
        """Whether all that the call has done so far came from the journal."""
        return self.recorder is not None and self.recorder.replaying

    def spend(self, usage: Usage, reporter: Callee | None = None) -> None:
        """Count usage at once and everywhere, so that no failure can lose it."""
        self.add_usage(usage)
        for listener in USAGE_LISTENERS.of(self):
            listener.charge(usage, reporter)
        if self.recorder is not None:
            self.recorder.spend(usage)

    def add_usage(self, usage: Usage) -> None:
        """Add usage to the results of this call and of those above it, and nowhere else."""
        for call in self.lineage():
            if not call.done:
                call.result.usage += usage

    def keep(self, output: Any) -> None:
        """Set the output that an abort or a failure would leave."""
        self.result.output = output

    def end(self, stopped: Stopped | None, *, completed: bool, rejected: bool) -> None:
        """Set how the call has ended, in place of what its children's results would say."""
        self.result.stopped = stopped
        self.result.completed = completed
        self.result.rejected = rejected and not completed
        self.has_ending = True

    def unwrap(self, returned: Any) -> Any:
        """Return the output of the agent's own work, for a layer that reads how that ended."""
        output = self.adopt(returned) if isinstance(returned, Result) else returned
        if self.held is not None:
            self.held.settle(self, output)
        return output

    def adopt(self, other: Result[Any]) -> Any:
        """Take on the ending of a child's result, or of one that user code made."""
        result = self.result
        result.stopped = other.stopped
        result.completed = other.completed
        result.rejected = other.rejected
        result.cycles = other.cycles
        result.feedback = other.feedback
        result.state = other.state
        if other.cycles or other.score is not None:
            result.score = other.score
            self.span.keep_history(other.span.cycles, other.span.returns)
        if not other.span.is_call and not is_counted(other.usage, result):
            self.spend(other.usage, self.agent)
        return other.output

    def interrupt(self, error: BaseException | None) -> None:
        """Settle the result of a call that failed, was cancelled or (with no error) aborted."""
        result = self.result
        canceller = CANCELLER.of(self)
        result.output = self.agent._work_so_far(self)
        self.span.keep_output()
        result.completed = False
        result.error = error if isinstance(error, Exception) else None
        if result.error is None and canceller is not None:
            result.stopped = canceller.reason or result.stopped
        if error is not None:
            self.span.interrupt()
            mark_failure(error, self)


def _left_behind(agent: Callee, parent: Call) -> LoopwrightError:
    """When one job of `asyncio.gather` fails, the others go on although their call has ended."""
    return LoopwrightError(
        f"{agent.name!r} is called by a task that {parent.path!r} left behind when it failed or "
        "was cancelled, so it would run outside that call's budget, permissions and store. Wait "
        "for the task before the step ends, as a task group does. If it is to run by itself, "
        "start it with asyncio.create_task(..., context=contextvars.Context())."
    )


def new_call(agent: Callee, message: Any, parent: Call | None, place: Place, scope: Scope) -> Call:
    """Make a call, with its result. Constructors would add a fifth to every step."""
    result = _new(Result)
    result._traits = agent._call_traits
    result._place = place
    result.output = None
    result.name = agent.name
    result.completed = True
    result._span = None
    call = Call()
    call.agent = agent
    call.message = message
    call.parent = parent
    call.depth = 0 if parent is None else parent.depth + 1
    call.scope = scope
    call.handler = scope.handler
    call.recorder = None
    call.result = result
    call.done = False
    call.on_end = ()
    return call


def run_agent(call: Call) -> Awaitable[Any]:
    """The innermost handler: the agent's own work, inside its interceptor."""
    agent = call.agent
    if agent._interceptor is None:
        return agent._run(call, call.message)
    return agent._interceptor.around_call(call)

"""The graph as an agent."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ..core.agents import features
from ..core.agents.base import BaseAgent, In, Out
from ..core.agents.structure import checks_message
from ..core.journal.basics import went_on
from ..core.kernel.call import Call
from ..core.kernel.results import trim
from ..core.values import checks
from ..core.values.errors import ConfigError
from ..core.values.result import work_steps
from ..core.values.traits import Arrow, Shape, Traits
from .errors import GraphConfigError, InfiniteLoopError
from .interface import GraphInputs, Interface
from .listing import check_listing
from .nodes import AnyNode, NodeSpec
from .plan import Plan, arrows
from .rejections import Rejection
from .schedule import Schedule
from .scheduler import Scheduler

if TYPE_CHECKING:
    from ..core.journal.record import CallRecord

_End = str | AnyNode


class Graph(BaseAgent[In, Out]):
    """Runs nodes that are wired by the names of their values, in passes, until none goes back.

    It takes a mapping of inputs, or a bare value when it needs just one, and returns a dict of
    all its values, or the one named by `output`. `shared` takes names out of the wiring, and
    `edges` then add order; by themselves they replace it. `entrypoint` names the node where a
    loop begins, when that is not its first listed. A loop that reads another loop's values waits
    until that one has ended. Work that was rejected, or is missing, goes on only to a judge or a
    route: at any other node the graph ends, incomplete, unless `keep_going` is true.

    Cancellation reaches every running node. The output of a call that is cut short is the dict
    of its values so far, once a node has finished. Raises `GraphConfigError` when built; and when
    called `GraphInputError`, `GraphError`, or `InfiniteLoopError` after `max_iterations` passes.
    """

    _call_traits = Traits(kind="graph", shape=Shape.GRAPH, fixed_parts=True)
    _own_options = ("max_iterations",)
    _not_parameters = ("name", "shared", "entrypoint", "edges", "output")  # they are its wiring

    def __init__(
        self,
        nodes: Iterable[AnyNode],
        *,
        name: str | None = None,
        shared: Iterable[str] = (),
        entrypoint: _End | None = None,
        edges: Iterable[tuple[_End, _End] | tuple[_End, _End, str | Sequence[str]]] | None = None,
        output: str | None = None,
        max_iterations: float = 1000,
        keep_going: bool = False,
    ) -> None:
        super().__init__(name=name)
        self._max_iterations = _checked_limit(max_iterations)
        self._keep_going = keep_going
        listing = check_listing(nodes, shared, entrypoint, edges, output)
        self._schedule = Schedule(listing)
        self._interface = Interface(listing.nodes, self._schedule, listing.output)
        self._hold(step.node.agent for step in self._schedule.steps)
        # The inputs that a guard checks. A result that echoed them would undo its work.
        self._guarded: frozenset[str] = frozenset(
            name
            for step in self._schedule.steps
            for name, feeders in step.reads
            if not feeders and name != listing.output and _checks(step.node, name)
        )

    @property
    def inputs(self) -> GraphInputs:
        """The names of the `required` and `optional` inputs, and what each node carries."""
        return self._interface.inputs

    @property
    def plan(self) -> Plan:
        """The wiring. Print it to see what feeds each node, what is carried and what goes back."""
        return Plan(self._schedule)

    def _run(self, call: Call, message: Any) -> Awaitable[Any]:
        limit = self._max_iterations
        if "max_iterations" in (call.options or ()):
            limit = _checked_limit(call.options["max_iterations"])
        values = self._interface.starting_values(self.name, message)
        if call.recorder is None or call.recorder.has_caught_up:  # or it has begun with these
            self._interface.check_none_is_dropped(self.name, values)

        def keeps_going() -> bool:
            return self._keep_going or went_on(call)

        scheduler = call.local = Scheduler(self._schedule, values, keeps_going, self._guarded)
        output = scheduler.output = self._interface.output
        if output is not None and self._schedule.loops:
            scheduler.drops_unchecked = False
        if call.recorder is None or (record := features.record_of(call)) is None:
            return self._run_passes(call, limit, None)

        from ..core.journal.history import began_in_an_old_format
        from .unchecked import SharedValues, note_unchecked

        if began_in_an_old_format(call):  # whose later steps expect all its values
            scheduler.hide_nothing()
        scheduler.on_unchecked = partial(note_unchecked, record)
        if self._holds_guard and not self._schedule.loops:
            return SharedValues(record, scheduler).around(self._run_passes, call, limit, record)
        return self._run_passes(call, limit, record)

    async def _run_passes(self, call: Call, limit: float, record: CallRecord | None) -> Any:
        scheduler: Scheduler = call.local
        checkpoints = None
        if call.recorder is not None and self._schedule.loops:
            from .checkpoints import PassCheckpoints

            checkpoints = await PassCheckpoints.resume(call, scheduler, limit)
        while scheduler.starts:
            if scheduler.number >= limit:
                raise self._endless(scheduler)
            jobs = scheduler.begin()
            if record is not None and "guards" in record.journal.header:
                from .unchecked import recall_unchecked

                await recall_unchecked(record, scheduler)
            while jobs:
                if len(jobs) == 1:
                    step, given = jobs[0]
                    place = ("pass", scheduler.number, step.index)
                    scheduler.finish(step, await call.step(step.node.agent, given, place))
                else:
                    from .stage import Stage

                    await Stage(call, scheduler).run(jobs)
                jobs = scheduler.due(scheduler.unfinished)
            if scheduler.stops:
                return self._end_early(call, scheduler)
            trim(call.result)
            if checkpoints is not None and checkpoints.is_due():
                await checkpoints.save()
        scheduler.check_nothing_is_left()
        call.result.completed = not scheduler.cut_short
        rejection = scheduler.final_rejection(self._interface.output)
        if rejection is not None and not went_on(call):
            _end_with(call, rejection)
            call.result.rejected = True
            self._note_good_values(call, scheduler)
        return self._interface.result(self.name, scheduler.final_values())

    def _end_early(self, call: Call, scheduler: Scheduler) -> Any:
        """End the call for the reason of its first stop, and return the work that there is."""
        stops = [scheduler.stops[index] for index in sorted(scheduler.stops)]
        denials = [stop for stop in stops if stop.is_denial]
        call.result.rejected = len(denials) < len(stops)
        if denials:
            _end_with(call, denials[0])
            return None  # The values may hold what the guard denied.
        _end_with(call, stops[0])
        self._note_good_values(call, scheduler)
        values = scheduler.final_values()
        if self._interface.output is None:
            return values
        return values.get(self._interface.output, stops[0].work)

    def _note_good_values(self, call: Call, scheduler: Scheduler) -> None:
        """Tell the caller which values of the dict are not the rejected work."""
        if self._interface.output is None:
            call.span.note_good_values(scheduler.good_values())

    def _endless(self, scheduler: Scheduler) -> InfiniteLoopError:
        causes = " and ".join(sorted({start.cause for start in scheduler.starts}))
        return InfiniteLoopError(
            f"Graph {self.name!r} is still looping after {scheduler.number:,} passes: {causes}. "
            "Check what the route decides on, or raise max_iterations.",
            scheduler.number,
            scheduler.values(),
        )

    def _work_so_far(self, call: Call) -> Any:
        has_work = any(not step.span.interrupted for step in work_steps(call.result))
        has_passes = call.local is not None and call.local.number > 1  # which a resume may skip
        return call.local.checked_values() if has_work or has_passes else None

    def _input_hint(self) -> Any:
        return self._interface.input_hint()

    def _arrows(self) -> Iterable[Arrow]:
        return arrows(self._schedule)


def interface_of(graph: Graph[Any, Any]) -> Interface:
    """Return what a graph takes and returns, for making a node of it."""
    return graph._interface


def _checks(node: NodeSpec, name: str) -> bool:
    """Say whether this parameter of a node has yet to pass an input check in it."""
    if isinstance(node.agent, Graph) and node.bare_input is None:
        return name in node.agent._guarded
    return checks_message(node.agent)


def _end_with(call: Call, rejection: Rejection) -> None:
    result = call.result
    result.completed = False
    result.stopped = rejection.stopped
    result.feedback = rejection.feedback


def _checked_limit(limit: Any) -> float:
    try:
        return math.inf if limit == math.inf else checks.count("max_iterations", limit)
    except ConfigError as error:
        raise GraphConfigError(str(error)) from None

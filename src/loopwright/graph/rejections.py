"""Keeping work that was rejected, or is missing, from every node but a judge.

A graph cannot end as soon as a node gives such work, since a judge or a route may be there to
deal with it. So the work is noted, and the graph ends where another node would be given it.

There are two kinds. An agent's own result may be rejected or empty. And a route may end a loop
at a cap of its own while the loop's last `Verdict` still rejects.

Whether a node runs must not depend on timing, so only what comes before it is ever looked at.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core.values.result import Result
from ..core.values.stops import Stopped, StoppedByGuard
from ..core.values.verdict import Verdict
from .order import members, union
from .schedule import PlannedNode, Schedule


class Rejection(NamedTuple):
    """Work that may not go on, and why."""

    work: Any
    stopped: Stopped | None
    feedback: Any = None

    @property
    def is_denial(self) -> bool:
        return self.work is None and isinstance(self.stopped, StoppedByGuard)


class Rejections:
    """The rejected and missing work in one call of a graph.

    `done` is always the scheduler's set of the nodes that ran when they last had a turn.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._verdicts: dict[int, Verdict] = {}  # the latest of each node that gives one
        self._new: dict[int, Result[Any]] = {}  # the unusable results of this pass, by node
        self._old: dict[str, tuple[int, Result[Any]]] = {}  # of earlier ones, by value

    def note_unusable(self, index: int, result: Result[Any]) -> None:
        self._new[index] = result

    def note_verdict(self, index: int, verdict: Verdict) -> None:
        self._verdicts[index] = verdict

    def end_pass(self, made: Mapping[int, Mapping[str, Any]]) -> None:
        """Take in the values that a pass made, each of which replaces the one of its name."""
        if not (self._new or self._old):
            return
        for index in sorted(made):
            for name in made[index]:
                if index in self._new:
                    self._old[name] = (index, self._new[index])
                else:
                    self._old.pop(name, None)
        self._new.clear()

    def save(self) -> dict[int, Verdict] | None:
        """Return the latest verdicts after a pass, or `None` if there is more to remember."""
        return None if self._old else self._verdicts

    def kept_from(
        self, step: PlannedNode, arguments: Mapping[str, Any], fresh: int, done: int
    ) -> Rejection | None:
        """Return the work among a node's arguments that it may not be given, if there is any."""
        rejection = None
        if self._new or self._old:
            rejection = self._unusable_argument(step, arguments, fresh, done)
        if rejection is None and step.after:
            rejection = self._rejected_by_loop(step, arguments, done)
        if rejection is None or step.node.targets or step.node.is_judge():
            return None
        return rejection

    def at_end(self, output: str | None, done: int) -> Rejection | None:
        """Return the rejection that stands against a finished graph's output, if one does."""
        for name, (source, result) in self._old.items():
            judges = self._judges_of(name, source) & done
            is_accepted = any(self._verdicts[judge].done for judge in members(judges))
            if output in (None, name) and not is_accepted:
                return Rejection(result.output, result.stopped, result.feedback)
        for judge in sorted(self._verdicts):
            if self._still_rejects(judge, done):
                return Rejection(None, None, self._verdicts[judge].feedback)
        return None

    def names_at_fault(self, made: Mapping[int, Mapping[str, Any]], done: int) -> set[str]:
        """Return the names of the values that are rejected work, or part of a loop that gave it."""
        order = self._schedule.order
        names = {*self._old, *(name for index in self._new for name in made.get(index, ()))}
        for judge in self._verdicts:
            if self._still_rejects(judge, done):
                for index in members(self._loops_round(judge)):
                    names.update(order.nodes[index].data_outputs)
        return names

    def _unusable_argument(
        self, step: PlannedNode, arguments: Mapping[str, Any], fresh: int, done: int
    ) -> Rejection | None:
        order = self._schedule.order
        for name, feeders in step.reads:
            if feeders & fresh:
                source = (feeders & fresh).bit_length() - 1
                result = self._new.get(source)
            else:
                source, result = self._old.get(name, (step.index, None))
            if result is None or source == step.index:  # A node may revise its own work.
                continue
            # Once a judge has seen the work, what counts is its word, or a route's upon that.
            before = step.earlier & done
            if not any(
                self._verdicts[judge].done or order.following(judge) & order.routes & before
                for judge in members(self._judges_of(name, source) & before)
            ):
                return Rejection(arguments.get(name), result.stopped, result.feedback)
        return None

    def _rejected_by_loop(
        self, step: PlannedNode, arguments: Mapping[str, Any], done: int
    ) -> Rejection | None:
        """Return what a node that has waited for a loop would read of its rejected work."""
        order = self._schedule.order
        for judge in sorted(self._verdicts):
            if not self._still_rejects(judge, done & step.earlier):
                continue
            is_told = any(name in arguments for name in order.nodes[judge].data_outputs)
            is_chosen = order.sources(step.index, "choice") & order.following(judge)
            if is_told or is_chosen:
                continue
            body = self._loops_round(judge)
            for name, value in arguments.items():
                if order.producers[name] & body:
                    return Rejection(value, None, self._verdicts[judge].feedback)
        return None

    def _still_rejects(self, judge: int, done: int) -> bool:
        """Say whether a loop's judge rejected its last draft, and nothing has replaced that."""
        if not done >> judge & 1 or self._verdicts[judge].done:
            return False
        order = self._schedule.order
        body = self._loops_round(judge)
        authors = union(order.producers[name] for name in order.nodes[judge].inputs)
        return bool(body) and not authors & order.following(judge) & done & ~body

    def _loops_round(self, index: int) -> int:
        """Return the nodes of the loops that a node is part of."""
        bodies = (loop.body(self._schedule.order) for loop in self._schedule.loops)
        return union(body for body in bodies if body >> index & 1)

    def _judges_of(self, name: str, source: int) -> int:
        """Return the nodes that gave a `Verdict`, and that read this value from `source`."""
        order = self._schedule.order
        judges = union(1 << judge for judge in self._verdicts)
        return judges & order.readers[name] & order.following(source)
